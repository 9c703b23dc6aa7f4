"""Reads a stream from its bookmark on, in date windows if it has them, and again if updates moved rows meanwhile."""

import logging
from collections.abc import Generator, Iterator
from datetime import UTC, datetime, timedelta
from functools import partial

from msgspec.structs import replace

from lakehouse_kit import Checkpoint, ConnectorError, ErrorKind, HighWatermark, Record, Stored
from tap_rest_paginated.endpoint import Endpoint
from tap_rest_paginated.http.calls import Call
from tap_rest_paginated.http.http_errors import RefusedError
from tap_rest_paginated.incremental.replication_key import MIXED_VALUES_REMEDY, SKEW, ReplicationKey, RequestFilter
from tap_rest_paginated.pagination.completeness import ShortReadError
from tap_rest_paginated.pagination.result import PagingResult
from tap_rest_paginated.pagination.seen_rows import SeenVersions, Versions, key_identities
from tap_rest_paginated.pagination.state import PagingState
from tap_rest_paginated.response.reader import FailureError

MAX_PASSES = 5

_logger = logging.getLogger("tap-rest-paginated")


class _FilterRefusedError(ConnectorError):
    """The API called the very first request of a window invalid."""


class IncrementalReader:
    """Yields blocks of changed rows, and a `Checkpoint` after each date window, when `bookmark` is safe to save."""

    def __init__(
        self,
        endpoint: Endpoint,
        bookmark: Stored | None,
        started: datetime,
        start_date: datetime | None = None,
        *,
        hides_nulls: bool,
        is_resync: bool = False,
    ) -> None:
        self._is_resync = is_resync
        self.bookmark, self.hides_nulls = bookmark, hides_nulls
        self.result = PagingResult()  # the sum over the windows and passes so far
        self._endpoint, self._settings, self._started = endpoint, endpoint.settings, started
        self._key = ReplicationKey(self._settings)
        self._filter = RequestFilter(self._settings, self._key, bookmark, start_date)
        self._watermark = HighWatermark(started + SKEW, order=self._key.position, mixed_remedy=MIXED_VALUES_REMEDY)
        self._shares_cap = bool(self._settings.window_days) or hides_nulls
        self._sent: Versions = {}  # by all windows and passes, so that no row is sent twice
        self._has_seen_key = bookmark is not None
        self._null_key_rows = 0

    def __iter__(self) -> Iterator[list[Record] | Checkpoint]:
        settings, start = self._settings, self._filter.start
        if settings.window_days and isinstance(start, datetime):
            widest = max(timedelta(days=settings.window_days), self._filter.unit)
            end = yield from self._read_windows(start, widest, self._started)
            if self._is_resync:  # a row that was updated before its window came has moved past the last one
                yield from self._read_windows(max(start, end - self._filter.unit), widest, datetime.now(UTC))
            return
        yield from self._read_list(self._filter.apply(self._endpoint.call, start))
        if settings.replication_param and settings.start_value is None:
            yield from self._read_null_keys(is_filtered=start is not None)

    def remarks(self, *, saves_state: bool) -> list[str]:
        remarks = {
            f"{self.result.updates:,} keys came again with another {self._key.name}.": self.result.updates,
            f"{self._null_key_rows:,} records have no {self._key.name}. The API's filter leaves such records out, so "
            "each run also reads the whole list. To stop that, set start_value.": self.hides_nulls and saves_state,
        }
        return [remark for remark, applies in remarks.items() if applies]

    def _read_windows(
        self, first: datetime, widest: timedelta, now: datetime
    ) -> Generator[list[Record] | Checkpoint, None, datetime]:
        """Return the last window's end. One that the API cuts short is halved, and the following ones grow back."""
        start, size, unit = first, widest, self._filter.unit
        last, *earlier_ends = self._filter.last_window_ends(now.astimezone(first.tzinfo))
        while start < last and not self.result.is_capped:
            end, call_until = min(start + size, last), partial(self._filter.apply, self._endpoint.call, start)
            try:
                yield from self._read_list(call_until(end), end)
            except ShortReadError as error:
                if end - start <= 2 * unit:
                    cause = f"the window from {start:%F %T} can be no smaller, and {error.cause}"
                    raise ConnectorError(cause, error.remedy, kind=ErrorKind.INCOMPLETE) from None
                size = max((end - start) // unit // 2, 2) * unit
            except _FilterRefusedError:
                # The bookmark stays behind the last window's end, so the next run gets what an earlier end leaves out.
                earlier_ends = [one for one in earlier_ends if first < one < end and call_until(one) != call_until(end)]
                if not earlier_ends:
                    raise
                last = earlier_ends[0]
                message = "Stream %r: the API refuses a window that ends at %s, which may be in its future. Trying %s."
                _logger.info(message, self._settings.name, f"{end:%F %T}", f"{last:%F %T}")
            else:
                yield Checkpoint()
                # Windows overlap by one unit, since the API may leave out either bound.
                start = end - unit if end < last and size > unit else end
                size = min(2 * size, widest)
        return last

    def _read_null_keys(self, *, is_filtered: bool) -> Iterator[list[Record]]:
        """Most filters return no record whose key is null. Once the API has shown one, ask without the filter too."""
        if self._null_key_rows:
            self.hides_nulls = not is_filtered
        elif self.hides_nulls and is_filtered:
            bookmark = self.bookmark
            for block in self._read_list(self._endpoint.call):
                yield [record for record in block if self._key.version_of(record) is None]
            self.bookmark, self.result = bookmark, replace(self.result, source_rows=None)  # the others were not sent

    def _read_list(self, call: Call, end: datetime | None = None) -> Iterator[list[Record]]:
        """Page through one list, or the window up to `end`, until a pass misses no row. Then move the bookmark."""
        found: Versions = {}
        for number in range(1, MAX_PASSES + 1):
            if self.result.is_capped or self.result.requests == self._settings.cap:
                self.result = replace(self.result, is_capped=True)
                return
            seen = SeenVersions(self._settings.primary_keys, self._key.version_of, self._sent)
            highest_before = self._watermark.highest
            result, state, has_missed = yield from self._read_pass(call, seen, found if number > 1 else None)
            counted = replace(result, duplicates=0) if number > 1 else result  # each pass meets the same duplicates
            self.result = replace(self.result + counted, source_rows=self.result.source_rows)
            if result.is_capped:
                return
            found = _merged(found, seen.versions)
            is_counter, is_short = self._key.is_counter(self._watermark.highest), len(found) < state.counts.least_total
            # Updates that moved rows between pages with no overlap may have left one behind the bookmark.
            may_have_skipped = state.may_skip_rows and bool(result.duplicates or result.updates)
            needs_second_pass = number == 1 and state.pages_with_rows > 1 and (is_counter or may_have_skipped)
            if not (is_short or has_missed or needs_second_pass):
                break
            if number == MAX_PASSES or (is_short and number > 1 and not has_missed):
                raise ConnectorError(
                    f"{number} passes over the pages found {len(found):,} records, and some may still be missing.",
                    "Check primary_keys, and ask in params for an order that updates do not change.",
                    kind=ErrorKind.INCOMPLETE,
                )
        if state.counts.rows and not self._has_seen_key:
            raise ConnectorError(
                f"no record has a value for {self._key.name!r}.", "Check replication_key.", kind=ErrorKind.CONFIGURATION
            )
        # The API's count describes the rows that were sent only if they came from one pass over one list, each once.
        is_counted = not (end or number > 1 or result.updates)
        self.result = replace(self.result, source_rows=result.source_rows if is_counted else None)
        if not (is_counter and number > 1):
            elapsed = datetime.now(UTC) - self._started if state.pages > 1 or end else timedelta()
            self._advance(self._watermark.highest, elapsed, end)
        elif not may_have_skipped:
            # Each update up to this value was made before the last pass began, so that pass has it.
            self._advance(highest_before, timedelta(), None)

    def _read_pass(
        self, call: Call, seen: SeenVersions, earlier: Versions | None
    ) -> Generator[list[Record], None, tuple[PagingResult, PagingState, bool]]:
        """Page through the list once. Return how it ended, and whether it has a row that `earlier` passes missed."""
        highest_before, has_missed = self._watermark.highest, False
        pages = self._endpoint.pages(call, seen, requests_made=self.result.requests, shares_cap=self._shares_cap)
        try:
            for block in pages:
                values = [one for one in map(self._key.value_of, block) if one not in (None, "")]
                self._filter.check_form(values)
                self._watermark.observe(values)
                self._has_seen_key |= bool(values)
                self._null_key_rows += len(block) - len(values)
                if earlier is not None:
                    has_missed = has_missed or self._has_missed_row(block, earlier, highest_before)
                elif pages.state.pages_with_rows and block and self._key.is_counter(self._watermark.highest):
                    pages.skip_rechecks()  # a second pass is now sure to come, and that one is rechecked
                so_far = pages.state.counts
                self.result = replace(self.result, source_rows=None if self._settings.window_days else so_far.total)
                yield block
                if (most := self._settings.window_max_records) and max(so_far.rows, so_far.total or 0) >= most:
                    cause = f"it has {most:,} records or more, so the API may have cut it."
                    raise ShortReadError(cause, "Narrow the filter.")
        except (RefusedError, FailureError) as error:
            is_bad_request = isinstance(error, RefusedError) and error.status in (400, 422)
            if is_bad_request and pages.state.counts.is_short:  # many APIs refuse this way to page past their limit
                raise ShortReadError(error.cause, error.remedy) from None
            if not pages.state.pages and (is_bad_request or isinstance(error, FailureError)):
                raise _FilterRefusedError(error.cause, error.remedy, kind=error.kind) from None
            raise
        finally:
            self._sent = _merged(self._sent, seen.versions)
        return pages.result, pages.state, has_missed

    def _has_missed_row(self, block: list[Record], earlier: Versions, highest: Stored | None) -> bool:
        """Whether a row is new to the `earlier` passes, although it is older than the `highest` value they saw."""
        rows = zip(key_identities(block, self._settings.primary_keys), map(self._key.value_of, block), strict=True)
        unseen = (value for identity, value in rows if identity not in earlier)
        return any(value in (None, "") or highest is None or self._key.is_before(value, highest) for value in unseen)

    def _advance(self, highest: Stored | None, elapsed: timedelta, end: datetime | None) -> None:
        if highest is not None:
            safe = self._key.safe_bookmark(highest, self._started, elapsed, end)
            if self.bookmark is None or self._key.is_before(self.bookmark, safe):
                self.bookmark = safe


def _merged(earlier: Versions, later: Versions) -> Versions:
    """Most reads have one pass, whose keys are then held only once."""
    if not earlier:
        return later
    earlier.update(later)
    return earlier
