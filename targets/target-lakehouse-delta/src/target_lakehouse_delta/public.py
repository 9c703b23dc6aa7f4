"""What other packages may use of the target: a lakehouse's tables, its audit log and its open runs."""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from functools import partial

import msgspec
import pyarrow as pa
from deltalake import DeltaTable, write_deltalake

from lakehouse_kit import ErrorKind
from target_lakehouse_delta.arrow import widening
from target_lakehouse_delta.audit import open_runs
from target_lakehouse_delta.audit.audit_log import AUDIT_SCHEMA, AUDIT_TABLE, KILLED, AuditRow, append_rows
from target_lakehouse_delta.audit.open_runs import RunAuditor
from target_lakehouse_delta.audit.restores import TableRestore, restore_tables
from target_lakehouse_delta.delta import time_travel
from target_lakehouse_delta.delta.child_tables import find_child_tables
from target_lakehouse_delta.delta.data_files import find_damage
from target_lakehouse_delta.delta.decimal_literals import with_exact_decimals
from target_lakehouse_delta.delta.maintenance import fabric_limits
from target_lakehouse_delta.delta.maintenance.compaction import compact
from target_lakehouse_delta.delta.maintenance.log_retention import expire_log
from target_lakehouse_delta.delta.maintenance.restore import expect_reread
from target_lakehouse_delta.delta.metadata import HISTORY_COLUMNS, IS_CURRENT, ColumnMark, Origin, Txn, field_name
from target_lakehouse_delta.delta.schema_evolution import SchemaPlan
from target_lakehouse_delta.delta.table import Table, open_table
from target_lakehouse_delta.delta.table_cache import TableCache
from target_lakehouse_delta.files.formats import render_file
from target_lakehouse_delta.settings import TargetSettings
from target_lakehouse_delta.sink.unmatched_types import unmatched_column_types
from target_lakehouse_delta.storage.locations import Locations, reaching_the_lakehouse, table_name
from target_lakehouse_delta.storage.spool import Spool

__all__ = [
    "AUDIT_SCHEMA",
    "AUDIT_TABLE",
    "HISTORY_COLUMNS",
    "IS_CURRENT",
    "KILLED",
    "AuditRow",
    "ColumnMark",
    "Lakehouse",
    "Origin",
    "Table",
    "TableRestore",
    "TargetSettings",
    "Txn",
    "compact",
    "expect_reread",
    "expire_log",
    "field_name",
    "find_damage",
    "reaching_the_lakehouse",
    "render_file",
    "restore_tables",
    "table_name",
    "time_travel",
    "unmatched_column_types",
    "with_exact_decimals",
]


class Lakehouse(Locations):
    """Reads and maintains a lakehouse. Tables are named as in the audit log: `products`, or `dbo.products`."""

    def __init__(self, settings: TargetSettings) -> None:
        super().__init__(settings)
        self.uri = self.store.uri
        self.files = self.store.files
        self.delete = self.store.delete

    def table_names(self) -> list[str]:
        def tables_in(name: str) -> list[str]:
            inner = self.store.folders(f"Tables/{name}")
            if "_delta_log" in inner:
                return [name]
            return [f"{name}.{table}" for table in inner if self.is_table(f"Tables/{name}/{table}")]

        with ThreadPoolExecutor(8) as pool:
            return sorted(name for names in pool.map(tables_in, self.store.folders("Tables")) for name in names)

    def table(self, name: str) -> Table:
        return open_table(self.store, _path_of(name))

    def read(self, name: str) -> Table:
        """Open a table in fewer requests, but only to read it. For its rows, the library needs `with_data().delta`."""
        return TableCache(self.store, _path_of(name)).open()

    def open(self, name: str) -> DeltaTable | None:
        return self.table(name).delta

    def child_tables(self, name: str) -> list[str]:
        """List the tables that `unnest` has made of this table's arrays, at all depths."""
        return [".".join(table.path.split("/")[1:]) for table in find_child_tables(self.store, _path_of(name))]

    def fabric_problems(self, names: Iterable[str]) -> list[str]:
        """List why Fabric could not find or read these tables, each with its remedy."""
        return list(fabric_limits.find_problems(self, ((name, self.read(name)) for name in names)))

    def retype(self, name: str, wanted: Mapping[str, pa.DataType]) -> None:
        """Rewrite a scratch table with each column in its `wanted` type, where that changes no value."""
        table = self.table(name)

        def retyped(column: pa.Field) -> pa.Field:
            kind = wanted.get(column.name, column.type)
            fits = kind != column.type and widening.holds(kind, partial(table.values, column.name))
            return column.with_type(kind) if fits else column

        plan, spool = SchemaPlan(pa.schema(map(retyped, table.schema)), []), Spool()
        if plan.schema != table.schema:
            # The library cannot read a table from inside its own write.
            blocks = [spool.put(plan.conform(batch)) for batch in table.scan()]
            rows = pa.RecordBatchReader.from_batches(plan.schema, (block.load() for block in blocks))
            write_deltalake(self.store.address(table.path), rows, mode="overwrite", schema_mode="overwrite")

    def open_runs(self) -> Iterator[tuple[list[AuditRow], bool]]:
        """Yield each open run's unwritten audit rows, and whether that run is alive. It writes nothing."""
        for file in self.files.list(open_runs.FOLDER).collect():
            with suppress(FileNotFoundError, msgspec.DecodeError):  # it has just finished, or was emptied
                run = msgspec.json.decode(self.files.get(file["path"]).bytes(), type=open_runs.OpenRun)
                yield (run.final_rows(self.store), False) if run.is_dead(file["last_modified"]) else (run.rows, True)

    def recover_dead_runs(self) -> None:
        open_runs.recover_dead_runs(self.store)

    def auditor(self) -> RunAuditor:
        return RunAuditor(self.store, self.table_path(AUDIT_TABLE))

    def audit_failure(
        self, run_id: str, started: datetime, extractor: str, error: str, kind: str | None = None
    ) -> None:
        """Add a row for a run that failed before its target could write one. `kind` is an `ErrorKind`."""
        row = AuditRow(pipeline_run_id=run_id, run_timestamp=started, extractor=extractor)
        row = row.ended(error, kind=ErrorKind.parse(kind))
        append_rows(TableCache(self.store, self.table_path(AUDIT_TABLE)), [row])


def _path_of(table: str) -> str:
    return "Tables/" + table.replace(".", "/", 1)
