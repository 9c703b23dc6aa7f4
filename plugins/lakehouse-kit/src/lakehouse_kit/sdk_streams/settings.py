"""Checks the config of a tap that declares it as singer-sdk does, in `config_jsonschema`."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from singer_sdk.plugin_base import JSONSchemaValidator

from lakehouse_kit.config.credentials import credential_spans, texts
from lakehouse_kit.config.settings import JsonSchema, Settings, is_unset, nearest, parse_settings, settings_schema
from lakehouse_kit.errors import ConnectorError, excerpt
from lakehouse_kit.secrets import add_secret

# The SDK's streams read `start_date` themselves, and a tap may give it any type.
_KIT_SETTINGS = set(Settings.__struct_fields__) - {"start_date"}


def with_kit_settings(declared: JsonSchema) -> JsonSchema:
    """The schema that `--about` prints: the tap's own settings, and then the kit's."""
    kit = {name: one for name, one in settings_schema(Settings)["properties"].items() if name in _KIT_SETTINGS}
    own = {name: one for name, one in declared.get("properties", {}).items() if name not in kit}
    return declared | {"properties": own | kit}


def kit_settings(config: Mapping[str, Any]) -> Settings:
    given = {name: config[name] for name in config.keys() & _KIT_SETTINGS}
    with suppress(ConnectorError):  # if it is a time, it also serves the tap's LakehouseStreams
        return parse_settings(Settings, given | {"start_date": config.get("start_date")})
    return parse_settings(Settings, given)


def refuse_undeclared(config: Mapping[str, Any]) -> None:
    """singer-sdk lets a tap that declares no settings take any. The kit could not tell them from a mistyped mask."""
    known = Settings.__struct_fields__
    for name in (name for name, value in config.items() if name not in known and not is_unset(value)):
        remedy = f"Did you mean {nearest(name, known)!r}? If it is the tap's own, declare it in config_jsonschema."
        raise ConnectorError(f"Unknown setting {name!r}.", remedy)


def check_config(config: dict[str, Any], declared: JsonSchema, *, raise_errors: bool) -> None:
    """Fill the schema's defaults into `config`, register its secrets for redaction, and refuse a wrong value."""
    for secret in _secrets(config, declared):
        add_secret(secret)
    properties = declared.get("properties", {}) | {name: {} for name in _KIT_SETTINGS}  # the kit checks its own
    errors = list(JSONSchemaValidator(declared | {"properties": properties}).iter_errors(config))
    if errors and raise_errors:
        raise ConnectorError(_problem(errors[0]), "Correct the config; --about lists every setting.")


def _problem(error: Any) -> str:
    """The validator's own message quotes the value, which may be a secret, unless it is about names."""
    subject = f"Setting '{'.'.join(map(str, error.absolute_path))}'" if error.absolute_path else "Settings"
    if error.validator in ("required", "dependentRequired", "additionalProperties"):
        return f"{subject}: {error.message}."
    return f"{subject} breaks the rule {error.validator}: {excerpt(str(error.validator_value))}."


def _secrets(config: dict[str, Any], schema: JsonSchema) -> Iterator[str]:
    """Many taps leave a secret unmarked, so a name such as `api_key` counts too, and so does a password in a URL."""
    for setting, text in texts(config):
        yield from (text[start:end] for start, end in credential_spans(setting, text))
    yield from _marked(config, schema)


def _marked(value: Any, schema: Any) -> Iterator[str]:
    if not isinstance(schema, dict):
        return
    if schema.get("secret") or schema.get("writeOnly"):
        yield from (text for _, text in texts(value))
    for option in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())):
        yield from _marked(value, option)
    for item in value if isinstance(value, list) else ():
        yield from _marked(item, schema.get("items"))
    for name, item in value.items() if isinstance(value, dict) else ():
        yield from _marked(item, schema.get("properties", {}).get(name, schema.get("additionalProperties")))
