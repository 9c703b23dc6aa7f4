"""An incremental read: its date windows, and the further passes that updates during paging make necessary."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from lakehouse_kit import ConnectorError, Record
from tap_rest_paginated.endpoint import Endpoint
from tap_rest_paginated.http.calls import Call
from tap_rest_paginated.http.http_errors import RefusedError
from tap_rest_paginated.incremental.watermark import Watermark
from tap_rest_paginated.pagination.completeness import ShortError
from tap_rest_paginated.pagination.ledger import VersionLedger, Versions
from tap_rest_paginated.pagination.walk import Walk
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
        endpoint.shares_cap |= mark.hides_nulls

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
        while start < last and not self._endpoint.is_capped:
            end = min(start + size, last)
            filtered = partial(mark.filtered, self._endpoint.call, start)
            try:
                yield from self._window(filtered(end), end)
            except ShortError as error:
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
        if endpoint.undated:
            mark.hides_nulls = not is_filtered
        elif mark.hides_nulls and is_filtered:
            bookmark = mark.bookmark
            for block in self._window(endpoint.call, None):
                yield [record for record in block if mark.version_of(record) is None]
            mark.bookmark, endpoint.source_rows = bookmark, None  # the other records were not sent

    def _window(self, call: Call, end: datetime | None) -> Iterator[list[Record]]:
        mark, passes = self._mark, _Passes()
        while self._endpoint.may_walk_again():
            ledger = VersionLedger(self._settings.primary_keys, mark.version_of, self._sent)
            walk = self._endpoint.walk(call, ledger)
            passes.count, passes.highest_before, passes.missed = passes.count + 1, mark.highest, False
            yield from self._pass(walk, call, ledger, passes)
            self._endpoint.count(walk, ledger, is_again=passes.count > 1)
            self._endpoint.versions += ledger.rows - len(ledger.records)
            passes.records = _merged(passes.records, ledger.records)
            if walk.cap.has_cut:
                return
            is_short = len(passes.records) < (ledger.least_total or 0)
            if not (is_short or passes.missed or (passes.count == 1 and self._may_have_missed(walk, ledger))):
                break
            if passes.count == MAX_PASSES or (is_short and passes.count > 1 and not passes.missed):
                raise ConnectorError(
                    f"{passes.count} passes over the pages found {len(passes.records):,} records, and some may still "
                    "be missing.",
                    "Check primary_keys, and ask in params for an order that updates do not change.",
                )
        else:
            return
        if ledger.rows and not self._has_key:
            raise ConnectorError(f"no record has a value for {mark.key!r}.", "Check replication_key.")
        self._endpoint.source_rows = None if end or passes.count > 1 else walk.source_rows
        if not (mark.is_counter and passes.count > 1):
            mark.advance(mark.highest, datetime.now(UTC) - mark.started if walk.pages > 1 or end else timedelta(), end)
        elif walk.checks_each_seam or not ledger.has_moved:
            # Each update up to this value was made before the last pass began, so that pass has it.
            mark.advance(passes.highest_before, timedelta())

    def _pass(self, walk: Walk, call: Call, ledger: VersionLedger, passes: _Passes) -> Iterator[list[Record]]:
        mark, cap = self._mark, self._settings.window_max_records
        try:
            for block in walk.blocks(call):
                values = mark.note(block)
                if passes.count == 1 and walk.pages_with_rows and block and mark.is_counter:
                    walk.rereader.rechecks = False  # another pass is now sure to come, and that one is rechecked
                self._has_key = self._has_key or bool(values)
                self._endpoint.undated += len(block) - len(values)
                if passes.count > 1 and not passes.missed:
                    found = zip(ledger.keys_of(block), map(mark.value_of, block), strict=True)
                    passes.missed = any(key not in passes.records and self._is_old(at, passes) for key, at in found)
                self._endpoint.source_rows = None if self._settings.window_days else ledger.total
                yield block
                if cap and max(ledger.rows, ledger.total or 0) >= cap:
                    raise ShortError(
                        f"it has {cap:,} records or more, so the API may have cut it.", "Narrow the filter."
                    )
        except (RefusedError, FailureError) as error:
            is_bad_request = isinstance(error, RefusedError) and error.status in (400, 422)
            if is_bad_request and ledger.is_short:  # how many APIs refuse to page past their cap
                raise ShortError(str(error)) from None
            self._is_refused = not walk.pages and (is_bad_request or isinstance(error, FailureError))
            raise
        finally:
            self._sent = _merged(self._sent, ledger.records)

    def _is_old(self, value: Any, passes: _Passes) -> bool:
        if value in (None, "") or passes.highest_before is None:
            return True
        return self._mark.is_before(value, passes.highest_before)

    def _may_have_missed(self, walk: Walk, ledger: VersionLedger) -> bool:
        """Whether only another pass can show that the first one left no row behind the bookmark."""
        if walk.pages_with_rows < 2:
            return False
        return self._mark.is_counter or (not walk.checks_each_seam and ledger.has_moved)


def _merged(earlier: Versions, later: Versions) -> Versions:
    """Most reads have one walk, whose keys are then held only once."""
    if not earlier:
        return later
    earlier.update(later)
    return earlier
