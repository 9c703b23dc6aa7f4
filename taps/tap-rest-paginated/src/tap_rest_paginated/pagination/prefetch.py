"""Guesses the next numbered pages, so that they can be fetched in the background.

A page that came early is as good as any: both sides of each page boundary are checked, whichever was read first.
"""

from contextlib import suppress

from lakehouse_kit import ConnectorError
from tap_rest_paginated.pagination.paginators import Request
from tap_rest_paginated.pagination.state import PagingState


def guess_requests(state: PagingState) -> list[Request]:
    """The next request, which is certain, and those that would follow if each page were like the latest."""
    certain, page, guesses = state.next, state.latest.page, list(state.prefetched[1:])
    if not (state.prefetch_depth and state.paginator.counts and isinstance(certain, Request)):
        return []
    if not guesses or guesses[0].call != certain.call:
        guesses = [certain]
    is_full = len(page.records) >= certain.stride > 0
    most = min(state.prefetch_depth, state.requests_left, _pages_left(state, certain)) if is_full else 0
    with suppress(ConnectorError):  # if the guess is right, the error comes again in its turn
        while len(guesses) < most and (guess := state.paginator.after(guesses[-1], page)):
            guesses.append(guess)
    return guesses


def _pages_left(state: PagingState, request: Request) -> float:
    counts = state.counts
    if counts.total is not None:
        return (counts.total - counts.rows) // max(1, request.stride - request.overlap) + 1
    if counts.rows == counts.vague_total:
        return 1
    return state.page_count - state.pages if state.page_count else float("inf")
