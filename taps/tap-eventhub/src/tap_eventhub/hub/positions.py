"""Tracks how far each partition has been read, and decides whether events were lost. It does no I/O."""

from collections.abc import Container
from datetime import datetime
from typing import Annotated

from msgspec import Meta

from lakehouse_kit import ConnectorError, ErrorKind, StreamState, excerpt
from tap_eventhub.events import HubProperties, PartitionRange
from tap_eventhub.settings import Start

_ACCEPT = "set accept_gaps: true for one run"


class HubState(StreamState, frozen=True, kw_only=True):
    hub_created_at: str | None = None
    partition_ids: list[str] | None = None  # all that the hub had, so that a new one is known as such
    positions: dict[str, Annotated[int, Meta(ge=-1)]] = {}  # the last sequence number that was read
    has_rows: bool | None = None


class Positions:
    """The bookmark as it moves during a run."""

    def __init__(self, saved: HubState, start: Start, accept_gaps: bool, compacted: bool) -> None:
        self._start, self._accept_gaps, self._compacted = start, accept_gaps, compacted
        self.hub_created_at, self._known_partitions = saved.hub_created_at, saved.partition_ids
        self.last_read = dict(saved.positions)
        # What the bookmark cannot prove, the target checks against its table: see `LogPositions`.
        self.starts: dict[str, int] = {}
        self.ends: dict[str, int] = {}
        #: The gaps that were accepted.
        self.gaps: list[str] = []

    def state(self, *, has_rows: bool | None) -> HubState:
        return HubState(
            hub_created_at=self.hub_created_at,
            partition_ids=self._known_partitions,
            positions=dict(self.last_read),
            has_rows=has_rows or None,
        )

    def resume_at(self, partition: str) -> int | datetime | None:
        """After this sequence number, at this time, or else at the earliest event."""
        return self.last_read.get(partition, self._start if isinstance(self._start, datetime) else None)

    def unread(self, partition: str, held: PartitionRange) -> int:
        return max(0, held.last - self.last_read.get(partition, held.first - 1))

    def is_of_another_hub(self, hub: HubProperties) -> bool:
        return self.hub_created_at not in (None, hub.created_at)

    def align(self, hub: HubProperties, connected: Container[str] = ()) -> None:
        """Check the bookmark against what the hub holds now.

        A `connected` partition may be ahead of `hub`, or have events on their way that have since expired. So its
        events are checked as they come instead.
        """
        if self.is_of_another_hub(hub):
            self._start_over(hub)
        known = hub.partition_ids if self._known_partitions is None else self._known_partitions
        new = set(hub.partition_ids).difference(known)
        ranges = {partition: held for partition, held in hub.ranges.items() if partition not in connected}
        last_read = dict.fromkeys(new & ranges.keys(), -1) | self.last_read
        past_end = {name: held for name, held in ranges.items() if last_read.get(name, -1) > held.last}
        self._accept_or_fail(
            [
                f"the bookmark of partition {name} is {last_read[name]:,}, past its last event, {held.last:,}"
                for name, held in past_end.items()
            ],
            f"Check that the state is this hub's, or {_ACCEPT} to read it again from its start.",
            ErrorKind.CONFIGURATION,
        )
        self.ends |= {name: held.last for name, held in past_end.items()}
        last_read |= {name: held.first - 1 for name, held in past_end.items()}
        expired = {name: one.first for name, one in ranges.items() if last_read.get(name, one.first) < one.first - 1}
        self._report_expired({name: range(last_read[name] + 1, first) for name, first in expired.items()})
        self.last_read = last_read | {name: first - 1 for name, first in expired.items()}
        self.hub_created_at = hub.created_at
        # A new partition stays new until this run is assigned to read it.
        self._known_partitions = [name for name in hub.partition_ids if name not in new or name in self.last_read]
        for partition, held in ranges.items():
            if partition not in self.last_read and self._starts_after(held):
                self.advance(partition, held.last + 1, held.last)

    def has_gap_before(self, partition: str, sequence: int) -> bool:
        """Whether events that may have expired are missing before this one."""
        return not self._compacted and sequence > self.last_read.get(partition, sequence) + 1

    def check_gap(self, partition: str, sequence: int, held: PartitionRange) -> None:
        """`held` is newer than the event. What is missing inside it was compacted, which is no loss."""
        if missing := range(self.last_read[partition] + 1, min(sequence, held.first)):
            self._report_expired({partition: missing})

    def advance(self, partition: str, first: int, last: int) -> None:
        if partition not in self.last_read and not self._compacted:
            self.starts[partition] = first
        self.last_read[partition] = last

    def _start_over(self, hub: HubProperties) -> None:
        read = ", ".join(f"{partition} to {last:,}" for partition, last in self.last_read.items())
        gap = (
            f"the hub was created at {hub.created_at}, but the bookmark is of one created at "
            f"{self.hub_created_at}, so it was recreated or is another hub (read by partition: {read})"
        )
        remedy = f"Check the hub's name, or {_ACCEPT} to read this hub from its start."
        self._accept_or_fail([gap], remedy, ErrorKind.CONFIGURATION)
        self._known_partitions, self.last_read, self.starts, self.ends = [], {}, {}, {}

    def _starts_after(self, held: PartitionRange) -> bool:
        """Whether `start` leaves nothing to read now. Otherwise the first event that comes gives the position."""
        is_later = isinstance(self._start, datetime) and held.last_enqueued < self._start
        return self._start == "latest" or is_later or held.first > held.last

    def _report_expired(self, missing: dict[str, range]) -> None:
        if missing and not self._compacted:
            spans = ", ".join(f"partition {name}, {span[0]:,} to {span[-1]:,}" for name, span in missing.items())
            self._accept_or_fail(
                [f"{sum(map(len, missing.values())):,} events expired unread ({spans})"],
                f"Run more often or raise the hub's retention, and {_ACCEPT} to go on without them.",
                ErrorKind.INCOMPLETE,
            )

    def _accept_or_fail(self, gaps: list[str], remedy: str, kind: ErrorKind) -> None:
        if gaps and not self._accept_gaps:
            raise ConnectorError(f"{excerpt('; '.join(gaps), 1000)}.", remedy, kind=kind)
        self.gaps += gaps
