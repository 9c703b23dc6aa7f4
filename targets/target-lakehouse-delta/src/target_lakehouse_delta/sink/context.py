"""What the sinks of one run share."""

import os
import threading
import uuid
from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import count

from obstore.exceptions import BaseError

from lakehouse_kit import ConnectorError, ErrorKind
from lakehouse_kit.config.meltano import extractor_name
from target_lakehouse_delta import logger
from target_lakehouse_delta.audit.audit_log import AUDIT_TABLE, KILLED, AuditRow
from target_lakehouse_delta.audit.open_runs import FOLDER as OPEN_RUNS
from target_lakehouse_delta.audit.open_runs import PendingCommit, RunAuditor
from target_lakehouse_delta.delta import write_errors
from target_lakehouse_delta.delta.destination import TableDestination
from target_lakehouse_delta.delta.table import open_table
from target_lakehouse_delta.files import formats
from target_lakehouse_delta.files.destination import FileDestination
from target_lakehouse_delta.settings import TargetSettings
from target_lakehouse_delta.storage.locations import Locations, reaching_the_lakehouse, table_name
from target_lakehouse_delta.storage.spool import Spool


class PathConflictError(ConnectorError):
    """Two streams lead to one table or file."""

    kind = ErrorKind.CONFIGURATION

    def __init__(self, cause: str, other_stream: str | None) -> None:
        super().__init__(cause, "Give one another table under streams.")
        self.other_stream = other_stream


class RunContext:
    """Opens the lakehouse, gives each stream a destination of its own, and collects the audit rows."""

    def __init__(self, settings: TargetSettings) -> None:
        self.settings = settings
        self._locations = locations = Locations(settings)
        self.store, self.spool = locations.store, Spool()
        self.unparsed_bytes = 0  # of all streams
        self.fields: dict[str, set[str]] = {}  # that each stream's rows have had
        self.blank_row = AuditRow(
            pipeline_run_id=os.environ.get("MELTANO_RUN_ID") or str(uuid.uuid4()),
            run_timestamp=datetime.now(UTC),
            extractor=extractor_name(),
        )
        with reaching_the_lakehouse():
            audit_path = locations.table_path(AUDIT_TABLE)
            self.auditor = RunAuditor(locations.store, audit_path)
        if locations.is_nested and locations.address.is_onelake:
            logger.warning("uri leads into the lakehouse, where Fabric finds no table. See `lakehouse doctor`.")
        self._rows: dict[object, AuditRow] = {}  # by sink
        self._pending: dict[str | None, PendingCommit] = {}  # by stream
        self._saving, self._ticks, self._saved_at = threading.Lock(), count(1), 0
        # By path: what it holds, in words for an error, and which stream writes it.
        self._owners: dict[str, tuple[str, str | None]] = {audit_path.casefold(): ("the audit log", None)}

    def check_access(self) -> None:
        """Raise unless a run could open the audit log, and write both tables and files. Leave no file behind."""
        store, audit_path = self.store, self._locations.table_path(AUDIT_TABLE)
        open_table(store, audit_path)  # the Delta library signs in by itself
        for folder in (audit_path.rpartition("/")[0], OPEN_RUNS):
            path = f"{folder}/_write_test_{uuid.uuid4().hex}"
            try:
                store.files.put(path, b"")
                store.delete([path])
            except (BaseError, OSError) as error:
                raise write_errors.explain(error, folder) from None

    def count_unparsed(self, size: int) -> None:
        self.unparsed_bytes += size

    def set_audit_row(self, sink: object, row: AuditRow) -> None:
        self._rows[sink] = row
        # A stream's last commit stays pending until the row says that the stream has succeeded.
        if (pending := self._pending.get(row.stream)) and (row.finished_at or pending.row.error):
            del self._pending[row.stream]

    def take_audit_row(self, sink: object) -> AuditRow:
        return self._rows.pop(sink)

    def forget(self, sinks: Iterable[object], stream: str) -> None:
        """Drop the audit rows and the destinations of a stream that has turned out to have another name."""
        for sink in sinks:
            del self._rows[sink]
        for path in [path for path, owner in list(self._owners.items()) if owner[1] == stream]:
            del self._owners[path]

    def audit_rows(self) -> list[AuditRow]:
        """Return the rows to write if the run ended now."""
        return [row if row.finished_at else row.ended(KILLED) for row in list(self._rows.values())]

    def save_progress(self, pending: PendingCommit | None = None) -> None:
        """Save the open run's file. Threads that ask while it is being saved share the next request."""
        if pending:
            self._pending[pending.row.stream] = pending
        asked_at = next(self._ticks)
        with self._saving:
            if self._saved_at < asked_at:
                started_at = next(self._ticks)
                commits = list(self._pending.values())  # before the rows, which count a commit before it leaves here
                self.auditor.save_progress(self.audit_rows(), commits)
                self._saved_at = started_at

    def destination(self, stream: str) -> TableDestination | FileDestination:
        settings, label = self.settings.of(stream), f"stream {stream!r}"
        if settings.file is None:
            return self._table(stream, "", label)
        if settings.table is not None or settings.partition_by:
            raise ConnectorError("file cannot go with table or partition_by.", "Remove one under streams.")
        path = formats.file_path(settings.file, self.blank_row.pipeline_run_id, self.blank_row.run_timestamp.date())
        return FileDestination(self.store, self._claim(path, stream, label))

    def child_table(self, stream: str, path: str) -> TableDestination:
        """Return a table for one of the stream's arrays."""
        label = f"a child table of stream {stream!r}"
        return TableDestination(self.store, self._claim(path, stream, label), self.spool)

    def quarantine(self, stream: str, table: str | None = None) -> TableDestination:
        return self._table(stream, "_rejected", f"the rejected records of {stream!r}", table)

    def _table(self, stream: str, suffix: str, label: str, table: str | None = None) -> TableDestination:
        name = table or (self.settings.of(stream).table or "").strip() or stream
        path = self._locations.table_path(table_name(name) + suffix)
        return TableDestination(self.store, self._claim(path, stream, label), self.spool)

    def _claim(self, path: str, stream: str, label: str) -> str:
        # Fabric, macOS and Windows do not tell names apart by case.
        claim = (label, stream)
        if (owner := self._owners.setdefault(path.casefold(), claim)) is not claim:  # a commit's thread may claim too
            raise PathConflictError(f"{path} would hold both {owner[0]} and {label}.", owner[1])
        return path
