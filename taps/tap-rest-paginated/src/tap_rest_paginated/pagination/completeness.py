"""Checks, once paging has stopped, that the read is whole, and names the proof."""

from functools import cached_property, partial

from lakehouse_kit import ConnectorError, ErrorKind, Proof, classified_as
from tap_rest_paginated.http.http_errors import DeadlineError, TransientError, is_rate_limit
from tap_rest_paginated.pagination.decision import retried_scroll_error
from tap_rest_paginated.pagination.fetcher import PageFetcher
from tap_rest_paginated.pagination.paginators import Probe, SinglePage
from tap_rest_paginated.pagination.result import Verdict
from tap_rest_paginated.pagination.state import FetchedPage, PagingState
from tap_rest_paginated.pagination.suggestions import suggest_pagination
from tap_rest_paginated.response.conventions import size_param, steps_by_position
from tap_rest_paginated.response.paging_signals import Signals

# fmt: off
USUAL_PAGE_SIZES = frozenset((10, 15, 20, 25, 30, 40, 50, 100, 150, 200, 250, 300, 500, 1000, 1024, 1500, 2000, 2500,
                              3000, 4000, 5000, 10_000, 20_000, 25_000, 30_000, 50_000, 100_000))
# fmt: on


class ShortReadError(ConnectorError):
    """Fewer records came than the API counts."""

    kind = ErrorKind.INCOMPLETE


class CompletenessCheck:
    """Judges the final state of a read. Where that leaves a doubt, it probes pages outside the read."""

    def __init__(self, state: PagingState, fetcher: PageFetcher) -> None:
        self._state, self._fetcher = state, fetcher
        self._paginator, self._counts, self._page = state.paginator, state.counts, state.latest.page
        self._is_unpaged = state.paginator.is_default or isinstance(state.paginator, SinglePage)

    @classified_as(ErrorKind.INCOMPLETE)
    def verdict(self) -> Verdict:
        """Raise unless the API's total and its last page agree that nothing is left."""
        state, counts, paginator = self._state, self._counts, self._paginator
        if state.retried and not counts.matches_total and self._may_be_scroll(state.retried):
            raise retried_scroll_error(counts)
        if state.is_page_withheld:
            raise ConnectorError(
                f"after {counts.rows:,} records the API said that more follow, but then answered "
                f"{self._page.response.status} with nothing.",
                f"Run again, or check {paginator.setting}.",
            )
        last = state.last_with_rows
        for probe in paginator.probes(last.request, last.page) if counts.total is None else ():
            if self._finds_new_rows(probe):
                raise ConnectorError(probe.cause, probe.remedy)
        self._check_total()
        if sign := self._sign_of_more():
            raise self._error(f"{sign} shows that there are more")
        proof = Proof.NONE if self._fetcher.has_lost_params else self._proof()
        full_page_error = None
        is_lone_page = paginator.is_default and state.pages == 1 and counts.total != counts.rows
        if is_lone_page and not (paginator.is_last(self._page) or self._signals.says_end):
            if signs := self._signals.maybe_more:
                raise self._error(f"{signs[0].where} could mean that there are more")
            if reason := self._why_full():
                full_page_error = partial(self._error, f"{reason}, so there may be more")
        return Verdict(proof or Proof.END_SIGNAL, counts.rows, state.pages > 1, proof is None, full_page_error)

    def _may_be_scroll(self, retried: FetchedPage) -> bool:
        """If the list ended on its first token, nothing has shown whether that names a position or a scroll."""
        state, request = self._state, retried.request
        if state.is_scrolling or state.pages != 2 or steps_by_position(state.first.call, request.call):
            return state.is_scrolling
        if not retried.rows:
            following = self._paginator.after(request, retried.page)
            return self._counts.total is None and (not following or following.call == request.call)
        try:
            return not self._fetcher.probe(request.call, retry=True)  # a scroll that has ended has no rows left
        except ConnectorError:
            return True

    def _finds_new_rows(self, probe: Probe, *, retry: bool = False) -> bool:
        """Many APIs return an error for a page that they lack, so only a rate limit is worth a retry."""
        try:
            found = self._fetcher.probe(probe.call, retry=retry)
        except DeadlineError:  # a page that is still coming may hold rows
            raise
        except TransientError as error:
            if retry:
                raise
            return bool(error.response and is_rate_limit(error.response) and self._finds_new_rows(probe, retry=True))
        except ConnectorError:
            return False
        return bool(found) and not any(row in self._fetcher.seen for row in found[: 1 if probe.shifted else None])

    def _check_total(self) -> None:
        state, counts = self._state, self._counts
        reported = f"the API reports {counts.least_total:,} records ({self._fetcher.reader.total_source})"
        if counts.is_short:
            cause = f"{reported} but paging ended after {counts.rows:,}, on page {state.pages:,}."
            if remedy := state.why_short():
                raise ShortReadError(cause, remedy)
            remedy = f"Check {self._paginator.setting}."
            if counts.duplicates:
                remedy = f"{counts.duplicates:,} came twice: check primary_keys, and ask for a stable order in params."
            elif self._is_unpaged and state.pages == 1:
                remedy = self._suggestion(may_probe=not state.is_window)
            raise ShortReadError(cause, f"{remedy} If that count is no total, set total_path or check_total.")
        if counts.exceeds_total and counts.identical:
            cause = f"{reported} but {counts.rows:,} came, some of them equal."
            raise ConnectorError(cause, "Set primary_keys, so that repeats are dropped.", kind=ErrorKind.CONFIGURATION)

    def _sign_of_more(self) -> str | None:
        """Return the field or header in which the last page says outright that more records follow."""
        paginator, page, pages, envelope = self._paginator, self._page, self._state.pages, self._page.envelope
        if paginator.is_last(page) or (self._counts.total is not None and pages > 1):
            return None
        found = envelope.has_more() or envelope.next_link()
        if (count := envelope.page_count()) and count.value > pages:
            found = found or count
        # On later pages the paginator has proved itself, and many APIs keep a token on the last one.
        heeds_tokens = pages == 1 and not self._counts.has_all and (bool(page.records) or paginator.is_default)
        if heeds_tokens:
            found = found or envelope.cursor(ambiguous=paginator.is_default and bool(page.records))
        if not found and (paginator.is_default or not (pages > 1 or paginator.is_numbered or self._has_configured_end)):
            signs = self._signals.more
            found = next((one for one in signs if heeds_tokens or str(one.value).lower() in ("true", "false")), None)
        return found.where if found else None

    def _proof(self) -> Proof | None:
        """Return what proves the read whole, or None for a single response with no sign of paging."""
        counts, page, has_paged = self._counts, self._page, self._state.pages > 1
        if counts.matches_total and (counts.total is not None or has_paged or self._paginator.is_list_per_page):
            return Proof.SOURCE_COUNT
        if self._paginator.is_list_per_page:  # a range of ids ends where the user says, and each id gets one response
            has_ended = not page.records or self._has_configured_end or self._signals.says_end
            return Proof.END_SIGNAL if has_ended or page.total is not None else Proof.NONE
        if has_paged or self._paginator.is_numbered:
            return Proof.END_SIGNAL
        # What is left is a single response, with at most a `count` that may be of its own records.
        says_more = bool(self._signals.more) or page.promises_more
        has_ended = not says_more and (self._signals.says_end or page.envelope.has_more() is not None)
        is_doubtful = not has_ended and bool(says_more or self._signals.maybe_more or self._why_full())
        if counts.matches_total and not is_doubtful:
            return Proof.SOURCE_COUNT
        has_ended = has_ended or (not self._is_unpaged and (self._has_configured_end or not is_doubtful))
        return Proof.END_SIGNAL if has_ended else None

    @cached_property
    def _signals(self) -> Signals:
        return Signals(self._page, trusts_counts=self._fetcher.reader.checks_total)

    @property
    def _has_configured_end(self) -> bool:
        return self._paginator.ends_on(self._page.response) or self._paginator.has_next_field(self._page)

    def _why_full(self) -> str | None:
        rows = len(self._page.records)
        if size := size_param(self._page.response.call, rows):
            return f"the page is as full as {size} allows"
        return "that is a usual page size" if rows in USUAL_PAGE_SIZES else None

    def _error(self, reason: str) -> ConnectorError:
        pages = self._state.pages
        if_all = " If that is all, set pagination: {type: none}." if pages == 1 else ""
        cause = f"paging ended after {self._counts.rows:,} records, on page {pages:,}, but {reason}."
        return ConnectorError(cause, self._suggestion(may_probe=pages == 1) + if_all)

    def _suggestion(self, *, may_probe: bool) -> str:
        instead = "Remove pagination_rules, and set" if self._paginator.setting == "pagination_rules" else "Set"
        return f"{instead} {suggest_pagination(self._page, self._fetcher.probe if may_probe else None)}."
