"""One stream's settings at work: it makes the walks, shapes their records, and adds up what they found."""

import logging
import threading
from collections.abc import Iterator
from functools import partial

from lakehouse_kit import ConnectorError, Proof, Record, excerpt, json_encoder
from tap_rest_paginated.fabric.paging import paginator_for, with_variable
from tap_rest_paginated.fabric.rules import parse_rules
from tap_rest_paginated.http.calls import Call, Source
from tap_rest_paginated.http.response_secrets import REDACTED
from tap_rest_paginated.pagination.cap import Cap
from tap_rest_paginated.pagination.completeness import Evidence
from tap_rest_paginated.pagination.ledger import Ledger
from tap_rest_paginated.pagination.paginators import Automatic
from tap_rest_paginated.pagination.walk import Walk
from tap_rest_paginated.raw_pages.replay import Replay
from tap_rest_paginated.response.pages import Page, PageReader, Success
from tap_rest_paginated.response.paths import ABSENT, field_getter
from tap_rest_paginated.stream_settings import StreamSettings

_logger = logging.getLogger("tap-rest-paginated")


class Endpoint:
    def __init__(self, settings: StreamSettings, call: Call, source: Source, ahead: int = 0) -> None:
        self.settings = settings
        self.source_rows: int | None = None
        self.is_capped = False
        #: Several walks follow each other, so that none can tell whether the run will end within the cap.
        self.shares_cap = bool(settings.window_days)
        self.repeats = self.versions = self.undated = self.missing_parents = self._requests = 0
        self._evidence = Evidence()
        self._too_many = self._has_spent_links = False
        self._told = threading.Lock()  # taken once, by whichever walk is first
        self._source = source
        self._ahead = ahead
        self._cap = settings.cap
        self._rules = parse_rules(settings.pagination_rules) if settings.pagination_rules else None
        self.call = with_variable(call, self._rules.range) if self._rules and self._rules.range else call
        self._columns = settings.columns if settings.column_mappings else None
        self._required = {field: field_getter(field, ABSENT) for field in settings.required_fields}

    def blocks(self) -> Iterator[list[Record]]:
        """All the records of a stream that has no parent and no bookmark."""
        ledger = Ledger(self.settings.primary_keys)
        walk = self.walk(self.call, ledger)
        for block in walk.blocks(self.call):
            self.source_rows = ledger.total
            yield block
        self.count(walk, ledger)
        self.source_rows = walk.source_rows

    def walk(self, call: Call, ledger: Ledger, inherited: Record | None = None) -> Walk:
        settings = self.settings
        records_path = settings.records_path or settings.collection_reference or None
        if not records_path and self._columns and self._columns.all_start_at_root:
            records_path = "$"
        success = Success(settings.success_path, settings.success_value) if settings.success_path else None
        reader = PageReader(records_path, settings.total_path, success, check_total=settings.check_total)
        paginator = paginator_for(self._rules, call) if self._rules else settings.pagination or Automatic()
        # Each parent has the whole cap, but date windows share it.
        left = self._cap - self._requests if self._cap and not settings.parent else self._cap
        cap = Cap(left, ledger, is_shared=self.shares_cap)
        shape = partial(self._shape, inherited=inherited)
        walk = Walk(
            self._source,
            reader,
            paginator,
            ledger,
            shape,
            cap=cap,
            ahead=self._ahead,
            is_window=bool(settings.window_days),
            on_recheck=self._tell_of_recheck,
        )
        walk.rereader.rechecks = settings.recheck_pages
        return walk

    def _tell_of_recheck(self) -> None:
        if self._told.acquire(blocking=False) and not isinstance(self._source, Replay):
            _logger.info(
                "Stream %r: reading pages a second time, to see whether a row has slipped between two. For a list "
                "that does not change, or a tight quota, set recheck_pages: false.",
                self.settings.name,
            )

    def may_walk_again(self) -> bool:
        self.is_capped |= self._requests == self._cap
        return not self.is_capped

    def count(self, walk: Walk, ledger: Ledger, *, is_again: bool = False) -> None:
        self._requests += walk.cap.requests
        self.is_capped |= walk.cap.has_cut
        self.repeats += 0 if is_again else ledger.repeats
        self._has_spent_links |= walk.rereader.has_spent_links
        self._too_many |= ledger.has_too_many
        if walk.verdict:
            self._evidence.add(walk.verdict)

    @property
    def proof(self) -> Proof:
        return self._evidence.proof

    def is_in_doubt(self, *, reads_all: bool) -> bool:
        """Whether `check` would fail now. A later parent or date window may yet settle it."""
        return bool(self._evidence.full_page_error or (reads_all and self._unmatched))

    def check(self, *, reads_all: bool) -> None:
        """Raise for what shows only in all of a run's responses together. A few changed rows say little of a path."""
        if error := self._evidence.full_page_error:
            raise error()
        if self._unmatched and reads_all and not self.is_capped:
            raise ConnectorError(
                f"column_mappings has a path that matches no record: {self._unmatched}.",
                "Correct it, or if the API may leave that field out, declare its column in schema.",
            )

    @property
    def _unmatched(self) -> str:
        paths = self._columns.unmatched if self._columns else {}
        return ", ".join(f"{path} for {column!r}" for column, path in paths.items())

    def remarks(self, *, hides_nulls: bool) -> list[str]:
        """What the user should know about a read that has succeeded."""
        remarks = {
            f"Dropped {self.repeats:,} duplicate rows, whose key came twice.": self.repeats,
            f"{self.versions:,} keys came again with another {self.settings.replication_key}.": self.versions,
            "More records came than the API counted.": self._too_many,
            f"{self.undated:,} records have no {self.settings.replication_key}. Since the API has shown such records "
            "and its filter none, each run also reads the whole list. To stop that, set start_value.": hides_nulls,
            "The API answers each of its links only once, so its pages were not rechecked.": self._has_spent_links,
            f"Skipped {self.missing_parents:,} parents with a null value or a 404.": self.missing_parents,
            f"No record that was read has {self._unmatched} in column_mappings.": self._unmatched,
            "Stopped at the cap on pages, so this is a trial.": self.is_capped,
        }
        return [remark for remark, applies in remarks.items() if applies]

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
