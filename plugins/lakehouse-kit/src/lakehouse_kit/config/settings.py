"""Settings as typed objects. One class gives the parser, the `--about` schema and the list of secrets."""

import difflib
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import msgspec
from msgspec import Meta

from lakehouse_kit.config.secret_references import Resolver, resolve_references
from lakehouse_kit.errors import ConnectorError
from lakehouse_kit.secrets import add_if_secret, add_secret
from lakehouse_kit.timestamps import assume_utc

SENSITIVE = Meta(extra_json_schema={"secret": True, "writeOnly": True})
Secret = Annotated[str, Meta(min_length=1), SENSITIVE]
Positive = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0)]
_Timestamp = Annotated[str, Meta(extra_json_schema={"format": "date-time"})]

JsonSchema = dict[str, Any]


class CommonSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The SDK's standard settings, which taps and the target take."""

    stream_maps: Annotated[dict[str, Any], Meta(description="The SDK's inline stream maps")] = {}
    stream_map_config: Annotated[dict[str, Any], SENSITIVE, Meta(description="Values for stream maps")] = {}
    faker_config: Annotated[dict[str, Any], Meta(description="Seed and locale of `fake` in stream maps")] = {}
    flattening_enabled: Annotated[bool, Meta(description="Turn nested objects into columns")] = False
    flattening_max_depth: Annotated[int | None, Meta(description="How many levels to flatten")] = None
    flattening_max_key_length: Annotated[int | None, Meta(description="The longest flattened name")] = None
    flattening_separator: Annotated[str | None, Meta(description="Joins flattened names; __ if unset")] = None

    @property
    def separator(self) -> str | None:
        """What joins flattened names, if flattening is on."""
        return (self.flattening_separator or "__") if self.flattening_enabled else None

    @classmethod
    def prepare(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Reshape the raw config before it is checked."""
        return config


class BatchEncoding(msgspec.Struct, frozen=True, kw_only=True):
    format: Annotated[Literal["jsonl", "parquet"], Meta(description="Send BATCH files, not RECORD lines")]
    compression: Annotated[
        Literal["gzip", "none"] | None, Meta(description="If unset: Snappy for Parquet, and none for JSONL")
    ] = None


class BatchStorage(msgspec.Struct, frozen=True, kw_only=True):
    root: Annotated[
        str | None, Meta(description="The folder or the store's address for BATCH files; a temporary folder if unset")
    ] = None
    prefix: Annotated[str, Meta(pattern=r"^[^/\\]*$", description="Starts each BATCH file's name")] = ""
    params: Annotated[dict[str, Any], SENSITIVE, Meta(description="The sign-in for a remote root")] = {}

    def __post_init__(self) -> None:
        if self.is_remote and not str(self.root).startswith(("abfss://", "abfs://", "az://", "s3://", "s3a://")):
            raise ValueError("root must be a folder, or a file://, abfss://, az:// or s3:// address")

    @property
    def is_remote(self) -> bool:
        return "://" in str(self.root).removeprefix("file://")

    @property
    def folder(self) -> Path | None:
        return Path(self.root.removeprefix("file://")) if self.root and not self.is_remote else None


class BatchConfig(msgspec.Struct, frozen=True, kw_only=True):
    encoding: BatchEncoding
    storage: BatchStorage = BatchStorage()
    batch_size: Annotated[
        Positive | None, Meta(description="The most rows in a file. If unset: 100,000 as JSONL, or 400 MB of Parquet")
    ] = None


class Settings(CommonSettings, frozen=True, kw_only=True):
    """What every tap takes. Subclass it to add your own."""

    start_date: Annotated[
        _Timestamp | None, Meta(description="Where an incremental stream with no bookmark starts: a date or a time")
    ] = None
    batch_config: BatchConfig | None = None
    emit_activate_version_messages: Annotated[
        bool, Meta(description="End a complete snapshot with ACTIVATE_VERSION, so other targets delete older rows")
    ] = True
    ad_hoc: Annotated[bool, Meta(description="Set by `lakehouse preview` and `reconcile`, not for a load")] = False

    def for_ad_hoc_read(self) -> Self:
        """Return the settings for one read of the whole source that ends by itself and leaves nothing behind.

        Override it to reset each setting that makes the tap write somewhere, skip rows or wait for more.
        """
        return self


class ShardSettings(Settings, frozen=True, kw_only=True):
    """What a tap that reads in shards takes besides."""

    workers: Annotated[
        Positive | None, Meta(description="How many processes read at once. The default follows the size and the cores")
    ] = None
    dask_scheduler: Annotated[
        str | None, Meta(description="The address of a Dask scheduler, whose workers then read the shards")
    ] = None

    @classmethod
    def prepare(cls, config: dict[str, Any]) -> dict[str, Any]:
        """An ad hoc read has its files on this machine. With none it is a preview, which wants only the first rows."""
        if not config.get("ad_hoc"):
            return config
        return config | {"dask_scheduler": None} | ({} if config.get("batch_config") else {"workers": 1})

    def check_shared_storage(self) -> None:
        if self.dask_scheduler and not (self.batch_config and self.batch_config.storage.root):
            raise ConnectorError(
                "dask_scheduler needs storage that the workers and the target share.",
                "Set batch_config.encoding.format to parquet, and batch_config.storage.root to that storage.",
            )


S = TypeVar("S", bound=CommonSettings)
T = TypeVar("T", bound=Settings)


def settings_schema(settings_class: type[msgspec.Struct]) -> JsonSchema:
    """The JSON Schema of a settings class, with no references, as `--about` prints it."""
    schema = msgspec.json.schema(settings_class)
    definitions = schema.pop("$defs")

    def inline(node: Any) -> Any:
        if isinstance(node, list):
            return [inline(item) for item in node]
        if not isinstance(node, dict):
            return node
        node = {key: inline(value) for key, value in node.items() if key != "discriminator"}
        if "$ref" in node:
            node = inline(definitions[node.pop("$ref").rpartition("/")[2]]) | node
        options = [option for option in node.pop("anyOf", ()) if option.get("type") != "null"]
        if len(options) == 1:
            node = options[0] | node
        elif options:
            node["anyOf"] = options
        if "enum" in node:
            node.setdefault("type", "string")
        return node

    return dict(inline(schema))


def parse_settings(settings_class: type[S], config: Mapping[str, Any], resolve: Resolver = str) -> S:
    """Check `config`, register its secrets for redaction, and return it as a typed object.

    `resolve` gives the secret for each Key Vault reference. Without it, references stay as they are.
    """
    schema = settings_schema(settings_class)
    checked = check_settings(resolve_references(settings_class.prepare(dict(config)), schema, resolve), schema)
    try:
        settings = msgspec.convert(checked, settings_class, strict=False)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).partition(" - at `$.")
        subject = f"Setting '{where.rstrip('`')}'" if where else "Settings"
        problem = problem.replace("Object missing required field", "missing").rstrip(".")
        raise ConnectorError(f"{subject}: {problem}.", "Correct the config; --about lists every setting.") from None
    if isinstance(settings, ShardSettings):
        settings.check_shared_storage()
    return settings.for_ad_hoc_read() if isinstance(settings, Settings) and settings.ad_hoc else settings


def check_settings(config: dict[str, Any], schema: JsonSchema) -> Any:
    """Refuse unknown settings, register the secrets for redaction, and return the settings that are set."""
    return _check(config, schema, "")


def start_time(settings: Settings) -> datetime | None:
    """`start_date` as a time with an offset. A date is its midnight in UTC."""
    return _timestamp(settings.start_date, "start_date")


def _timestamp(value: object, setting: str) -> datetime | None:
    """YAML may deliver a date, a time or a number such as 20260131, and an unset variable is empty."""
    text = "" if value is None else str(value).strip().upper()
    try:
        return assume_utc(datetime.fromisoformat(text)) if text else None
    except ValueError:
        remedy = "Write it like 2026-01-31 or 2026-01-31T08:00:00Z."
        raise ConnectorError(f"Setting '{setting}' is no ISO 8601 date or time.", remedy) from None


def nearest(name: str, known: Iterable[str]) -> str:
    """The known name that `name` is most likely a typo of."""
    return difflib.get_close_matches(name.strip().lower(), list(known), n=1, cutoff=0)[0]


def _check(value: Any, schema: JsonSchema, path: str, root: JsonSchema | None = None) -> Any:
    root = root or schema
    if isinstance(value, str) and schema.get("secret"):
        add_secret(value)
    if schema.get("format") == "date-time":
        return (timestamp := _timestamp(value, path)) and timestamp.isoformat()
    if isinstance(value, str) and value not in schema.get("enum", [value]):
        raise ConnectorError(f"Setting '{path}' must be one of: {', '.join(map(str, schema['enum']))}.")
    if isinstance(value, list):
        return [_check(item, schema.get("items", {}), f"{path}[{at}]", root) for at, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    schema = _variant(value, schema, path)
    if "properties" not in schema:
        for name, item in value.items() if schema.get("secret") is not False else ():
            add_if_secret(name, item)
        inner = schema.get("additionalProperties", {})
        return {name: _check(item, inner, f"{path}.{name}", root) for name, item in value.items()}
    known = schema["properties"]
    checked = {}
    for name, item in value.items():
        where = f"{path}.{name}".lstrip(".")
        if name not in known and not is_unset(item):
            raise ConnectorError(f"Unknown setting '{where}'.", _remedy_for_unknown(name, known, root))
        if name in known and (item is not None) and not (_is_group(known[name]) and is_unset(item)):
            checked[name] = _check(item, known[name], where, root)
    return checked


def _remedy_for_unknown(name: str, known: Iterable[str], root: JsonSchema) -> str:
    """A name that is spelled correctly may only be at the wrong level."""
    top = root.get("properties", {})
    streams = top.get("streams", {})
    entry = streams.get("additionalProperties") or streams.get("items")
    if not difflib.get_close_matches(name, list(known), cutoff=0.8):
        if isinstance(entry, dict) and name in entry.get("properties", ()):
            return "It belongs directly in a stream's entry under 'streams'."
        if name in top:
            return "It belongs at the top level of the config."
    return f"Did you mean '{nearest(name, known)}'?"


def _is_group(schema: JsonSchema) -> bool:
    return "properties" in schema or "anyOf" in schema


def is_unset(value: Any) -> bool:
    # Meltano sends each declared setting that has no value as null, also inside a group such as `auth`.
    return value is None or (isinstance(value, dict) and all(map(is_unset, value.values())))


def _variant(value: dict[str, Any], schema: JsonSchema, path: str) -> JsonSchema:
    """The member of a union that the value's `type` names."""
    variants: dict[str, JsonSchema] = {
        option["properties"]["type"]["enum"][0]: option
        for option in schema.get("anyOf", ())
        if "type" in option.get("properties", {})
    }
    if not variants:
        return schema
    if str(value.get("type")) not in variants:
        raise ConnectorError(f"Setting '{path}.type' must be one of: {', '.join(variants)}.")
    return variants[value["type"]]


def rejoin_dotted(mapping: Any, is_leaf: Callable[[dict[str, Any]], bool] = lambda _: False) -> Any:
    """Undo Meltano's nesting of a name that has a dot: `{"a": {"b": 1}}` is `{"a.b": 1}` again."""
    if not isinstance(mapping, dict):
        return mapping
    joined: dict[str, Any] = {}
    for name, value in mapping.items():
        if isinstance(value, dict) and not is_leaf(value):
            joined |= {f"{name}.{rest}": item for rest, item in rejoin_dotted(value, is_leaf).items()}
        else:
            joined[name] = value
    return joined


def rejoin_streams(mapping: Any, objects: Collection[str] = ()) -> Any:
    """`rejoin_dotted`, for settings by stream name. `objects` names those of the settings that are objects."""

    def is_settings(entry: dict[str, Any]) -> bool:
        return not any(isinstance(value, dict) for name, value in entry.items() if name not in objects)

    return rejoin_dotted(mapping, is_settings)
