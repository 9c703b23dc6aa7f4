"""The target's settings. A run that cannot start because of them is still audited."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lakehouse_kit import ConnectorError, describe
from lakehouse_kit.config.settings import parse_settings
from target_lakehouse_delta.settings import TargetSettings
from target_lakehouse_delta.sink.context import Context

_LOCATING = ("uri", "storage_options", "default_target_schema")


def settings_for_run(config: Mapping[str, Any]) -> TargetSettings:
    try:
        return parse_settings(TargetSettings, config)
    except ConnectorError as error:
        with suppress(Exception):  # the lakehouse cannot be reached, so the error is all that there is
            settings = parse_settings(TargetSettings, {name: config[name] for name in _LOCATING if name in config})
            if config.get("uri") or Path(settings.uri).is_dir():  # else `uri` itself may be what is mistyped
                context = Context(settings, list)
                context.auditor.finalize([context.blank_row.ended(describe(error))])
        raise
