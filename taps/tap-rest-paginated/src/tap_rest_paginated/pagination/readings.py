"""Gets a walk's pages, and enters them in its ledger, which lets only new rows through."""

from collections.abc import Callable
from dataclasses import dataclass

from lakehouse_kit import Record
from tap_rest_paginated.http.calls import Call, Source
from tap_rest_paginated.http.http_errors import RefusedError
from tap_rest_paginated.pagination.course import Course
from tap_rest_paginated.pagination.paginators import Request
from tap_rest_paginated.pagination.seen_rows import Identity
from tap_rest_paginated.response.conventions import Envelope
from tap_rest_paginated.response.pages import FailureError, Page, PageReader
from tap_rest_paginated.response.records import NoRecordsError


@dataclass(frozen=True)
class Reading:
    page: Page
    rows: list[Record]  # the page's records, as they are sent
    identities: list[Identity]
    refusal: RefusedError | None = None  # the page was missing, which is fine only if no rows are

    @property
    def fingerprint(self) -> int:
        """The same for a page that comes again, also in another order or, if its rows have ids, with fresh fields."""
        return hash(self.page.ids or tuple(sorted(map(hash, self.identities))))


class Readings:
    def __init__(
        self, source: Source, reader: PageReader, course: Course, shape: Callable[[Page], list[Record]]
    ) -> None:
        self._source = source
        self._reader = reader
        self._course = course
        self._ledger = course.ledger
        self._shape = shape
        self._shown: set[int] = set()
        self._last_row: Identity | None = None
        self._pushed = 0  # coming rows that may be old ones, which inserts have pushed onward
        self._is_behind = False  # the latest page ended among rows that were read before

    def get(self, request: Request) -> Reading:
        course = self._course
        try:
            response = self._source.get(request.call)
            page = self._reader.read(response)
        except RefusedError as error:
            if not course.may_be_missing(request, error.status):
                raise
            return Reading(Page.past_the_end(request.call), [], [], error)
        except NoRecordsError as error:
            if course.trail and not isinstance(error, FailureError) and course.paginator.ends_on(response):
                page = Page(response, Envelope(None, {}), [])
            elif course.is_counted_out:
                page = Page.past_the_end(request.call)
            else:
                raise
        return self._reading(page)

    def identities_at(self, call: Call, retry: bool) -> list[Identity]:
        return self._reading(self._reader.read(self._source.get(call, retry=retry))).identities

    def admit_next(self, request: Request, reading: Reading) -> list[Record]:
        """The new rows of a page that follows on from the last one."""
        return self._admit(reading, self._overlap(request, reading))

    def admit_moved(self, reading: Reading) -> list[Record]:
        """The new rows of a page on which any may have been read before."""
        return self._admit(reading, overlap=None)

    def _reading(self, page: Page) -> Reading:
        rows = self._shape(page)
        # Without keys, mapped columns might make different records look the same.
        return Reading(page, rows, self._ledger.identify(rows if self._ledger.keys else page.records))

    def _admit(self, reading: Reading, overlap: int | None) -> list[Record]:
        page, ledger = reading.page, self._ledger
        # An empty page's total is not believed: many APIs say 0 there, also when they are broken.
        if page.total is not None and (page.records or not self._course.trail):
            is_one_list = self._course.paginator.spans_lists and page.total == len(page.records)
            if is_one_list or self._reader.may_count_one_page(page):
                ledger.vague_total = page.total
            else:
                ledger.note_total(page.total)
        self._last_row = next(reversed(reading.identities), None)
        if overlap is None and reading.identities and ledger.knows(self._last_row):
            self._last_row = None  # rows beyond it may have been read, so the next page cannot just follow on
        if reading.identities:
            self._is_behind = self._last_row is None
        return ledger.admit(reading.rows, reading.identities, overlap)

    def _overlap(self, request: Request, reading: Reading) -> int | None:
        """How many leading rows repeat by design; None if the list has moved or the page was shown before."""
        identities, ledger, total = reading.identities, self._ledger, reading.page.total
        if ledger.keys or not identities:
            return request.overlap
        if self._course.trail and total is not None and total != ledger.total:
            self._pushed = max(1, self._pushed + total - (total if ledger.total is None else ledger.total))
        if self._pushed:
            self._pushed = max(0, self._pushed - len(identities))
            return None
        if self._is_behind and not request.overlap:
            return None
        fingerprint = reading.fingerprint
        if fingerprint in self._shown and len(identities) > request.overlap:
            if not self._course.is_counted_out:
                raise self._course.stuck()
            return None
        self._shown.add(fingerprint)
        return None if request.overlap and identities[0] != self._last_row else request.overlap
