"""Decides after each page whether paging goes on, stops or fails, and what to prefetch. Every function here is pure."""

from collections.abc import Container, Sequence
from contextlib import suppress

from msgspec.structs import replace

from lakehouse_kit import ConnectorError, ErrorKind, classified_as
from tap_rest_paginated.http.calls import Call
from tap_rest_paginated.pagination.paginators import Request
from tap_rest_paginated.pagination.state import FetchedPage, PagingState, RowCounts, Stop

MAX_STALE_PAGES = 3
MAX_GUESSED_PAGES = 5  # empty, in a row, with only the total to say that more follow
MAX_EMPTY_PAGES = 1000  # in a row, each with a way onward
_PAST_THE_END = {400, 404, 416, 422}


def decide(state: PagingState, fetched: FetchedPage, requested: Container[Call]) -> PagingState:
    """Return the state after a page whose rows have been counted. Its `next` is a request, or the reason to stop."""
    request, page, counts, before = fetched.request, fetched.page, state.counts, state.counts_before_page
    # A retry of the first request starts a new scroll, so it skips nothing.
    may_skip_page = page.response.is_retry and state.pages and not state.paginator.is_numbered
    state = replace(
        state,
        pages=state.pages + 1,
        pages_with_rows=state.pages_with_rows + (len(page.records) > request.overlap),
        may_skip_rows=(state.paginator.slides and not request.overlap) if state.pages == 1 else state.may_skip_rows,
        latest=fetched,
        last_with_rows=fetched if page.records or not state.pages else state.last_with_rows,
        retried=fetched if may_skip_page else state.retried,
    )
    if fetched.refusal and counts.is_short and not state.why_short():
        raise fetched.refusal
    has_progressed = counts.rows > before.rows or (counts.total or 0) > (before.total or 0)
    state = _choose_next(_read_end_signals(state, has_progressed=has_progressed), requested)
    if state.retried and state.is_scrolling and counts.total is None:
        raise retried_scroll_error(counts)
    return state


def decide_again(state: PagingState, reread: FetchedPage, requested: Container[Call]) -> PagingState:
    """Replace the last decision, since rows have shifted and its page now reads differently."""
    state = replace(state, latest=reread)
    if reread.rows and state.counts.rows > state.counts_before_page.rows:
        state = _read_end_signals(state, has_progressed=True)
    return _choose_next(state, requested)


def guess_requests(state: PagingState, earlier: Sequence[Request]) -> list[Request]:
    """Return the next request, and those that would follow if each page were like the latest. They are prefetched.

    A page that came early is as good as any: both sides of each page boundary are checked, whichever was read first.
    """
    certain, page, guesses = state.next, state.latest.page, list(earlier[1:])
    if not (state.prefetch_depth and state.paginator.is_numbered and isinstance(certain, Request)):
        return []
    if not guesses or guesses[0].call != certain.call:
        guesses = [certain]
    is_full = len(page.records) >= certain.stride > 0
    most = min(state.prefetch_depth, state.requests_left, _pages_left(state, certain)) if is_full else 0
    with suppress(ConnectorError):  # if the guess is right, the error comes again in its turn
        while len(guesses) < most and (guess := state.paginator.after(guesses[-1], page)):
            guesses.append(guess)
    return guesses


def may_be_missing(state: PagingState, request: Request, status: int) -> bool:
    """Only a page that the API did not announce, or one beyond its own count, may be refused."""
    is_guess = not (state.is_next_announced or request.overlap) or state.counts.total is not None
    if status == 404 and state.paginator.is_numbered and state.pages and is_guess:
        return True
    return status in _PAST_THE_END and state.is_count_reached


def retried_scroll_error(counts: RowCounts) -> ConnectorError:
    """The retry gets the page after the one that was lost. Only the API's total can show that none was."""
    cause = "a request was retried, and a scroll token moves on with each request, so a page may be missing"
    if counts.total is None:
        return ConnectorError(f"{cause}.", "Run again. If the API can give a total, set total_path to check it.")
    return ConnectorError(f"{cause}: the API reports {counts.total:,} records, and {counts.rows:,} came.", "Run again.")


def _read_end_signals(state: PagingState, *, has_progressed: bool) -> PagingState:
    request, page, page_count = state.latest.request, state.latest.page, state.page_count
    if page.records and not request.overlap and (count := page.envelope.page_count()):
        page_count = None if count.value == 1 and state.paginator.is_list_per_page else count.value
    is_empty = len(page.records) <= request.overlap and not has_progressed
    return replace(
        state,
        page_count=page_count,
        is_next_announced=page.promises_more or state.pages < (page_count or 0),
        flag_says_more=state.flag_says_more if page.response.is_blank else bool(state.paginator.says_more(page)),
        empty_pages=state.empty_pages + 1 if is_empty else 0,
        stale_pages=0 if has_progressed else state.stale_pages + (not is_empty),
    )


def _choose_next(state: PagingState, requested: Container[Call]) -> PagingState:
    request, page = state.latest.request, state.latest.page
    step = _reason_to_stop(state) or state.paginator.after(request, page) or Stop.NO_NEXT_PAGE
    if isinstance(step, Request) and step.call in requested:
        if step.call == request.call and _is_scroll(state):
            state = replace(state, is_scrolling=True)
        elif state.counts.has_all or not (page.records or page.envelope.has_more()):
            step = Stop.REPEATED_REQUEST
        else:
            raise state.loop_error()
    if isinstance(step, Stop):
        return replace(state, next=Stop.CAPPED if state.is_capped else step)
    _refuse_endless_paging(state)
    if state.requests_left > 0:
        return replace(state, next=step)
    is_capped = state.is_capped or page.promises_more or not state.counts.has_all
    return replace(state, next=Stop.CAPPED if is_capped else Stop.COUNT_REACHED, is_capped=is_capped)


def _reason_to_stop(state: PagingState) -> Stop | None:
    """The reason to stop even if the paginator has a next request, as one that numbers its pages always has."""
    request, page, counts, paginator = state.latest.request, state.latest.page, state.counts, state.paginator
    if paginator.is_last(page) and not (paginator.is_list_per_page or (paginator.is_numbered and counts.is_short)):
        return Stop.LAST_PAGE
    if state.stale_pages and state.is_count_reached:  # some APIs send their last page again past the end
        return Stop.COUNT_REACHED
    has_lost_overlap = request.overlap and not page.records and not counts.has_all
    knows_more = state.is_next_announced or paginator.knows_its_end(is_counted=counts.total is not None)
    if not paginator.is_numbered or knows_more or has_lost_overlap:
        return None
    # A short page alone is no end, and nor is the total alone: some APIs cap either.
    if counts.has_all and len(page.records) < request.stride:
        return Stop.COUNT_REACHED
    are_rows_due = counts.is_short or state.is_page_withheld
    return Stop.EMPTY_PAGE if state.empty_pages >= (MAX_GUESSED_PAGES if are_rows_due else 1) else None


def _is_scroll(state: PagingState) -> bool:
    """Whether the same request again may get further rows."""
    if state.stale_pages or state.pages < 2:
        return False
    if state.empty_pages:
        return state.is_scrolling and bool(state.paginator.says_more(state.latest.page))
    # Without a total, a key or ids, a page that repeats with a fresh time in each row would look new for ever.
    can_detect_loop = state.counts.total is not None or state.keys or state.latest.page.ids
    return state.is_scrolling or (bool(can_detect_loop) and not state.counts.has_all)


def _pages_left(state: PagingState, request: Request) -> float:
    counts = state.counts
    if counts.total is not None:
        return (counts.total - counts.rows) // max(1, request.stride - request.overlap) + 1
    if counts.rows == counts.ambiguous_total:
        return 1
    return state.page_count - state.pages if state.page_count else float("inf")


@classified_as(ErrorKind.CONFIGURATION)
def _refuse_endless_paging(state: PagingState) -> None:
    counts = state.counts
    if state.stale_pages >= MAX_STALE_PAGES:
        raise state.loop_error()
    excess = counts.rows - counts.least_total if counts.exceeds_total and not state.keys else 0
    if excess > MAX_STALE_PAGES * len(state.latest.rows) > 0:
        raise ConnectorError(
            f"{counts.rows:,} records have come, but the API reports {counts.total:,}, so it may repeat itself.",
            f"Check {state.paginator.setting}, and set primary_keys, or check_total: false if that count is no total.",
        )
    if state.empty_pages >= MAX_EMPTY_PAGES:
        cause = f"the API sent {MAX_EMPTY_PAGES:,} empty pages in a row and still offers more."
        raise ConnectorError(cause, f"Check {state.paginator.setting}.")
