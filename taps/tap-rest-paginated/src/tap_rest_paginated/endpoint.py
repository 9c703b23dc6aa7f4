"""Applies a stream's settings to its pages.

A row comes from a response (`response`), is shaped here, and leaves through the paging loop (`pagination`). A list is
all the pages that follow from one first request. A stream has one, or one for each parent, date window or pass.
"""

from functools import partial

from lakehouse_kit import ConnectorError, ErrorKind, Record, excerpt, json_encoder
from lakehouse_kit.copy_activity.pagination_rules import parse_rules
from lakehouse_kit.fields.conversions import convert_fields, converter
from lakehouse_kit.jsonpath import ABSENT, field_getter
from tap_rest_paginated.fabric.paging import paginator_for, with_variable
from tap_rest_paginated.http.calls import Call, ResponseSource
from tap_rest_paginated.http.response_secrets import REDACTED
from tap_rest_paginated.pagination.fetcher import PageFetcher
from tap_rest_paginated.pagination.iterator import PageIterator, RecheckHint
from tap_rest_paginated.pagination.paginators import Automatic
from tap_rest_paginated.pagination.result import PagingResult
from tap_rest_paginated.pagination.seen_rows import SeenRows
from tap_rest_paginated.pagination.state import PagingState
from tap_rest_paginated.response.pages import Page
from tap_rest_paginated.response.reader import PageReader
from tap_rest_paginated.response.records import RecordFinder
from tap_rest_paginated.stream_settings import StreamSettings


class Endpoint:
    """Makes a stream's page iterators, shapes their records into rows, and checks the sum of their results."""

    def __init__(
        self,
        settings: StreamSettings,
        call: Call,
        source: ResponseSource,
        prefetch: int = 0,
        *,
        is_replay: bool = False,
    ) -> None:
        """`prefetch` is how many pages may be requested before their turn."""
        self.settings = settings
        self._hint = None if is_replay else RecheckHint(settings.name)
        self._source = source
        self._prefetch = prefetch
        self._cap = settings.cap
        self._rules = rules = parse_rules(settings.pagination_rules) if settings.pagination_rules else None
        self.call = with_variable(call, rules.range) if rules and rules.range else call
        self._columns = settings.columns
        declared = (settings.schema or {}).get("properties", {})
        self._converters = {name: converter(schema) for name, schema in declared.items()}
        self._required = {field: field_getter(field, ABSENT) for field in settings.required_fields}
        whole_body = "$" if self._columns.all_start_at_root else None  # such mappings make one row of each response
        self._records_path = settings.path_of_records or whole_body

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
        settings, call = self.settings, call or self.call
        paginator = paginator_for(self._rules, call) if self._rules else settings.pagination or Automatic()
        state = PagingState(
            paginator=paginator,
            first=(first := paginator.first(call)),
            next=first,
            keys=settings.primary_keys,
            max_requests=self._cap and self._cap - requests_made,
            shares_cap=shares_cap,
            is_window=bool(settings.window_days),
            prefetch_depth=self._prefetch,
            rechecks=settings.recheck_pages,
        )
        success = settings.success_path, settings.success_value
        reader = PageReader(RecordFinder(self._records_path), settings.total_path, settings.check_total, *success)
        shape = partial(self._shape, inherited=inherited)
        return PageIterator(state, PageFetcher(self._source, reader, seen or SeenRows(state.keys), shape), self._hint)

    def is_in_doubt(self, result: PagingResult, *, reads_all: bool) -> bool:
        """Whether `check` would fail now. A later parent or date window may still remove the doubt."""
        return bool((result.verdict and result.verdict.full_page_error) or (reads_all and self._columns.unmatched))

    def check(self, result: PagingResult, *, reads_all: bool) -> list[str]:
        """Raise for the faults that show only in all of a run's responses together. Return the remarks for the user.

        A column mapping that matched nothing fails only a run that `reads_all`: a few changed rows may all lack it.
        """
        if result.verdict and (error := result.verdict.full_page_error):
            raise error()
        if not (unmatched := self._columns.unmatched):
            return result.remarks
        if reads_all and not result.is_capped:
            raise ConnectorError(
                f"column_mappings has a path that matches no record: {unmatched}.",
                "Correct it, or if the API may leave that field out, declare its column in schema.",
            )
        return [f"No record that was read has {unmatched} in column_mappings.", *result.remarks]

    def _shape(self, page: Page, inherited: Record | None) -> list[Record]:
        records = page.records
        if self._columns.names:
            page.response.memory.add_copies(len(records), fields=len(self._columns.names))
            records = self._columns.apply(records, page.response.body)
        if self._converters and page.response.format != "json":  # CSV and XML have only text
            page.response.memory.add_copies(len(records), fields=len(records[0]) if records else 0)
            records = [convert_fields(record, self._converters) for record in records]
        if page.response.is_redacted and REDACTED.encode() in json_encoder.encode(records):
            raise ConnectorError(
                "the saved records held a secret, or the value of a header that has changed since, which was redacted.",
                "Set the headers as they were, or read the API instead.",
            )
        if inherited and records:
            page.response.memory.add_copies(len(records), fields=len(records[0]) + len(inherited))
            records = [_with_inherited(record, inherited) for record in records]
        for field, read in self._required.items():
            for record in records:
                if read(record) is ABSENT:
                    raise ConnectorError(
                        f"a record lacks the required field {field!r}; it has {excerpt(', '.join(record))}.",
                        "If the API has changed for good, change required_fields.",
                        kind=ErrorKind.DATA_REJECTED,
                    )
        return records


def _with_inherited(record: Record, inherited: Record) -> Record:
    for name, value in inherited.items():
        if record.get(name) is not None and str(record[name]) != str(value):
            raise ConnectorError(f"a record has its own, other {name!r}.", "Choose another name in parent_fields.")
    return record | inherited
