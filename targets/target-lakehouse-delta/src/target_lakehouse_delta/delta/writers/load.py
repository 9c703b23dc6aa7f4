"""The steps that all load methods share: plan the columns, write the rows, and record the metadata."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import chain
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc
from deltalake import CommitProperties, write_deltalake

from lakehouse_kit import DELETED_AT, ConnectorError, excerpt
from lakehouse_kit.protocol.receipts import Status
from target_lakehouse_delta.arrow import widening
from target_lakehouse_delta.arrow.timestamps import TIMESTAMP
from target_lakehouse_delta.delta import metadata
from target_lakehouse_delta.delta.data_files import DataFile, read_file
from target_lakehouse_delta.delta.keys import KeyedRows
from target_lakehouse_delta.delta.metadata import Outcome, Txn, Updates
from target_lakehouse_delta.delta.request import CommitRequest
from target_lakehouse_delta.delta.schema_evolution import SchemaPlan, plan_schema
from target_lakehouse_delta.delta.table import LARGE_ROW_BYTES, Table
from target_lakehouse_delta.delta.transaction import KEEP_LOG
from target_lakehouse_delta.delta.writers import large_rows, partitions
from target_lakehouse_delta.storage.spool import Block, Spool

_NEW_TABLE = {"delta.enableExpiredLogCleanup": "false", "delta.checkpointInterval": "20"}


@dataclass(frozen=True)
class Load:
    """A request that has passed the guards, with what they found. A writer makes one commit of it, or none."""

    table: Table
    request: CommitRequest
    spool: Spool
    updates: Updates = field(default_factory=dict)
    newly_hidden: Sequence[str] = ()  # the stored columns to clear
    is_new_source: bool = False

    def with_request(self, **changes: Any) -> Self:
        return replace(self, request=replace(self.request, **changes))

    def with_updates(self, updates: Updates) -> Self:
        return replace(self, updates=self.updates | updates)

    @property
    def has_nothing_to_add(self) -> bool:
        return self.table.delta is not None and not (self.request.rows or self.request.parents)

    def plan(self, *, keep_stored: bool) -> SchemaPlan:
        request, table = self.request, self.table
        # A table with column mapping keeps its columns even when its rows go.
        stored_values = table.values if keep_stored else (lambda _: ()) if table.has_column_mapping else None
        omit = [DELETED_AT] if request.hard_delete and not request.keep_metadata else []
        plan = plan_schema(request.blocks, request.declared, table.schema, stored_values, omit, request.keys)
        if plan.changes and table.has_column_mapping:
            raise ConnectorError(
                f"{table.path} uses column mapping, so the Delta library cannot change its columns, but this load "
                f"would: {excerpt('; '.join(plan.changes), 400)}.",
                "Make that change in Spark, fit the stream to the table with stream_maps, or give the stream another "
                "table under streams.",
            )
        return plan

    def insert(self, rows: KeyedRows, *, overwrite: bool = False) -> None:
        """Commit new rows, beside the stored ones or in place of them."""
        deleted = self.table.rows if overwrite else 0
        outcome = Outcome(inserted=rows.count_live(), deleted=deleted, changes=rows.plan.changes)
        self._write(rows, outcome, overwrite=overwrite)

    def rewrite(self, rows: KeyedRows, files: Sequence[DataFile] | None = None, *, soft_delete: bool = False) -> None:
        """Commit the new rows together with the stored ones that they leave: all, or only those of `files`."""
        table, plan, hidden = self.table, rows.plan, list(self.newly_hidden)
        kept, updated, deleted, clears_values = [], 0, 0, False
        stored = table.scan() if files is None else (batch for file in files for batch in read_file(table, file))
        for batch, updates, deletes in rows.subtract_from(map(plan.conform, stored)):
            if soft_delete:
                batch, deletes = _soft_deleted(batch)
            clears_values |= any(batch[name].null_count < len(batch) for name in hidden)
            kept.append(self.spool.put(plan.conform(batch.drop_columns(hidden)) if hidden else batch))
            updated, deleted = updated + updates, deleted + deletes
        pa.default_memory_pool().release_unused()
        changes = [*plan.changes, *(f"cleared {name} (newly hidden)" for name in hidden)]
        inserted = max(0, rows.count_live() - updated)
        outcome = Outcome(inserted=inserted, updated=updated, deleted=deleted, changes=changes)
        load = self.with_updates({Txn.CLEARED_AT: time.time_ns() // 1000}) if clears_values else self
        load._write(rows, outcome, kept, files or (), overwrite=files is None)

    def _write(
        self,
        rows: KeyedRows,
        outcome: Outcome,
        kept: Sequence[Block] = (),
        replaced: Sequence[DataFile] = (),
        *,
        overwrite: bool,
    ) -> None:
        table, plan, blocks = self.table, rows.plan, [*kept, *self.request.blocks]
        if not plan.schema.names:  # a table cannot exist without a column
            if self.request.rows:
                raise ConnectorError("its records have no fields.", "Select at least one at the tap.")
            return
        mode = "error" if table.delta is None else "overwrite" if overwrite else "append"
        partition_by = partitions.choose_columns(table, self.request, plan, overwrite=overwrite)
        repartitions = table.delta is not None and partition_by != table.partition_columns
        evolves = repartitions or (plan.schema.names, plan.schema.types) != (table.schema.names, table.schema.types)
        schema_mode = {"overwrite": "overwrite", "append": "merge"}.get(mode) if evolves else None
        columns = plan.schema.names if schema_mode == "overwrite" else self.written_columns(plan)
        options: dict[str, Any] = {
            "mode": mode,
            "schema_mode": schema_mode,
            "partition_by": partition_by,
            "configuration": None if table.delta else _NEW_TABLE,
            "writer_properties": large_rows.parquet_properties(_row_bytes(blocks)),
        }
        is_exclusive = mode != "append" or bool(self.request.keys)
        properties = self.with_row_size(blocks, overwrite=overwrite).commit_properties(outcome, exclusive=is_exclusive)
        commit: dict[str, Any] = {"commit_properties": properties, "post_commithook_properties": KEEP_LOG}
        schema = pa.schema([plan.schema.field(name) for name in columns])
        batches = (batch.select(columns) for batch in chain((block.load() for block in kept), rows.live()))
        if replaced or (large_rows.are_large(blocks) and not repartitions):  # only the library's write repartitions
            large_rows.write_in_parts(table, schema, batches, replaced, options, commit)
        else:
            destination = table.delta or table.store.address(table.path)
            reader = pa.RecordBatchReader.from_batches(schema, batches)
            write_deltalake(destination, reader, storage_options=table.store.options, **options, **commit)

    def written_columns(self, plan: SchemaPlan) -> list[str]:
        """Leave out the generated columns that the stream lacks, which the library computes."""
        sent = self.request.declared.names
        return [one.name for one in plan.schema if not metadata.is_generated(one) or metadata.field_name(one) in sent]

    def with_row_size(self, blocks: Sequence[Block], *, overwrite: bool = False) -> Self:
        """Have the commit record the size of the table's rows, if these blocks change it by over a quarter."""
        table = self.table
        if table.delta and not overwrite and _row_bytes(blocks) < LARGE_ROW_BYTES:
            return self
        stored = 0 if overwrite else table.rows
        size = sum(block.size for block in blocks) + stored * table.row_bytes
        average = size // max(1, sum(block.rows for block in blocks) + stored)
        wanted, recorded = average if average >= LARGE_ROW_BYTES else 0, table.metadata.get(Txn.ROW_BYTES)
        is_close = recorded is not None and abs(wanted - recorded) <= recorded // 4
        return self if is_close else self.with_updates({Txn.ROW_BYTES: wanted})

    def commit_properties(
        self, outcome: Outcome, *, exclusive: bool = True, adds_files: bool = True
    ) -> CommitProperties:
        request, receipt, stored = self.request, self.request.receipt, self.table.metadata
        updates = {} if request.version is None else stored.changed({Txn.VERSION: request.version})
        if receipt and receipt.status is Status.PARTIAL:
            updates |= {} if self.table.rows else stored.changed({Txn.CAPPED: 1})
        elif stored.get(Txn.CAPPED):
            updates[Txn.CAPPED] = 0
        if receipt and receipt.stamp:  # it must not lie before a clearing, or the next run would see a gap
            at = max(receipt.stamp.at, self.updates.get(Txn.CLEARED_AT) or stored.get(Txn.CLEARED_AT) or 0)
            updates |= metadata.pack_stamp(receipt.stamp.chain, at) if stored.stamp(receipt.stamp.chain) < at else {}
        if receipt and adds_files:
            updates[Txn.WRITTEN_AT] = time.time_ns() // 1_000_000
        facts = metadata.describe_load(request.id, request.run_id, outcome, receipt)
        return metadata.commit_properties(updates | self.updates, facts, exclusive=exclusive)


def _row_bytes(blocks: Sequence[Block]) -> int:
    return sum(block.size for block in blocks) // max(1, sum(block.rows for block in blocks))


def _soft_deleted(batch: pa.RecordBatch) -> tuple[pa.RecordBatch, int]:
    """Give each row a `_sdc_deleted_at`, and count those that had none."""
    at, times = batch.schema.get_field_index(DELETED_AT), batch[DELETED_AT]
    now = pa.array([datetime.now(UTC)], TIMESTAMP)
    now = now if times.type == TIMESTAMP else widening.to_text(now)
    return batch.set_column(at, batch.schema.field(at), pc.fill_null(times, now[0])), times.null_count
