"""Reads a stream's pages in turn, so that each row that is there throughout comes out once."""

from collections.abc import Callable, Generator, Iterator

from msgspec.structs import replace

from lakehouse_kit import ConnectorError, Proof, Record
from tap_rest_paginated.http.calls import Call, Source
from tap_rest_paginated.pagination import completeness
from tap_rest_paginated.pagination.cap import AtCapError, Cap
from tap_rest_paginated.pagination.completeness import EndOfPaging
from tap_rest_paginated.pagination.course import Course
from tap_rest_paginated.pagination.forecast import Forecast
from tap_rest_paginated.pagination.links import LinkParameters
from tap_rest_paginated.pagination.paginators import Paginator, Request
from tap_rest_paginated.pagination.readings import Reading, Readings
from tap_rest_paginated.pagination.rereading import Rereader
from tap_rest_paginated.pagination.result import PagingResult, Verdict
from tap_rest_paginated.pagination.scrolling import ScrollRetries
from tap_rest_paginated.pagination.seen_rows import SeenRows, SeenVersions
from tap_rest_paginated.response.pages import Page, PageReader


class PageIterator:
    def __init__(
        self,
        call: Call,
        source: Source,
        reader: PageReader,
        paginator: Paginator,
        ledger: SeenRows,
        shape: Callable[[Page], list[Record]] = lambda page: page.records,
        *,
        cap: Cap | None = None,
        ahead: int = 0,
        is_window: bool = False,
        rechecks: bool = True,
        on_recheck: Callable[[], None] = lambda: None,
    ) -> None:
        """`ahead` is how many pages may be asked for before their turn."""
        self.cap = cap or Cap(None, ledger)
        self.pages_with_rows = 0
        #: Set once the read has reached the end of the list.
        self.verdict: Verdict | None = None
        self._is_window = is_window
        self._reader = reader
        self._paginator = paginator
        self._ledger = ledger
        self._course = Course(paginator, ledger)
        self._forecast = Forecast(source, paginator, ahead)
        self._readings = Readings(source, reader, self._course, shape)
        self.rereader = Rereader(self._readings, self._course, self.cap, self._forecast, on_recheck)
        self.rereader.rechecks = rechecks
        self._call = call

    @property
    def result(self) -> PagingResult:
        seen, trail, verdict = self._ledger, self._course.trail, self.verdict
        is_counted = verdict is not None and verdict.proof is Proof.SOURCE_COUNT
        return PagingResult(
            rows=seen.rows,
            pages=len(trail),
            requests=self.cap.requests,
            duplicates=seen.repeats,
            updates=seen.rows - len(seen.versions) if isinstance(seen, SeenVersions) else 0,
            source_rows=seen.total if verdict is None else seen.source_rows if is_counted else None,
            is_capped=self.cap.has_cut,
            exceeds_total=seen.has_too_many,
            has_single_use_links=self.rereader.has_spent_links,
            verdict=verdict,
            total=seen.total,
            least_total=seen.least_total,
            is_short=seen.is_short,
            pages_with_rows=self.pages_with_rows,
            may_skip_rows=len(trail) > 1 and not trail[1].overlap and self._paginator.slides,
        )

    def skip_rechecks(self) -> None:
        """For a caller that will read the whole list again."""
        self.rereader.rechecks = False

    def __iter__(self) -> Iterator[list[Record]]:
        try:
            yield from self._blocks(self._paginator.first(self._call))
        except AtCapError:
            self.cap.has_cut = True
        finally:
            self._forecast.clear()

    def _blocks(self, request: Request) -> Iterator[list[Record]]:
        ledger, course, cap = self._ledger, self._course, self.cap
        last_rows: tuple[Request, Page] | None = None
        before: Reading | None = None
        links, retries = LinkParameters(request.call), ScrollRetries(course)
        while True:
            rows_before, total_before = ledger.rows, ledger.total
            cap.requests += 1
            request, reading = links.read(request, self._readings.get)
            reading = yield from self._take(request, reading)
            page = reading.page
            last_rows = (request, page) if page.records or not last_rows else last_rows
            if reading.refusal and ledger.is_short and not course.why_short(*last_rows):
                raise reading.refusal
            if before:
                self.rereader.note_seam(request, before, reading)
            self.pages_with_rows += len(page.records) > request.overlap
            course.add(request)
            grew = (ledger.total or 0) > (total_before or 0)
            course.note(request, page, progressed=grew or ledger.rows > rows_before)
            following = course.after(request, page)
            retries.note(request, reading)
            if cap.ends_walk(page, has_next=following is not None):
                return
            cap.has_fitted = following is None or cap.is_reached
            if mended := (yield from self.rereader.recheck(is_last=cap.has_fitted)):
                reading, page = mended, mended.page
                if page.records and ledger.rows > rows_before:
                    course.note(request, page, progressed=True)
                following = course.after(request, page)
            if following is None or cap.is_reached:
                break
            cap.has_fitted = False
            request, before = following, reading
            self._forecast.update(request, page, min(course.pages_left(request), cap.left))
        if not cap.ends_walk(page, has_next=following is not None):
            retries.check(self._readings.identities_at)
            verdict = self._prove(page, *last_rows)
            self.verdict = replace(verdict, proof=Proof.NONE) if links.were_lost else verdict

    def _take(self, request: Request, reading: Reading) -> Generator[list[Record], None, Reading]:
        """Yields the next page's new rows, and any that it shows to have slid back onto earlier ones."""
        if not self.rereader.shows_a_move(request, reading):
            yield self._readings.admit_next(request, reading)
        elif self.cap.will_cut:
            self.cap.has_cut = True  # no request goes to the proof of a trial
            yield self._readings.admit_moved(reading)
        else:
            reading = yield from self.rereader.catch_up(request, reading)
        return reading

    def _prove(self, final: Page, request: Request, page: Page) -> Verdict:
        """`final` is the last page of all, and `page` the last with rows."""
        paginator, ledger, course = self._paginator, self._ledger, self._course
        self._forecast.clear()
        if course.withholds_a_page(final):
            raise ConnectorError(
                f"after {ledger.rows:,} records the API said that more follow, but then answered "
                f"{final.response.status} with nothing.",
                f"Run again, or check {paginator.setting}.",
            )
        for probe in paginator.probes(course.trail[0], request, page) if ledger.total is None else ():
            if completeness.finds_new_rows(probe, self._readings.identities_at, ledger):
                raise ConnectorError(probe.problem)
        why_short = course.why_short(request, page) if ledger.is_short else None
        read_rows = self._readings.identities_at
        end = EndOfPaging(paginator, ledger, self._reader, final, len(course.trail), read_rows, self._is_window)
        return end.verdict(why_short)
