"""Describes a stream as the user has configured it: its replication method, its keys and its filters."""

from collections.abc import Collection, Sequence
from typing import Any, ClassVar, get_args

from msgspec.structs import replace

from lakehouse_kit.config.durations import parse_duration
from lakehouse_kit.config.settings import JsonSchema
from lakehouse_kit.errors import ConnectorError, ErrorKind
from lakehouse_kit.sql.relation import BaseRelation, Column
from lakehouse_kit.sql.settings import DatabaseSettings, Method, StreamSettings
from lakehouse_kit.sql.state import DatabaseState
from lakehouse_kit.stream import LakehouseStream


class DatabaseStream(LakehouseStream):
    """A table, a view or a query. `relation` comes from discovery, and `entry` from a Singer catalog."""

    state_class: ClassVar[type[DatabaseState]] = DatabaseState
    saved_state: DatabaseState
    handles_start_date = True
    source_identities = ()  # reported once the server has been reached

    def __init__(self, tap: Any, name: str, relation: BaseRelation[Any] | None, entry: dict[str, Any]) -> None:
        schema = schema_of(relation.columns) if relation else entry.get("schema")
        super().__init__(tap, {"type": "object", "properties": {}} | (schema or {}), name)
        self.relation, self._entry, self._warnings = relation, entry, set[str]()
        self.options = _resolve_options(name, tap.settings, entry)
        self.where = tap.settings.where(name)
        self.match_case(self.schema["properties"])
        self.primary_keys = self.key_of(relation)
        if self.options.resync_every and self.options.replication_method != "FULL_TABLE":
            self.resync_every = parse_duration(self.options.resync_every)

    def match_case(self, columns: Collection[str]) -> None:
        """Spell the keys in the settings as the database does, since people write SQL names in any case."""

        def spelled(name: str) -> str:
            alike = [column for column in columns if column.lower() == name.lower()]
            return alike[0] if len(alike) == 1 else name

        keys, key = self.options.primary_keys, self.options.replication_key
        self.replication_key = key and spelled(key)
        keys = keys and list(map(spelled, keys))
        self.options = replace(self.options, primary_keys=keys, replication_key=self.replication_key)

    def apply_catalog(self, catalog: Any) -> None:
        """The SDK overwrites the keys with the catalog's, though the settings come first."""
        keys = self.primary_keys, self.replication_key
        super().apply_catalog(catalog)
        self.primary_keys, self.replication_key = keys

    def check_catalog_edits(self) -> None:
        """Warn of each edit that the settings, or the replication method, overrule."""
        edits = self.catalog_edits
        stated = {
            "replication-method": (edits.replication_method, self.options.replication_method),
            "replication-key": (edits.replication_key, self.options.replication_key),
            "key-properties": (edits.key_properties, list(self.primary_keys)),
        }
        for name, (chosen, used) in stated.items():
            if chosen not in (None, used):
                reason = f"its settings say {used}" if used else f"it is {self.options.replication_method}"
                self.warn(f"the {name} in its metadata has no effect, since {reason}.")

    @property
    def source(self) -> str:
        schema = self.relation.schema if self.relation else stream_metadata(self._entry).get("schema-name")
        schema = schema or self.name.partition("-")[0]
        return self.name if self.options.query else f"{schema}.{self.name.removeprefix(schema + '-')}"

    def key_of(self, relation: BaseRelation[Any] | None) -> Sequence[str]:
        """An older catalog does not record its edits. There, a key that differs from the database's is the user's."""
        if self.options.primary_keys is not None:
            return self.options.primary_keys
        if self.catalog_edits.key_properties is not None:
            return self.catalog_edits.key_properties
        discovered, columns = (relation.key, {one.name for one in relation.columns}) if relation else ((), set())
        names = ("key-properties", "view-key-properties", "table-key-properties")
        for stated in filter(None, [*map(stream_metadata(self._entry).get, names), self._entry.get("key_properties")]):
            key = [stated] if isinstance(stated, str) else list(stated)
            # An older catalog may name a key that has been renamed since.
            if not discovered or (key != list(discovered) and columns.issuperset(key)):
                return key
        return discovered

    def inform(self, message: str) -> None:
        self.logger.info("Stream %r: %s", self.name, message)

    def warn(self, message: str) -> None:
        """Log each warning once, since a stream is planned twice."""
        if message not in self._warnings:
            self._warnings.add(message)
            self.logger.warning("Stream %r: %s", self.name, message)


def schema_of(columns: Sequence[Column]) -> JsonSchema:
    return {"type": "object", "properties": {column.name: dict(column.type.schema) for column in columns}}


def _resolve_options(stream: str, settings: DatabaseSettings, entry: dict[str, Any]) -> StreamSettings:
    """The settings come before the catalog's metadata, and that before its entry."""
    own, metadata = settings.streams.get(stream, StreamSettings()), stream_metadata(entry)
    key = own.replication_key or metadata.get("replication-key") or entry.get("replication_key")
    method = (
        own.replication_method
        or ("INCREMENTAL" if own.replication_key else None)
        or metadata.get("replication-method")
        or entry.get("replication_method")
        or metadata.get("forced-replication-method")
        or ("INCREMENTAL" if key else settings.default_replication_method)
    )
    if method not in get_args(Method):
        raise ConnectorError(
            f"its replication-method must be one of {get_args(Method)}.", stream=stream, kind=ErrorKind.CONFIGURATION
        )
    key, cap = key if method == "INCREMENTAL" else None, own.max_record_count or settings.max_record_count
    return replace(own, replication_method=method, replication_key=key, max_record_count=cap)


def stream_metadata(entry: dict[str, Any]) -> dict[str, Any]:
    return next((item["metadata"] for item in entry.get("metadata", ()) if not item["breadcrumb"]), {})
