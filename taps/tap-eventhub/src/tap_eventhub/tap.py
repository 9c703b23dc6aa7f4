"""The tap and its two streams: the rows of the events, and the events that could not be decoded."""

import time
from collections.abc import Iterator
from functools import cached_property
from itertools import chain

from lakehouse_kit import (
    Block,
    Checkpoint,
    ConnectorError,
    ErrorKind,
    JsonSchema,
    LakehouseTap,
    LogPositions,
    LogStream,
    Message,
    Record,
    Report,
    Rows,
    State,
    excerpt,
)
from tap_eventhub import rows
from tap_eventhub.bodies.formats import UndecodableError
from tap_eventhub.events import Event, EventBatch, json_safe
from tap_eventhub.hub.positions import HubState, Positions
from tap_eventhub.hub.receiver import Receiver
from tap_eventhub.settings import TapSettings

_CHECKPOINT_SECONDS = 0.5
# The SCHEMA goes out at the first checkpoint. Unless the tap follows, that waits until it has reached one of these.
_SAMPLE_SECONDS, _SAMPLE_EVENTS = 2, 4000
_BLOCK_ROWS = 2000
_BLOCK_BYTES = 4 << 20
_MAX_WARNINGS = 10


class HubStream(LogStream):
    """What both streams share: their source, and the columns that hold an event's position."""

    partition_column, sequence_column = rows.PARTITION, rows.SEQUENCE
    kept_columns = (rows.PARTITION, rows.SEQUENCE, rows.ROW, rows.ENQUEUED)
    handles_start_date = True

    def __init__(self, tap: LakehouseTap[TapSettings], name: str, schema: JsonSchema | None = None) -> None:
        super().__init__(tap, schema, name)
        self._address = tap.settings.address
        self.primary_keys = (rows.PARTITION, rows.SEQUENCE, rows.ROW)
        self.origin = self._address.host.partition(":")[0].lower()

    @property
    def source(self) -> str:
        return self._address.hub.lower()

    @property
    def source_identities(self) -> list[object]:
        return [self._address.identity]


class UndecodableStream(HubStream):
    """The dead-letter stream, `<stream>_undecodable`."""

    parent: HubStream
    lands_when_empty = False

    def __init__(self, tap: LakehouseTap[TapSettings], parent: HubStream) -> None:
        super().__init__(tap, f"{parent.name}_undecodable", {"type": "object", "properties": rows.UNDECODABLE_COLUMNS})
        self.parent = parent
        self._count = 0

    def row_for(self, partition: str, event: Event, reason: str) -> Record:
        problem = f"event {event.sequence:,} of partition {partition} cannot be decoded: {reason}"
        if not self.is_active:
            raise ConnectorError(
                problem,
                f"Select the stream {self.name!r}, so that the event is kept there.",
                kind=ErrorKind.DATA_REJECTED,
            )
        self._count += 1
        if self._count <= _MAX_WARNINGS:
            self.logger.warning("Stream %r: %s", self.name, problem)
        body = None if self._withholds_body else json_safe(event.body)
        return rows.envelope_of(partition, event, 0) | {"reason": reason, "body": body}

    @cached_property
    def _withholds_body(self) -> bool:
        is_asked_for = any("body" in rule for rule in self.fields.map_rules)
        if is_asked_for or not self.parent.fields.may_hide_fields(other_than=self.parent.field_schemas):
            return False
        warning = "Stream %r: its body is left out, as it may hold hidden fields. To keep it, map body: body."
        self.logger.warning(warning, self.name)
        return True


class EventStream(HubStream):
    """Receives the events, decodes them, and checkpoints about twice a second."""

    state_class = HubState
    saved_state: HubState

    def __init__(self, tap: LakehouseTap[TapSettings]) -> None:
        super().__init__(tap, (tap.settings.stream_name or tap.settings.address.hub).strip())
        self._builder = rows.RowBuilder(tap.settings, self)
        self.field_schemas = self._builder.columns
        self.follows = tap.settings.follow
        self.undecodable = UndecodableStream(tap, self)

    def get_blocks(self) -> Iterator[Block | Message]:
        yield from self._read() if self.limit is None else self._preview(self.limit)
        if count := self._builder.rows_without_time:
            self.logger.warning("Stream %r: %s rows had no time at event_time_path.", self.name, count)

    def _read(self) -> Iterator[Block | Message]:
        settings, has_rows = self.tap.settings, self.saved_state.has_rows
        yield Report(self, resumes=bool(has_rows))  # a position alone does not mean that there is a table
        positions = Positions(self.saved_state, settings.start_at, settings.accept_gaps, settings.compacted)
        receiver = Receiver(self, positions)
        epoch, checkpointed, logged_gaps, is_between_batches = None, None, 0, False
        due, to_sample = None, 0 if self.follows else _SAMPLE_EVENTS
        try:
            for batch in receiver.batches():
                is_between_batches = False
                if epoch not in (None, positions.hub_created_at):
                    yield Checkpoint()  # the rows between two checkpoints count in one epoch
                for item in self._decode(batch):
                    yield item
                    has_rows = has_rows or isinstance(item, list)
                epoch, state = positions.hub_created_at, positions.state(has_rows=has_rows)
                yield State(self, state)
                yield LogPositions(self, epoch, dict(positions.starts), dict(positions.ends), state.positions)
                yield LogPositions(self.undecodable, epoch)
                for gap in positions.gaps[logged_gaps:]:
                    self.logger.warning("Stream %r: accepted that %s.", self.name, gap)
                    logged_gaps += 1
                    note = f"Accepted {logged_gaps} gap(s): {'; '.join(positions.gaps)}."
                    yield Report(self, note=excerpt(note, 1400))
                due, to_sample = due or time.monotonic() + _SAMPLE_SECONDS, to_sample - len(batch.events)
                if state != checkpointed and (time.monotonic() >= due or (not checkpointed and to_sample <= 0)):
                    yield Checkpoint()
                    checkpointed, due = state, time.monotonic() + _CHECKPOINT_SECONDS
                is_between_batches = True
        except ConnectorError:
            if is_between_batches:  # the hub has failed, so what was read can still land before those events expire
                yield Checkpoint()
            raise
        for stream in (self, self.undecodable):
            yield Report(stream, proof=receiver.proof)

    def _preview(self, limit: int) -> Iterator[Block | Message]:
        """The newest events of a few partitions as one block, since discovery looks no further."""
        positions, found = Positions(HubState(), "latest", accept_gaps=True, compacted=True), list[Record]()
        for item in chain.from_iterable(map(self._decode, Receiver(self, positions).batches())):
            if isinstance(item, Rows):
                yield item
            elif len(found := found + item) >= limit:
                break
        yield found

    def _decode(self, batch: EventBatch) -> Iterator[list[Record] | Rows]:
        """Yield blocks of bounded size, however far the bodies decompress."""
        bodies, block = self._builder.bodies, list[Record]()
        block_start = bodies.bytes_read
        for event in batch.events:
            try:
                block += self._builder.rows_of(batch.partition, event)
            except UndecodableError as error:
                row = self.undecodable.row_for(batch.partition, event, excerpt(str(error), 500))
                yield Rows(self.undecodable, [row])
            if len(block) >= _BLOCK_ROWS or bodies.bytes_read >= block_start + _BLOCK_BYTES:
                yield from (block[start : start + _BLOCK_ROWS] for start in range(0, len(block), _BLOCK_ROWS))
                block, block_start = [], bodies.bytes_read
        if block:
            yield block


class TapEventhub(LakehouseTap[TapSettings]):
    """Reads each event of an Azure Event Hub exactly once."""

    name = "tap-eventhub"
    settings_class = TapSettings

    def discover_streams(self) -> list[HubStream]:
        events = EventStream(self)
        return [events, events.undecodable]
