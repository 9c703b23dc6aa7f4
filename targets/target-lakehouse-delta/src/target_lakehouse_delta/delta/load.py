"""What all load methods share: the checks before a commit, its columns, its rows and what it records."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import chain
from typing import ClassVar

import pyarrow as pa
import pyarrow.compute as pc
from deltalake import CommitProperties

from lakehouse_kit import DELETED_AT, ConnectorError, excerpt
from lakehouse_kit.protocol.receipts import Mode, Status
from target_lakehouse_delta.arrow import widening
from target_lakehouse_delta.arrow.timestamps import TIMESTAMP
from target_lakehouse_delta.delta import layout, masks, refusals, restores, sources, stamps
from target_lakehouse_delta.delta.data_files import DataFile, read_file
from target_lakehouse_delta.delta.keyed import KeyedRows
from target_lakehouse_delta.delta.layout import Layout
from target_lakehouse_delta.delta.partitions import partition_columns
from target_lakehouse_delta.delta.positions import Positions
from target_lakehouse_delta.delta.request import CommitRequest
from target_lakehouse_delta.delta.table import LARGE_ROW_BYTES, Outcome, Table, commit_properties
from target_lakehouse_delta.delta.writer import Write, has_large_rows
from target_lakehouse_delta.storage.spool import Block, Spool


@dataclass
class Load:
    #: After another writer's commit, the load may simply be made again.
    repeatable: ClassVar[bool] = True

    table: Table
    request: CommitRequest
    spool: Spool
    marks: dict[str, int] = field(default_factory=dict)
    masking: masks.Masking = field(default_factory=masks.Masking)
    clears_values: bool = False
    is_new_source: bool = False

    def run(self) -> None:
        if receipt := self.request.receipt:
            allowed = bool(self.request.settings.allow_new_source)
            marks, self.is_new_source = sources.claim(self.table, receipt, allow_new_source=allowed)
            self.marks |= marks
        refusals.refuse_changes_to_nothing(self.request, self.table)
        if receipt and receipt.mode is Mode.SNAPSHOT:  # it has the source's rows, so a `_sdc_deleted_at` is data
            self.request = replace(self.request, hard_delete=False)
        if receipt and receipt.mode is Mode.LOG and (self.request.blocks or receipt.reached):
            positions = Positions(self.table, receipt, self.spool)
            self.request = positions.unstored(self.request)
            self.marks |= positions.marks()
        self.masking = masks.compare(self.table, self.request)
        self.marks |= self.masking.marks
        before = self.table.version
        self.write()
        is_unwritten = self.table.delta is not None and self.table.version == before
        stamp = receipt.stamp if receipt else None
        if receipt and is_unwritten and (self.marks or (stamp and stamps.gap_before(self.table, stamp))):
            # The rows changed nothing, but the next run will look for their stamp, their masks or a log's positions.
            self.table.commit_no_rows(self._properties(Outcome(), exclusive=True, adds_files=False))

    def write(self) -> None:
        raise NotImplementedError

    @property
    def _has_nothing_to_add(self) -> bool:
        return self.table.delta is not None and not (self.request.rows or self.request.parents)

    def _plan(self, *, keep_stored: bool, declared: pa.Schema | None = None) -> Layout:
        request, table = self.request, self.table
        applied = request.hard_delete and not request.keep_metadata

        def stored_values(name: str) -> Iterable[pa.Array]:
            return (batch[0] for batch in table.scan([name])) if keep_stored else ()

        plan = layout.plan(
            request.blocks,
            request.declared if declared is None else declared,
            table.schema,
            stored_values if keep_stored or table.has_column_mapping else None,
            omit=[DELETED_AT] if applied else [],
            keys=request.keys,
        )
        if plan.changes and table.has_column_mapping:
            raise ConnectorError(
                f"{table.path} uses column mapping, so the Delta library cannot change its columns, but this load "
                f"would: {excerpt('; '.join(plan.changes), 400)}.",
                "Make that change in Spark, fit the stream to the table with stream_maps, or give the stream another "
                "table under streams.",
            )
        return plan

    def _add(self, plan: Layout, rows: KeyedRows) -> None:
        """Add rows that are all new."""
        if plan.widens:
            self._rewrite(plan, rows)
        else:
            self._write(plan, rows, Outcome(inserted=rows.count_live(), changes=plan.remarks), replace=False)

    def _rewrite(
        self, plan: Layout, rows: KeyedRows, files: Sequence[DataFile] | None = None, *, mark_deleted: bool = False
    ) -> None:
        """Write the stored rows again together with the new ones, in one commit: all, or only those of `files`."""
        table, kept, updated, deleted, cleared = self.table, [], 0, 0, self.masking.outdated
        stored = table.scan() if files is None else (batch for file in files for batch in read_file(table, file))
        for batch, updates, deletes in rows.split(map(plan.conform, stored)):
            if mark_deleted:
                batch, deletes = _marked_deleted(batch)
            self.clears_values |= any(batch[name].null_count < len(batch) for name in cleared)
            kept.append(self.spool.put(plan.conform(batch.drop_columns(cleared)) if cleared else batch))
            updated, deleted = updated + updates, deleted + deletes
        pa.default_memory_pool().release_unused()
        inserted = max(0, rows.count_live() - updated)
        changes = [*plan.remarks, *(f"cleared {name} (newly hidden)" for name in cleared)]
        outcome = Outcome(inserted=inserted, updated=updated, deleted=deleted, changes=changes)
        self._write(plan, rows, outcome, kept, files or (), replace=files is None)

    def _write(
        self,
        plan: Layout,
        rows: KeyedRows,
        outcome: Outcome,
        kept: Sequence[Block] = (),
        replaced: Sequence[DataFile] = (),
        *,
        replace: bool,
    ) -> None:
        """Commit the `kept` stored rows and the new ones: in place of all files, or else of the `replaced` ones."""
        table, blocks = self.table, [*kept, *self.request.blocks]
        if not plan.schema.names:  # a table cannot exist without a column
            if self.request.rows:
                raise ConnectorError("its records have no fields.", "Select at least one at the tap.")
            return
        mode = "error" if table.delta is None else "overwrite" if replace else "append"
        partitions = partition_columns(table, self.request, plan, replace=replace)
        repartitions = table.delta is not None and partitions != table.partition_columns
        is_same = not repartitions and (plan.schema.names, plan.schema.types) == (
            table.schema.names,
            table.schema.types,
        )
        schema_mode = None if is_same or mode == "error" else "overwrite" if replace else "merge"
        columns = plan.schema.names if schema_mode == "overwrite" else self._written_columns(plan)
        row_bytes = self._record_row_size(blocks, replace=replace)
        write = Write(
            table=table,
            schema=pa.schema([plan.schema.field(name) for name in columns]),
            mode=mode,
            schema_mode=schema_mode,
            partition_by=partitions,
            properties=self._properties(outcome, exclusive=mode != "append" or bool(self.request.keys)),
            row_bytes=row_bytes,
        )
        batches = (batch.select(columns) for batch in chain((block.load() for block in kept), rows.live()))
        if replaced or (has_large_rows(blocks) and not repartitions):  # only the library's own write can repartition
            write.in_parts(batches, replaced)
        else:
            write.stream(batches)

    def _written_columns(self, plan: Layout) -> list[str]:
        """All but the generated columns that the stream lacks, which the library computes."""
        sent = self.request.declared.names
        return [one.name for one in plan.schema if not layout.is_generated(one) or layout.field_name(one) in sent]

    def _record_row_size(self, blocks: Sequence[Block], *, replace: bool) -> int:
        """Return the size of the blocks' rows. Where that is large, have the commit record the table's."""
        table, size, rows = self.table, sum(block.size for block in blocks), sum(block.rows for block in blocks)
        row_bytes = size // max(1, rows)
        if replace or table.delta is None or row_bytes >= LARGE_ROW_BYTES:
            stored = 0 if replace else table.rows
            average = (size + stored * table.row_bytes) // max(1, rows + stored)
            wanted, recorded = average if average >= LARGE_ROW_BYTES else 0, table.mark("row_bytes")
            if recorded is None or abs(wanted - recorded) > recorded // 4:
                self.marks["row_bytes"] = wanted
        return row_bytes

    def _properties(self, outcome: Outcome, *, exclusive: bool, adds_files: bool = True) -> CommitProperties:
        request, receipt = self.request, self.request.receipt
        is_trial = receipt is not None and receipt.status is Status.PARTIAL
        facts = {"version": request.version}
        if not is_trial or not self.table.rows:
            facts["trial"] = 1 if is_trial else 0 if self.table.mark("trial") else None
        # Two commits that set one mark conflict, so a mark is set only when it changes.
        marks = {name: value for name, value in facts.items() if value is not None and value != self.table.mark(name)}
        notes = {"run": request.run_id}
        if receipt:
            marks |= stamps.marks(self.table, receipt.stamp, clears=self.clears_values)
            marks |= {restores.WRITTEN: time.time_ns() // 1_000_000} if adds_files else {}
            notes |= {"source": sources.describe_source(receipt)}
            notes |= stamps.notes(receipt.stamp) if receipt.stamp else {}
        return commit_properties(request.id, outcome, marks | self.marks, notes, exclusive=exclusive)


def _marked_deleted(batch: pa.RecordBatch) -> tuple[pa.RecordBatch, int]:
    at = batch.schema.get_field_index(DELETED_AT)
    marks = batch.column(at)
    now = pa.array([datetime.now(UTC)], TIMESTAMP)
    now = now if marks.type == TIMESTAMP else widening.to_text(now)
    return batch.set_column(at, batch.schema.field(at), pc.fill_null(marks, now[0])), marks.null_count
