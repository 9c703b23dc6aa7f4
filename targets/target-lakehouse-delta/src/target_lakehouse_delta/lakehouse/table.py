"""A Delta table, and commits whose outcome is known even when the store's answer is wrong."""

import hashlib
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec
import pyarrow as pa
from deltalake import CommitProperties, DeltaTable, PostCommitHookProperties, WriterProperties
from deltalake.exceptions import DeltaError, TableNotFoundError
from deltalake.transaction import Transaction

from lakehouse_kit import ConnectorError
from lakehouse_kit.errors import describe
from target_lakehouse_delta import logger
from target_lakehouse_delta.lakehouse.layout import NO_COLUMNS
from target_lakehouse_delta.lakehouse.store import Store

MAX_ATTEMPTS = 50
# Once a size class has this many small files, they are joined into files of its size.
COMPACT_AT_FILES = 48
SIZE_CLASSES = (16 << 20, 400 << 20)
# OneLake has refused the batch delete with which expired log entries are removed.
KEEP_LOG = PostCommitHookProperties(cleanup_expired_logs=False)
# Direct Lake likes large row groups. A small dictionary page gives up early on columns that never repeat.
PARQUET = WriterProperties(compression="SNAPPY", max_row_group_size=2 << 20, dictionary_page_size_limit=256 << 10)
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

    def refresh(self) -> None:
        try:
            self._open()
        except (DeltaError, OSError):
            if not self._mend_checkpoint_hint():
                raise
            self._open()

    def _open(self) -> None:
        self._marks = {}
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
                self.store.remove(f"{log}/_last_checkpoint")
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
        counts = self._files()["num_records"]
        if counts.null_count:  # another writer left out the statistics
            return sum(map(len, self.scan(self.schema.names[:1])))
        return sum(counts.to_pylist())

    def mark(self, name: str) -> int | None:
        """A number that was stored with a commit. Marks are app transactions, so they outlive the log."""
        if self.delta and (self.version, name) not in self._marks:
            self._marks[self.version, name] = self.delta.transaction_version(f"lakehouse.{name}")
        return self._marks.get((self.version, name))

    def scan(self, columns: list[str] | None = None, predicate: str | None = None) -> Iterator[pa.RecordBatch]:
        if self.delta:
            stored = self.schema
            schema = pa.schema([stored.field(name) for name in columns or stored.names])
            for batch in self.delta.scan(columns, predicate):
                yield pa.record_batch(batch).select(schema.names).cast(schema)

    def commit(self, commit_id: str, write: Callable[[], None], *, again: bool = True) -> Outcome:
        """Run `write` on the table as it is now. If another writer gets in first, run it `again`."""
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
                    raise ConnectorError(
                        f"cannot write {self.path}: {describe(error)}. Check the store's space and permissions."
                    ) from error
                if not again:
                    break
                time.sleep(random.uniform(0, 0.02 * (attempt + 1)))
                self.refresh()
            else:
                outcome = self._landed(commit_id, before, reopen=self.delta is None)
                return outcome or Outcome(version=self.version if self.delta else None)
        raise ConnectorError(f"another writer changed {self.path} during the load. Run again when it has finished.")

    def _landed(self, commit_id: str, before: int, *, reopen: bool = True) -> Outcome | None:
        try:
            if reopen:
                self.refresh()
            return self.find(commit_id, after=before)
        except (DeltaError, OSError) as error:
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

    def history(self, limit: int) -> Iterator[dict[str, Any]]:
        return iter(self.delta.history(limit) if self.delta and limit > 0 else ())

    def compact(self) -> None:
        """Join small files. The load is already safe, so a failure here only waits for the next one."""
        if not self.delta:
            return
        try:
            files = self._files()
            folders = [path.rpartition("/")[0] if self.partition_columns else "" for path in files["path"].to_pylist()]
            sizes = files["size_bytes"].to_pylist()
            for size_class in SIZE_CLASSES:
                small = Counter(folder for folder, size in zip(folders, sizes, strict=True) if size < size_class / 2)
                if small.total() - len(small) >= COMPACT_AT_FILES:
                    self.delta.optimize.compact(
                        target_size=size_class,
                        max_concurrent_tasks=1,
                        writer_properties=PARQUET,
                        post_commithook_properties=KEEP_LOG,
                    )
                    return
        except Exception as error:
            logger.info("Left the small files of %s for later: %s", self.path, describe(error))

    def _files(self) -> pa.Table:
        assert self.delta
        return pa.table(self.delta.get_add_actions())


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
