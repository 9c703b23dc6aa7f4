"""Each open run keeps its unwritten audit rows in a file, so that the next run can write them if it dies."""

import os
import random
import tempfile
import threading
import uuid
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import IO

import msgspec
from msgspec.structs import asdict, replace
from obstore.exceptions import BaseError

from lakehouse_kit import ConnectorError, ErrorKind, describe
from lakehouse_kit.config.private_files import Owner
from target_lakehouse_delta import logger
from target_lakehouse_delta.audit.audit_log import KILLED, AuditRow, append_rows
from target_lakehouse_delta.delta import write_errors
from target_lakehouse_delta.delta.destination import TableWrite
from target_lakehouse_delta.delta.table_cache import TableCache
from target_lakehouse_delta.files.destination import FileWrite
from target_lakehouse_delta.storage.store import Store

FOLDER = "Files/_lakehouse/open_runs"
HEARTBEAT_SECONDS = 60
_RESERVED_BYTES = 256 << 10
HEARTBEAT_TIMEOUT = timedelta(minutes=15)  # after which a run on another machine counts as dead


class PendingCommit(msgspec.Struct, frozen=True):
    write: TableWrite | FileWrite
    row: AuditRow  # the stream's row if the write was made, still without the write's own counts


class OpenRun(Owner, frozen=True, kw_only=True):
    """The content of a file in `FOLDER`. It is a stored format, so its fields keep their names."""

    audit_table: str
    rows: list[AuditRow] = []
    pending: PendingCommit | None = None
    more_pending: list[PendingCommit] = []  # of other streams. Format 1 has only one commit at a time

    def is_dead(self, last_heartbeat: datetime) -> bool:
        return self.has_ended if self.is_local else datetime.now(UTC) - last_heartbeat > HEARTBEAT_TIMEOUT

    def final_rows(self, store: Store) -> list[AuditRow]:
        """Return a dead run's audit rows. They count each of its last commits that was made."""
        commits = filter(None, (self.pending, *self.more_pending))
        done = {one.row.stream: one.row.plus(outcome) for one in commits if (outcome := one.write.outcome(store))}
        rows = [done.get(row.stream, row) for row in self.rows]
        # The file has no kind for these, since such a row means a running stream while the run is alive.
        return [replace(row, error_kind=ErrorKind.INTERRUPTED.value) if row.error == KILLED else row for row in rows]


class RunAuditor:
    """Keeps this run's file up to date, and writes its audit rows. It first recovers the runs that died."""

    def __init__(self, store: Store, audit_table: str) -> None:
        self._store = store
        self._path = f"{FOLDER}/{uuid.uuid4().hex}.json"
        self._run = OpenRun(**asdict(Owner.of(os.getpid())), audit_table=audit_table)
        self._audit_log = TableCache(store, audit_table)
        self._emptied = recover_dead_runs(store)
        self._reserve, self._second_reserve = _reserve_space(store), _reserve_space(store)
        self._lock, self._closed = threading.Lock(), threading.Event()
        threading.Thread(target=self._heartbeat, daemon=True).start()

    def save_progress(self, rows: list[AuditRow], pending: Sequence[PendingCommit] = ()) -> None:
        """Save the rows to write if the run dies now."""
        with self._lock:
            first, more = next(iter(pending), None), list(pending[1:])
            self._run = replace(self._run, rows=rows, pending=first, more_pending=more)
            try:
                self._save()
            except (BaseError, OSError) as error:
                raise write_errors.explain(error, FOLDER) from None

    def write_running_rows(self, rows: list[AuditRow]) -> None:
        """Write `Running` rows. They only show progress, so the run goes on if that fails."""
        try:
            append_rows(self._audit_log, rows)
        except Exception as error:
            logger.warning("Could not write the Running rows of the audit log: %s", describe(error))

    def finalize(self, rows: list[AuditRow]) -> None:
        """Write the run's audit rows."""
        self._closed.set()
        try:
            self._write_final_rows(rows, self._reserve)
        except ConnectorError:
            if not self._second_reserve:
                raise
            # The Delta library's tasks write on for a moment after their load has failed, and may take the first one.
            self._write_final_rows(rows, self._second_reserve, unless_present=True)
        finally:
            if self._second_reserve:
                self._second_reserve.close()
        with suppress(Exception):  # if the file stays, its recovery finds the rows written
            self._store.discard(self._path)

    def _write_final_rows(
        self, rows: list[AuditRow], reserve: IO[bytes] | None, *, unless_present: bool = False
    ) -> None:
        if reserve:
            reserve.close()
        with suppress(Exception):  # if the store is failing, the audit write says so
            self.save_progress(rows)
        append_rows(self._audit_log, rows, unless_present=unless_present)

    def _save(self) -> None:
        content = msgspec.json.encode(self._run)
        # Where files cannot be deleted they are emptied, and used again so that they do not pile up.
        while self._emptied:
            path, e_tag = self._emptied.pop()
            with suppress(BaseError, FileNotFoundError, NotImplementedError):
                self._store.files.put(path, content, mode={"e_tag": e_tag})
                self._path, self._emptied = path, []
                return
        self._store.put(self._path, content)

    def _heartbeat(self) -> None:
        while not self._closed.wait(HEARTBEAT_SECONDS):
            with self._lock, suppress(Exception):
                if self._run.rows and not self._closed.is_set():  # else it would bring a deleted file back
                    self._save()


def recover_dead_runs(store: Store) -> list[tuple[str, str | None]]:
    """Write the audit rows of runs that died. Return the path and ETag of each file that is empty."""
    files = store.files.list(FOLDER).collect()
    for path in (file["path"] for file in files if file["size"]):
        try:
            found = store.files.get(path)
            meta, content = found.meta, found.bytes()
            run = msgspec.json.decode(content, type=OpenRun) if len(content) else None
            # A file that has changed since it was read waits for the next run.
            if run and run.is_dead(meta["last_modified"]) and store.files.head(path)["e_tag"] == meta["e_tag"]:
                append_rows(TableCache(store, run.audit_table), run.final_rows(store), unless_present=True)
                store.discard(path, meta["e_tag"])
        except FileNotFoundError:
            continue  # that run has just finished
        except Exception as error:
            logger.warning("Could not recover the open run %s: %s", path, describe(error))
    return [(file["path"], file["e_tag"]) for file in files if not file["size"]]


def _reserve_space(store: Store) -> IO[bytes] | None:
    """Fill a nameless file on the lakehouse's disk. Closing it makes room for the audit rows if the disk is full."""
    file = None
    with suppress(OSError):  # on a disk that is nearly full it holds what there was
        if store.is_local:
            file = tempfile.TemporaryFile(dir=store.uri, buffering=0)  # noqa: SIM115 - `finalize` closes it
            file.write(random.randbytes(_RESERVED_BYTES))
    return file
