"""A child stream: one list for each parent, several at a time, and the rows in the parents' order."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from lakehouse_kit import ConnectorError, Record, ThreadPool
from tap_rest_paginated.child_streams.parent_columns import ChildSets, copied_fields
from tap_rest_paginated.child_streams.requests import CallTemplate, field_of
from tap_rest_paginated.endpoint import Endpoint
from tap_rest_paginated.http.calls import Call
from tap_rest_paginated.http.http_errors import RefusedError
from tap_rest_paginated.http.memory import held_by_task
from tap_rest_paginated.pagination.iterator import PageIterator
from tap_rest_paginated.pagination.result import PagingResult
from tap_rest_paginated.pagination.seen_rows import Identity, digest, key_identities

HEAD_ROWS = 5000  # of one parent, that may wait for their turn
BLOCK_ROWS = 1000
BLOCK_BYTES = 16 << 20  # of memory, which ends a head or a block of fewer rows


@dataclass
class ChildBlock:
    #: The sets that are read whole from here on, so that their earlier rows are to be replaced.
    replaced: list[Record] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    size: int = 0  # of memory


@dataclass(frozen=True)
class _Begun:
    pages: PageIterator
    head: list[Record]
    rest: Iterator[list[Record]]
    is_again: bool  # the parent has changed since these children were read
    is_missing: bool = False
    size: int = 0  # of the head, in memory


class Children:
    def __init__(
        self, endpoint: Endpoint, workers: ThreadPool, parent_keys: Sequence[str], sets: ChildSets | None
    ) -> None:
        """`parent_keys` and `sets` are given in an incremental run, where a parent may come again."""
        settings = endpoint.settings
        self.endpoint = endpoint
        self._workers = workers
        self._template = CallTemplate(endpoint.call, settings)
        if not self._template.fields:
            raise ConnectorError(
                f"Stream {settings.name!r} has a parent, but uses none of its fields.", "Write a path like orders/{id}."
            )
        self._copied = copied_fields(settings, self._template.fields)
        self._parent_keys = parent_keys
        self._sets = sets
        self._times_replaced = Counter[Identity]()  # by set, if they follow the parent's
        self._parents: set[Identity] = set()
        self._asked: set[Identity] = set()
        self._keys: set[Identity] = set()
        self._result = PagingResult(source_rows=0)
        self._missing_parents = 0

    def blocks(self, parents: list[Record]) -> Iterator[ChildBlock]:
        """Most parents have few children, and each block that is sent has its cost, so their rows are joined."""
        joined = ChildBlock()
        for block in self._blocks(parents):
            joined.replaced += block.replaced
            joined.records += block.records
            joined.size += block.size
            if len(joined.records) >= BLOCK_ROWS or joined.size >= BLOCK_BYTES:
                yield joined
                joined = ChildBlock()
        yield joined

    def replace_along_with(self, parent_sets: list[Record]) -> list[Record]:
        """The sets of this stream that go with these of its parent. Their rows will all be read anew."""
        sets = list(filter(None, map(self._sets.of, parent_sets))) if self._sets and self._sets.follows_parent else []
        self._times_replaced.update(set(map(digest, sets)))
        return sets

    @property
    def result(self) -> PagingResult:
        """The sum over the parents so far."""
        return self._result if self._asked else PagingResult()

    @property
    def remarks(self) -> list[str]:
        skipped = self._missing_parents
        return [f"Skipped {skipped:,} parents with a null value or a 404."] if skipped else []

    def _blocks(self, parents: list[Record]) -> Iterator[ChildBlock]:
        begun: deque[tuple[Future[_Begun], list[Record]]] = deque()
        try:
            for parent in parents:
                its_set = self._sets.of(parent) if self._sets else None
                replaced = [its_set] if its_set and self._sets and not self._sets.follows_parent else []
                values = {name: field_of(parent, name, required=True) for name in self._template.fields}
                if None in values.values():
                    self._missing_parents += 1
                    yield ChildBlock(replaced)
                elif arguments := self._request(parent, values, its_set):
                    begun.append((self._workers.submit(partial(self._begin, *arguments)), replaced))
                if len(begun) >= 2 * self._workers.count:
                    yield from self._finish(*begun.popleft())
            while begun:
                yield from self._finish(*begun.popleft())
        finally:
            for future, _ in begun:
                future.cancel()

    def _request(self, parent: Record, values: Record, its_set: Record | None) -> tuple[Call, Record, bool] | None:
        """None if these children have been read, and nothing has changed since."""
        inherited = {name: field_of(parent, field, required=False) for name, field in self._copied.items()}
        inherited |= its_set or {}
        times = self._times_replaced[digest(its_set)] if self._times_replaced else 0
        is_new = _add(self._asked, (values, inherited, times))  # two parents may lead to the same children
        is_again = bool(self._parent_keys) and not _add(self._parents, [parent[key] for key in self._parent_keys])
        if not (is_new or is_again):
            return None
        return self._template.fill(values.__getitem__), inherited, is_again or times > 1

    def _begin(self, call: Call, inherited: Record, is_again: bool) -> _Begun:
        """Runs on a worker, and so changes nothing that is shared."""
        pages = self.endpoint.pages(call, inherited=inherited)
        head, blocks = list[Record](), iter(pages)
        try:
            for block in blocks:
                head += block
                is_full = len(head) >= HEAD_ROWS or held_by_task() >= BLOCK_BYTES
                if is_full and not self.endpoint.settings.cap:  # a cut must be known beforehand
                    break
        except RefusedError as error:
            if error.status != 404 or pages.result.pages:
                raise
            if not self.endpoint.settings.skip_missing:
                raise ConnectorError(f"{error} If a 404 means that there are none, set skip_missing.") from None
            return _Begun(pages, head, blocks, is_again, is_missing=True)
        return _Begun(pages, head, blocks, is_again, size=held_by_task())

    def _finish(self, future: Future[_Begun], replaced: list[Record]) -> Iterator[ChildBlock]:
        begun = future.result()
        yield ChildBlock([] if begun.pages.result.is_capped else replaced, self._unique(begun.head, begun), begun.size)
        for block in begun.rest:
            yield ChildBlock(records=self._unique(block, begun), size=BLOCK_BYTES)
        if begun.is_missing:
            self._missing_parents += 1
        else:
            self._result += begun.pages.result

    def _unique(self, records: list[Record], begun: _Begun) -> list[Record]:
        """An upsert would merge the children of two parents that share a key."""
        if primary_keys := self.endpoint.settings.primary_keys:
            keys = key_identities(records, primary_keys)
            if not (begun.is_again or self._keys.isdisjoint(keys)):
                column = next(iter(self._copied), "a column from parent_fields")
                raise ConnectorError("two parents have a child with the same key.", f"Add {column} to primary_keys.")
            self._keys.update(keys)
        return records


def _add(seen: set[Identity], value: object) -> bool:
    """Whether `value` is new."""
    before = len(seen)
    seen.add(digest(value))
    return len(seen) > before
