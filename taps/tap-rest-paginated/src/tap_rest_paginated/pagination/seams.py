"""Where two pages meet without an overlap, a row can slip from one to the other between their requests.

A delete behind the reader does that, and an insert ahead of it leaves the total as it was. What was read then looks
like a quiet list, so only reading the pages again can show it.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from lakehouse_kit import Record
from tap_rest_paginated.pagination.readings import Reading
from tap_rest_paginated.pagination.seen_rows import Identity, SeenRows

# Seams that are checked together. A replay must make the same requests, so no setting changes it.
BATCH = 16
# In a list that moves, a row may slip through one seam twice. Two rows that meet this often have none between them.
SIGHTINGS = 4

FIRST, LAST = 0, -1


@dataclass(frozen=True)
class _Edge:
    at: int  # the page's index
    side: int  # FIRST or LAST
    marks: Sequence[Identity]  # of all the page's rows
    record: Record  # the one on that side


@dataclass(frozen=True)
class _Seam:
    edges: list[_Edge]
    is_consecutive: bool
    sides: tuple[list[Identity], list[Identity]]


class Stretches:
    """Each page is an unbroken stretch of the list, and so are two that share a row, whenever each was read."""

    def __init__(self, seams: list[_Seam], found: set[Identity], witness: Reading) -> None:
        #: The reading that showed the move. If each request moves the API on, no later one has its rows.
        self.witness = witness
        #: The rows that may come after a hidden one.
        self.beyond = found.union(*(side for seam in seams for side in seam.sides))
        self._stretches: list[set[Identity]] = []
        self._sightings = Counter[Hashable]()
        for seam in seams:
            self.cover(seam.sides)

    def cover(self, pages: Sequence[list[Identity]]) -> bool:
        """Add pages that follow each other. Returns whether it is now sure that no row lies between them."""
        pages = list(filter(None, pages))
        for rows in pages:
            self._join(set(rows))
        for left, right in pairwise(pages):
            # The same two pages count also if their rows come in another order each time.
            pair, pages_as_sets = (left[LAST], right[FIRST]), hash((frozenset(left), frozenset(right)))
            self._sightings.update((pair, pages_as_sets))
            if max(self._sightings[pair], self._sightings[pages_as_sets]) >= SIGHTINGS:
                self._join(set(pair))
        return not pages or any(all(rows[FIRST] in stretch for rows in pages) for stretch in self._stretches)

    def _join(self, rows: set[Identity]) -> None:
        joined = rows.union(*(stretch for stretch in self._stretches if not stretch.isdisjoint(rows)))
        self._stretches = [*(stretch for stretch in self._stretches if stretch.isdisjoint(rows)), joined]


class Seams:
    def __init__(self, ledger: SeenRows) -> None:
        #: The rows that rereading has turned up since the last check.
        self.found: set[Identity] = set()
        self._keys = ledger.keys
        self._knows = ledger.knows
        self._unchecked: list[_Seam] = []
        self._is_sorted = True  # by a whole number, on all pages so far

    @property
    def is_due(self) -> bool:
        return len(self._unchecked) >= BATCH

    def note(self, at: int, before: Reading, after: Reading) -> None:
        """`after` is the page with the index `at`, and `before` has rows."""
        left, right = self._ids(before), self._ids(after)
        self._is_sorted = self._is_sorted and _is_sorted(left + right)
        edges = [self._edge(at - 1, LAST, before)]
        if right:
            edges.append(self._edge(at, FIRST, after))
        is_consecutive = self._is_sorted and bool(right) and abs(left[LAST] - right[FIRST]) == 1
        self._unchecked.append(_Seam(edges, is_consecutive, (before.identities, after.identities)))

    def check(self, reread: Callable[[list[int]], Reading | None]) -> Stretches | None:
        """None if each unchecked seam still has the same rows. Otherwise, what is known of the list around them.

        `reread` is given the indexes of the pages that are still to come, and reads the first of them. It returns
        None if no page can be read twice.
        """
        seams, found, self._unchecked, self.found = self._unchecked, self.found, [], set()
        expected: dict[int, list[_Edge]] = {}
        for seam in seams:
            if not (seam.is_consecutive and self._is_sorted):  # a sorted list has no room between 20 and 21
                for edge in seam.edges:
                    expected.setdefault(edge.at, []).append(edge)
        # The first page comes last: it may start the API's paging anew, and so void the link that is to be followed.
        pages = sorted(expected, key=lambda at: at == 0)
        for turn, at in enumerate(pages):
            if (again := reread(pages[turn:])) is None:
                break
            if not (again.rows and all(self._still_has(again, edge) for edge in expected[at])):
                return Stretches(seams, found, again)
        return None

    def _still_has(self, again: Reading, edge: _Edge) -> bool:
        marks = self._marks(again)
        if marks[edge.side] == edge.marks[edge.side] or Counter(marks) == Counter(edge.marks):
            return True
        if self._keys or marks is not again.identities or any(map(self._knows, marks)):
            return False
        # Nothing names the rows, and each has changed, as with a time of response in it. The likest is the same.
        values = set(_values(edge.record))
        likeness = [len(values.intersection(_values(record))) for record in again.page.records]
        return likeness.pop(edge.side) > max(likeness, default=0)

    def _ids(self, reading: Reading) -> list[Any]:
        rows, name = (reading.rows, self._keys[0]) if len(self._keys) == 1 else (reading.page.records, "id")
        return [row.get(name) for row in rows]

    def _edge(self, at: int, side: int, reading: Reading) -> _Edge:
        return _Edge(at, side, self._marks(reading), reading.page.records[side])

    def _marks(self, reading: Reading) -> Sequence[Identity]:
        """Without keys, an id tells a row better than its content, which may differ in each response."""
        ids = [] if self._keys else [str(one) for one in self._ids(reading) if one is not None]
        return ids if len(set(ids)) == len(reading.rows) else reading.identities


def _values(node: Any, place: tuple[Any, ...] = ()) -> Iterator[Hashable]:
    """Each value in a record, at any depth, with its place."""
    if isinstance(node, dict | list):
        for name, inner in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _values(inner, (*place, name))
    else:
        yield place, node


def _is_sorted(ids: list[Any]) -> bool:
    if set(map(type, ids)) != {int}:
        return False
    return all(one < other for one, other in pairwise(ids if ids[FIRST] < ids[LAST] else reversed(ids)))
