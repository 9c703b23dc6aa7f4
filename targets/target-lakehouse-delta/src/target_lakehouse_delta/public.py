"""What other packages may use of the target: a lakehouse's tables, its audit log and its open runs."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import IO

import msgspec
import pyarrow as pa
from deltalake import DeltaTable, write_deltalake

from lakehouse_kit import DELETED_AT
from target_lakehouse_delta.lakehouse import audit, files, journal
from target_lakehouse_delta.lakehouse.audit import SCHEMA as AUDIT_SCHEMA
from target_lakehouse_delta.lakehouse.audit import AuditRow
from target_lakehouse_delta.lakehouse.layout import field_name
from target_lakehouse_delta.lakehouse.names import AUDIT_TABLE, table_name
from target_lakehouse_delta.lakehouse.store import Store
from target_lakehouse_delta.lakehouse.table import KEEP_LOG, PARQUET, SIZE_CLASSES, Table
from target_lakehouse_delta.parsing import widening
from target_lakehouse_delta.pipe.sink import KILLED
from target_lakehouse_delta.settings import TargetSettings

__all__ = [
    "AUDIT_SCHEMA",
    "AUDIT_TABLE",
    "DELETED_AT",
    "KILLED",
    "AuditRow",
    "Lakehouse",
    "TargetSettings",
    "field_name",
    "render_csv",
    "table_name",
]


class Lakehouse:
    """A table is named as in the audit log: `products`, or `dbo.products` in a schema."""

    def __init__(self, settings: TargetSettings) -> None:
        self._store = Store(settings.uri, settings.storage_options)
        self._schema = (settings.default_target_schema or "").strip()
        self.uri = self._store.uri
        self.files = self._store.files
        self.remove = self._store.remove

    def table_names(self) -> list[str]:
        def folders(path: str) -> list[str]:
            return [name.rpartition("/")[2] for name in self.files.list_with_delimiter(path)["common_prefixes"]]

        def tables_in(name: str) -> list[str]:
            inner = folders(f"Tables/{name}")
            if "_delta_log" in inner:
                return [name]
            return [f"{name}.{table}" for table in inner if "_delta_log" in folders(f"Tables/{name}/{table}")]

        with ThreadPoolExecutor(8) as pool:
            return sorted(name for names in pool.map(tables_in, folders("Tables")) for name in names)

    def folder(self, name: str) -> str:
        return "Tables/" + name.replace(".", "/", 1)

    def open(self, name: str) -> DeltaTable | None:
        return self._table(name).delta

    def holds_trial(self, name: str) -> bool:
        """Whether the table has only the rows of a capped trial run."""
        return bool(self._table(name).mark("trial"))

    def count_rows(self, delta: DeltaTable) -> int:
        table = Table(self._store, "")
        table.delta = delta
        return table.rows

    def compact(self, delta: DeltaTable) -> int:
        """Join small files as a load would. Return how many fewer there are."""
        done = delta.optimize.compact(
            target_size=SIZE_CLASSES[-1],
            max_concurrent_tasks=1,
            writer_properties=PARQUET,
            post_commithook_properties=KEEP_LOG,
        )
        return int(done["numFilesRemoved"] - done["numFilesAdded"])

    def retype(self, name: str, wanted: Mapping[str, pa.DataType]) -> None:
        """Rewrite a scratch table with each column in its `wanted` type, where that changes no value."""
        table = self._table(name)

        def values(column: str) -> Iterator[pa.Array]:
            return (batch[0] for batch in table.scan([column]))

        def fits(column: pa.Field) -> bool:
            kind = wanted.get(column.name, column.type)
            return kind != column.type and widening.holds(kind, partial(values, column.name))

        schema = pa.schema(column.with_type(wanted[column.name]) if fits(column) else column for column in table.schema)
        if schema == table.schema:
            return
        with tempfile.TemporaryFile() as file:  # the library cannot read a table from inside its own write
            with pa.ipc.new_stream(file, schema) as writer:
                for batch in table.scan():
                    writer.write(
                        pa.record_batch(list(map(widening.convert, batch.columns, schema.types)), schema=schema)
                    )
            file.seek(0)
            rows = pa.ipc.open_stream(file)
            write_deltalake(self._store.address(table.path), rows, mode="overwrite", schema_mode="overwrite")

    def open_runs(self) -> Iterator[tuple[list[AuditRow], bool]]:
        """The audit rows that each unfinished run owes, and whether that run is alive. It writes nothing."""
        for item in self.files.list(journal.FOLDER).collect():
            with suppress(FileNotFoundError, msgspec.DecodeError):  # it has just finished, or was emptied
                note = msgspec.json.decode(self.files.get(item["path"]).bytes(), type=journal.Note)
                is_dead = note.is_orphaned(item["last_modified"])
                yield (note.owed(self._store) if is_dead else note.rows), not is_dead

    def settle_dead_runs(self) -> None:
        journal.Journal(self._store, self._audit_folder).mend()

    def audit_failure(self, run_id: str, started: datetime, extractor: str, error: str) -> None:
        row = AuditRow(pipeline_run_id=run_id, run_timestamp=started, extractor=extractor).ended(error)
        audit.append(Table(self._store, self._audit_folder), [row])

    @property
    def _audit_folder(self) -> str:
        return self.folder(f"{table_name(self._schema)}.{AUDIT_TABLE}" if self._schema else AUDIT_TABLE)

    def _table(self, name: str) -> Table:
        table = Table(self._store, self.folder(name))
        table.refresh()
        return table


def render_csv(schema: pa.Schema, batches: Iterable[pa.RecordBatch], *, escape_formulas: bool) -> IO[bytes]:
    """The rows in a temporary file, as a `file:` stream would write them."""
    content = files.render("rows.csv", schema, batches, escape_formulas=escape_formulas)
    content.seek(0)
    return content
