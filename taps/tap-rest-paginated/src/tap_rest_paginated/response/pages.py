"""Finds the records and the total in a response, or says that it holds none."""

from dataclasses import dataclass
from typing import Any

from lakehouse_kit import ConnectorError, Record
from lakehouse_kit.jsonpath import leading_names
from tap_rest_paginated.http import urls
from tap_rest_paginated.http.calls import Call, Response
from tap_rest_paginated.response import conventions
from tap_rest_paginated.response.conventions import Envelope
from tap_rest_paginated.response.records import NoRecordsError, RecordFinder, describe_answer, has_id
from tap_rest_paginated.response.selectors import select


@dataclass(frozen=True)
class Page:
    response: Response
    envelope: Envelope
    records: list[Record]  # as the API gave them
    total: int | None = None

    @classmethod
    def past_the_end(cls, call: Call) -> "Page":
        return cls(Response(call, call.url, 204), Envelope(None, {}), [])

    @property
    def ids(self) -> frozenset[str] | None:
        """If there are several records, and each has an `id` of its own."""
        ids = frozenset(str(record.get("id")) for record in self.records)
        return ids if len(ids) == len(self.records) > 1 else None

    @property
    def promises_more(self) -> bool:
        """Whether the page itself says that another follows."""
        flag = self.envelope.has_more()
        return bool(flag.value if flag else self.envelope.next_link() or self.envelope.next_number())


class FailureError(NoRecordsError):
    """The response says that the request failed, though its status is 200."""


@dataclass(frozen=True)
class Success:
    """The user's own test of a response. With no `value`, any will do but null and false."""

    path: str
    value: urls.Scalar | None = None

    def holds(self, response: Response) -> bool:
        found = select(self.path, response)
        if self.value is None:
            return found is not None and found is not False
        return urls.text(found) == urls.text(self.value)


class PageReader:
    """Reads the responses of one stream. What the settings leave open, the first response decides."""

    def __init__(
        self, records_path: str | None, total_path: str | None, success: Success | None = None, *, check_total: bool
    ) -> None:
        self._success = success
        self._finder = RecordFinder(records_path)
        self._total_path = total_path
        self.checks_total = check_total
        self._verdict: dict[str, Any] | None = None  # of the first response
        #: Where the total is read from, if anywhere.
        self.total_place = total_path if check_total else None

    def read(self, response: Response) -> Page:
        body, is_first = response.body, self._verdict is None
        remedy = "Check the stream's path, params and auth."
        if self._success and response.status != 204 and not self._success.holds(response):
            raise FailureError(describe_answer(response, f"no success at {self._success.path}", remedy))
        if not self._success and conventions.reports_error(body):
            raise FailureError(describe_answer(response, "an error", f"{remedy} If it is none, set success_path."))
        is_empty = body in ([], {}) or (is_first and self._says_empty(response))
        records = [] if is_empty else self._finder.find(response)
        if is_first:
            self._verdict = conventions.verdict(body)
        elif not (records or self._success) and conventions.verdict(body) not in ({}, self._verdict):
            raise NoRecordsError(describe_answer(response, "no records and another status than before", remedy))
        envelope = self._envelope(response, records)
        total = self._total(response, envelope, len(records), is_first=is_first) if self.checks_total else None
        return Page(response, envelope, records, total)

    def may_count_one_page(self, page: Page) -> bool:
        """Many APIs have a `count` of the page alone, which the first page cannot tell from a total."""
        if self._total_path or not page.records or page.total != len(page.records):
            return False
        envelope = page.envelope
        is_vague = (self.total_place or "").endswith(".count") and not envelope.closes_links()
        return is_vague or page.promises_more or bool((count := envelope.page_count()) and count.value > 1)

    def _says_empty(self, response: Response) -> bool:
        """Some APIs leave an empty array out, and give only a count of 0. A record may have such a field too."""
        body = response.body
        if not isinstance(body, dict) or self._finder.path == "$" or (has_id(body) and not self._finder.path):
            return False
        is_flat = not any(isinstance(value, list | dict) for value in body.values())
        return is_flat and set(Envelope(body, response.headers).totals().values()) == {0}

    def _envelope(self, response: Response, records: list[Record]) -> Envelope:
        finder, body = self._finder, response.body
        are_members = finder.are_members and bool(records)
        holders = leading_names(finder.path or "$", body)[: -1 if are_members else None]
        is_all_records = not holders and (are_members or (bool(records) and records[0] is body))
        return Envelope(None if is_all_records else body, response.headers, holders)

    def _total(self, response: Response, envelope: Envelope, rows: int, *, is_first: bool) -> int | None:
        if self._total_path:
            total = conventions.count_in(select(self._total_path, response))
            if total is None and is_first and not response.is_blank:
                raise ConnectorError(describe_answer(response, f"no count at {self._total_path}", "Check total_path."))
        else:
            totals = {place: count for place, count in envelope.totals().items() if count >= rows}
            if is_first:
                self.total_place = max(totals, key=lambda place: totals[place] > rows, default=None)
            total = totals.get(self.total_place or "")
        # After the first page a total has earlier rows in it too. One that has not is broken, or of this page.
        return total if is_first or (total or 0) > rows else None
