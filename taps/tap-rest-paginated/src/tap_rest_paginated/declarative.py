"""Builds a new tap from a YAML file of default settings."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from lakehouse_kit import ConnectorError, JsonSchema, Settings

if TYPE_CHECKING:
    from tap_rest_paginated.tap import TapRestPaginated

#: What the users of any API may need to set, besides the kit's settings.
_CONNECTION_SETTINGS = ("base_url", "timeout_seconds", "max_retries", "ca_bundle", "proxy_url")


def declarative_tap(name: str, path: str | Path) -> type["TapRestPaginated"]:
    """Return a tap class whose default settings are in a YAML file. Its `cli` is the command."""
    import yaml

    # The settings load the plugins, which import this package, so they cannot be imported with it.
    from tap_rest_paginated.settings import TapSettings
    from tap_rest_paginated.tap import TapRestPaginated

    try:
        defaults = msgspec.to_builtins(yaml.safe_load(Path(path).read_bytes()))
    except (OSError, yaml.YAMLError) as error:
        raise ConnectorError(f"Cannot read the stream file: {' '.join(str(error).split())}.", "Correct it.") from None
    if not isinstance(defaults, dict):
        raise ConnectorError(f"{path} must hold settings by name, such as base_url and streams.", "Correct the file.")

    class Declared(TapSettings, frozen=True, kw_only=True):
        @classmethod
        def prepare(cls, config: dict[str, Any]) -> dict[str, Any]:
            return dict(_merge(TapSettings.prepare(defaults), TapSettings.prepare(config)))

    class DeclaredTap(TapRestPaginated):
        settings_class = Declared

        @classmethod
        def print_about(cls, output_format: str | None = None) -> None:
            # Only here, since the SDK also reads the schema to find the settings in the environment.
            cls.config_jsonschema = _own_settings(cls.config_jsonschema, defaults)
            super().print_about(output_format)

    DeclaredTap.name = name
    DeclaredTap.__doc__ = f"Reads every page of {defaults.get('base_url', 'a JSON API')}, or fails."
    return DeclaredTap


def _own_settings(schema: JsonSchema, defaults: dict[str, Any]) -> JsonSchema:
    """The settings that the tap lists: what its users supply, and what the file gives a plain default for."""
    generic, plain = schema["properties"], _plain_values(defaults)
    required = [name for name in schema["required"] if name not in defaults]
    listed = {*required, *plain, *_CONNECTION_SETTINGS, *Settings.__struct_fields__}
    own = {name: _with_default(one, plain.get(name)) for name, one in generic.items() if name in listed}
    auth = defaults.get("auth") or {}
    for variant in generic["auth"]["anyOf"]:
        if auth.get("type") in variant["properties"]["type"]["enum"]:
            # The file describes the API's side of the sign-in, and the user brings the credentials.
            fields = {name: one for name, one in variant["properties"].items() if name not in auth or one.get("secret")}
            own = {"auth": {"type": "object", "properties": fields}} | own
    return schema | {"properties": own, "required": required}


def _plain_values(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if not isinstance(value, dict | list)}


def _with_default(setting: JsonSchema, default: object) -> JsonSchema:
    """A URL's query may hold a key."""
    if default is None or setting.get("secret"):
        return setting
    return setting | {"default": default.partition("?")[0] if isinstance(default, str) else default}


def _merge(default: Any, given: Any) -> Any:
    """Meltano sends null for what is not set. Another `type` of auth inherits nothing from the file's."""
    if not (isinstance(default, dict) and isinstance(given, dict)):
        return default if given is None else given
    if given.get("type") not in (None, default.get("type")):
        return given
    return default | {name: _merge(default.get(name), value) for name, value in given.items()}
