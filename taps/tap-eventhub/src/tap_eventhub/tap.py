"""The tap, and its two streams: the events' rows, and the events that gave none."""

import time
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import msgspec

from lakehouse_kit import ConnectorError, JsonSchema, Mode, Proof, Record, excerpt
from lakehouse_kit.previous.selection import meltano_exclusions
from lakehouse_kit.previous.stream import LakehouseStream
from lakehouse_kit.previous.tap import LakehouseTap
from tap_eventhub import rows
from tap_eventhub.events import Event
from tap_eventhub.formats import UndecodableError
from tap_eventhub.lag import Lag
from tap_eventhub.positions import Positions
from tap_eventhub.receiver import Delivery, Receiver
from tap_eventhub.settings import TapSettings

_CHECKPOINT_SECONDS = 0.5
_BLOCK_ROWS = 2000
_BLOCK_BYTES = 4 << 20
_PREVIEW_RETRIES = 2
_WARNINGS = 10


class TapEventhub(LakehouseTap[TapSettings]):
    """Reads each event of an Azure Event Hub exactly once."""

    name = "tap-eventhub"
    settings_class = TapSettings

    def discover_streams(self) -> list[LakehouseStream]:
        events = EventStream(self)
        return [events, events.undecodable]


class HubStream(LakehouseStream):
    partition_column, sequence_column = rows.PARTITION, rows.SEQUENCE
    kept_columns = (rows.PARTITION, rows.SEQUENCE, rows.ROW, rows.ENQUEUED)

    def __init__(self, tap: TapEventhub, name: str, schema: JsonSchema | None = None) -> None:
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

    @property
    def mode(self) -> Mode:
        return Mode.LOG


class UndecodableStream(HubStream):
    lands_when_empty = False

    def __init__(self, tap: TapEventhub, leader: "EventStream") -> None:
        super().__init__(tap, f"{leader.name}_undecodable", {"type": "object", "properties": rows.UNDECODABLE_COLUMNS})
        self.leader = self._events = leader
        self._count = 0

    def take(self, partition: str, event: Event, reason: str) -> None:
        place = f"event {event.sequence:,} of partition {partition} cannot be decoded: {reason}"
        if not self.is_sending:
            raise ConnectorError(f"{place} Select the stream {self.name!r}, so that the event is kept there.")
        self._count += 1
        if self._count <= _WARNINGS:
            self.logger.warning("Stream %r: %s", self.name, place)
        row = rows.undecodable(partition, event, reason)
        if self._withholds_body:
            self.warn_once("its body is left out, as it may hold hidden fields. To keep it, map body: body.")
            row["body"] = None
        self.send([row])

    @cached_property
    def _withholds_body(self) -> bool:
        return self._events.hides_fields and not any("body" in rule for rule in self.map_rules)


class EventStream(HubStream):
    def __init__(self, tap: TapEventhub) -> None:
        self._hub = tap.settings
        super().__init__(tap, (self._hub.stream_name or self._hub.address.hub).strip())
        self._rows = rows.Rows(self._hub)
        self._gaps_told = 0
        self.field_schemas = self._rows.columns
        self.follows = self._hub.follow
        self.undecodable = UndecodableStream(tap, self)

    @property
    def resumes(self) -> bool:
        """A bookmark alone does not mean that there is a table."""
        return super().resumes and "has_rows" in self.saved

    @property
    def hides_fields(self) -> bool:
        """Whether the user may be dropping or masking a field of the bodies."""
        mapped = [name for rule in self.map_rules for name in rule if name == "__else__" or not name.startswith("__")]
        deselected = [crumb[1] for crumb, chosen in self.mask.items() if crumb and not chosen]
        return any(name not in self.field_schemas for name in (*mapped, *deselected, *meltano_exclusions(self.name)))

    def get_blocks(self) -> Iterator[list[Record]]:
        yield from self._read() if self.limit is None else [self._preview(self.limit)]
        if self._rows.timeless:
            self.logger.warning("Stream %r: %s rows had no time at event_time_path.", self.name, self._rows.timeless)

    def _preview(self, limit: int) -> list[Record]:
        """One block, since discovery looks no further."""
        retries = _PREVIEW_RETRIES if self._hub.max_retries is None else min(self._hub.max_retries, _PREVIEW_RETRIES)
        settings = msgspec.structs.replace(self._hub, max_retries=retries)
        positions = Positions({}, "latest", accept_gaps=True, compacted=True)
        found: list[Record] = []
        for partition, events in self._receiver(settings, positions).preview():
            for block in self._decode(partition, events):
                found += block
                if len(found) >= limit:
                    return found
        return found

    def _read(self) -> Iterator[list[Record]]:
        hub = self._hub
        positions = Positions(self.saved, hub.start_at, accept_gaps=hub.accept_gaps, compacted=hub.compacted)
        checkpointed, due = self.saved, 0.0
        receiver = self._receiver(hub, positions)
        for partition, events in self._keeping_progress(receiver.deliveries()):
            if self.epoch not in (None, positions.bookmark.hub_created_at):
                self.checkpoint()  # the rows between two checkpoints count in one epoch
            for block in self._decode(partition, events):
                yield block
                self.save(has_rows=True)
            bookmark = self._note_progress(positions)
            if bookmark != checkpointed and time.monotonic() >= due:
                self.checkpoint()
                checkpointed, due = bookmark, time.monotonic() + _CHECKPOINT_SECONDS
        self.proof = self.undecodable.proof = Proof.END_SIGNAL if receiver.has_end_signal else Proof.NONE

    def _keeping_progress(self, deliveries: Iterator[Delivery]) -> Iterator[Delivery]:
        """The hub fails between events, so all that was sent can land before it expires."""
        try:
            yield from deliveries
        except ConnectorError:
            if self.epoch:
                self.checkpoint()
            raise

    def _receiver(self, settings: TapSettings, positions: Positions) -> Receiver:
        lag = Lag(self.name, positions, self.logger)
        return Receiver(settings, positions, lag, self.logger, lambda: self.stopping)

    def _decode(self, partition: str, events: list[Event]) -> Iterator[list[Record]]:
        block, unpacked = list[Record](), self._rows.bodies.bytes_read
        for event in events:
            try:
                block += self._rows.of(partition, event)
            except UndecodableError as error:
                self.undecodable.take(partition, event, excerpt(str(error), 500))
            if len(block) >= _BLOCK_ROWS or self._rows.bodies.bytes_read >= unpacked + _BLOCK_BYTES:
                yield from (block[start : start + _BLOCK_ROWS] for start in range(0, len(block), _BLOCK_ROWS))
                block, unpacked = [], self._rows.bodies.bytes_read
        if block:
            yield block

    def _note_progress(self, positions: Positions) -> dict[str, Any]:
        """Give the next checkpoint all that it must say of the events so far."""
        bookmark: dict[str, Any] = msgspec.to_builtins(positions.bookmark)
        self.save(**bookmark)
        self.epoch = self.undecodable.epoch = positions.bookmark.hub_created_at
        self.starts, self.ends, self.reached = dict(positions.starts), dict(positions.ends), bookmark["positions"]
        for gap in positions.gaps[self._gaps_told :]:
            self.logger.warning("Stream %r: accepted that %s.", self.name, gap)
            self._gaps_told += 1
            self.note = excerpt(f"Accepted {self._gaps_told} gap(s): {'; '.join(positions.gaps)}.", 1400)
        return bookmark
