"""Holds the tap's STATE back until the rows before it are durable."""

from collections.abc import Mapping
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

RowsByStream = Mapping[str, int | None]


class HeldState(Struct, frozen=True):
    """The latest STATE, and the latest one that may be printed, each with the count of rows that came before it."""

    latest: bytes | None = None  # until it is printed
    rows_before_latest: RowsByStream = {}  # None for a stream that no commit can bring to that point
    candidate: bytes | None = None  # the latest STATE that commits can catch up with
    rows_before_candidate: RowsByStream = {}

    def hold(self, text: bytes, moved: RowsByStream) -> Self:
        """Take a STATE. `moved` has only the streams that have changed since the last one."""
        rows = {**self.rows_before_latest, **moved}
        if None in rows.values():
            return replace(self, latest=text, rows_before_latest=rows)
        return type(self)(text, rows, text, rows)

    def matches(self, durable: Mapping[str, int]) -> bool:
        """Whether exactly these rows of these streams came before the candidate."""
        before = self.rows_before_candidate
        return all(self.candidate and before.get(stream, 0) == rows for stream, rows in durable.items())

    def release(self, durable: Mapping[str, int]) -> tuple[Self, bytes | None]:
        """Return what is still held, and the STATE to print, if its rows are durable."""
        before = self.rows_before_candidate  # it may list a stream under the name that it had before a mapper's alias
        if not self.candidate or any(durable.get(name, 0) < (rows or 0) for name, rows in before.items()):
            return self, None
        latest = None if self.latest is self.candidate else self.latest
        return replace(self, candidate=None, latest=latest), self.candidate
