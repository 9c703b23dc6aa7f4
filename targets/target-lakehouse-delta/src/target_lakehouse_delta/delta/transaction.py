"""Makes a commit durable, and learns whether it was made even when the store's response is wrong."""

import random
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from deltalake import CommitProperties, PostCommitHookProperties, write_deltalake
from deltalake.exceptions import DeltaError
from msgspec.structs import replace

from lakehouse_kit import ConnectorError, ErrorKind, describe
from target_lakehouse_delta.delta import write_errors
from target_lakehouse_delta.delta.log_copy import added_paths
from target_lakehouse_delta.delta.memory_budget import WRITES
from target_lakehouse_delta.delta.metadata import Outcome
from target_lakehouse_delta.delta.request import Load
from target_lakehouse_delta.delta.table import Table, open_table, open_version

MAX_ATTEMPTS = 50
# The library uploads more rows than this while it encodes them, which is quicker than one after the other.
_UPLOADED_BYTES = 32 << 20
# `lakehouse maintain` removes expired log entries. The library would use a batch delete, which OneLake refuses.
KEEP_LOG = PostCommitHookProperties(cleanup_expired_logs=False)


def commit(load: Load, write: Callable[[Load], None]) -> tuple[Table, Outcome]:
    """Run `write`, and return the table after it. Run it again if another writer commits first."""
    table, store, path = load.table, load.table.store, load.table.path
    # A second try of an overwrite would silently throw away what another writer has just committed.
    for attempt in range(1 if load.method == "overwrite" else MAX_ATTEMPTS):
        if attempt:
            time.sleep(random.uniform(0, 0.02 * attempt))
            table = open_table(store, path, table.log_copy)
        failure = None
        try:
            # Where writers race, the library does better: it commits an append again without writing its files again.
            table = _write(replace(load, table=table.in_store() if attempt else table), write)
        except ConnectorError:
            raise
        except Exception as error:  # a store can apply a commit and still respond with an error
            failure = write_errors.explain(error, path)
        finally:
            if table.log_copy:  # else a run would keep up to 16 MB of each of its tables under TMPDIR
                table.log_copy.discard_data()
        try:
            after = open_table(store, path, table.log_copy) if failure else table.after_write()
            outcome = find_commit(after, load.id, table.version)
        except (DeltaError, OSError, ConnectorError) as error:
            raise ConnectorError(
                f"cannot read {path} back, so it is unknown whether it has the load or is as it was: "
                f"{describe(error)}.",
                "Look at its history when the store is well again.",
                kind=ErrorKind.STORAGE_UNAVAILABLE,
            ) from error
        if outcome or not failure:
            flush_commits(after, load.table.version)
            return after, outcome or Outcome(version=after.version if after.delta else None)
        if after.version == table.version:
            raise failure
    raise ConnectorError(
        f"another writer changed {path} during the load.",
        "Run again when it has finished.",
        kind=ErrorKind.STORAGE_UNAVAILABLE,
    )


def _write(load: Load, write: Callable[[Load], None]) -> Table:
    """Make a small commit in the copy of the table's log, and any other in the store. Return the table that has it."""
    table, size = load.table, sum(block.size for block in load.blocks)
    if size > _UPLOADED_BYTES:
        table = table.in_store()
    elif load.method == "upsert" and load.rows:  # a MERGE reads through the handle that it commits with
        table = table.with_data()
    reads_stored_rows = load.method != "overwrite" or load.soft_delete_keys
    memory = size + (table.memory_bytes if reads_stored_rows else 0)
    if table.is_copy and (copy := table.log_copy):
        try:
            with WRITES.reserve(memory):
                write(replace(load, table=table))
            copy.upload_data()
        except ConnectorError:
            raise
        except Exception:  # nothing is committed yet. The disk may be full, or refuse a partition's name
            table = open_version(table, table.version)  # the copy may already answer with that commit's metadata
        else:
            copy.publish()
            return table
    with WRITES.reserve(memory):
        write(replace(load, table=table))
    return table


def find_commit(table: Table, commit_id: str, after: int) -> Outcome | None:
    """Return what the commit did, if the table has it."""
    for entry in islice(table.history(), max(0, table.version - after)):
        if entry.id == commit_id:
            # What a MERGE does is known only afterwards, so the library counts it.
            counted = ("inserted", "updated", "deleted") if entry.operation == "MERGE" else ()
            counts = {name: entry.operation_metrics[f"num_target_rows_{name}"] for name in counted}
            return replace(entry.outcome, version=entry.version, **counts)
    return None


def commit_no_rows(table: Table, properties: CommitProperties) -> None:
    assert table.delta
    empty = table.schema.empty_table()
    write_deltalake(
        table.delta, empty, mode="append", commit_properties=properties, post_commithook_properties=KEEP_LOG
    )


def flush_commits(table: Table, first: int, last: int | None = None) -> None:
    """Flush the files of these versions to a local disk: first their data, then their log."""
    if not (table.store.is_local and table.delta):
        return
    versions = range(max(0, first), 1 + (table.delta.version() if last is None else last))
    added = []
    for entry in map(table.log_entry, versions):
        with suppress(FileNotFoundError):
            added += added_paths(Path(table.store.address(entry)))
    log = [table.log_entry(version, suffix) for suffix in ("json", "checkpoint.parquet") for version in versions]
    table.store.sync([*(f"{table.path}/{path}" for path in added), *log, f"{table.path}/_delta_log/_last_checkpoint"])
