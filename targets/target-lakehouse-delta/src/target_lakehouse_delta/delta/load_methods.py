"""One class per load method. Each makes a single commit, or none."""

from dataclasses import replace

import pyarrow as pa

from lakehouse_kit import DELETED_AT, ConnectorError
from target_lakehouse_delta.arrow.timestamps import TIMESTAMP
from target_lakehouse_delta.delta import layout, refusals, stored_rows
from target_lakehouse_delta.delta.compaction import compact_if_due
from target_lakehouse_delta.delta.data_files import DataFile, can_read_files, data_files, read_file
from target_lakehouse_delta.delta.keyed import IS_DELETE, KeyedRows
from target_lakehouse_delta.delta.keys import EXACT_TYPES
from target_lakehouse_delta.delta.layout import Layout
from target_lakehouse_delta.delta.load import Load
from target_lakehouse_delta.delta.partitions import partition_columns
from target_lakehouse_delta.delta.request import CommitRequest
from target_lakehouse_delta.delta.table import (
    KEEP_LOG,
    LARGE_ROW_BYTES,
    Outcome,
    Table,
    digest_mark,
    parquet_properties,
    quoted,
)
from target_lakehouse_delta.delta.writer import has_large_rows
from target_lakehouse_delta.settings import LoadMethod
from target_lakehouse_delta.storage.spool import Spool

_MERGE_ROWS = 1_000_000
#: The library's merge is faster than replacing files, but may hold the rows of all files that could have a key.
_MERGE_BYTES = 1 << 30


class Append(Load):
    def write(self) -> None:
        if not self._has_nothing_to_add:
            self.request = replace(self.request, keys=(), parents=[], hard_delete=False)
            plan = self._plan(keep_stored=True)
            self._add(plan, KeyedRows(self.request, plan))


class Upsert(Load):
    def write(self) -> None:
        if self._has_nothing_to_add and not self.masking.outdated:
            return
        # The types of a table that an empty extract made are guesses: its keys would stay text for ever.
        is_guess = self.request.inferred and not self.table.rows and self.table.mark("source") is not None
        plan = self._complete_from_table(keep_stored=not is_guess)
        rows = KeyedRows(self.request, plan)
        if is_guess:
            self._write(plan, rows, Outcome(inserted=rows.count_live(), changes=plan.remarks), replace=True)
        elif not self.table.rows and not self.masking.outdated:
            self._add(plan, rows)
        elif self.masking.outdated or plan.widens:
            self._rewrite(plan, rows)
        elif self.request.rows:  # else its parents have no children, now or before
            self._upsert(plan, rows)

    def _upsert(self, plan: Layout, rows: KeyedRows) -> None:
        table = self.table
        partition_columns(table, self.request, plan, replace=False)
        if table.mark("row_bytes") is None:  # format 1, or another engine's table
            self.marks["row_bytes"] = table.sample_row_bytes()
        is_large = (
            has_large_rows(self.request.blocks)
            or table.row_bytes >= LARGE_ROW_BYTES
            or table.stored_bytes > _MERGE_BYTES
        )
        if self.request.rows > max(_MERGE_ROWS, table.rows / 4):  # it touches nearly every file
            self._rewrite(plan, rows)
        elif (is_large or not rows.key.is_plain) and can_read_files(table):
            self._rewrite(plan, rows, self._files_with_keys(rows))
        elif rows.key.is_plain:
            self._merge(plan, rows)
        else:
            self._rewrite(plan, rows)

    def _files_with_keys(self, rows: KeyedRows) -> list[DataFile]:
        table, key = self.table, rows.key
        wanted = key.all_values(rows.flagged(key.columns))
        return [
            file
            for file in data_files(table, key.predicate(table, wanted))
            if any(len(found) for _, found, _ in key.matches(read_file(table, file, key.columns), wanted))
        ]

    def _complete_from_table(self, *, keep_stored: bool) -> Layout:
        """Add to the request what its rows take from the stored ones, and plan the columns for the result."""
        table, spool, plan = self.table, self.spool, self._plan(keep_stored=keep_stored)
        for key in set(self.request.keys) - set(map(layout.field_name, table.schema)):
            if self.request.rows and table.rows:
                raise ConnectorError(
                    f"{table.path} has no column for the key {key!r}, so its rows cannot be matched.",
                    "Set key_properties to columns that it has, or give the stream another table under streams.",
                )
        cleared = self.masking.outdated
        dropped = [
            name for name in stored_rows.dropped_columns(self.request, table) if keep_stored and name not in cleared
        ]
        if self.request.parents and self.request.keys:
            self.request = stored_rows.delete_former_children(self.request, plan, table, spool)
            plan = self._plan(keep_stored=keep_stored)
        if not self.request.hard_delete and any(DELETED_AT in block.filled for block in self.request.blocks):
            self.request = stored_rows.fill_soft_deletes(self.request, plan, table, spool, cleared)
        if dropped:
            self.request = stored_rows.keep_dropped_values(self.request, plan, table, spool, dropped)
        if dropped and table.mark("dropped") != digest_mark(dropped):  # the audit log says it once
            self.marks["dropped"] = digest_mark(dropped)
            return replace(plan, notes=tuple(f"dropped {name} (stored values kept)" for name in dropped))
        return plan

    def _merge(self, plan: Layout, rows: KeyedRows) -> None:
        assert self.table.delta
        columns = self._written_columns(plan)
        fields = (plan.schema.field(name).with_nullable(True) for name in columns)  # a delete may bring only its key
        flagged = pa.schema([*fields, pa.field(IS_DELETE, pa.bool_())])
        batches = (pa.record_batch(batch.columns, schema=flagged) for batch in rows.flagged(columns))
        self._record_row_size(self.request.blocks, replace=False)
        is_delete = f"source.{quoted(IS_DELETE)}"
        # Every column is set, so a field that the last record lacks does not keep an older value.
        values = {quoted(name): f"source.{quoted(name)}" for name in columns}
        # Skipping files by their statistics needs the source in memory, and keys whose statistics are exact.
        exact = all(plan.schema.field(key).type in EXACT_TYPES for key in rows.keys)
        self.table.delta.merge(
            pa.RecordBatchReader.from_batches(flagged, batches),
            " AND ".join(f"target.{quoted(key)} = source.{quoted(key)}" for key in rows.keys),
            source_alias="source",
            target_alias="target",
            merge_schema=bool(plan.changes),
            streamed_exec=not exact or self.request.rows > _MERGE_ROWS,
            commit_properties=self._properties(Outcome(changes=plan.remarks), exclusive=True),
            writer_properties=parquet_properties(self.table.row_bytes),
            post_commithook_properties=KEEP_LOG,
        ).when_matched_delete(is_delete).when_matched_update(values).when_not_matched_insert(
            values, f"NOT {is_delete}"
        ).execute()


class Overwrite(Load):
    # Trying again would silently throw away what the other writer has just committed.
    repeatable = False

    def write(self) -> None:
        request, table = self.request, self.table
        refusals.refuse_unproven_overwrite(request, table, keeps_deleted_rows=self._keeps_deleted_rows)
        if self._keeps_deleted_rows:
            self.request = request = replace(request, keys=request.keys or request.soft_delete_keys)
            marker = pa.schema([(DELETED_AT, TIMESTAMP)])
            declared = (
                request.declared
                if DELETED_AT in request.declared.names
                else pa.unify_schemas([request.declared, marker])
            )
            plan = self._plan(keep_stored=True, declared=declared)
            self._rewrite(plan, KeyedRows(request, plan, keeps_duplicates=bool(request.receipt)), mark_deleted=True)
            return
        # With no rows, an inferred schema says nothing about the columns.
        plan = self._plan(keep_stored=request.inferred and not request.rows)
        rows = KeyedRows(request, plan)
        outcome = Outcome(inserted=rows.count_live(), deleted=table.rows, changes=plan.remarks)
        self._write(plan, rows, outcome, replace=True)

    @property
    def _keeps_deleted_rows(self) -> bool:
        """Under `hard_delete: false`: for a closed version, and for a snapshot of a table that has soft deletes."""
        request, table = self.request, self.table
        if request.version is not None:
            return not request.hard_delete
        has_soft_deletes = bool(request.soft_delete_keys) and DELETED_AT in table.schema.names
        return has_soft_deletes and request.receipt is not None and not (self.is_new_source or table.mark("trial"))


LOADS: dict[LoadMethod, type[Load]] = {"append-only": Append, "upsert": Upsert, "overwrite": Overwrite}


def load(table: Table, request: CommitRequest, spool: Spool) -> Outcome:
    """Commit the request to the table as it was last refreshed."""
    method = LOADS[request.method]
    outcome = table.commit(request.id, lambda: method(table, request, spool).run(), again=method.repeatable)
    if method.repeatable:
        compact_if_due(table)
    return outcome
