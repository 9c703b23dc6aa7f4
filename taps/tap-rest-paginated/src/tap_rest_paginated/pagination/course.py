"""The pages that a walk has asked for, and from what they held, whether another comes or the API is stuck."""

from lakehouse_kit import ConnectorError
from tap_rest_paginated.http.calls import Call
from tap_rest_paginated.pagination.paginators import Paginator, Request
from tap_rest_paginated.pagination.seen_rows import SeenRows
from tap_rest_paginated.response.pages import Page

MAX_STALE_PAGES = 3  # in a row, with rows but no new one
MAX_GUESSED_PAGES = 5  # empty, in a row, with only the total to say that more follow
MAX_EMPTY_PAGES = 1000  # in a row, each with a way onward
_PAST_THE_END = {400, 404, 416, 422}


class Course:
    def __init__(self, paginator: Paginator, ledger: SeenRows) -> None:
        self.paginator = paginator
        self.ledger = ledger
        self.trail: list[Request] = []
        #: The pages in a row that have had no rows of their own.
        self.empty = 0
        #: The API moves on with each request, while its token stays the same. No page can then be read again.
        self.is_scrolling = False
        self._asked: set[Call] = set()
        self._page_count: int | None = None
        self._promised = False
        self._is_owed_a_page = False  # by a flag, and nothing but blank answers have come since
        self._stale = 0

    @property
    def is_counted_out(self) -> bool:
        """Whether the API's count of rows or of pages has been reached."""
        if self._page_count is None or self.trail[-1].overlap:  # pages that overlap outnumber the API's own
            return self.ledger.has_all
        return self.ledger.has_all or len(self.trail) >= self._page_count

    def may_be_missing(self, request: Request, status: int) -> bool:
        """Only a page that the API did not announce, or one beyond its own count, may be refused."""
        guessed = status == 404 and self.paginator.counts and bool(self.trail)
        guessed = guessed and (not (self._promised or request.overlap) or self.ledger.total is not None)
        return guessed or (status in _PAST_THE_END and self.is_counted_out)

    def withholds_a_page(self, page: Page) -> bool:
        """Whether the API has said that more follow, and then answered with nothing."""
        return self._is_owed_a_page and page.response.is_blank and not self.ledger.has_all

    def add(self, request: Request) -> None:
        self.trail.append(request)
        self._asked.add(request.call)

    def note(self, request: Request, page: Page, *, progressed: bool) -> None:
        if page.records and not request.overlap and (count := page.envelope.page_count()):
            self._page_count = None if count.value == 1 and self.paginator.spans_lists else count.value
        self._promised = page.promises_more or len(self.trail) < (self._page_count or 0)
        if not page.response.is_blank:
            self._is_owed_a_page = bool(self.paginator.says_more(page))
        self.empty = self.empty + 1 if len(page.records) <= request.overlap and not progressed else 0
        if progressed:
            self._stale = 0
        elif not self.empty:
            self._stale += 1

    def after(self, request: Request, page: Page) -> Request | None:
        following = None if self._ends_on(request, page) else self.paginator.after(request, page)
        if following is None:
            return None
        if following.call == request.call and self._scrolls(page):
            self.is_scrolling = True
        elif following.call in self._asked:
            if self.ledger.has_all or not (page.records or page.envelope.has_more()):
                return None
            raise self.stuck()
        self._refuse_endless(page)
        return following

    def pages_left(self, request: Request) -> float:
        """A guess, with `request` as the next."""
        total, rows = self.ledger.total, self.ledger.rows
        if total is not None:
            return (total - rows) // max(1, request.stride - request.overlap) + 1
        if rows == self.ledger.vague_total:
            return 1
        return self._page_count - len(self.trail) if self._page_count else float("inf")

    def why_short(self, request: Request, page: Page) -> str | None:
        return self.paginator.why_short(self.trail[0], request, page, self.ledger.least_total or 0)

    def stuck(self) -> ConnectorError:
        return ConnectorError(
            f"the API repeats a page after {self.ledger.rows:,} records, so it loops or ignores the paging parameter.",
            f"Check {self.paginator.setting}.",
        )

    def _scrolls(self, page: Page) -> bool:
        """Whether the same request again may get further rows."""
        if self._stale or len(self.trail) < 2:
            return False
        if self.empty:
            return self.is_scrolling and bool(self.paginator.says_more(page))
        ledger = self.ledger
        # Without a total, a key or ids, a page that repeats with a fresh time in each row would look new for ever.
        can_tell_a_loop = ledger.total is not None or ledger.keys or page.ids
        return self.is_scrolling or (bool(can_tell_a_loop) and not ledger.has_all)

    def _ends_on(self, request: Request, page: Page) -> bool:
        ledger, paginator = self.ledger, self.paginator
        if paginator.is_last(page) and not (paginator.spans_lists or (paginator.counts and ledger.is_short)):
            return True
        if self._stale and self.is_counted_out:  # some APIs answer past the end with their last page
            return True
        lost_overlap = request.overlap and not page.records and not ledger.has_all
        is_told = self._promised or paginator.knows_its_end(is_counted=ledger.total is not None)
        if not paginator.counts or is_told or lost_overlap:
            return False
        # A short page alone is no end, and nor is the total alone: some APIs cap either.
        if ledger.has_all and len(page.records) < request.stride:
            return True
        is_due = ledger.is_short or self.withholds_a_page(page)
        return bool(self.empty) and (not is_due or self.empty >= MAX_GUESSED_PAGES)

    def _refuse_endless(self, page: Page) -> None:
        ledger, setting = self.ledger, self.paginator.setting
        if self._stale >= MAX_STALE_PAGES:
            raise self.stuck()
        beyond_total = ledger.rows - (ledger.total or 0) if ledger.has_too_many and not ledger.keys else 0
        if beyond_total > MAX_STALE_PAGES * len(page.records) > 0:
            raise ConnectorError(
                f"{ledger.rows:,} records have come, but the API reports {ledger.total:,}, so it may repeat itself.",
                f"Check {setting}, and set primary_keys, or check_total: false if that count is no total.",
            )
        if self.empty >= MAX_EMPTY_PAGES:
            raise ConnectorError(
                f"the API sent {MAX_EMPTY_PAGES:,} empty pages in a row and still offers more.", f"Check {setting}."
            )
