"""What other packages may use of the target: a lakehouse's tables, its audit log and its open runs."""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from typing import IO

import msgspec
import pyarrow as pa
from deltalake import DeltaTable, write_deltalake

from lakehouse_kit import DELETED_AT
from target_lakehouse_delta.arrow import widening
from target_lakehouse_delta.audit import audit_log, open_runs
from target_lakehouse_delta.audit.audit_log import AUDIT_TABLE, KILLED, AuditRow
from target_lakehouse_delta.audit.audit_log import SCHEMA as AUDIT_SCHEMA
from target_lakehouse_delta.delta.data_files import find_damage
from target_lakehouse_delta.delta.maintenance import fabric_limits
from target_lakehouse_delta.delta.maintenance.compaction import compact
from target_lakehouse_delta.delta.maintenance.log_retention import expire_log
from target_lakehouse_delta.delta.metadata import Txn, field_name
from target_lakehouse_delta.delta.schema_evolution import SchemaPlan
from target_lakehouse_delta.delta.table import Table, open_table
from target_lakehouse_delta.files import formats
from target_lakehouse_delta.settings import TargetSettings
from target_lakehouse_delta.storage.locations import Locations, reaching_the_lakehouse, table_name
from target_lakehouse_delta.storage.spool import Spool

__all__ = [
    "AUDIT_SCHEMA",
    "AUDIT_TABLE",
    "DELETED_AT",
    "KILLED",
    "AuditRow",
    "Lakehouse",
    "TargetSettings",
    "field_name",
    "reaching_the_lakehouse",
    "render_csv",
    "table_name",
]


class Lakehouse:
    """Reads and maintains a lakehouse. Tables are named as in the audit log: `products`, or `dbo.products`."""

    def __init__(self, settings: TargetSettings) -> None:
        self._locations = Locations(settings)
        self._store = self._locations.store
        self.uri = self._store.uri
        self.files = self._store.files
        self.delete = self._store.delete

    def table_names(self) -> list[str]:
        def tables_in(name: str) -> list[str]:
            inner = self._store.folders(f"Tables/{name}")
            if "_delta_log" in inner:
                return [name]
            return [f"{name}.{table}" for table in inner if self._locations.is_table(f"Tables/{name}/{table}")]

        with ThreadPoolExecutor(8) as pool:
            return sorted(name for names in pool.map(tables_in, self._store.folders("Tables")) for name in names)

    def folder(self, name: str) -> str:
        return "Tables/" + name.replace(".", "/", 1)

    def open(self, name: str) -> DeltaTable | None:
        return self._table(name).delta

    def holds_partial_load(self, name: str) -> bool:
        """Whether the table has only the rows of a capped run."""
        return bool(self._table(name).metadata.get(Txn.CAPPED))

    def holds_log(self, name: str) -> bool:
        """Whether the table has the events of a log."""
        return bool(self._table(name).metadata.get(Txn.HOLDS_EVENTS))

    def count_rows(self, delta: DeltaTable) -> int:
        return self._opened("", delta).rows

    def has_column_mapping(self, delta: DeltaTable) -> bool:
        return self._opened("", delta).has_column_mapping

    def damage(self, name: str, delta: DeltaTable) -> str | None:
        """Say what is wrong with the table's files, and what to do, in one line."""
        damage = find_damage(self._opened(name, delta))
        return str(damage) if damage else None

    def fabric_problems(self, names: Iterable[str]) -> list[str]:
        """List why Fabric could not find or read these tables, each with its remedy."""
        return list(fabric_limits.find_problems(self._locations, ((name, self._table(name)) for name in names)))

    def compact(self, name: str, delta: DeltaTable) -> int:
        """Compact small files as a load would. Return how many fewer there are."""
        return compact(self._opened(name, delta))

    def expire_log(self, name: str, retention: timedelta, *, dry_run: bool) -> dict[str, int]:
        """Delete the log files that no version within `retention` needs, and return their sizes by path."""
        return expire_log(self._table(name), retention, dry_run=dry_run)

    def retype(self, name: str, wanted: Mapping[str, pa.DataType]) -> None:
        """Rewrite a scratch table with each column in its `wanted` type, where that changes no value."""
        table = self._table(name)

        def retyped(column: pa.Field) -> pa.Field:
            kind = wanted.get(column.name, column.type)
            fits = kind != column.type and widening.holds(kind, partial(table.values, column.name))
            return column.with_type(kind) if fits else column

        plan, spool = SchemaPlan(pa.schema(map(retyped, table.schema)), []), Spool()
        if plan.schema != table.schema:
            # The library cannot read a table from inside its own write.
            blocks = [spool.put(plan.conform(batch)) for batch in table.scan()]
            rows = pa.RecordBatchReader.from_batches(plan.schema, (block.load() for block in blocks))
            write_deltalake(self._store.address(table.path), rows, mode="overwrite", schema_mode="overwrite")

    def open_runs(self) -> Iterator[tuple[list[AuditRow], bool]]:
        """Yield each open run's unwritten audit rows, and whether that run is alive. It writes nothing."""
        for item in self.files.list(open_runs.FOLDER).collect():
            with suppress(FileNotFoundError, msgspec.DecodeError):  # it has just finished, or was emptied
                run = msgspec.json.decode(self.files.get(item["path"]).bytes(), type=open_runs.OpenRun)
                is_dead = run.is_dead(item["last_modified"])
                yield (run.final_rows(self._store) if is_dead else run.rows), not is_dead

    def recover_dead_runs(self) -> None:
        open_runs.recover_dead_runs(self._store)

    def audit_failure(self, run_id: str, started: datetime, extractor: str, error: str) -> None:
        row = AuditRow(pipeline_run_id=run_id, run_timestamp=started, extractor=extractor).ended(error)
        audit_log.append_rows(self._store, self._locations.table_path(AUDIT_TABLE), [row])

    def _opened(self, name: str, delta: DeltaTable) -> Table:
        return Table(self._store, self.folder(name), delta)

    def _table(self, name: str) -> Table:
        return open_table(self._store, self.folder(name))


def render_csv(schema: pa.Schema, batches: Iterable[pa.RecordBatch], *, escape_formulas: bool) -> IO[bytes]:
    """Return the rows in a temporary file, as a `file:` stream would write them."""
    return formats.render("rows.csv", schema, batches, escape_formulas=escape_formulas)
