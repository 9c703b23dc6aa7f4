"""How far each partition has been read, and whether anything was lost on the way. It does no I/O."""

from collections.abc import Container
from datetime import datetime
from typing import Annotated, Any

import msgspec

from lakehouse_kit import ConnectorError, excerpt
from tap_eventhub.events import Extent, Survey
from tap_eventhub.settings import Start

_ACCEPT = "set accept_gaps: true for one run"


class Bookmark(msgspec.Struct, kw_only=True):
    hub_created_at: str | None = None
    partition_ids: list[str] | None = None  # all that the hub had, so that a new one is known as such
    positions: dict[str, Annotated[int, msgspec.Meta(ge=-1)]] = {}  # the last sequence number that was read


class Positions:
    def __init__(self, saved: dict[str, Any], start: Start, *, accept_gaps: bool, compacted: bool) -> None:
        try:
            self.bookmark = msgspec.convert(saved, Bookmark)
        except msgspec.ValidationError as error:
            raise ConnectorError(f"its bookmark cannot be read ({error}).", "Correct the state, or clear it.") from None
        self._start, self._accept_gaps, self._compacted = start, accept_gaps, compacted
        # What the bookmark cannot vouch for, the target checks against its table.
        self.starts: dict[str, int] = {}
        self.ends: dict[str, int] = {}
        #: The gaps that were accepted.
        self.gaps: list[str] = []

    def last_read(self, partition: str) -> int | None:
        return self.bookmark.positions.get(partition)

    def resume_at(self, partition: str) -> int | datetime | None:
        """After this sequence number, at this time, or else at the earliest event."""
        return self.bookmark.positions.get(partition, self._start if isinstance(self._start, datetime) else None)

    def unread(self, partition: str, extent: Extent) -> int:
        return max(0, extent.last - self.bookmark.positions.get(partition, extent.first - 1))

    def is_of_another_hub(self, survey: Survey) -> bool:
        return self.bookmark.hub_created_at not in (None, survey.created)

    def align(self, survey: Survey, connected: Container[str] = ()) -> None:
        """Check the bookmark against the hub. A `connected` partition may be ahead of the survey, or have events
        on their way that have since expired, so its events are checked as they come."""
        mark = self.bookmark
        if self.is_of_another_hub(survey):
            read = ", ".join(f"{partition} to {last:,}" for partition, last in mark.positions.items())
            self._lose(
                [
                    f"the hub was created at {survey.created}, but the bookmark is of one created at "
                    f"{mark.hub_created_at}, so it was recreated or is another hub (read by partition: {read})"
                ],
                f"Check the hub's name, or {_ACCEPT} to read this hub from its start.",
            )
            mark = self.bookmark = Bookmark(partition_ids=[])
            self.starts, self.ends = {}, {}
        new = set(survey.partition_ids).difference(
            survey.partition_ids if mark.partition_ids is None else mark.partition_ids
        )
        extents = {partition: extent for partition, extent in survey.extents.items() if partition not in connected}
        positions = dict.fromkeys(new & extents.keys(), -1) | mark.positions
        past = {name: extent for name, extent in extents.items() if positions.get(name, -1) > extent.last}
        self._lose(
            [
                f"the bookmark of partition {name} is {positions[name]:,}, past its last event, {extent.last:,}"
                for name, extent in past.items()
            ],
            f"Check that the state is this hub's, or {_ACCEPT} to read it again from its start.",
        )
        self.ends |= {name: extent.last for name, extent in past.items()}
        positions |= {name: extent.first - 1 for name, extent in past.items()}
        expired = {name: one.first for name, one in extents.items() if positions.get(name, one.first) < one.first - 1}
        self._expire({name: range(positions[name] + 1, first) for name, first in expired.items()})
        mark.positions = positions | {name: first - 1 for name, first in expired.items()}
        mark.hub_created_at = survey.created
        # A new partition stays new until it joins this run's share.
        mark.partition_ids = [name for name in survey.partition_ids if name not in new or name in mark.positions]
        for partition, extent in extents.items():
            if partition not in mark.positions and self._starts_after(extent):
                self.advance(partition, extent.last + 1, extent.last)

    def skips(self, partition: str, sequence: int) -> bool:
        """Whether events that may have expired are missing before this one."""
        return not self._compacted and sequence > self.bookmark.positions.get(partition, sequence) + 1

    def check_skip(self, partition: str, sequence: int, extent: Extent) -> None:
        """`extent` is newer than the event. What is missing inside it was compacted, which is no loss."""
        if missing := range(self.bookmark.positions[partition] + 1, min(sequence, extent.first)):
            self._expire({partition: missing})

    def advance(self, partition: str, first: int, last: int) -> None:
        if partition not in self.bookmark.positions and not self._compacted:
            self.starts[partition] = first
        self.bookmark.positions[partition] = last

    def _starts_after(self, extent: Extent) -> bool:
        """Whether `start` leaves nothing to read now. Else the first event that comes gives the position."""
        start = self._start
        is_later = isinstance(start, datetime) and extent.last_enqueued < start
        return start == "latest" or is_later or extent.first > extent.last

    def _expire(self, missing: dict[str, range]) -> None:
        if missing and not self._compacted:
            spans = ", ".join(f"partition {name}, {span[0]:,} to {span[-1]:,}" for name, span in missing.items())
            self._lose(
                [f"{sum(map(len, missing.values())):,} events expired unread ({spans})"],
                f"Run more often or raise the hub's retention, and {_ACCEPT} to go on without them.",
            )

    def _lose(self, gaps: list[str], remedy: str) -> None:
        if gaps and not self._accept_gaps:
            raise ConnectorError(f"{excerpt('; '.join(gaps), 1000)}.", remedy)
        self.gaps += gaps
