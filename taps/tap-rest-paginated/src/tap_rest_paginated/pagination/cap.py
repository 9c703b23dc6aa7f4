"""The user's cap on a walk's requests. A read that it cuts short is a trial, which spends none of them on a proof."""

from tap_rest_paginated.pagination.seen_rows import SeenRows
from tap_rest_paginated.response.pages import Page


class AtCapError(Exception):
    """A page would have to be read again, but the cap allows no further request."""


class Cap:
    def __init__(self, limit: int | None, ledger: SeenRows, *, is_shared: bool = False) -> None:
        """If it `is_shared`, more walks may follow, so that none can tell whether the run will end within it."""
        #: Those that count: the pages, and the rereads of what may yet be a trial.
        self.requests = 0
        #: Whether it has cut the walk short.
        self.has_cut = False
        #: The last page has been read, within the cap.
        self.has_fitted = False
        self._limit = limit
        self._ledger = ledger
        self._is_shared = is_shared

    @property
    def left(self) -> float:
        return float("inf") if self._limit is None else self._limit - self.requests

    @property
    def is_reached(self) -> bool:
        return self.left <= 0

    @property
    def may_cut(self) -> bool:
        """Whether there is a cap, and nothing shows yet that the read will end within it, proven."""
        if self._limit is None or self._is_shared or self.has_cut:
            return self._limit is not None
        total, rows = self._ledger.total, self._ledger.rows
        return not (self.has_fitted or (total is not None and total * self.requests <= rows * self._limit))

    @property
    def will_cut(self) -> bool:
        """Whether the API's total lies beyond it."""
        return self.may_cut and self._ledger.total is not None and not self._is_shared

    def count_reread(self) -> None:
        if self.may_cut:
            if self.is_reached:
                raise AtCapError
            self.requests += 1

    def ends_walk(self, page: Page, *, has_next: bool) -> bool:
        """Whether the walk ends after `page` as a trial."""
        is_at_cap = has_next and self.is_reached
        self.has_cut |= is_at_cap and (not self._ledger.has_all or page.promises_more)
        return self.has_cut and (is_at_cap or not has_next)
