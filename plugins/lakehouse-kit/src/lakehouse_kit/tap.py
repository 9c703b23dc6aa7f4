"""The base tap: receipts around every stream, and an exit code that tells the truth."""

import os
from collections.abc import Iterable
from typing import IO, Any, ClassVar, cast

from singer_sdk import Stream, Tap
from singer_sdk.helpers.capabilities import CapabilitiesEnum, PluginCapabilities, TapCapabilities

from lakehouse_kit import writer
from lakehouse_kit.command import read_json_object
from lakehouse_kit.errors import ConnectorError, ReportedError, describe, report
from lakehouse_kit.extract import Extract
from lakehouse_kit.maps import unused_maps
from lakehouse_kit.receipts import RECEIPT_KEY, Status
from lakehouse_kit.sdk import Plugin
from lakehouse_kit.settings import S, nearest
from lakehouse_kit.signals import Interrupted, Interrupts
from lakehouse_kit.stream import LakehouseStream


class LakehouseTap(Plugin[S], Tap):
    """Set `name` and `settings_class`, and return `LakehouseStream`s from `discover_streams`."""

    capabilities: ClassVar[list[CapabilitiesEnum]] = [
        TapCapabilities.CATALOG,
        TapCapabilities.DISCOVER,
        TapCapabilities.STATE,
        PluginCapabilities.ABOUT,
        PluginCapabilities.STREAM_MAPS,
        PluginCapabilities.FLATTENING,
    ]

    def __init__(self, **kwargs: Any) -> None:
        self.interrupts = Interrupts()
        super().__init__(**kwargs)

    @classmethod
    def start(cls, arguments: dict[str, Any], **files: IO[str] | None) -> None:
        documents = {name: read_json_object(file.name) for name, file in files.items() if file}
        cls(**arguments, **documents).sync_all()

    def on_signal(self, signum: int) -> None:
        self.interrupts.receive(signum)

    @property
    def singer_state(self) -> dict[str, Any]:
        return cast("dict[str, Any]", self.state)

    def load_state(self, state: dict[str, Any]) -> None:
        bookmarks = state.get("bookmarks", {})
        if not isinstance(bookmarks, dict) or not all(isinstance(mark, dict) for mark in bookmarks.values()):
            raise ConnectorError("The state is not Singer state. Pass the last line that the target printed.")
        self.singer_state["bookmarks"] = {
            stream: {key: value for key, value in bookmark.items() if key != RECEIPT_KEY}
            for stream, bookmark in bookmarks.items()
        }

    def send_state(self) -> None:
        writer.write_state(self.singer_state)

    def run_discovery(self) -> str:
        for stream in _ours(self.streams.values()):
            try:
                if stream.infers_schema:
                    stream.sample()
            except Exception as error:
                reason = describe(error)
                # Meltano starts no target after a failed discovery, so the run would leave no audit row.
                if "MELTANO_PROJECT_ROOT" not in os.environ:
                    raise ConnectorError(f"Stream {stream.name!r}: {reason}") from error
                self.logger.warning("Stream %r: %s", stream.name, reason)
                stream.mark_unsampled(reason)
        return super().run_discovery()

    # The SDK marks the next three as final, but its own record loop is what drops and changes values.

    def sync_all(self) -> None:  # type: ignore[misc]
        selected = [stream for stream in _ours(self.streams.values()) if stream.selected]
        if not selected:
            raise ConnectorError("No stream is selected. Select one in the catalog, or refresh the catalog.")
        self._run(selected, limit=None)

    def run_sync_dry_run(  # type: ignore[misc]
        self, dry_run_record_limit: int | None = 1, streams: Iterable[Stream] | None = None
    ) -> bool:
        self._run(_ours(self.streams.values() if streams is None else streams), dry_run_record_limit)
        return True

    def write_schemas(self) -> None:  # type: ignore[misc]
        for stream in _ours(self.streams.values()):
            if stream.infers_schema:
                stream.sample()
            writer.write_schema(stream.name, stream.schema, stream.primary_keys)

    def _run(self, streams: list[LakehouseStream], limit: int | None) -> None:
        """Run each stream. One that fails does not stop the others."""
        for name in unused_maps(self.settings, list(self.streams)):  # a mask with a slip in it would mask nothing
            raise ConnectorError(
                f"stream_maps names no stream: {name!r}. Did you mean {nearest(name, self.streams)!r}?"
            )
        extracts = [stream.open() for stream in streams]
        failed = False
        try:
            with self.interrupts.held():
                self.send_state()
            for stream, extract in zip(streams, extracts, strict=True):
                try:
                    stream.run(extract, limit)
                except writer.TargetGoneError:
                    raise
                except Exception as error:
                    failed = True
                    self._fail([extract], report(self.logger, error, stream.name))
        except Interrupted as stop:
            self._fail(extracts, str(stop))
            raise
        if failed:
            raise ReportedError("A stream failed.")

    def _fail(self, extracts: list[Extract], reason: str) -> None:
        with self.interrupts.held():
            for extract in extracts:
                if extract.is_open:
                    extract.note(Status.FAILED, error=reason)
            self.send_state()


def _ours(streams: Iterable[Stream]) -> list[LakehouseStream]:
    checked = []
    for stream in streams:
        if not isinstance(stream, LakehouseStream) or stream.parent_stream_type or stream.partitions:
            raise ConnectorError(
                f"Stream {stream.name!r} must be a LakehouseStream with no parent and no partitions. "
                "Loop over those inside get_blocks."
            )
        checked.append(stream)
    return checked
