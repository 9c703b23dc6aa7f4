"""Guesses the next numbered pages, so that they can be fetched while the walk is busy.

A page that came early is as good as any: the walk checks both sides of each seam, whichever was read first.
"""

from collections import deque
from contextlib import suppress

from lakehouse_kit import ConnectorError
from tap_rest_paginated.http.calls import Call, Source
from tap_rest_paginated.pagination.paginators import Paginator, Request
from tap_rest_paginated.response.pages import Page


class Forecast:
    def __init__(self, source: Source, paginator: Paginator, depth: int) -> None:
        self._source = source
        self._paginator = paginator
        self._depth = depth
        self._coming: deque[Request] = deque()

    def update(self, following: Request, page: Page, pages_left: float) -> None:
        """`following` is certain. The ones after it are those that would come if each page were like `page`."""
        if not (self._depth and self._paginator.counts):
            return
        coming = self._coming
        if coming:
            coming.popleft()
        if not coming or coming[0].call != following.call:
            coming.clear()
            coming.append(following)
        is_full = len(page.records) >= following.stride > 0
        with suppress(ConnectorError):  # the walk itself gets there, if the guess is right
            while is_full and len(coming) < min(self._depth, pages_left):
                if not (guess := self._paginator.after(coming[-1], page)):
                    break
                coming.append(guess)
        self._source.expect([request.call for request in coming])

    def add(self, calls: list[Call]) -> None:
        """These come between the current page and those that were guessed."""
        if self._depth:
            self._source.expect([*calls[: self._depth], *(request.call for request in list(self._coming)[1:])])

    def clear(self) -> None:
        if self._depth:
            self._coming.clear()
            self._source.expect([])
