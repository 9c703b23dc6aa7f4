"""The base tap: receipts around every stream, and an exit code that tells the truth."""

import copy
import os
import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stdout
from pathlib import Path
from typing import IO, Any, ClassVar, cast

import click
from msgspec.structs import replace
from singer_sdk import Stream, Tap
from singer_sdk.helpers.capabilities import CapabilitiesEnum, PluginCapabilities, TapCapabilities

from lakehouse_kit.config.settings import Settings, T, nearest
from lakehouse_kit.errors import ConnectorError, ReportedError, describe, report
from lakehouse_kit.fields.stream_maps import unused_maps
from lakehouse_kit.previous.feed import Feed
from lakehouse_kit.previous.sample import has_failed, mark_failed, refuse_failed, sample
from lakehouse_kit.previous.selection import meltano_streams, unused_exclusions
from lakehouse_kit.previous.stream import LakehouseStream
from lakehouse_kit.protocol import batch_files, messages
from lakehouse_kit.protocol.blocks import Block
from lakehouse_kit.protocol.receipts import RECEIPT_KEY, Mode, Stamp, stamp_in
from lakehouse_kit.runtime.command import check_catalog, read_json_object
from lakehouse_kit.runtime.plugin import Plugin
from lakehouse_kit.runtime.signals import Interrupted, Interrupts

_TEST = "lakehouse_kit.test"
_TEST_HELP = "Check that each stream can be read, without printing its rows. With --test=schema, print the schemas."


class LakehouseTap(Plugin[T], Tap):
    """Set `name` and `settings_class`, and return `LakehouseStream`s from `discover_streams`."""

    settings_class: type[Settings] = Settings
    capabilities: ClassVar[list[CapabilitiesEnum]] = [
        TapCapabilities.CATALOG,
        TapCapabilities.DISCOVER,
        TapCapabilities.STATE,
        PluginCapabilities.ABOUT,
        PluginCapabilities.BATCH,
        PluginCapabilities.STREAM_MAPS,
        PluginCapabilities.FLATTENING,
        PluginCapabilities.STRUCTURED_LOGGING,
    ]

    def __init__(self, **kwargs: Any) -> None:
        self.interrupts = Interrupts()
        #: The bookmarks that the run started with, by stream.
        self.incoming: dict[str, dict[str, Any]] = {}
        #: A run left the state. A bookmark that the user has written promises no earlier load.
        self.state_is_a_runs = False
        self.stamps: dict[str, Stamp | None] = {}
        self.catalog_age = 0.0
        self._groups: dict[LakehouseStream, list[Feed]] = {}
        self._has_failed = False
        super().__init__(**kwargs)

    def close(self) -> None:
        """Called when a run or a discovery is over. Override it to release what the streams share."""

    @classmethod
    def start(cls, arguments: dict[str, Any], **files: IO[str] | None) -> None:
        documents = {name: read_json_object(file.name) for name, file in files.items() if file}
        if "catalog" in documents:
            check_catalog(documents["catalog"])
        tap = cls._create(arguments, documents)
        if catalog := files.get("catalog"):
            tap.catalog_age = time.time() - Path(catalog.name).stat().st_mtime
        actions = {"all": tap.run_connection_test, "schema": tap.write_schemas}
        actions.get(click.get_current_context().meta.get(_TEST, ""), tap.sync_all)()

    @classmethod
    def _create(cls, arguments: dict[str, Any], documents: dict[str, Any]) -> "LakehouseTap[Any]":
        """Under Meltano, wrong settings fail each stream of a run, since that is what the audit log hears of."""
        try:
            return cls(**arguments, **documents)
        except ConnectorError as error:
            if not _is_under_meltano() or click.get_current_context().meta.get(_TEST) in ("all", "schema"):
                raise
            problem = f"{cls.name} could not start: {describe(error)}"
            stand_in = type(cls.__name__, (_MisconfiguredTap,), {"name": cls.name, "problem": problem})
            return cast("LakehouseTap[Any]", stand_in(config={}, **documents))

    @classmethod
    def cb_discover(cls, ctx: click.Context, param: click.Option, value: bool) -> None:
        if value:
            config = ctx.params.get("config")
            cls._create(
                {"config": config.config, "parse_env_config": config.parse_env} if config else {}, {}
            ).run_discovery()
            ctx.exit()

    @classmethod
    def cb_test(cls, ctx: click.Context, param: click.Option, value: str) -> None:
        """The SDK's would run at once, without the catalog, and print the fields that it deselects."""
        ctx.meta[_TEST] = value

    @classmethod
    def get_singer_command(cls) -> click.Command:
        command = super().get_singer_command()
        for option in command.params:
            if isinstance(option, click.Option) and "--test" in option.opts:
                option.help = _TEST_HELP
        return command

    def on_signal(self, signum: int) -> None:
        self.interrupts.receive(signum)

    @property
    def singer_state(self) -> dict[str, Any]:
        return cast("dict[str, Any]", self.state)

    def load_state(self, state: dict[str, Any]) -> None:
        bookmarks = state.get("bookmarks", {})
        if not isinstance(bookmarks, dict) or not all(isinstance(mark, dict) for mark in bookmarks.values()):
            raise ConnectorError("The state is not Singer state.", "Pass the last line that the target printed.")
        self.state_is_a_runs = any(RECEIPT_KEY in bookmark for bookmark in bookmarks.values())
        self.stamps = {stream: stamp_in(bookmark) for stream, bookmark in bookmarks.items()}
        self.incoming = {
            stream: {key: value for key, value in bookmark.items() if key != RECEIPT_KEY}
            for stream, bookmark in bookmarks.items()
        }
        self.singer_state["bookmarks"] = copy.deepcopy(self.incoming)

    def send_state(self) -> None:
        messages.write_state(self.singer_state)

    def checkpoint(self, stream: LakehouseStream, ending: Sequence[Feed] = (), *, is_last: bool = False) -> None:
        """Send one STATE for the stream's whole group."""
        if feeds := self._groups.get(stream.lineage[-1]):
            with self.interrupts.held():
                for feed in feeds:  # first all that can fail, so that no bookmark moves without the others
                    feed.extract.flush(describe=is_last and feed.stream.lands_when_empty)
                    if feed in ending:
                        feed.check_count()
                for feed in feeds:
                    feed.checkpoint(closing=feed in ending)
                self.send_state()

    @contextmanager
    def isolating(self, *children: LakehouseStream) -> Iterator[None]:
        """An error in the block fails only these streams. They stop sending, and the rest of their group goes on."""
        try:
            yield
        except messages.TargetGoneError:
            raise
        except Exception as error:
            leader = children[0].lineage[-1]
            group = self._groups[leader]
            failing = [feed for feed in group if feed.stream in children]
            self._fail(failing, report(self.logger, error, children[0].name if len(children) == 1 else leader.name))
            for feed in failing:
                group.remove(feed)
                feed.stream.outlet = None

    def run_discovery(self) -> str:
        # Meltano starts no target after a failed discovery, so there the failure waits for the run and its audit row.
        can_wait = _is_under_meltano()
        try:
            groups = _grouped(self.streams.values())
        except Exception as error:
            if not can_wait:
                raise
            self.logger.warning("%s", describe(error))
            self.replace_streams([LakehouseStream(self, name=name) for name in meltano_streams() or [self.name]])
            for stream in _ours(self.streams.values()):
                mark_failed(stream, describe(error))
            groups = {}
        for leader, group in groups.items():
            try:
                sample(leader, group)
            except Exception as error:
                if not can_wait:
                    raise ConnectorError(f"{describe(error)}", stream=leader.name) from error
                self.logger.warning("Stream %r: %s", leader.name, describe(error))
                for stream in group:
                    mark_failed(stream, describe(error))
        self.close()
        return super().run_discovery()

    # The SDK marks the next four as final, but its own record loop is what drops and changes values.

    def sync_all(self) -> None:  # type: ignore[misc]
        selected = [stream for stream in _ours(self.streams.values()) if stream.selected]
        if not selected:
            raise ConnectorError("No stream is selected.", "Select one in the catalog, or refresh the catalog.")
        self._run(selected, limit=None)

    def run_connection_test(self) -> bool:  # type: ignore[misc]
        """`--test` reads a row of each stream and discards it. People paste this output into tickets and chats."""
        self.settings = replace(self.settings, batch_config=None)
        with Path(os.devnull).open("w", encoding="utf-8") as nowhere, redirect_stdout(nowhere):
            return self.run_sync_dry_run(1)

    def run_sync_dry_run(  # type: ignore[misc]
        self, dry_run_record_limit: int | None = 1, streams: Iterable[Stream] | None = None
    ) -> bool:
        given = _ours(self.streams.values() if streams is None else streams)
        self._run([stream for stream in given if stream.selected or not self.input_catalog], dry_run_record_limit)
        return True

    def write_schemas(self) -> None:  # type: ignore[misc]
        for leader, group in _grouped(self.streams.values()).items():
            sample(leader, group)
            for stream in group:
                messages.write_schema(stream.name, stream.schema, stream.primary_keys)

    def _run(self, streams: list[LakehouseStream], limit: int | None) -> None:
        """Run each group of streams. One that fails does not stop the others."""
        for name in unused_maps(self.settings, list(self.streams)):  # a mask with a slip in it would mask nothing
            if not any(map(has_failed, streams)):
                raise ConnectorError(
                    f"stream_maps names no stream: {name!r}.", f"Did you mean {nearest(name, self.streams)!r}?"
                )
        for rule in unused_exclusions(list(self.streams)):
            self.logger.warning("select has %r, which names no stream, and so hides nothing.", rule)
        if self.settings.batch_config:
            batch_files.sweep()
        for leader, group in _grouped(streams).items():
            self._groups[leader] = [Feed(stream) for stream in group]
            for feed in self._groups[leader]:
                feed.stream.outlet = feed
                for stream in feed.stream.lineage:
                    stream.limit = limit
        self._has_failed = False
        try:
            with self.interrupts.held():
                self.send_state()
            for leader, feeds in self._groups.items():
                try:
                    self._read(leader, feeds)
                except messages.TargetGoneError:
                    raise
                except Exception as error:
                    self._fail(feeds, report(self.logger, error, leader.name))
        except Interrupted as stop:
            self._fail([feed for feeds in self._groups.values() for feed in feeds], str(stop))
            raise
        finally:
            self.close()
        if self._has_failed:
            raise ReportedError("A stream failed.")

    def _read(self, leader: LakehouseStream, feeds: list[Feed]) -> None:
        for feed in feeds:
            refuse_failed(feed.stream)
        read = 0
        with self.interrupts.polled(when=leader.follows), closing(_generator(leader.get_blocks())) as blocks:
            for block in blocks:
                leader.send(block)
                read += len(block)
                if leader.limit is not None and read >= leader.limit:
                    break
                if leader.is_sorted and leader.replication_key and leader.mode is Mode.CHANGES:
                    self.checkpoint(leader)
            self.checkpoint(leader, ending=feeds, is_last=True)

    def _fail(self, feeds: list[Feed], reason: str) -> None:
        self._has_failed = True
        with self.interrupts.held():
            for feed in feeds:
                feed.fail(reason)
            self.send_state()


class _MisconfiguredStream(LakehouseStream):
    def get_blocks(self) -> Iterator[Block]:
        raise ConnectorError(cast("_MisconfiguredTap", self.tap).problem)


class _MisconfiguredTap(LakehouseTap[Settings]):
    """Stands in for a tap whose settings cannot be read. Each of its streams fails with that problem."""

    problem: str

    def discover_streams(self) -> list[Stream]:
        names = list(self.input_catalog or ()) or meltano_streams() or [self.name]
        return [_MisconfiguredStream(self, name=name) for name in names]


def _is_under_meltano() -> bool:
    return "MELTANO_PROJECT_ROOT" in os.environ


def _generator(blocks: Iterable[Block]) -> Generator[Block, None, None]:
    """Closing it lets the stream clean up before the next one starts."""
    yield from blocks


def _grouped(streams: Iterable[Stream]) -> dict[LakehouseStream, list[LakehouseStream]]:
    """The streams by the one whose `get_blocks` sends their rows. Leaders that are in no catalog come last."""
    groups: dict[LakehouseStream, list[LakehouseStream]] = {}
    for stream in _ours(streams):
        groups.setdefault(stream.lineage[-1], []).append(stream)
    return dict(sorted(groups.items(), key=lambda group: group[0].name not in group[0].tap.streams))


def _ours(streams: Iterable[Stream]) -> list[LakehouseStream]:
    checked = []
    for stream in streams:
        if not isinstance(stream, LakehouseStream) or stream.parent_stream_type or stream.partitions:
            raise ConnectorError(
                f"Stream {stream.name!r} must be a LakehouseStream with no parent and no partitions.",
                "Loop over those inside get_blocks, or give it a leader.",
            )
        checked.append(stream)
    return checked
