"""Reads one list of children for each parent, several at a time, and yields the rows in the parents' order."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from lakehouse_kit import ConnectorError, LakehouseStream, Record, ReplaceChildren, Rows, ThreadPool, naming_stream
from tap_rest_paginated.child_streams.call_template import CallTemplate, field_of
from tap_rest_paginated.child_streams.parent_columns import ParentColumns
from tap_rest_paginated.endpoint import Endpoint
from tap_rest_paginated.http.calls import Call
from tap_rest_paginated.http.http_errors import RefusedError
from tap_rest_paginated.http.memory import held_by_task
from tap_rest_paginated.pagination.iterator import PageIterator
from tap_rest_paginated.pagination.result import PagingResult
from tap_rest_paginated.pagination.seen_rows import Identity, digest, key_identities

SAMPLE_PARENTS = 20  # that discovery and --test try, in search of a child
PREFETCH_ROWS = 5000  # of one parent, that a worker may read ahead
BLOCK_ROWS = 1000
BLOCK_BYTES = 16 << 20  # of memory, which ends a prefetch or a block that has fewer rows

#: The sets that are replaced from here on (see `parent_columns`), some child rows, and the memory that they take.
_Piece = tuple[list[Record], list[Record], int]


class _Prefetched(NamedTuple):
    """One parent's children, of which a worker has read the first."""

    pages: PageIterator | None  # None after a 404 that `skip_missing` allows
    first: list[Record]
    rest: Iterator[list[Record]]
    size: int


@dataclass(eq=False)
class ChildReader:
    """Reads one child stream, and through `children` its descendants."""

    stream: LakehouseStream
    endpoint: Endpoint
    _columns: ParentColumns
    _workers: ThreadPool
    _children: Sequence["ChildReader"]

    def __post_init__(self) -> None:
        self._template = CallTemplate(self.endpoint.call, self.endpoint.settings)
        if not self._template.fields:
            cause = "it has a parent, but uses none of its fields."
            raise ConnectorError(cause, "Write a path like orders/{id}.", stream=self.stream.name)
        self._times_replaced = Counter[Identity]()  # how often each set was replaced along with its parent's
        self._seen_parents: set[Identity] = set()
        self._seen_requests: set[Identity] = set()
        self._seen_keys: set[Identity] = set()
        self._result = PagingResult(source_rows=0)
        self._skipped_parents = 0

    @property
    def result(self) -> PagingResult:
        """The sum over the parents so far."""
        return self._result if self._seen_requests else PagingResult()

    @property
    def remarks(self) -> list[str]:
        skipped = self._skipped_parents
        return [f"Skipped {skipped:,} parents with a null value or a 404."] if skipped else []

    def with_descendants(self) -> list["ChildReader"]:
        return [self, *(reader for child in self._children for reader in child.with_descendants())]

    def read(self, parents: list[Record]) -> Iterator[Rows | ReplaceChildren]:
        """Most parents have few children, and each block has a cost, so their rows are joined into larger blocks."""
        sets, records, size = list[Record](), list[Record](), 0
        with naming_stream(self.stream.name):
            for more_sets, more, more_size in self._pieces(parents[:SAMPLE_PARENTS] if self.stream.limit else parents):
                sets += more_sets
                records += more
                size += more_size
                if len(records) >= BLOCK_ROWS or size >= BLOCK_BYTES:
                    yield from self._messages(sets, records)
                    sets, records, size = [], [], 0
            yield from self._messages(sets, records)

    def _messages(self, sets: list[Record], records: list[Record]) -> Iterator[Rows | ReplaceChildren]:
        yield from self._replace(sets)
        for child in self._children:
            yield from child.read(records)
        yield Rows(self.stream, records)

    def _replace(self, sets: list[Record]) -> Iterator[ReplaceChildren]:
        """Have the target replace these sets of rows, and the descendants' rows that belong to them."""
        yield ReplaceChildren(self.stream, sets)
        for child in self._children:
            yield from child._replace_along_with(sets)

    def _replace_along_with(self, parent_sets: list[Record]) -> Iterator[ReplaceChildren]:
        if self._columns.follows_parent:
            sets = list(filter(None, map(self._columns.set_of, parent_sets)))
            self._times_replaced.update(set(map(digest, sets)))
            yield from self._replace(sets)

    def _pieces(self, parents: list[Record]) -> Iterator[_Piece]:
        """Keep the workers busy with the next parents, and yield the rows of the earliest."""
        columns, pending = self._columns, deque[tuple[Future[_Prefetched], list[Record], bool]]()
        try:
            for parent in parents:
                its_set = columns.set_of(parent)
                replaced = [its_set] if its_set and not columns.follows_parent else []
                values = {name: field_of(parent, name, required=True) for name in self._template.fields}
                if None in values.values():
                    self._skipped_parents += 1
                    yield replaced, [], 0
                    continue
                inherited = {name: field_of(parent, field) for name, field in columns.copied.items()} | its_set
                # Parents may share their children, which are then read once, and again whenever they are replaced.
                times = self._times_replaced[digest(its_set)] if self._times_replaced else 0
                is_new = _add(self._seen_requests, (values, inherited, times))
                # In an incremental run, a parent that is updated meanwhile comes again.
                key = [parent[name] for name in columns.parent_keys]
                is_updated = bool(key) and not _add(self._seen_parents, key)
                if is_new or is_updated:
                    prefetch = partial(self._prefetch, self._template.fill(values), inherited)
                    pending.append((self._workers.submit(prefetch), replaced, is_updated or times > 1))
                if len(pending) >= 2 * self._workers.count:
                    yield from self._finish(*pending.popleft())
            while pending:
                yield from self._finish(*pending.popleft())
        finally:
            for future, *_ in pending:
                future.cancel()

    def _prefetch(self, call: Call, inherited: Record) -> _Prefetched:
        """Runs on a worker, and so changes nothing that is shared."""
        pages = self.endpoint.pages(call, inherited=inherited)
        first, blocks = list[Record](), iter(pages)
        try:
            for block in blocks:
                first += block
                # Under a cap, read to the end: children that it cuts short must replace none.
                if (len(first) >= PREFETCH_ROWS or held_by_task() >= BLOCK_BYTES) and not self.endpoint.settings.cap:
                    break
        except RefusedError as error:
            if error.status != 404 or pages.state.pages:
                raise
            if not self.endpoint.settings.skip_missing:
                remedy = f"{error.remedy} If a 404 means that there are none, set skip_missing."
                raise ConnectorError(error.cause, remedy, kind=error.kind) from None
            return _Prefetched(None, first, blocks, 0)
        return _Prefetched(pages, first, blocks, held_by_task())

    def _finish(self, future: Future[_Prefetched], replaced: list[Record], is_reread: bool) -> Iterator[_Piece]:
        read = future.result()
        is_capped = read.pages and read.pages.result.is_capped
        yield [] if is_capped else replaced, self._check_keys(read.first, is_reread), read.size
        for block in read.rest:
            yield [], self._check_keys(block, is_reread), BLOCK_BYTES
        if read.pages:
            self._result += read.pages.result
        else:
            self._skipped_parents += 1

    def _check_keys(self, records: list[Record], is_reread: bool) -> list[Record]:
        """An upsert would merge the children of two parents that share a key."""
        if primary_keys := self.endpoint.settings.primary_keys:
            keys = key_identities(records, primary_keys)
            if not (is_reread or self._seen_keys.isdisjoint(keys)):
                column = next(iter(self._columns.copied), "a column from parent_fields")
                raise ConnectorError("two parents have a child with the same key.", f"Add {column} to primary_keys.")
            self._seen_keys.update(keys)
        return records


def _add(seen: set[Identity], value: object) -> bool:
    """Return whether `value` is new."""
    before = len(seen)
    seen.add(digest(value))
    return len(seen) > before
