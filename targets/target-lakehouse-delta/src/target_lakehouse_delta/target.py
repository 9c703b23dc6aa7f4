"""The singer-sdk plugin: the command line, the settings and the signal handler."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, ClassVar

import click
from singer_sdk import Target
from singer_sdk.helpers.capabilities import CapabilitiesEnum, PluginCapabilities, TargetCapabilities

from lakehouse_kit import ConnectorError, ErrorKind, classified_as, describe
from lakehouse_kit.cloud.key_vault import resolve_secret
from lakehouse_kit.config.settings import parse_settings
from lakehouse_kit.runtime.plugin import Plugin
from target_lakehouse_delta.run import run
from target_lakehouse_delta.settings import TargetSettings
from target_lakehouse_delta.singer.chunks import ChunkReader
from target_lakehouse_delta.sink.context import RunContext

_LOCATION_SETTINGS = ("uri", "storage_options", "default_target_schema")


@classified_as(ErrorKind.CONFIGURATION)
def _checked_settings(config: Mapping[str, Any]) -> TargetSettings:
    settings = parse_settings(TargetSettings, config, resolve_secret)
    if any(stream.checks and stream.checks.rows for stream in settings.streams.values()):
        from target_lakehouse_delta.checks.checker import check_settings  # most runs have none

        check_settings(settings.streams)
    return settings


class TargetLakehouseDelta(Plugin[TargetSettings], Target):
    """Lands Singer streams in Delta tables: whole and audited, or not at all."""

    name = "target-lakehouse-delta"
    settings_class = TargetSettings
    capabilities: ClassVar[list[CapabilitiesEnum]] = [
        PluginCapabilities.ABOUT,
        PluginCapabilities.ACTIVATE_VERSION,
        PluginCapabilities.BATCH,
        PluginCapabilities.FLATTENING,
        PluginCapabilities.STREAM_MAPS,
        PluginCapabilities.STRUCTURED_LOGGING,
        TargetCapabilities.HARD_DELETE,
        TargetCapabilities.SOFT_DELETE,
        TargetCapabilities.TARGET_SCHEMA,
        TargetCapabilities.VALIDATE_RECORDS,
    ]

    def __init__(self, **kwargs: Any) -> None:
        self._chunks = ChunkReader()
        super().__init__(**kwargs)

    @classmethod
    def read_settings(cls, config: Mapping[str, Any]) -> TargetSettings:
        """A run that cannot start because of its settings is still audited."""
        try:
            return _checked_settings(config)
        except ConnectorError as error:
            with suppress(Exception):  # the lakehouse cannot be reached, so the error is all that there is
                location = {name: config[name] for name in _LOCATION_SETTINGS if name in config}
                settings = parse_settings(TargetSettings, location, resolve_secret)
                if config.get("uri") or Path(settings.uri).is_dir():  # else the typo may be in `uri` itself
                    context = RunContext(settings)
                    context.auditor.finalize([context.blank_row.ended(describe(error), kind=error.kind)])
            raise

    @classmethod
    def start(cls, arguments: dict[str, Any], **files: IO[str] | None) -> None:
        target = cls(**arguments)
        for signum in click.get_current_context().obj or ():  # the signals that came during the imports
            target.on_signal(signum)
        target.listen(files.get("file_input"))

    def on_signal(self, signum: int) -> None:
        self._chunks.stop(signum)

    def listen(self, file_input: IO[str] | None = None) -> None:  # type: ignore[misc]
        """The SDK's own loop goes record by record, and lets messages overtake each other."""
        self._chunks.start(file_input or sys.stdin)  # first, so that the tap need not wait while the store opens
        run(RunContext(self.settings), self._chunks)
