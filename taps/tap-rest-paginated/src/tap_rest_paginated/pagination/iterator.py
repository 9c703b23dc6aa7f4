"""Runs the paging loop: it makes the requests that `decision` and `shifts` ask for, and yields the rows."""

import logging
import threading
from collections.abc import Generator, Iterator, Sequence
from itertools import chain, zip_longest

from msgspec.structs import replace

from lakehouse_kit import ConnectorError, ErrorKind, Proof, Record
from tap_rest_paginated.http.http_errors import RefusedError
from tap_rest_paginated.pagination import decision, shifts
from tap_rest_paginated.pagination.completeness import CompletenessCheck
from tap_rest_paginated.pagination.fetcher import PageFetcher
from tap_rest_paginated.pagination.paginators import Request
from tap_rest_paginated.pagination.result import PagingResult, Verdict
from tap_rest_paginated.pagination.seen_rows import Identity
from tap_rest_paginated.pagination.state import NO_PAGE, FetchedPage, PagingState, Stop
from tap_rest_paginated.response.conventions import adds_token
from tap_rest_paginated.response.records import NoRecordsError

MAX_RECOVERY_PASSES = 12

_logger = logging.getLogger("tap-rest-paginated")


class _CapReachedError(Exception):
    """A page has to be read again, but the cap allows no further request."""


class RecheckHint:
    """Logs why pages are read twice, once for all the lists of a stream."""

    def __init__(self, stream: str) -> None:
        self._stream = stream
        self._once = threading.Lock()

    def log(self) -> None:
        if self._once.acquire(blocking=False):
            _logger.info(
                "Stream %r: reading pages a second time, to see whether a row has moved between two. For a list "
                "that does not change, or a tight quota, set recheck_pages: false.",
                self._stream,
            )


class PageIterator:
    """Yields the new rows of each page of one list.

    A recheck reads the pages around a boundary a second time. If rows have shifted, recovery rereads earlier pages.
    """

    def __init__(self, state: PagingState, fetcher: PageFetcher, hint: RecheckHint | None) -> None:
        self.state = state
        self._fetcher = fetcher
        self._seen = fetcher.seen
        self._hint = hint
        self._verdict: Verdict | None = None
        self._history: list[Request] = []  # one for each page so far
        self._guesses: Sequence[Request] = ()
        self._found_by_reread: set[Identity] = set()  # since the last recheck
        self._has_single_use_links = False

    def __iter__(self) -> Iterator[list[Record]]:
        try:
            while isinstance(request := self.state.next, Request):
                fetched = yield from self._read_page(request)
                self._history.append(fetched.request)
                self.state = decision.decide(shifts.add_boundary(self.state, fetched), fetched, self._seen.calls)
                if shifts.is_recheck_due(self.state):
                    yield from self._recheck()
                self._prefetch(decision.guess_requests(self.state, self._guesses))
            _logger.debug("Paging stopped on page %d: %s.", self.state.pages, request.value)
            if request is not Stop.CAPPED:
                self._verdict = CompletenessCheck(self.state, self._fetcher).verdict()
        except _CapReachedError:
            self.state = replace(self.state, is_capped=True)
        finally:
            self._prefetch([])
            # A response counts toward max_memory_mb for as long as anything holds it.
            self.state = replace(self.state, latest=NO_PAGE, last_with_rows=NO_PAGE, retried=None)

    @property
    def result(self) -> PagingResult:
        counts, verdict = self.state.counts, self._verdict
        proven_rows = counts.rows if verdict and verdict.proof is Proof.SOURCE_COUNT else None
        return PagingResult(
            requests=self.state.requests,
            duplicates=counts.duplicates,
            updates=counts.updates,
            source_rows=proven_rows if verdict else counts.total,
            is_capped=self.state.is_capped,
            exceeds_total=counts.exceeds_total,
            has_single_use_links=self._has_single_use_links,
            verdict=verdict,
        )

    def skip_rechecks(self) -> None:
        """Recheck no more page boundaries. A caller may ask for that if it will read the whole list again."""
        self.state = replace(self.state, rechecks=False)

    def _read_page(self, request: Request) -> Generator[list[Record], None, FetchedPage]:
        """Yield the next page's new rows, and any that it shows to have shifted onto earlier pages."""
        state = self.state
        self.state = state = replace(state, requests=state.requests + 1, counts_before_page=state.counts)
        fetched = self._fetcher.fetch_next(state, request)
        if not shifts.shows_shift(state, fetched, self._seen):
            yield self._admit(fetched, has_shifted=False)
            return fetched
        if state.may_be_capped and state.counts.totals and not state.shares_cap:
            self.state = replace(state, is_capped=True)  # the total lies beyond the cap, so do not go back
            yield self._admit(fetched)
            return fetched
        # This page is read again too: an insert in the meantime pushes rows back onto it.
        pages = [*self._look_back(set()), fetched, self._reread(fetched.request)]
        self._found_by_reread.update(*map(self._unseen, pages))
        yield from map(self._admit, pages)
        return pages[-1]

    def _recheck(self) -> Iterator[list[Record]]:
        """Read the pages at the unchecked boundaries again. If one has changed, recover the rows that shifted."""
        state, suspects = self.state, self._found_by_reread
        self.state, self._found_by_reread = replace(state, boundaries=()), set()
        pages = shifts.edges_to_recheck(state)
        requests = list(pages)
        for at, request in enumerate(requests):
            if not (again := self._recheck_page(request, requests[at : at + state.prefetch_depth])):
                return
            if not all(shifts.is_unchanged(edge, again, self._seen) for edge in pages[request]):
                reads = [[edge.identities for edge in boundary] for boundary in state.boundaries]
                yield from self._recover(again, reads, suspects.union(*chain.from_iterable(reads)))
                return

    def _recheck_page(self, request: Request, upcoming: list[Request]) -> FetchedPage | None:
        """Read the page again, or return None if its link works only once."""
        if self._hint:
            self._hint.log()
        state = self.state
        has_token = not state.paginator.is_numbered and adds_token(state.first.call, request.call)
        if not (has_token or state.may_be_capped):  # a prefetch that is then dropped may have moved the API on
            self._prefetch(self._guesses, upcoming)
        try:
            again = self._reread(request)
            if not (has_token and again.page.response.is_blank):
                return again
        except ConnectorError as error:
            if not (has_token and isinstance(error, RefusedError | NoRecordsError)):
                error.remedy = f"{error.remedy} That was a second read, which recheck_pages: false turns off.".strip()
                raise
        # As with any cursor, the API is trusted to keep the position.
        self._has_single_use_links = True
        self.skip_rechecks()
        return None

    def _recover(
        self, changed: FetchedPage, reads: list[list[list[Identity]]], suspects: set[Identity]
    ) -> Iterator[list[Record]]:
        """Reread the pages until no row can hide between them. Each of `reads` has the rows of adjacent pages."""

        def admit(page: FetchedPage, *, was_read: bool) -> list[Record]:
            new = self._unseen(page)
            if was_read and not self._seen.keys and len(new) == len(page.rows) > 1:
                raise _unstable_rows_error()  # they may be the old ones, with a later time in each
            suspects.update(new)
            return self._admit(page)

        yield admit(changed, was_read=True)  # if each request moves the API on, no later response has its rows
        for _ in range(MAX_RECOVERY_PASSES):
            pages = self._look_back(suspects)
            for page, after in zip_longest(pages, pages[1:]):
                yield admit(page, was_read=bool(after and after.rows))  # the last rows may be new ones
            reads.append([page.identities for page in pages])
            if shifts.is_gapless(reads):
                self.state = decision.decide_again(self.state, pages[-1], self._seen.calls)
                return
        raise ConnectorError(
            f"rows keep moving between pages after {self.state.counts.rows:,} records, so some may be missed.",
            "Use pagination type offset or cursor, or ask in params for an order that changes less.",
            kind=ErrorKind.INCOMPLETE,
        )

    def _look_back(self, suspects: set[Identity]) -> list[FetchedPage]:
        """Reread pages backward until one starts on a seen row. It is none of `suspects`, which may follow a gap."""
        self._prefetch([])
        pages: list[FetchedPage] = []
        for request in reversed(self._history):
            pages.insert(0, self._reread(request))
            if any(first in self._seen and first not in suspects for first in pages[0].identities[:1]):
                break
        identities = [identity for page in pages for identity in page.identities]
        if identities and not self._seen.keys and not any(identity in self._seen for identity in identities):
            raise _unstable_rows_error()
        return pages

    def _reread(self, request: Request) -> FetchedPage:
        if self.state.may_be_capped:
            if self.state.requests_left <= 0:
                raise _CapReachedError
            self.state = replace(self.state, requests=self.state.requests + 1)
        return self._fetcher.fetch(self.state, request)

    def _unseen(self, fetched: FetchedPage) -> list[Identity]:
        return [identity for identity in fetched.identities if identity not in self._seen]

    def _admit(self, fetched: FetchedPage, *, has_shifted: bool = True) -> list[Record]:
        self.state, rows = self._seen.admit(self.state, fetched, has_shifted=has_shifted)
        return rows

    def _prefetch(self, guesses: Sequence[Request], rereads: Sequence[Request] = ()) -> None:
        """Have these pages fetched in the background, and cancel any others."""
        if self.state.prefetch_depth:
            self._guesses = guesses
            upcoming = [*rereads, *guesses[1:]] if rereads else guesses  # the first guess has been read by then
            self._fetcher.source.prefetch([request.call for request in upcoming])


def _unstable_rows_error() -> ConnectorError:
    cause = "the same page holds other rows each time that it is read."
    return ConnectorError(cause, "Set primary_keys.", kind=ErrorKind.CONFIGURATION)
