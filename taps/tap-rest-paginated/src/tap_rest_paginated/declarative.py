"""Builds a new tap from a YAML file of default settings."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from lakehouse_kit import ConnectorError

if TYPE_CHECKING:
    from tap_rest_paginated.tap import TapRestPaginated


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

    tap: Any = type("DeclaredTap", (TapRestPaginated,), {"name": name, "settings_class": Declared})
    tap.__doc__ = f"Reads every page of {defaults.get('base_url', 'a JSON API')}, or fails."
    schema = tap.config_jsonschema
    schema["required"] = [setting for setting in schema["required"] if setting not in defaults]
    return tap  # type: ignore[no-any-return]


def _merge(default: Any, given: Any) -> Any:
    """Meltano sends null for what is not set. Another `type` of auth inherits nothing from the file's."""
    if not (isinstance(default, dict) and isinstance(given, dict)):
        return default if given is None else given
    if given.get("type") not in (None, default.get("type")):
        return given
    return default | {name: _merge(default.get(name), value) for name, value in given.items()}
