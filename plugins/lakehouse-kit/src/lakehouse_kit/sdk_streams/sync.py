"""Runs the SDK's own record loop, and turns the Singer messages that it writes into the kit's rows and checkpoints."""

import threading
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any

from msgspec.structs import replace
from singer_sdk import Stream
from singer_sdk.exceptions import AbortedSyncExceptionBase, InvalidStreamSortException
from singer_sdk.helpers.conform import TypeConformanceLevel
from singer_sdk.singerlib import ActivateVersionMessage, Message, RecordMessage, SchemaMessage, StateMessage
from singer_sdk.singerlib.encoding.base import GenericSingerWriter

from lakehouse_kit.config.credentials import credentials_in
from lakehouse_kit.errors import ConnectorError, in_stream
from lakehouse_kit.protocol.messages import Record
from lakehouse_kit.protocol.receipts import Mode, Proof
from lakehouse_kit.sdk_streams import bookmarks
from lakehouse_kit.sdk_streams.records import Conformer, copied, with_overrides
from lakehouse_kit.sdk_streams.stream import SdkStream
from lakehouse_kit.secrets import add_secret
from lakehouse_kit.state import InputState, OutputState
from lakehouse_kit.stream import BLOCK_ROWS, LakehouseStream
from lakehouse_kit.stream_messages import Report, Rows, State
from lakehouse_kit.sync import DiscoveryErrors, GroupSync

_PARTITIONS_PER_STATE = 10


def starting_state(given: InputState, streams: Sequence[SdkStream]) -> InputState:
    """Leave out the bookmark of each parent of a newly selected child, which would otherwise lack its older rows."""
    # A tap's own `load_state` may have changed the entries, and the SDK's leaves out the empty ones.
    entries = {name: {} for name in given.streams} | copied(streams[0].tap_state.get("bookmarks", {}))
    stale = [one.name for one in streams if bookmarks.skips_children(entries, one.name, one.selected_descendants)]
    return replace(given, streams={name: entry for name, entry in entries.items() if name not in stale})


class SdkSync(GenericSingerWriter[str, Message]):
    """The tap's message writer. It hands each record to its stream's group, since a stream may write another's."""

    def __init__(self) -> None:
        self._groups: dict[str, _SdkGroupSync] = {}
        self._log_streams: list[LakehouseStream] = []
        self._lock = threading.RLock()  # some taps sync their children on threads

    def group(self, root: LakehouseStream, selected: Sequence[LakehouseStream], state: OutputState) -> GroupSync:
        if not isinstance(root, SdkStream):
            return GroupSync(root, selected, state)
        group = _SdkGroupSync(root, selected, state, self._log_streams)
        self._log_streams += [one for one in selected if one.replication_method == "LOG_BASED"]
        self._groups |= {stream.name: group for stream in group.members}
        return group

    def write_message(self, message: Message) -> None:
        with self._lock:
            if isinstance(message, RecordMessage) and message.stream in self._groups:
                self._groups[message.stream].add(message.stream, message.record)
            elif isinstance(message, StateMessage):
                for group in set(self._groups.values()):
                    group.offer_checkpoint()
            elif not isinstance(message, SchemaMessage | ActivateVersionMessage):  # the kit writes these itself
                raise ConnectorError(
                    f"the tap wrote a {message.type.value} message that belongs to no selected stream's records.",
                    "Yield the rows from get_records of the stream that they belong to.",
                )

    def write_state(self, state: dict[str, Any]) -> None:
        """In place of the SDK's state writer, which copies the whole state after each parent's children."""
        self.write_message(StateMessage(state))

    def serialize_message(self, message: Message) -> str:
        raise NotImplementedError("the kit writes the messages")


class _Buffer:
    """The records that one stream has written since its last block."""

    def __init__(self, stream: SdkStream) -> None:
        self.stream = stream
        self.records: list[Record] = []
        self.dropped = set[str]()
        schema = with_overrides(stream.schema, {"properties": stream.catalog_edits.schema.valid})
        self.conformer = Conformer(schema, stream.sdk_stream.TYPE_CONFORMANCE_LEVEL, self.dropped)
        stream.sdk_stream.TYPE_CONFORMANCE_LEVEL = TypeConformanceLevel.NONE
        #: In a sorted stream, the last replication key that was a time before the run.
        self.latest: object = None


class _SdkGroupSync(GroupSync):
    """Syncs an SDK stream and its descendants."""

    def __init__(
        self,
        root: SdkStream,
        selected: Sequence[LakehouseStream],
        state: OutputState,
        log_streams: Sequence[LakehouseStream],
    ) -> None:
        """`log_streams` are all of the run's LOG_BASED streams. One of them may read the change log for the others."""
        super().__init__(root, selected, state)
        self._log_streams = log_streams
        self._started = datetime.now(UTC)
        self._buffers = {one.name: _Buffer(one) for one in self.members if isinstance(one, SdkStream)}
        self._is_reading = False  # also once another stream has written records for this group
        self._has_ended = False
        self._cut_short = set[LakehouseStream]()
        self._offers = 0
        self._error: Exception | None = None
        for buffer in self._buffers.values():
            self._prepare(buffer.stream)

    def _prepare(self, stream: SdkStream) -> None:
        sdk_stream, given = stream.sdk_stream, self._context.state.streams.get(stream.name, {})
        sdk_stream.stream_state.clear()
        sdk_stream.stream_state.update(stream.resumable(given))
        self._handle(State(stream, given))
        self._handle(Report(stream, resumes=stream.follows_a_position))
        if stream.mode is Mode.SNAPSHOT and stream.is_capped:
            self._handle(Report(stream, partial=True))
        sdk_stream.sync = partial(self._watched, stream, sdk_stream.sync)  # type: ignore[method-assign, misc]
        if self._context.limit is not None:
            sdk_stream.ABORT_AT_RECORD_COUNT = self._context.limit

    def _watched(self, stream: SdkStream, sync: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """The SDK passes over a child that aborts, and some parents catch a child's errors. It is then not whole."""
        try:
            sync(*args, **kwargs)
        except Exception as error:
            is_abort = isinstance(error, AbortedSyncExceptionBase)
            if is_abort and (stream.mode is Mode.CHANGES or stream.is_capped):
                self._handle(Report(stream, partial=True))
            else:
                self._cut_short.add(stream)
            for secret in credentials_in(str(error)):  # such as a token that the tap has fetched
                add_secret(secret)
            raise

    def run(self, discovery_errors: DiscoveryErrors) -> None:
        super().run(discovery_errors)
        self._has_ended = True

    def add(self, name: str, record: Record) -> None:
        buffer, self._is_reading = self._buffers[name], True
        try:
            if buffer.stream.is_active and not self.members[buffer.stream].is_open:
                raise ConnectorError("a record came after its sync had ended.", "Check the tap.", stream=name)
            buffer.records.append(buffer.conformer.conform(record))
            if len(buffer.records) >= BLOCK_ROWS:
                self._flush(buffer)
        except Exception as error:
            self._error = error
            raise

    def offer_checkpoint(self) -> None:
        """Checkpoint at the SDK's STATE. With many partitions, skip most, or the cost would grow with their square."""
        if not self._is_reading or self._has_ended or self._error:
            return
        streams = [buffer.stream for buffer in self._buffers.values()]
        for child in (one for one in streams if one.sdk_parents and one.replication_method == "FULL_TABLE"):
            # The SDK adds a partition for each parent row, and searches them all. The last may be in use.
            partitions = child.sdk_stream.stream_state.get("partitions", [])
            partitions[:-1] = [one for one in partitions[:-1] if len(one) > 1]
        if not (changing := [one for one in streams if one.mode is Mode.CHANGES]):
            return
        self._offers += 1
        size = sum(len(one.sdk_stream.stream_state.get("partitions", ())) for one in changing)
        if self._offers * _PARTITIONS_PER_STATE < size:
            return
        self._offers = 0
        try:
            self._save(changing)
            self._checkpoint()
        except Exception as error:
            self._error = error
            raise

    def _read(self) -> None:
        streams = [buffer.stream for buffer in self._buffers.values()]
        for failed in (one for one in self._log_streams if not one.is_active and self._root in self._log_streams):
            raise ConnectorError(
                f"it was not read, since that could move the change log past rows that {failed.name!r} has not loaded.",
                "Correct that stream's error, and run again.",
            )
        self._is_reading, other_state = True, self._other_state()
        try:
            for stream in (one.sdk_stream for one in streams if not one.sdk_parents):
                if stream.selected or stream.has_selected_descendents:
                    self._sync(stream)
        except InvalidStreamSortException as error:
            # The checkpoints so far have moved the bookmark past rows that had not come yet.
            for one in streams:
                self._handle(State(one, self._context.state.streams.get(one.name, {})))
            self._checkpoint()
            raise ConnectorError(
                "it or a child sets is_sorted, but a row's replication key is lower than that of the row before it.",
                "Have the source sort by that key, or unset is_sorted.",
            ) from error
        if self._error:  # the tap has caught it, and gone on without those rows
            raise in_stream(self._error, None)
        if self._other_state() != other_state:
            raise ConnectorError(
                "it keeps state outside the streams' bookmarks, so nothing tells whether it has sent all of its rows.",
                "Have the tap keep it in the stream's stream_state.",
            )
        for stream in streams:
            if stream.mode is Mode.SNAPSHOT and stream.lacks_rows_of(self._cut_short):
                note = "The tap passed over an error, so rows may be missing, and no row was deleted."
                stream.logger.warning("Stream %r: %s", stream.name, note)
                self._handle(Report(stream, note=note, proof=Proof.NONE))
                self.members[stream].mode = Mode.CHANGES
        self._save(streams)
        self._checkpoint(closing=list(self.members.values()), is_last=True)
        for buffer in (one for one in self._buffers.values() if one.dropped):
            names = sorted(buffer.dropped)
            buffer.stream.logger.warning("Stream %r: left out %s, which its schema lacks.", buffer.stream.name, names)

    def _sync(self, stream: Stream) -> None:
        try:
            stream.sync()
        except AbortedSyncExceptionBase:
            if stream.ABORT_AT_RECORD_COUNT is None:
                raise
        stream.finalize_state_progress_markers()

    def _other_state(self) -> object:
        state, names = self._root.tap_state, ("bookmarks", "currently_syncing", *self._root.tap.streams)
        items = (*state.items(), *state.get("bookmarks", {}).items())
        return copied({name: value for name, value in items if value and name not in names})

    def _save(self, streams: Sequence[SdkStream]) -> None:
        """Send every buffered record, and then these streams' state."""
        for buffer in self._buffers.values():
            self._flush(buffer)
        for stream in streams:
            entry: bookmarks.Entry | None = stream.resumable(stream.sdk_stream.stream_state)
            if entry and stream.sdk_stream.is_sorted:
                entry = bookmarks.without_future(entry, datetime.now(UTC), self._buffers[stream.name].latest)
            if entry and stream.sdk_stream.child_streams:
                entry[bookmarks.CHILDREN_KEY] = stream.selected_descendants
            if entry is not None:
                self._handle(State(stream, entry))

    def _flush(self, buffer: _Buffer) -> None:
        stream, records, buffer.records = buffer.stream, buffer.records, []
        if stream.sdk_stream.is_sorted and (key := stream.replication_key):
            values = (record.get(key) for record in reversed(records))
            past = (one for one in values if one is not None and not bookmarks.is_after(one, self._started))
            buffer.latest = next(past, buffer.latest)
        with self._context.interrupts.held():
            self._handle(Rows(stream, records))
