"""A Delta table, and commits whose outcome is known even when the store's answer is wrong."""

import hashlib
import random
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec
import pyarrow as pa
from deltalake import (
    CommitProperties,
    DeltaTable,
    PostCommitHookProperties,
    QueryBuilder,
    WriterProperties,
    write_deltalake,
)
from deltalake.exceptions import DeltaError, TableNotFoundError
from deltalake.transaction import Transaction

from lakehouse_kit import ConnectorError
from lakehouse_kit.errors import describe
from target_lakehouse_delta.delta import write_errors
from target_lakehouse_delta.delta.layout import NO_COLUMNS
from target_lakehouse_delta.storage.store import Store

MAX_ATTEMPTS = 50
#: From this size on, rows are written and upserted in parts that are cut by bytes.
LARGE_ROW_BYTES = 2048
_BATCH_BYTES = 8 << 20
_FOOTER_BYTES_PER_COLUMN = 1024
_SAMPLE_ROWS = 16
_ROW_GROUP_BYTES = 16 << 20
# Expired log entries are removed by `lakehouse maintain`. The library would use a batch delete, which OneLake refuses.
KEEP_LOG = PostCommitHookProperties(cleanup_expired_logs=False)
NEW_TABLE = {"delta.enableExpiredLogCleanup": "false", "delta.checkpointInterval": "20"}


class Outcome(msgspec.Struct, frozen=True, kw_only=True):
    inserted: int = 0
    updated: int = 0
    deleted: int = 0
    changes: list[str] = []
    version: int | None = None


class Table:
    """The table as it was at the last `refresh`."""

    def __init__(self, store: Store, path: str) -> None:
        self.store = store
        self.path = path
        self.delta: DeltaTable | None = None
        self._marks: dict[tuple[int, str], int | None] = {}  # by version and name, since each costs a read of the log
        self._sampled_row_bytes = 0
        self._add_actions: tuple[int, pa.Table] | None = None

    def refresh(self) -> None:
        try:
            self._open()
        except (DeltaError, OSError) as error:
            if not self._mend_checkpoint_hint():
                raise write_errors.explain(error, self.path, "open") from None
            self._open()

    def _open(self) -> None:
        self._marks, self._add_actions, self._sampled_row_bytes = {}, None, 0
        try:
            self.delta = DeltaTable(self.store.address(self.path), storage_options=self.store.options)
        except TableNotFoundError:
            self.delta = None

    def _mend_checkpoint_hint(self) -> bool:
        """Fabric can leave a `_last_checkpoint` that names a checkpoint which is gone. It is only a hint."""
        log = f"{self.path}/_delta_log"
        with suppress(Exception):
            version = msgspec.json.decode(self.store.files.get(f"{log}/_last_checkpoint").bytes())["version"]
            entries = [item["path"] for page in self.store.files.list(log) for item in page]
            if not any(f"/{version:020}.checkpoint." in entry for entry in entries):
                self.store.discard(f"{log}/_last_checkpoint")
                return True
        return False

    @property
    def version(self) -> int:
        return self.delta.version() if self.delta else -1

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(self.delta.schema().to_arrow()) if self.delta else NO_COLUMNS

    @property
    def partition_columns(self) -> list[str]:
        return self.delta.metadata().partition_columns if self.delta else []

    @property
    def rows(self) -> int:
        if not self.delta:
            return 0
        if self.add_actions()["num_records"].null_count:  # another writer left out the statistics
            return sum(map(len, self.scan(self.schema.names[:1])))
        return self.delta.count()  # less the rows that deletion vectors hide

    @property
    def stored_bytes(self) -> int:
        return sum(self.add_actions()["size_bytes"].to_pylist()) if self.delta else 0

    @property
    def row_bytes(self) -> int:
        """A row's usual size in memory. Compression hides it, so a load records it where it is large."""
        if not self.delta:
            return 0
        files = self.add_actions()
        rows = sum(filter(None, files["num_records"].to_pylist()))
        footers = len(files) * _FOOTER_BYTES_PER_COLUMN * (4 + len(self.schema))
        return max(
            self.mark("row_bytes") or self._sampled_row_bytes, (self.stored_bytes - footers) // rows if rows else 0
        )

    def sample_row_bytes(self) -> int:
        """Learn `row_bytes` from the first rows, where no load has recorded it. Return it, or 0 if it is not large."""
        first = next(iter(self._query(f"LIMIT {_SAMPLE_ROWS}", _SAMPLE_ROWS)), None)
        rows = pa.record_batch(first).cast(self.schema) if first is not None else None
        size = rows.nbytes // len(rows) if rows else 0
        self._sampled_row_bytes = size if size >= LARGE_ROW_BYTES else 0
        return self._sampled_row_bytes

    @property
    def batch_rows(self) -> int:
        return max(1, min(65_536, _BATCH_BYTES // max(1, self.row_bytes)))

    @property
    def has_column_mapping(self) -> bool:
        return bool(self.delta) and self.properties.get("delta.columnMapping.mode", "none") != "none"

    @property
    def properties(self) -> dict[str, str]:
        return self.delta.metadata().configuration if self.delta else {}

    def mark(self, name: str) -> int | None:
        """A number that was stored with a commit. Marks are app transactions, so they outlive the log."""
        if self.delta and (self.version, name) not in self._marks:
            self._marks[self.version, name] = self.delta.transaction_version(f"lakehouse.{name}")
        return self._marks.get((self.version, name))

    def scan(self, columns: list[str] | None = None, predicate: str | None = None) -> Iterator[pa.RecordBatch]:
        if self.delta:
            stored = self.schema
            schema = pa.schema([stored.field(name) for name in columns or stored.names])
            if columns is None and self.row_bytes >= LARGE_ROW_BYTES:
                batches = self._query(f"WHERE {predicate or 'true'}", self.batch_rows)
            else:
                batches = self.delta.scan(columns, predicate)
            for batch in batches:
                yield pa.record_batch(batch).select(schema.names).cast(schema)

    def _query(self, clause: str, batch_rows: int) -> Any:
        """All columns, read by one thread in batches of this size. The library's own scan takes 8,192 rows."""
        assert self.delta
        settings = {"batch_size": str(batch_rows), "target_partitions": "1"}
        engine = QueryBuilder({f"datafusion.execution.{name}": value for name, value in settings.items()})
        return engine.register("stored", self.delta).execute(f"SELECT * FROM stored {clause}")

    def commit(self, commit_id: str, write: Callable[[], None], *, again: bool = True) -> Outcome:
        """Run `write` on the table as it is now, durably. If another writer gets in first, run it `again`."""
        before = self.version
        outcome = self._commit(commit_id, write, again=again)
        self.sync(before)
        return outcome

    def _commit(self, commit_id: str, write: Callable[[], None], *, again: bool) -> Outcome:
        for attempt in range(MAX_ATTEMPTS):
            before = self.version
            try:
                write()
            except ConnectorError:
                raise
            except Exception as error:
                # A store can apply a commit and still answer with an error.
                if outcome := self._landed(commit_id, before):
                    return outcome
                if self.version == before:
                    raise write_errors.explain(error, self.path) from None
                if not again:
                    break
                time.sleep(random.uniform(0, 0.02 * (attempt + 1)))
                self.refresh()
            else:
                outcome = self._landed(commit_id, before, reopen=self.delta is None)
                return outcome or Outcome(version=self.version if self.delta else None)
        raise ConnectorError(f"another writer changed {self.path} during the load.", "Run again when it has finished.")

    def commit_no_rows(self, properties: CommitProperties) -> None:
        """A commit that only sets marks."""
        assert self.delta
        empty = self.schema.empty_table()
        write_deltalake(
            self.delta, empty, mode="append", commit_properties=properties, post_commithook_properties=KEEP_LOG
        )

    def _landed(self, commit_id: str, before: int, *, reopen: bool = True) -> Outcome | None:
        try:
            if reopen:
                self.refresh()
            return self.find(commit_id, after=before)
        except (DeltaError, OSError, ConnectorError) as error:
            raise ConnectorError(
                f"cannot read {self.path} back, so it is unknown whether it has the load or is as it was: "
                f"{describe(error)}. Look at its history when the store is well again."
            ) from error

    def find(self, commit_id: str, after: int) -> Outcome | None:
        """What the commit did, if the table has it."""
        for entry in self.history(limit=self.version - after):
            if entry.get("lakehouse.commit") == commit_id:
                outcome = msgspec.json.decode(entry["lakehouse.outcome"], type=Outcome)
                metrics = entry["operationMetrics"] if entry["operation"] == "MERGE" else {}
                counts = {
                    name: metrics[f"num_target_rows_{name}"] for name in ("inserted", "updated", "deleted") if metrics
                }
                return msgspec.structs.replace(outcome, version=entry["version"], **counts)
        return None

    def committed_at(self, version: int) -> int:
        """The time that a RESTORE compares with, in milliseconds since 1970: that of the commit's log entry."""
        entry = self.store.files.head(f"{self.path}/_delta_log/{version:020}.json")
        return int(entry["last_modified"].timestamp() * 1000)

    def history(self, limit: int) -> Iterator[dict[str, Any]]:
        return iter(self.delta.history(limit) if self.delta and limit > 0 else ())

    def add_actions(self) -> pa.Table:
        assert self.delta
        if self._add_actions is None or self._add_actions[0] != self.version:
            self._add_actions = self.version, pa.table(self.delta.get_add_actions(flatten=True))
        return self._add_actions[1]

    def sync(self, after: int, through: int | None = None) -> None:
        """Flush the files of the commits since version `after` to the disk: first their data, then their log."""
        if not self.store.is_local:
            return
        log = f"{self.path}/_delta_log"
        versions = range(max(0, after), 1 + (self.version if through is None else through))
        entries = [f"{log}/{version:020}.json" for version in versions]
        checkpoints = [*(f"{log}/{version:020}.checkpoint.parquet" for version in versions), f"{log}/_last_checkpoint"]
        added = []
        for entry in entries:
            with suppress(FileNotFoundError):
                actions = map(msgspec.json.decode, Path(self.store.address(entry)).read_bytes().splitlines())
                added += [file["path"] for action in actions if (file := action.get("add") or action.get("cdc"))]
        self.store.sync([*(f"{self.path}/{unquote(path)}" for path in added), *entries, *checkpoints])


def parquet_properties(row_bytes: int) -> WriterProperties:
    """Direct Lake likes large row groups, but a reader holds a whole one, so large rows get small ones."""
    is_large = row_bytes >= LARGE_ROW_BYTES
    return WriterProperties(
        compression="SNAPPY",
        max_row_group_size=max(1, _ROW_GROUP_BYTES // row_bytes) if is_large else 2 << 20,
        write_batch_size=max(1, (1 << 20) // row_bytes) if is_large else None,
        dictionary_page_size_limit=256 << 10,  # gives up early on columns that never repeat
    )


def digest_mark(value: object) -> int:
    """A digest that fits a mark."""
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:7])


def commit_properties(
    commit_id: str, outcome: Outcome, marks: Mapping[str, int], notes: Mapping[str, str], *, exclusive: bool
) -> CommitProperties:
    """An `exclusive` commit fails if any other came first. The library would merge the two."""
    if not exclusive:
        # When a store applies a commit and answers 500, the library takes that commit for a rival's and adds
        # the same files again. With a mark it conflicts with itself; with few names, marks do not pile up.
        marks = {**marks, f"writer.{random.randrange(64)}": 1}
    metadata = {**notes, "commit": commit_id, "outcome": msgspec.json.encode(outcome).decode()}
    return CommitProperties(
        custom_metadata={f"lakehouse.{name}": value for name, value in metadata.items()},
        max_commit_retries=0 if exclusive else 100,
        app_transactions=[Transaction(f"lakehouse.{name}", value) for name, value in marks.items()] or None,
    )


def quoted(column: str) -> str:
    """A column's name for the library's SQL."""
    return "`" + column.replace("`", "``") + "`"
