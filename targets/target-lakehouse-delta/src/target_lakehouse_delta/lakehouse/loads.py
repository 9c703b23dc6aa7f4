"""One class per load method. Each makes a single commit, or none."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import chain
from typing import Any, ClassVar

import pyarrow as pa
import pyarrow.compute as pc
from deltalake import CommitProperties, write_deltalake

from lakehouse_kit import DELETED_AT, ConnectorError
from lakehouse_kit.receipts import Mode, Status
from target_lakehouse_delta.lakehouse import layout, masks, refusals, sources, stamps, stored_rows
from target_lakehouse_delta.lakehouse.delivery import Delivery
from target_lakehouse_delta.lakehouse.keyed import IS_DELETE, KeyedRows
from target_lakehouse_delta.lakehouse.keys import EXACT_TYPES
from target_lakehouse_delta.lakehouse.layout import Layout
from target_lakehouse_delta.lakehouse.positions import Positions
from target_lakehouse_delta.lakehouse.spool import Spool
from target_lakehouse_delta.lakehouse.table import (
    KEEP_LOG,
    NEW_TABLE,
    PARQUET,
    Outcome,
    Table,
    commit_properties,
    digest_mark,
    quoted,
)
from target_lakehouse_delta.parsing import widening
from target_lakehouse_delta.parsing.moments import TIMESTAMP
from target_lakehouse_delta.settings import LoadMethod

_MERGE_ROWS = 1_000_000
_READ_AS_NULL = pa.array(["", "__HIVE_DEFAULT_PARTITION__"])


@dataclass
class Load:
    #: After another writer's commit, the load may simply be made again.
    repeatable: ClassVar[bool] = True

    table: Table
    delivery: Delivery
    spool: Spool
    marks: dict[str, int] = field(default_factory=dict)
    masking: masks.Masking = field(default_factory=masks.Masking)
    clears_values: bool = False
    is_new_source: bool = False

    def run(self) -> None:
        if receipt := self.delivery.receipt:
            allowed = self.delivery.settings.allow_new_source
            marks, self.is_new_source = sources.claim(self.table, receipt, allow_new_source=allowed)
            self.marks |= marks
        refusals.refuse_changes_to_nothing(self.delivery, self.table)
        if receipt and receipt.mode is Mode.SNAPSHOT:  # it has the source's rows, so a `_sdc_deleted_at` is data
            self.delivery = replace(self.delivery, hard_delete=False)
        if receipt and receipt.mode is Mode.LOG and (self.delivery.blocks or receipt.reached):
            positions = Positions(self.table, receipt, self.spool)
            self.delivery = positions.unstored(self.delivery)
            self.marks |= positions.marks()
        self.masking = masks.compare(self.table, self.delivery)
        self.marks |= self.masking.marks
        before = self.table.version
        self.write()
        is_unwritten = self.table.delta is not None and self.table.version == before
        stamp = receipt.stamp if receipt else None
        if receipt and is_unwritten and (self.marks or (stamp and stamps.gap_before(self.table, stamp))):
            self._commit_no_rows()

    def _commit_no_rows(self) -> None:
        """The rows changed nothing, but the next run will look for their stamp, their masks or a log's positions."""
        assert self.table.delta
        write_deltalake(
            self.table.delta,
            self.table.schema.empty_table(),
            mode="append",
            commit_properties=self._properties(Outcome(), exclusive=True),
            post_commithook_properties=KEEP_LOG,
        )

    def write(self) -> None:
        raise NotImplementedError

    def _plan(self, *, keep_stored: bool, declared: pa.Schema | None = None) -> Layout:
        delivery, table = self.delivery, self.table
        applied = delivery.hard_delete and not delivery.keep_metadata
        return layout.plan(
            [*delivery.blocks, *delivery.parents],
            delivery.declared if declared is None else declared,
            table.schema,
            (lambda name: (batch[0] for batch in table.scan([name]))) if keep_stored else None,
            omit=[DELETED_AT] if applied else [],
            keys=delivery.keys,
        )

    def _add(self, plan: Layout, rows: KeyedRows) -> None:
        """Add rows that are all new."""
        if plan.widens:
            self._rewrite(plan, rows)
        else:
            self._write(plan, rows.live(), Outcome(inserted=rows.count_live(), changes=plan.remarks), replace=False)

    def _rewrite(self, plan: Layout, rows: KeyedRows, *, mark_deleted: bool = False) -> None:
        """Write the stored rows again together with the new ones, in one commit."""
        kept, updated, deleted, cleared = [], 0, 0, self.masking.outdated
        for batch, updates, deletes in rows.split(map(plan.conform, self.table.scan())):
            if mark_deleted:
                batch, deletes = _marked_deleted(batch)
            self.clears_values |= any(batch[name].null_count < len(batch) for name in cleared)
            kept.append(self.spool.put(plan.conform(batch.drop_columns(cleared)) if cleared else batch))
            updated, deleted = updated + updates, deleted + deletes
        pa.default_memory_pool().release_unused()
        inserted = max(0, rows.count_live() - updated)
        changes = [*plan.remarks, *(f"cleared {name} (newly hidden)" for name in cleared)]
        outcome = Outcome(inserted=inserted, updated=updated, deleted=deleted, changes=changes)
        self._write(plan, chain((block.load() for block in kept), rows.live()), outcome, replace=True)

    def _write(self, plan: Layout, batches: Iterable[pa.RecordBatch], outcome: Outcome, *, replace: bool) -> None:
        table = self.table
        if not plan.schema.names:  # a table cannot exist without a column
            if self.delivery.rows:
                raise ConnectorError("its records have no fields. Select at least one at the tap.")
            return
        mode: Any = "error" if table.delta is None else "overwrite" if replace else "append"
        write_deltalake(
            table.delta or table.store.address(table.path),
            pa.RecordBatchReader.from_batches(plan.schema, batches),
            mode=mode,
            schema_mode="overwrite" if mode == "overwrite" else "merge" if plan.changes else None,
            partition_by=self._partitions(plan, replace=replace),
            configuration=None if table.delta else NEW_TABLE,
            storage_options=table.store.options,
            commit_properties=self._properties(outcome, exclusive=mode != "append" or bool(self.delivery.keys)),
            writer_properties=PARQUET,
            post_commithook_properties=KEEP_LOG,
        )

    def _partitions(self, plan: Layout, *, replace: bool) -> list[str]:
        wanted, stored = self.delivery.settings.partition_by, self.table.partition_columns
        columns = stored if wanted is None else [plan.column(name, "partition_by") for name in wanted]
        if columns != stored and self.table.delta and not replace:
            raise ConnectorError(
                f"partition_by is {columns}, but the table is partitioned by {stored}. "
                "Match it, or run once with load_method: overwrite."
            )
        if columns and set(columns) >= set(plan.schema.names):
            raise ConnectorError("partition_by names every column, which leaves none for the files. Name fewer.")
        for block in self.delivery.blocks if columns else ():
            for name, array in zip(columns, plan.conform(block.load(), columns).columns, strict=True):
                if array.type == pa.string() and pc.any(pc.is_in(array, _READ_AS_NULL)).as_py():
                    raise ConnectorError(
                        f"the partition column {name!r} holds empty text, which Delta would store as null. "
                        "Partition by another column, or replace the value with a stream map."
                    )
        return columns

    def _properties(self, outcome: Outcome, *, exclusive: bool) -> CommitProperties:
        delivery, receipt = self.delivery, self.delivery.receipt
        is_trial = receipt is not None and receipt.status is Status.PARTIAL
        facts = {"version": delivery.version}
        if not is_trial or not self.table.rows:
            facts["trial"] = 1 if is_trial else 0 if self.table.mark("trial") else None
        # Two commits that set one mark conflict, so a mark is set only when it changes.
        marks = {name: value for name, value in facts.items() if value is not None and value != self.table.mark(name)}
        notes = {"run": delivery.run_id} | ({"source": sources.describe_source(receipt)} if receipt else {})
        if receipt:
            marks |= stamps.marks(self.table, receipt.stamp, clears=self.clears_values)
            notes |= stamps.notes(receipt.stamp) if receipt.stamp else {}
        return commit_properties(delivery.id, outcome, marks | self.marks, notes, exclusive=exclusive)

    @property
    def _has_nothing_to_add(self) -> bool:
        return self.table.delta is not None and not (self.delivery.rows or self.delivery.parents)


class Append(Load):
    def write(self) -> None:
        if not self._has_nothing_to_add:
            self.delivery = replace(self.delivery, keys=(), parents=[], hard_delete=False)
            plan = self._plan(keep_stored=True)
            self._add(plan, KeyedRows(self.delivery, plan))


class Upsert(Load):
    def write(self) -> None:
        if self._has_nothing_to_add and not self.masking.outdated:
            return
        # The types of a table that an empty extract made are guesses: its keys would stay text for ever.
        is_guess = self.delivery.inferred and not self.table.rows and self.table.mark("source") is not None
        plan = self._complete_from_table(keep_stored=not is_guess)
        rows = KeyedRows(self.delivery, plan)
        if is_guess:
            self._write(plan, rows.live(), Outcome(inserted=rows.count_live(), changes=plan.remarks), replace=True)
        elif self.masking.outdated:
            self._rewrite(plan, rows)
        elif plan.widens or not (stored := self.table.rows):
            self._add(plan, rows)
        elif not self.delivery.rows:  # its parents have no children, now or before
            return
        elif self.delivery.rows > max(_MERGE_ROWS, stored / 4) or not rows.key.is_plain:
            self._partitions(plan, replace=False)
            self._rewrite(plan, rows)  # a merge would touch nearly every file too, and hold the rows in memory
        else:
            self._merge(plan, rows)

    def _complete_from_table(self, *, keep_stored: bool) -> Layout:
        """Add to the delivery what its rows take from the stored ones, and plan the columns for the result."""
        table, spool, plan = self.table, self.spool, self._plan(keep_stored=keep_stored)
        gone = stored_rows.dropped_columns(self.delivery, table) if keep_stored else []
        if gone:
            self.delivery = stored_rows.keep_dropped_values(self.delivery, plan, table, spool, gone)
        if self.delivery.parents and self.delivery.keys:
            self.delivery = stored_rows.delete_former_children(self.delivery, plan, table, spool)
            plan = self._plan(keep_stored=keep_stored)
        if not self.delivery.hard_delete and any(DELETED_AT in block.filled for block in self.delivery.blocks):
            self.delivery = stored_rows.fill_soft_deletes(self.delivery, plan, table, spool)
        if gone and table.mark("dropped") != digest_mark(gone):  # the audit log says it once
            self.marks["dropped"] = digest_mark(gone)
            return replace(plan, notes=tuple(f"dropped {name} (stored values kept)" for name in gone))
        return plan

    def _merge(self, plan: Layout, rows: KeyedRows) -> None:
        assert self.table.delta
        self._partitions(plan, replace=False)
        flagged = plan.schema.append(pa.field(IS_DELETE, pa.bool_()))
        is_delete = f"source.{quoted(IS_DELETE)}"
        # Every column is set, so a field that the last record lacks does not keep an older value.
        values = {quoted(name): f"source.{quoted(name)}" for name in plan.schema.names}
        # Skipping files by their statistics needs the source in memory, and keys whose statistics are exact.
        exact = all(plan.schema.field(key).type in EXACT_TYPES for key in rows.keys)
        self.table.delta.merge(
            pa.RecordBatchReader.from_batches(flagged, rows.flagged()),
            " AND ".join(f"target.{quoted(key)} = source.{quoted(key)}" for key in rows.keys),
            source_alias="source",
            target_alias="target",
            merge_schema=bool(plan.changes),
            streamed_exec=not exact or self.delivery.rows > _MERGE_ROWS,
            commit_properties=self._properties(Outcome(changes=plan.remarks), exclusive=True),
            writer_properties=PARQUET,
            post_commithook_properties=KEEP_LOG,
        ).when_matched_delete(is_delete).when_matched_update(values).when_not_matched_insert(
            values, f"NOT {is_delete}"
        ).execute()


class Overwrite(Load):
    # Trying again would silently throw away what the other writer has just committed.
    repeatable = False

    def write(self) -> None:
        delivery, table = self.delivery, self.table
        refusals.refuse_unproven_overwrite(delivery, table)
        if self._keeps_deleted_rows:
            self.delivery = delivery = replace(delivery, keys=delivery.keys or delivery.soft_delete_keys)
            marker = pa.schema([(DELETED_AT, TIMESTAMP)])
            declared = (
                delivery.declared
                if DELETED_AT in delivery.declared.names
                else pa.unify_schemas([delivery.declared, marker])
            )
            plan = self._plan(keep_stored=True, declared=declared)
            self._rewrite(plan, KeyedRows(delivery, plan, keeps_duplicates=bool(delivery.receipt)), mark_deleted=True)
            return
        # With no rows, an inferred schema says nothing about the columns.
        plan = self._plan(keep_stored=delivery.inferred and not delivery.rows)
        rows = KeyedRows(delivery, plan)
        outcome = Outcome(inserted=rows.count_live(), deleted=table.rows, changes=plan.remarks)
        self._write(plan, rows.live(), outcome, replace=True)

    @property
    def _keeps_deleted_rows(self) -> bool:
        """Under `hard_delete: false`: for a closed version, and for a snapshot of a table that has soft deletes."""
        delivery, table = self.delivery, self.table
        if delivery.version is not None:
            return not delivery.hard_delete
        has_soft_deletes = bool(delivery.soft_delete_keys) and DELETED_AT in table.schema.names
        return has_soft_deletes and delivery.receipt is not None and not (self.is_new_source or table.mark("trial"))


def _marked_deleted(batch: pa.RecordBatch) -> tuple[pa.RecordBatch, int]:
    at = batch.schema.get_field_index(DELETED_AT)
    marks = batch.column(at)
    now = pa.array([datetime.now(UTC)], TIMESTAMP)
    now = now if marks.type == TIMESTAMP else widening.to_text(now)
    return batch.set_column(at, batch.schema.field(at), pc.fill_null(marks, now[0])), marks.null_count


LOADS: dict[LoadMethod, type[Load]] = {"append-only": Append, "upsert": Upsert, "overwrite": Overwrite}


def load(table: Table, delivery: Delivery, spool: Spool) -> Outcome:
    """Commit the delivery to the table as it was last refreshed."""
    method = LOADS[delivery.method]
    outcome = table.commit(delivery.id, lambda: method(table, delivery, spool).run(), again=method.repeatable)
    if method.repeatable:
        table.compact()
    return outcome
