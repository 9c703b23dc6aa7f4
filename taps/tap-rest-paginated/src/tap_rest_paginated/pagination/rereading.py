"""Goes back over a walk's pages, for the rows that have moved onto ones that were already read."""

from collections.abc import Callable, Generator
from itertools import filterfalse, zip_longest

from lakehouse_kit import ConnectorError, Record
from tap_rest_paginated.http.http_errors import RefusedError
from tap_rest_paginated.pagination.cap import Cap
from tap_rest_paginated.pagination.course import Course
from tap_rest_paginated.pagination.forecast import Forecast
from tap_rest_paginated.pagination.paginators import Request
from tap_rest_paginated.pagination.readings import Reading, Readings
from tap_rest_paginated.pagination.seams import Seams, Stretches
from tap_rest_paginated.pagination.seen_rows import Identity
from tap_rest_paginated.response import conventions
from tap_rest_paginated.response.records import NoRecordsError

MAX_MENDING_PASSES = 12
_OTHER_ROWS = "the same page holds other rows each time that it is read. Set primary_keys."


class Rereader:
    def __init__(
        self, readings: Readings, course: Course, cap: Cap, forecast: Forecast, on_recheck: Callable[[], None]
    ) -> None:
        #: Whether pages that meet without an overlap are read a second time.
        self.rechecks = True
        #: The API has refused to answer one of its own links twice.
        self.has_spent_links = False
        self._readings = readings
        self._course = course
        self._ledger = course.ledger
        self._cap = cap
        self._forecast = forecast
        self._on_recheck = on_recheck
        self._seams = Seams(course.ledger)

    # A move that the page itself shows, by its overlap or its total

    def shows_a_move(self, request: Request, reading: Reading) -> bool:
        page, ledger, course = reading.page, self._ledger, self._course
        if not (course.paginator.slides and course.trail) or course.empty or course.is_scrolling:
            return False
        if request.overlap:
            return not self._starts_on_known_row(reading)
        if not page.records:
            return ledger.is_short and not page.promises_more
        return page.total is not None and page.total < (ledger.total or 0)

    def catch_up(self, request: Request, reading: Reading) -> Generator[list[Record], None, Reading]:
        """Returns the current page, which is read again too: an insert in the meantime pushes rows back onto it."""
        readings = [*self._look_back(set()), reading, self._read(request)]
        for again in readings:
            self._seams.found.update(filterfalse(self._ledger.knows, again.identities))
            yield self._readings.admit_moved(again)
        return readings[-1]

    # A move that only a second reading shows

    def note_seam(self, request: Request, before: Reading, reading: Reading) -> None:
        if self.rechecks and self._may_hide_rows(request, before, reading):
            self._seams.note(len(self._course.trail), before, reading)

    def recheck(self, *, is_last: bool) -> Generator[list[Record], None, Reading | None]:
        """Checks the seams if they are due. If rows have moved, it returns the current page as it now is."""
        is_due = is_last or (self._seams.is_due and not self._cap.may_cut)  # a trial needs no proof
        if (
            is_due
            and self.rechecks
            and not self._course.is_scrolling
            and (stretches := self._seams.check(self._reread))
        ):
            return (yield from self._mend(stretches))
        return None

    def _may_hide_rows(self, request: Request, before: Reading, reading: Reading) -> bool:
        """Whether a row may have slipped unseen between this page and the one before it."""
        ledger, paginator, trail = self._ledger, self._course.paginator, self._course.trail
        if request.overlap or not before.rows or (paginator.spans_lists and ledger.vague_total is not None):
            return False
        is_whole_list = len(trail) == 1 and len(before.rows) == ledger.total
        if not reading.rows and (len(before.rows) < request.stride or is_whole_list):
            return False
        if paginator.counts:
            return paginator.slides
        return conventions.steps_by_position(trail[-1].call.values(), request.call.values())

    def _reread(self, pages: list[int]) -> Reading | None:
        self._on_recheck()
        trail, is_linked = self._course.trail, not self._course.paginator.counts
        request = trail[pages[0]]
        has_token = is_linked and conventions.adds_token(trail[0].call.values(), request.call.values())
        if not (has_token or self._cap.may_cut):  # an answer that is then dropped may have moved the API on
            self._forecast.add([trail[at].call for at in pages])
        try:
            again = self._read(request)
            if not (has_token and again.page.response.is_blank):
                return again
        except ConnectorError as error:
            if not (has_token and isinstance(error, RefusedError | NoRecordsError)):
                error.remedy = (
                    f"{error.remedy} That was a second reading, which recheck_pages: false turns off.".strip()
                )
                raise
        self.rechecks, self.has_spent_links = False, True  # as with any cursor, the API is trusted to keep the place
        return None

    def _mend(self, stretches: Stretches) -> Generator[list[Record], None, Reading]:
        """Reread the pages until no row can hide between them, and return the current one."""

        def admit(reading: Reading, *, was_read: bool) -> list[Record]:
            new = list(filterfalse(self._ledger.knows, reading.identities))
            if was_read and not self._ledger.keys and len(new) == len(reading.rows) > 1:
                raise ConnectorError(_OTHER_ROWS)  # they may be the old ones, with a later time in each
            stretches.beyond.update(new)
            return self._readings.admit_moved(reading)

        yield admit(stretches.witness, was_read=True)
        for _ in range(MAX_MENDING_PASSES):
            readings = self._look_back(stretches.beyond)
            for reading, after in zip_longest(readings, readings[1:]):
                yield admit(reading, was_read=bool(after and after.rows))  # the last rows may be new ones
            if stretches.cover([reading.identities for reading in readings]):
                return readings[-1]
        raise ConnectorError(
            f"rows keep moving between pages after {self._ledger.rows:,} records, so some may be missed.",
            "Use pagination type offset or cursor, or ask in params for an order that changes less.",
        )

    # For both

    def _look_back(self, beyond: set[Identity]) -> list[Reading]:
        """Reread earlier pages until one starts on a known row, not one `beyond`, so that none can hide before it."""
        self._forecast.clear()
        earlier: list[Reading] = []
        for step in reversed(self._course.trail):
            earlier.insert(0, self._read(step))
            if self._starts_on_known_row(earlier[0]) and earlier[0].identities[0] not in beyond:
                break
        identities = [identity for again in earlier for identity in again.identities]
        if identities and not self._ledger.keys and not any(map(self._ledger.knows, identities)):
            raise ConnectorError(_OTHER_ROWS)
        return earlier

    def _read(self, request: Request) -> Reading:
        self._cap.count_reread()
        return self._readings.get(request)

    def _starts_on_known_row(self, reading: Reading) -> bool:
        return bool(reading.identities) and self._ledger.knows(reading.identities[0])
