"""Opens a Delta table and reads it."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from deltalake import DeltaTable, QueryBuilder
from deltalake.exceptions import DeltaError, TableNotFoundError

from target_lakehouse_delta.delta import write_errors
from target_lakehouse_delta.delta.metadata import PREFIX, HistoryEntry, Metadata, Txn
from target_lakehouse_delta.storage.store import Store

#: From this size on, rows are written and upserted in parts that are cut by bytes.
LARGE_ROW_BYTES = 2048
_BATCH_BYTES = 8 << 20
_FOOTER_BYTES_PER_COLUMN = 1024
_SAMPLE_ROWS = 16


class Table:
    """One version of a table. `delta` is None if there is no table yet.

    A write moves the library's handle on to the next version, so make a new `Table` after one.
    """

    def __init__(self, store: Store, path: str, delta: DeltaTable | None, sampled_row_bytes: int = 0) -> None:
        self.store, self.path, self.delta = store, path, delta
        self.version = delta.version() if delta else -1
        self.metadata = Metadata(cache(lambda key: delta.transaction_version(PREFIX + key) if delta else None))
        self._sampled_row_bytes = sampled_row_bytes

    @cached_property
    def schema(self) -> pa.Schema:
        return pa.schema(self.delta.schema().to_arrow() if self.delta else [])

    @property
    def partition_columns(self) -> list[str]:
        return self.delta.metadata().partition_columns if self.delta else []

    @property
    def properties(self) -> dict[str, str]:
        return self.delta.metadata().configuration if self.delta else {}

    @property
    def has_column_mapping(self) -> bool:
        return self.properties.get("delta.columnMapping.mode", "none") != "none"

    @cached_property
    def add_actions(self) -> pa.Table:
        """One row for each data file."""
        assert self.delta
        return pa.table(self.delta.get_add_actions(flatten=True))

    @cached_property
    def rows(self) -> int:
        if not self.delta:
            return 0
        if self.add_actions["num_records"].null_count:  # another writer left out the statistics
            return sum(map(len, self.scan(self.schema.names[:1])))
        return self.delta.count()  # less the rows that deletion vectors hide

    @property
    def stored_bytes(self) -> int:
        return sum(self.add_actions["size_bytes"].to_pylist())

    @cached_property
    def row_bytes(self) -> int:
        """A row's usual size in memory. Compression hides it, so a load records it where it is large."""
        if not self.delta:
            return 0
        rows = pc.sum(self.add_actions["num_records"]).as_py()
        footers = len(self.add_actions) * _FOOTER_BYTES_PER_COLUMN * (4 + len(self.schema))
        recorded = self.metadata.get(Txn.ROW_BYTES) or self._sampled_row_bytes
        return max(recorded, (self.stored_bytes - footers) // rows if rows else 0)

    def sample_row_bytes(self) -> int:
        """Measure the first rows. Return their size, or 0 if it is not large."""
        rows = pa.table(self._query(f"LIMIT {_SAMPLE_ROWS}", _SAMPLE_ROWS)).cast(self.schema)
        size = rows.nbytes // max(1, len(rows))
        return size if size >= LARGE_ROW_BYTES else 0

    @property
    def batch_rows(self) -> int:
        return max(1, min(65_536, _BATCH_BYTES // max(1, self.row_bytes)))

    def scan(self, columns: list[str] | None = None, predicate: str | None = None) -> Iterator[pa.RecordBatch]:
        if self.delta:
            schema = pa.schema([self.schema.field(name) for name in columns or self.schema.names])
            if columns is None and self.row_bytes >= LARGE_ROW_BYTES:
                batches = self._query(f"WHERE {predicate or 'true'}", self.batch_rows)
            else:
                batches = self.delta.scan(columns, predicate)
            for batch in batches:
                yield pa.record_batch(batch).select(schema.names).cast(schema)

    def values(self, column: str) -> Iterator[pa.Array]:
        return (batch[0] for batch in self.scan([column]))

    def _query(self, clause: str, batch_rows: int) -> Any:
        """Read all columns with one thread, in batches of this size. The library's own scan takes 8,192 rows."""
        assert self.delta
        settings = {"datafusion.execution.batch_size": str(batch_rows), "datafusion.execution.target_partitions": "1"}
        return QueryBuilder(settings).register("stored", self.delta).execute(f"SELECT * FROM stored {clause}")

    def history(self) -> Iterator[HistoryEntry]:
        """Yield the commits, newest first. Each costs a request, and callers nearly always stop at the first few."""
        # If another writer has committed since, the library lists those commits too, and misnumbers all. The last of
        # its shortest list is still this table's own, and marks the place in the longer lists.
        read, limit, newest = 0, 1, None
        while self.delta and (listed := [commit | {"version": 0} for commit in self.delta.history(limit)]):
            newest = newest or listed[-1]
            commits = listed[listed.index(newest) :]
            for age, commit in enumerate(commits[read:], read):
                yield msgspec.convert(commit | {"version": self.delta.version() - age}, HistoryEntry, strict=False)
            if len(commits) < limit:
                return
            read, limit = len(commits), 8 * limit

    def log_entry(self, version: int, suffix: str = "json") -> str:
        return f"{self.path}/_delta_log/{version:020}.{suffix}"


def open_table(store: Store, path: str) -> Table:
    try:
        return Table(store, path, DeltaTable(store.address(path), storage_options=store.options))
    except TableNotFoundError:
        return Table(store, path, None)
    except (DeltaError, OSError) as error:
        if _discard_stale_checkpoint_hint(store, f"{path}/_delta_log"):
            return open_table(store, path)
        raise write_errors.explain(error, path, "open") from None


def open_version(table: Table, version: int) -> Table:
    """Open an earlier version of a table. Version -1 is the time before it was created."""
    store, path = table.store, table.path
    delta = DeltaTable(store.address(path), version, storage_options=store.options) if version >= 0 else None
    return Table(store, path, delta)


def _discard_stale_checkpoint_hint(store: Store, log: str) -> bool:
    """Fabric can leave a `_last_checkpoint` that names a checkpoint which is gone. It is only a hint."""
    with suppress(Exception):
        version = msgspec.json.decode(store.files.get(f"{log}/_last_checkpoint").bytes())["version"]
        if not any(f"/{version:020}.checkpoint." in item["path"] for item in store.files.list(log).collect()):
            store.discard(f"{log}/_last_checkpoint")
            return True
    return False


def quoted(column: str) -> str:
    """Quote a column's name for the library's SQL."""
    return "`" + column.replace("`", "``") + "`"
