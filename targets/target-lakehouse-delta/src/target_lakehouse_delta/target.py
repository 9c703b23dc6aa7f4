"""The Singer target."""

import sys
from collections.abc import Mapping
from typing import IO, Any, ClassVar

import click
from singer_sdk import Target
from singer_sdk.helpers.capabilities import CapabilitiesEnum, PluginCapabilities, TargetCapabilities

from lakehouse_kit.runtime.plugin import Plugin
from target_lakehouse_delta.run import Run
from target_lakehouse_delta.settings import TargetSettings
from target_lakehouse_delta.singer.chunks import Chunks
from target_lakehouse_delta.startup import settings_for_run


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
        self._chunks = Chunks()
        super().__init__(**kwargs)

    @classmethod
    def read_settings(cls, config: Mapping[str, Any]) -> TargetSettings:
        return settings_for_run(config)

    @classmethod
    def start(cls, arguments: dict[str, Any], **files: IO[str] | None) -> None:
        target = cls(**arguments)
        for signum in click.get_current_context().obj or ():  # the signals that came during the imports
            target.on_signal(signum)
        target.listen(files.get("file_input"))

    def on_signal(self, signum: int) -> None:
        self._chunks.stop(signum)

    def listen(self, file_input: IO[str] | None = None) -> None:  # type: ignore[misc]
        """Load the pipe. The SDK's own loop goes record by record, and lets messages overtake each other."""
        Run(self.settings).load(self._chunks, file_input or sys.stdin)
