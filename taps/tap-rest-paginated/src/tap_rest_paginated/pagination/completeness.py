"""Once paging has ended: was that everything, what is the proof, and if not, which setting would get the rest?"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from lakehouse_kit import ConnectorError, Proof
from tap_rest_paginated.http.calls import Call
from tap_rest_paginated.http.http_errors import DeadlineError, TransientError, is_rate_limit
from tap_rest_paginated.pagination.paginators import Paginator, Probe, SinglePage
from tap_rest_paginated.pagination.result import Verdict
from tap_rest_paginated.pagination.seen_rows import Identity, SeenRows
from tap_rest_paginated.pagination.suggestions import suggest_pagination
from tap_rest_paginated.response import conventions
from tap_rest_paginated.response.pages import Page, PageReader
from tap_rest_paginated.response.paging_signals import USUAL_PAGE_SIZES, Signals, read_signals

#: Gets the rows of a request, with retries or without.
ReadRows = Callable[[Call, bool], list[Identity]]


class ShortReadError(ConnectorError):
    """Fewer records came than the API counts."""


@dataclass(frozen=True)
class EndOfPaging:
    """A read whose paginator has found no further page."""

    paginator: Paginator
    ledger: SeenRows
    reader: PageReader
    last: Page
    pages: int
    read_rows: ReadRows
    #: A date window that ends short is read again in halves, so no request is spent on a suggestion for it.
    is_window: bool = False

    def verdict(self, why_short: str | None) -> Verdict:
        """Raises unless the API's total and its last page agree that nothing is left."""
        self._check_total(why_short)
        if sign := self._sign_of_more():
            raise self._error(f"{sign} shows that there are more")
        verdict = self._verdict()
        if self.paginator.is_default and self._is_unexplained:
            if signs := self._signals.maybe_more:
                raise self._error(f"{signs[0].where} could mean that there are more")
            if reason := self._why_full():
                return replace(verdict, full_page_error=lambda: self._error(f"{reason}, so there may be more"))
        return verdict

    def _check_total(self, why_short: str | None) -> None:
        ledger, paginator, place = self.ledger, self.paginator, self.reader.total_place
        if ledger.is_short:
            if why_short:
                remedy = why_short
            else:
                is_unpaged = (paginator.is_default or isinstance(paginator, SinglePage)) and self.pages == 1
                remedy = f"Check {paginator.setting}."
                if ledger.repeats:
                    remedy = f"{ledger.repeats:,} came twice: check primary_keys, and ask for a stable order in params."
                elif is_unpaged:
                    remedy = self._remedy(may_probe=not self.is_window)
                remedy += " If that count is no total, set total_path or check_total."
            raise ShortReadError(
                f"the API reports {ledger.least_total:,} records ({place}) but paging ended after {ledger.rows:,}, on "
                f"page {self.pages:,}.",
                remedy,
            )
        if ledger.has_too_many and not ledger.keys and ledger.has_twins:
            raise ConnectorError(
                f"the API reports {ledger.total:,} records ({place}) but {ledger.rows:,} came, some of them equal.",
                "Set primary_keys, so that repeats are dropped.",
            )

    def _sign_of_more(self) -> str | None:
        """Where the last page says outright that more records follow."""
        paginator, ledger, page, pages = self.paginator, self.ledger, self.last, self.pages
        if paginator.is_last(page) or (ledger.total is not None and pages > 1):
            return None
        envelope = page.envelope
        found = envelope.has_more() or envelope.next_link()
        if (count := envelope.page_count()) and count.value > pages:
            found = found or count
        # On later pages the way of paging has proved itself, and many APIs keep a token on the last one.
        heeds_tokens = pages == 1 and not ledger.has_all and (bool(page.records) or paginator.is_default)
        if heeds_tokens:
            found = found or envelope.cursor(vague=paginator.is_default and bool(page.records))
        if not found and (paginator.is_default or not (pages > 1 or paginator.counts or self._is_told_end)):
            signs = self._signals.more
            found = next((one for one in signs if heeds_tokens or str(one.value).lower() in ("true", "false")), None)
        return found.where if found else None

    def _verdict(self) -> Verdict:
        ledger, paginator = self.ledger, self.paginator
        verdict = Verdict(Proof.END_SIGNAL, ledger.rows, self.pages > 1)
        if paginator.spans_lists:  # a range of ids ends where the user says, and each id gets one response
            has_ended = not self.last.records or self._is_told_end or self._signals.says_end
            proof = Proof.END_SIGNAL if has_ended or self.last.total is not None else Proof.NONE
            return replace(verdict, proof=proof if ledger.source_rows is None else Proof.SOURCE_COUNT)
        if ledger.source_rows is not None and (ledger.total is not None or self.pages > 1):
            return replace(verdict, proof=Proof.SOURCE_COUNT)
        if self.pages > 1 or paginator.counts:
            return verdict
        # What is left is a single response, with at most a `count` that may be of its own records.
        signals, says_more = self._signals, self.last.promises_more
        has_ended = not (signals.more or says_more) and (signals.says_end or self.last.envelope.has_more() is not None)
        is_doubtful = not has_ended and bool(signals.more or says_more or signals.maybe_more or self._why_full())
        if ledger.source_rows is not None and not is_doubtful:
            return replace(verdict, proof=Proof.SOURCE_COUNT)
        is_configured = not (paginator.is_default or isinstance(paginator, SinglePage))
        if has_ended or (is_configured and (self._is_told_end or not is_doubtful)):
            return verdict
        return replace(verdict, has_bare_response=True)

    @cached_property
    def _signals(self) -> Signals:
        return read_signals(self.last, trusts_counts=self.reader.checks_total)

    @property
    def _is_told_end(self) -> bool:
        """Whether the page has the end that the stream's settings describe."""
        return self.paginator.ends_on(self.last.response) or self.paginator.is_closed(self.last)

    @property
    def _is_unexplained(self) -> bool:
        """Whether there was one response, and neither a total nor an end signal to say that it is all."""
        is_counted = self.ledger.total == self.ledger.rows
        return self.pages == 1 and not (is_counted or self.paginator.is_last(self.last) or self._signals.says_end)

    def _why_full(self) -> str | None:
        rows = len(self.last.records)
        if size := conventions.size_param(self.last.response.call.values(), rows):
            return f"the page is as full as {size} allows"
        return "that is a usual page size" if rows in USUAL_PAGE_SIZES else None

    def _error(self, reason: str) -> ConnectorError:
        if_all = " If that is all, set pagination: {type: none}." if self.pages == 1 else ""
        return ConnectorError(
            f"paging ended after {self.ledger.rows:,} records, on page {self.pages:,}, but {reason}. "
            f"{self._remedy()}{if_all}"
        )

    def _remedy(self, *, may_probe: bool = True) -> str:
        read = (lambda call: self.read_rows(call, False)) if may_probe and self.pages == 1 else None
        instead = "Remove pagination_rules, and set" if self.paginator.setting == "pagination_rules" else "Set"
        return f"{instead} {suggest_pagination(self.last, read)}."


def finds_new_rows(probe: Probe, read: ReadRows, ledger: SeenRows) -> bool:
    """Many APIs answer a page that they lack with an error, so only a rate limit is worth a retry."""
    try:
        identities = read(probe.call, False)
    except DeadlineError:  # a page that is still coming may hold rows
        raise
    except ConnectorError as error:
        if not (isinstance(error, TransientError) and error.response and is_rate_limit(error.response)):
            return False
        try:
            identities = read(probe.call, True)
        except (TransientError, DeadlineError):
            raise
        except ConnectorError:
            return False
    return bool(identities) and not any(map(ledger.knows, identities[: 1 if probe.shifted else None]))
