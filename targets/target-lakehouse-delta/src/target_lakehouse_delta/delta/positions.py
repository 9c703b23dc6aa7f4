"""Exactly once for `log` streams: each partition's stored positions are marks in the table itself."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from operator import attrgetter

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_kit import ConnectorError, excerpt
from lakehouse_kit.protocol.receipts import Receipt
from target_lakehouse_delta.arrow.widening import to_text
from target_lakehouse_delta.delta import restores
from target_lakehouse_delta.delta.layout import field_name
from target_lakehouse_delta.delta.request import CommitRequest
from target_lakehouse_delta.delta.restores import Since
from target_lakehouse_delta.delta.table import Table, quoted
from target_lakehouse_delta.storage.spool import Block, Spool

_REMEDY = "Load into a new table, or delete this one and clear the state."


@dataclass(frozen=True)
class _Span:
    first: int
    last: int


class Positions:
    """Drops the rows that the table already has, and gives the marks to commit with the rest."""

    def __init__(self, table: Table, receipt: Receipt, spool: Spool) -> None:
        self._table = table
        self._spool = spool
        self._epoch = receipt.epoch or ""
        self._epoch_mark = zlib.crc32(self._epoch.encode())
        self._partition = receipt.partition_column or ""
        self._sequence = receipt.sequence_column or ""
        self._reached = receipt.reached
        self._stored: dict[str, _Span | None] = {}
        self._spans: dict[str, _Span | None] = {}

    def unstored(self, request: CommitRequest) -> CommitRequest:
        blocks: list[Block] = []
        # The rows of one event share a position, and never straddle a checkpoint.
        for _, segment in groupby(request.blocks, attrgetter("tag")):
            reached: dict[str, _Span] = {}
            for block in segment:
                blocks += self._filter(block, reached)
            self._spans |= reached
        for partition in self._reached:
            self._span(partition)
        self._refuse_changed_table()
        return replace(request, blocks=blocks)

    def marks(self) -> dict[str, int]:
        marks = {} if self._table.mark("log") else {"log": 1}
        if self._table.mark("log.epoch") != self._epoch_mark:
            marks["log.epoch"] = self._epoch_mark
        for partition, span in self._spans.items():
            if span and span != self._stored[partition]:
                marks |= {
                    self._name(partition, "first"): span.first,
                    self._name(partition, "last"): span.last,
                }
        for partition, last in self._reached.items():
            if self._next(partition) is None:
                marks[self._name(partition, "next")] = last + 1
        return marks

    def gap_before(self, starts: Mapping[str, int], ends: Mapping[str, int]) -> str | None:
        """What lies between the table and a tap that has no bookmark to go on from. Only the table can tell."""
        for partition, end in ends.items():
            if (span := self._span(partition)) and span.last > end:
                raise ConnectorError(
                    f"partition {partition} now ends at {end:,}, but the table has it up to {span.last:,}, so new "
                    "events would be taken for repeats.",
                    _REMEDY,
                )
        if starts and self._table.mark("log.epoch") not in (None, self._epoch_mark):
            return (
                f"the tap had no bookmark, and its source ({self._epoch}) was recreated or is another than the "
                "table's, which may lack the last events of the old one"
            )
        missing = [
            f"no rows of partition {partition}, {first:,} to {start - 1:,}"
            for partition, start in sorted(starts.items())
            if (first := self._next(partition)) is not None and first < start
        ]
        gap = f"the tap had no bookmark, and started past the table's last events ({excerpt('; '.join(missing), 900)})"
        return gap if missing else None

    def _filter(self, block: Block, reached: dict[str, _Span]) -> Iterator[Block]:
        batch = block.load()
        if not block.filled >= {self._partition, self._sequence} or batch[self._sequence].type != pa.int64():
            raise ConnectorError(
                f"its rows lack {self._partition!r}, or whole numbers in {self._sequence!r}.",
                "Keep both columns in stream maps.",
            )
        partitions, sequences = to_text(batch[self._partition]), batch[self._sequence]
        keep = pa.repeat(False, len(batch))
        for partition in pc.unique(partitions).to_pylist():
            here, span = pc.equal(partitions, partition), self._span(partition)
            low, high = pc.min_max(sequences.filter(here)).as_py().values()
            if span and low < span.first:
                raise ConnectorError(
                    f"partition {partition} starts at {low:,}, before the table's first stored position, "
                    f"{span.first:,}, so these rows cannot be told from repeats.",
                    _REMEDY,
                )
            keep = pc.or_(keep, pc.and_(here, pc.greater(sequences, span.last)) if span else here)
            so_far = reached.get(partition) or span or _Span(low, high)
            reached[partition] = _Span(min(so_far.first, low), max(so_far.last, high))
        if keep.true_count:
            yield block if keep.true_count == len(batch) else self._spool.put(batch.filter(keep))

    def _span(self, partition: str) -> _Span | None:
        if partition not in self._spans:
            first, last = (self._table.mark(self._name(partition, end)) for end in ("first", "last"))
            span = None if first is None or last is None else _Span(first, last)
            self._stored[partition] = self._spans[partition] = span
        return self._spans[partition]

    def _next(self, partition: str) -> int | None:
        """Where the partition goes on: after its last row, or with none, where a run first left it."""
        span = self._span(partition)
        return span.last + 1 if span else self._table.mark(self._name(partition, "next"))

    def _name(self, partition: str, end: str) -> str:
        return f"log.{end}.{len(self._epoch)}.{self._epoch}.{partition}"

    def _refuse_changed_table(self) -> None:
        """A restore or an overwrite takes rows away but leaves the marks."""
        table = self._table
        if table.mark("log"):
            last_events = {(name, span.last) for name, span in self._stored.items() if span}
            is_same_log = bool(last_events) or table.mark("log.epoch") == self._epoch_mark
            is_changed = is_same_log and self._has_lost(last_events)
        else:
            is_changed = self._sequence in map(field_name, table.schema) and bool(table.rows)
        if is_changed:
            raise ConnectorError(
                f"{table.path} was restored or replaced since its positions were stored, so it is unknown which "
                "events it has.",
                "Restore it to its last load, or load into a new table without the tap's state.",
            )

    def _has_lost(self, last_events: set[tuple[str, int]]) -> bool:
        table = self._table
        if (since := restores.since_last_events(table)) in (Since.NOTHING, Since.RESTORED):
            return since is Since.RESTORED
        columns = {field_name(column): column for column in table.schema}
        partition, sequence = columns.get(self._partition), columns.get(self._sequence)
        missing = set(last_events)
        if not missing:
            return since is Since.OVERWRITTEN or self._has_only_older_files
        if partition and sequence and pa.types.is_integer(sequence.type):
            predicate = f"{quoted(sequence.name)} IN ({', '.join(str(last) for _, last in missing)})"
            for batch in table.scan([partition.name, sequence.name], predicate):
                missing -= set(zip(to_text(batch[0]).to_pylist(), batch[1].to_pylist(), strict=True))
        if since is Since.OVERWRITTEN or not missing:
            return bool(missing)
        return self._has_only_older_files or self._lacks_newest(missing)

    @property
    def _has_only_older_files(self) -> bool:
        return restores.has_only_older_files(self._table, self._table.mark(restores.WRITTEN) or 0)

    def _lacks_newest(self, missing: set[tuple[str, int]]) -> bool:
        """Whether partitions have earlier events but not their last. Retention deletes the earlier ones first."""
        column = next((one.name for one in self._table.schema if field_name(one) == self._partition), None)
        names = {name for name, _ in missing}
        batches = self._table.scan([column]) if column else ()
        return any(not names.isdisjoint(pc.unique(to_text(batch[0])).to_pylist()) for batch in batches)
