"""Defines the frozen state of the read of one list."""

from collections.abc import Hashable, Sequence
from enum import Enum
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from lakehouse_kit import ConnectorError, ErrorKind, Record
from tap_rest_paginated.http.calls import Call
from tap_rest_paginated.http.http_errors import RefusedError
from tap_rest_paginated.pagination.paginators import Paginator, Request
from tap_rest_paginated.response.pages import Page


class Stop(Enum):
    """Why paging ended. That alone does not prove the read whole."""

    LAST_PAGE = "the page says that it is the last"
    NO_NEXT_PAGE = "the paginator has no next request"
    COUNT_REACHED = "the API's count of rows or pages is reached"
    EMPTY_PAGE = "the page is empty"
    REPEATED_REQUEST = "the next request was made before, and no rows are due"
    CAPPED = "the cap on pages cut the read short"


class FetchedPage(Struct, frozen=True):
    request: Request
    page: Page
    rows: list[Record] = []  # the page's records, shaped for the table
    identities: list[Any] = []  # one for each row: its key, or else a hash of its content
    refusal: RefusedError | None = None  # the page was missing, which is fine only if no rows are


NO_PAGE = FetchedPage(Request(Call("")), Page.past_the_end(Call("")))


class PageEdge(Struct, frozen=True):
    """The first or the last row of a page, kept to compare with a second read of that page."""

    request: Request
    side: int  # 0 or -1
    record: Record
    identities: list[Hashable]  # of all the page's rows
    ids: list[str] | None  # likewise, if the rows have no key but distinct ids
    is_consecutive: bool  # its integer id is next to that of the row across the boundary


class RowCounts(Struct, frozen=True):
    """How many rows have come, and how many the API says there are."""

    rows: int = 0
    duplicates: int = 0  # dropped, because their key came before
    identical: int = 0  # kept, though equal to an earlier row, because there is no key
    updates: int = 0  # kept, as newer versions of earlier rows
    displaced: int = 0  # pushed out of sight by updates, and left to the next incremental pass
    totals: tuple[int, ...] = ()  # each value that the API's total has had
    ambiguous_total: int | None = None  # may count the first page alone, so it proves nothing if other rows follow

    @property
    def total(self) -> int | None:
        return self.totals[-1] if self.totals else None

    @property
    def least_total(self) -> int:
        """No more rows than this were there throughout the read."""
        return min(self.totals, default=0)

    @property
    def is_short(self) -> bool:
        return self.rows + self.displaced < self.least_total

    @property
    def has_all(self) -> bool:
        return self.total is not None and self.rows >= self.total

    @property
    def exceeds_total(self) -> bool:
        """Whether more rows came than the API counted, although its count never changed."""
        return len(self.totals) == 1 and self.rows > self.totals[0]

    @property
    def matches_total(self) -> bool:
        """A list that changed may match no total. A row that came in two versions may stand in for a missing one."""
        return self.rows in (*self.totals, self.ambiguous_total) and not self.updates


class PagingState(Struct, frozen=True, kw_only=True):
    """Everything that the next decision depends on, except the seen rows."""

    paginator: Paginator
    first: Request
    next: Request | Stop
    keys: Sequence[str] = ()
    max_requests: int | None = None
    shares_cap: bool = False  # with lists that follow, so this one cannot tell whether the run will fit
    is_window: bool = False  # a date window, which is read again in halves if it ends short
    prefetch_depth: int = 0
    rechecks: bool = True

    # Progress
    counts: RowCounts = RowCounts()
    counts_before_page: RowCounts = RowCounts()
    requests: int = 0  # that count toward the cap: the pages, and rereads while the read may be capped
    pages: int = 0
    pages_with_rows: int = 0
    latest: FetchedPage = NO_PAGE
    last_with_rows: FetchedPage = NO_PAGE
    is_capped: bool = False

    # What the pages say about the end
    page_count: int | None = None
    is_next_announced: bool = False  # by the latest page, or by the page count
    flag_says_more: bool = False  # on the latest response that was not blank
    empty_pages: int = 0  # in a row
    stale_pages: int = 0  # in a row, with rows but no new one
    is_scrolling: bool = False  # the token stays the same while the API moves on, so no page can be read again
    retried: FetchedPage | None = None  # the latest page that needed a retry, which in a scroll skips a page

    # Rows that shift between pages
    may_skip_rows: bool = False  # the pages do not overlap, so a row can move from one to another unseen
    is_sorted: bool = True  # by an integer id, on all pages so far
    boundaries: tuple[list[PageEdge], ...] = ()  # where two pages meet without an overlap, until rechecked

    def counts_with_total(self, page: Page) -> RowCounts:
        counts, total = self.counts, page.total
        # An empty page's total is not believed: many APIs say 0 there, also when they are broken.
        if total is None or (self.pages and not page.records):
            return counts
        if page.has_ambiguous_total or (self.paginator.is_list_per_page and total == len(page.records)):
            return replace(counts, ambiguous_total=total)
        return counts if total == counts.total else replace(counts, totals=(*counts.totals, total))

    @property
    def requests_left(self) -> float:
        return float("inf") if self.max_requests is None else self.max_requests - self.requests

    @property
    def may_be_capped(self) -> bool:
        """Whether there is a cap, and nothing shows yet that the read will fit in it."""
        if self.max_requests is None or self.shares_cap or self.is_capped:
            return self.max_requests is not None
        total = self.counts.total
        will_fit = total is not None and total * self.requests <= self.counts.rows * self.max_requests
        return not (will_fit or isinstance(self.next, Stop))

    @property
    def is_count_reached(self) -> bool:
        """Whether the API's count of rows or of pages is reached. Pages that overlap outnumber the API's own."""
        has_all_pages = self.page_count is not None and self.pages >= self.page_count
        return self.counts.has_all or (has_all_pages and not self.latest.request.overlap)

    @property
    def is_page_withheld(self) -> bool:
        """Whether the API said that more follow, and then sent a blank response."""
        return self.flag_says_more and self.latest.page.response.is_blank and not self.counts.has_all

    def why_short(self) -> str | None:
        return self.paginator.why_short(self.last_with_rows.request, self.last_with_rows.page, self.counts.least_total)

    def loop_error(self) -> ConnectorError:
        return ConnectorError(
            f"the API repeats a page after {self.counts.rows:,} records, so it loops or ignores the paging parameter.",
            f"Check {self.paginator.setting}.",
            kind=ErrorKind.CONFIGURATION,
        )
