"""Finds the records and the total in a response, or says that it holds none."""

from dataclasses import dataclass
from typing import Any

from lakehouse_kit import ConnectorError, Record
from lakehouse_kit.errors import excerpt
from tap_rest_paginated import conventions, urls
from tap_rest_paginated.conventions import Envelope
from tap_rest_paginated.paths import find_all, find_one, is_empty_at, path_to
from tap_rest_paginated.transport import Response


@dataclass(frozen=True)
class Page:
    response: Response
    envelope: Envelope
    records: list[Record]
    total: int | None = None

    @classmethod
    def past_the_end(cls, url: str) -> "Page":
        return cls(Response(url, {}, None, ""), Envelope(None, {}), [])

    @property
    def promises_more(self) -> bool:
        """Whether the page itself says that another follows."""
        flag = self.envelope.has_more()
        return bool(flag.value if flag else self.envelope.next_link())


class NoRecordsError(ConnectorError):
    """The response has no place for records."""


class PageReader:
    """Reads the responses of one stream. What the settings leave open, the first response decides."""

    def __init__(self, records_path: str | None, total_path: str | None, *, check_total: bool) -> None:
        self._records_path = records_path
        self._total_path = total_path
        self._check_total = check_total
        self._first = True
        #: Where the total is read from, if anywhere.
        self.total_place = total_path if check_total else None

    def read(self, response: Response) -> Page:
        body = response.body
        if conventions.reports_error(body):
            raise ConnectorError(_answer(response, "an error", "Check the stream's path, params and auth."))
        records = [] if body == [] else self._records(response)
        envelope = Envelope(None if records and records[0] is body else body, response.headers)
        page = Page(response, envelope, records, self._total(response, envelope, len(records)))
        self._first = False
        return page

    def _records(self, response: Response) -> list[Record]:
        path = self._records_path = self._records_path or _guess_records_path(response)
        # The array is looked up by itself, so that an empty one can be told from a missing one.
        holder = path.strip().removesuffix("[*]")
        holder = path if holder.endswith(".") else holder
        found = find_all(holder, response.body)
        if not found and not is_empty_at(holder, response.body):
            raise NoRecordsError(_answer(response, f"nothing at {path}", "Check records_path."))
        records: list[Any] = []
        for value in found:
            if isinstance(value, dict):
                records += [value] if holder == path.strip() else value.values()
            elif value is not None:
                records += value if isinstance(value, list) else [value]
        if set(map(type, records)) - {dict}:
            raise ConnectorError(_answer(response, f"values that are not objects at {path}", "Check records_path."))
        return records

    def _total(self, response: Response, envelope: Envelope, rows: int) -> int | None:
        if not self._check_total:
            return None
        if self._total_path:
            total = conventions.count_in(find_one(self._total_path, response.body))
            if total is None and self._first and response.text:
                raise ConnectorError(_answer(response, f"no count at {self._total_path}", "Check total_path."))
            return total
        totals = envelope.totals()
        if self._first:
            self.total_place = max(totals, key=lambda place: totals[place] > rows, default=None)
        total = totals.get(self.total_place or "")
        # Many APIs have a `count` of the page alone. It shows by being the page's size when there are others.
        flag = envelope.has_more()
        others = not self._first or (flag.value if flag else envelope.next_link() or envelope.cursor())
        if total is not None and (total < rows or (0 < total == rows and others)):
            self.total_place = total = None
        return total


def _guess_records_path(response: Response) -> str:
    body = response.body
    if isinstance(body, list):
        return "$"
    members = body if isinstance(body, dict) else {}
    arrays = [
        name
        for name, value in members.items()
        if isinstance(value, list)
        and all(isinstance(item, dict) for item in value)
        and conventions.plain(name) not in ("errors", "warnings", "messages", "links")
    ]
    usual = [name for name in arrays if conventions.plain(name) in conventions.RECORDS]
    nulls = [name for name in conventions.RECORDS if members.get(name, ()) is None]
    choices = usual or arrays or nulls
    if len(choices) != 1:
        remedy = f"Set records_path, for example to {path_to(*choices[:1] or ['results'])}[*]."
        raise NoRecordsError(_answer(response, "no single array of records", remedy))
    return path_to(choices[0])


def _answer(response: Response, what: str, remedy: str) -> str:
    return f"GET {urls.shown(response.url)} answered with {what}: {excerpt(response.text[:65536])}. {remedy}"
