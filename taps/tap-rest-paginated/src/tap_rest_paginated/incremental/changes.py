"""An incremental read: its date windows, and the further passes that updates during paging make necessary."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from msgspec.structs import replace

from lakehouse_kit import ConnectorError, Record
from tap_rest_paginated.endpoint import Endpoint
from tap_rest_paginated.http.calls import Call
from tap_rest_paginated.http.http_errors import RefusedError
from tap_rest_paginated.incremental.watermark import Watermark
from tap_rest_paginated.pagination.completeness import ShortReadError
from tap_rest_paginated.pagination.iterator import PageIterator
from tap_rest_paginated.pagination.result import PagingResult
from tap_rest_paginated.pagination.seen_rows import SeenVersions, Versions, key_identities
from tap_rest_paginated.response.pages import FailureError

MAX_PASSES = 5

_logger = logging.getLogger("tap-rest-paginated")


@dataclass
class _Passes:
    """What the passes over one window have found."""

    count: int = 0
    records: Versions = field(default_factory=dict)
    highest_before: Any = None  # the highest value before the latest pass
    missed: bool = False  # the latest found a record that one before it should have


class Changes:
    def __init__(self, endpoint: Endpoint, mark: Watermark) -> None:
        self._endpoint = endpoint
        self._settings = endpoint.settings
        self._mark = mark
        self._sent: Versions = {}
        self._has_key = mark.bookmark is not None
        self._is_refused = False  # the latest window, outright
        self._shares_cap = bool(self._settings.window_days) or mark.hides_nulls
        self._undated_rows = 0
        #: The sum over the windows and passes so far.
        self.result = PagingResult()

    @property
    def remarks(self) -> list[str]:
        key, updates = self._settings.replication_key, self.result.updates
        return [f"{updates:,} keys came again with another {key}."] if updates else []

    @property
    def hidden_nulls_remark(self) -> str:
        return (
            f"{self._undated_rows:,} records have no {self._settings.replication_key}. Since the API has shown such "
            "records and its filter none, each run also reads the whole list. To stop that, set start_value."
        )

    def blocks(self, on_window: Callable[[], None]) -> Iterator[list[Record]]:
        """`on_window` is called each time that the bookmark has become safe to store."""
        mark, start = self._mark, self._mark.start()
        if not (self._settings.window_days and isinstance(start, datetime)):
            yield from self._window(mark.filtered(self._endpoint.call, start), None)
            if self._settings.replication_param and self._settings.start_value is None:
                yield from self._undated(is_filtered=start is not None)
            return
        # Each window starts a unit before the last one ends, since the API may leave out either bound.
        unit, first, (last, *nearer) = mark.unit, start, mark.horizons(start)
        widest = size = max(timedelta(days=self._settings.window_days), unit)
        while start < last and not self.result.is_capped:
            end = min(start + size, last)
            filtered = partial(mark.filtered, self._endpoint.call, start)
            try:
                yield from self._window(filtered(end), end)
            except ShortReadError as error:
                if end - start <= 2 * unit:
                    raise ConnectorError(f"the window from {start:%F %T} can be no smaller, and {error}") from None
                size = max((end - start) // unit // 2, 2) * unit
                continue
            except (RefusedError, FailureError):
                # The bookmark stays behind the last window's end, so the next run gets what a nearer one leaves out.
                nearer = [one for one in nearer if first < one < end and filtered(one) != filtered(end)]
                if not (self._is_refused and nearer):
                    raise
                told = "Stream %r: the API refuses a window that ends at %s, which may be in its future. Trying %s."
                _logger.info(told, self._settings.name, f"{end:%F %T}", f"{nearer[0]:%F %T}")
                last = nearer[0]
                continue
            on_window()
            start = end - unit if end < last and size > unit else end
            size = min(2 * size, widest)

    def _undated(self, *, is_filtered: bool) -> Iterator[list[Record]]:
        """Most filters return no record whose key is null. Once the API has shown one, ask without the filter too."""
        mark, endpoint = self._mark, self._endpoint
        if self._undated_rows:
            mark.hides_nulls = not is_filtered
        elif mark.hides_nulls and is_filtered:
            bookmark = mark.bookmark
            for block in self._window(endpoint.call, None):
                yield [record for record in block if mark.version_of(record) is None]
            mark.bookmark = bookmark  # the other records were not sent
            self.result = replace(self.result, source_rows=None)

    def _window(self, call: Call, end: datetime | None) -> Iterator[list[Record]]:
        mark, passes = self._mark, _Passes()
        while True:
            if self.result.is_capped or self.result.requests == self._settings.cap:
                self.result = replace(self.result, is_capped=True)
                return
            seen = SeenVersions(self._settings.primary_keys, mark.version_of, self._sent)
            pages = self._endpoint.pages(call, seen, requests_made=self.result.requests, shares_cap=self._shares_cap)
            passes.count, passes.highest_before, passes.missed = passes.count + 1, mark.highest, False
            yield from self._pass(pages, seen, passes)
            result = pages.result
            counted = replace(result, duplicates=0) if passes.count > 1 else result
            self.result = replace(self.result + counted, source_rows=self.result.source_rows)
            passes.records = _merged(passes.records, seen.versions)
            if result.is_capped:
                return
            is_short = len(passes.records) < (result.least_total or 0)
            if not (is_short or passes.missed or (passes.count == 1 and self._may_have_missed(result))):
                break
            if passes.count == MAX_PASSES or (is_short and passes.count > 1 and not passes.missed):
                raise ConnectorError(
                    f"{passes.count} passes over the pages found {len(passes.records):,} records, and some may still "
                    "be missing.",
                    "Check primary_keys, and ask in params for an order that updates do not change.",
                )
        if result.rows and not self._has_key:
            raise ConnectorError(f"no record has a value for {mark.key!r}.", "Check replication_key.")
        self.result = replace(self.result, source_rows=None if end or passes.count > 1 else result.source_rows)
        if not (mark.is_counter and passes.count > 1):
            elapsed = datetime.now(UTC) - mark.started if result.pages > 1 or end else timedelta()
            mark.advance(mark.highest, elapsed, end)
        elif not _may_have_skipped(result):
            # Each update up to this value was made before the last pass began, so that pass has it.
            mark.advance(passes.highest_before, timedelta())

    def _pass(self, pages: PageIterator, seen: SeenVersions, passes: _Passes) -> Iterator[list[Record]]:
        mark, cap = self._mark, self._settings.window_max_records
        try:
            for block in pages:
                values, so_far = mark.note(block), pages.result
                if passes.count == 1 and so_far.pages_with_rows and block and mark.is_counter:
                    pages.skip_rechecks()  # another pass is now sure to come, and that one is rechecked
                self._has_key = self._has_key or bool(values)
                self._undated_rows += len(block) - len(values)
                if passes.count > 1 and not passes.missed:
                    found = zip(key_identities(block, seen.keys), map(mark.value_of, block), strict=True)
                    passes.missed = any(key not in passes.records and self._is_old(at, passes) for key, at in found)
                self.result = replace(self.result, source_rows=None if self._settings.window_days else so_far.total)
                yield block
                if cap and max(so_far.rows, so_far.total or 0) >= cap:
                    raise ShortReadError(
                        f"it has {cap:,} records or more, so the API may have cut it.", "Narrow the filter."
                    )
        except (RefusedError, FailureError) as error:
            is_bad_request = isinstance(error, RefusedError) and error.status in (400, 422)
            if is_bad_request and pages.result.is_short:  # how many APIs refuse to page past their cap
                raise ShortReadError(str(error)) from None
            self._is_refused = not pages.result.pages and (is_bad_request or isinstance(error, FailureError))
            raise
        finally:
            self._sent = _merged(self._sent, seen.versions)

    def _is_old(self, value: Any, passes: _Passes) -> bool:
        if value in (None, "") or passes.highest_before is None:
            return True
        return self._mark.is_before(value, passes.highest_before)

    def _may_have_missed(self, result: PagingResult) -> bool:
        """Whether only another pass can show that the first one left no row behind the bookmark."""
        return result.pages_with_rows > 1 and (self._mark.is_counter or _may_have_skipped(result))


def _may_have_skipped(result: PagingResult) -> bool:
    """Whether updates moved rows during a pass whose pages did not overlap."""
    return result.may_skip_rows and bool(result.duplicates or result.updates)


def _merged(earlier: Versions, later: Versions) -> Versions:
    """Most reads have one pass, whose keys are then held only once."""
    if not earlier:
        return later
    earlier.update(later)
    return earlier
