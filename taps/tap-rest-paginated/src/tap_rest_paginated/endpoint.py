"""Applies one stream's settings to its pages."""

import logging
import threading
from functools import partial

from lakehouse_kit import ConnectorError, Record, excerpt, json_encoder
from lakehouse_kit.jsonpath import ABSENT, field_getter
from tap_rest_paginated.fabric.paging import paginator_for, with_variable
from tap_rest_paginated.fabric.rules import parse_rules
from tap_rest_paginated.http.calls import Call, Source
from tap_rest_paginated.http.response_secrets import REDACTED
from tap_rest_paginated.pagination.cap import Cap
from tap_rest_paginated.pagination.iterator import PageIterator
from tap_rest_paginated.pagination.paginators import Automatic
from tap_rest_paginated.pagination.result import PagingResult
from tap_rest_paginated.pagination.seen_rows import SeenRows
from tap_rest_paginated.response.pages import Page, PageReader, Success
from tap_rest_paginated.stream_settings import StreamSettings

_logger = logging.getLogger("tap-rest-paginated")


class Endpoint:
    """Makes a stream's page iterators, shapes their records into rows, and checks the sum of their results."""

    def __init__(
        self, settings: StreamSettings, call: Call, source: Source, prefetch: int = 0, *, is_replay: bool = False
    ) -> None:
        """`prefetch` is how many pages may be requested before their turn."""
        self.settings = settings
        self._told = threading.Lock()
        self._is_replay = is_replay
        self._source = source
        self._prefetch = prefetch
        self._cap = settings.cap
        self._rules = parse_rules(settings.pagination_rules) if settings.pagination_rules else None
        self.call = with_variable(call, self._rules.range) if self._rules and self._rules.range else call
        self._columns = settings.columns if settings.column_mappings else None
        self._required = {field: field_getter(field, ABSENT) for field in settings.required_fields}

    def pages(
        self,
        call: Call | None = None,
        seen: SeenRows | None = None,
        *,
        inherited: Record | None = None,
        requests_made: int = 0,
        shares_cap: bool = False,
    ) -> PageIterator:
        """An iterator over the list at `call`, which is by default the stream's own. Any thread may call this.

        `inherited` are the columns that each row gets from its parent. An incremental read has one cap for all its
        lists: it gives the `requests_made` so far, and `shares_cap` if more lists are sure to follow.
        """
        settings, call, seen = self.settings, call or self.call, seen or SeenRows(self.settings.primary_keys)
        records_path = settings.records_path or settings.collection_reference or None
        if not records_path and self._columns and self._columns.all_start_at_root:
            records_path = "$"
        success = Success(settings.success_path, settings.success_value) if settings.success_path else None
        return PageIterator(
            call,
            self._source,
            PageReader(records_path, settings.total_path, success, check_total=settings.check_total),
            paginator_for(self._rules, call) if self._rules else settings.pagination or Automatic(),
            seen,
            partial(self._shape, inherited=inherited),
            cap=Cap(self._cap and self._cap - requests_made, seen, is_shared=shares_cap),
            ahead=self._prefetch,
            is_window=bool(settings.window_days),
            rechecks=settings.recheck_pages,
            on_recheck=self._tell_of_recheck,
        )

    def _tell_of_recheck(self) -> None:
        if self._told.acquire(blocking=False) and not self._is_replay:
            _logger.info(
                "Stream %r: reading pages a second time, to see whether a row has slipped between two. For a list "
                "that does not change, or a tight quota, set recheck_pages: false.",
                self.settings.name,
            )

    def is_in_doubt(self, result: PagingResult, *, reads_all: bool) -> bool:
        """Whether `check` would fail now. A later parent or date window may still remove the doubt."""
        return bool((result.verdict and result.verdict.full_page_error) or (reads_all and self._unmatched))

    def check(self, result: PagingResult, *, reads_all: bool) -> list[str]:
        """Raise for the faults that show only in all of a run's responses together. Return the remarks for the user.

        A column mapping that matched nothing fails only a run that `reads_all`: a few changed rows may all lack it.
        """
        if result.verdict and result.verdict.full_page_error:
            raise result.verdict.full_page_error()
        if not self._unmatched:
            return result.remarks
        if reads_all and not result.is_capped:
            raise ConnectorError(
                f"column_mappings has a path that matches no record: {self._unmatched}.",
                "Correct it, or if the API may leave that field out, declare its column in schema.",
            )
        return [f"No record that was read has {self._unmatched} in column_mappings.", *result.remarks]

    @property
    def _unmatched(self) -> str:
        paths = self._columns.unmatched if self._columns else {}
        return ", ".join(f"{path} for {column!r}" for column, path in paths.items())

    def _shape(self, page: Page, inherited: Record | None) -> list[Record]:
        memory = page.response.memory
        if self._columns:
            memory.add_copies(len(page.records), fields=len(self._columns.names))
        records = self._columns.apply(page.records, page.response.body) if self._columns else page.records
        if page.response.masked and REDACTED.encode() in json_encoder.encode(records):
            raise ConnectorError(
                "the kept records held a secret, or the value of a header that has changed since, which was left out "
                "of them.",
                "Set the headers as they were, or read the API instead.",
            )
        if inherited and records:
            memory.add_copies(len(records), fields=len(records[0]) + len(inherited))
            records = [_inheriting(record, inherited) for record in records]
        for field, read in self._required.items():
            for record in records:
                if read(record) is ABSENT:
                    raise ConnectorError(
                        f"a record lacks the required field {field!r}; it has {excerpt(', '.join(record))}.",
                        "If the API has changed for good, change required_fields.",
                    )
        return records


def _inheriting(record: Record, inherited: Record) -> Record:
    for name, value in inherited.items():
        if record.get(name) is not None and str(record[name]) != str(value):
            raise ConnectorError(f"a record has its own, other {name!r}.", "Choose another name in parent_fields.")
    return record | inherited
