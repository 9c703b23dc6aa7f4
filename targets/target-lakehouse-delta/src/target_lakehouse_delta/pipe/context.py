"""What the streams of one run share."""

import os
import uuid
from collections.abc import Callable
from datetime import UTC, datetime

from lakehouse_kit import ConnectorError
from target_lakehouse_delta.lakehouse import files
from target_lakehouse_delta.lakehouse.audit import AuditRow
from target_lakehouse_delta.lakehouse.destinations import FileDestination, TableDestination
from target_lakehouse_delta.lakehouse.journal import Journal, Pending
from target_lakehouse_delta.lakehouse.names import AUDIT_TABLE, table_name
from target_lakehouse_delta.lakehouse.spool import Spool
from target_lakehouse_delta.lakehouse.store import Store
from target_lakehouse_delta.settings import TargetSettings


class Context:
    def __init__(self, settings: TargetSettings, audit_rows: Callable[[], list[AuditRow]]) -> None:
        self.settings = settings
        self.store = Store(settings.uri, settings.storage_options)
        self.spool = Spool()
        self.waiting_bytes = 0  # of records that are not parsed yet
        self.blank_row = AuditRow(
            pipeline_run_id=os.environ.get("MELTANO_RUN_ID") or str(uuid.uuid4()),
            run_timestamp=datetime.now(UTC),
            extractor=os.environ.get("MELTANO_EXTRACTOR_NAME"),
        )
        schema = (settings.default_target_schema or "").strip()
        self._tables = f"Tables/{table_name(schema)}" if schema else "Tables"
        self.journal = Journal(self.store, f"{self._tables}/{AUDIT_TABLE}")
        self._audit_rows = audit_rows
        self._owners = {f"{self._tables}/{AUDIT_TABLE}".casefold(): "the audit log"}

    def note_progress(self, pending: Pending | None = None) -> None:
        self.journal.record(self._audit_rows(), pending)

    def destination(self, stream: str) -> TableDestination | FileDestination:
        settings = self.settings.of(stream)
        if settings.file is None:
            return self._table(self._table_name(stream), f"stream {stream!r}")
        if settings.table is not None or settings.partition_by:
            raise ConnectorError("file cannot go with table or partition_by. Remove one under streams.")
        path = files.file_path(settings.file, self.blank_row.pipeline_run_id, self.blank_row.run_timestamp.date())
        self._claim(path, f"stream {stream!r}")
        return FileDestination(self.store, path)

    def quarantine(self, stream: str) -> TableDestination:
        return self._table(f"{self._table_name(stream)}_rejected", f"the rejected records of {stream!r}")

    def _table_name(self, stream: str) -> str:
        return table_name((self.settings.of(stream).table or "").strip() or stream)

    def _table(self, name: str, owner: str) -> TableDestination:
        path = f"{self._tables}/{name}"
        self._claim(path, owner)
        return TableDestination(self.store, path, self.spool)

    def _claim(self, path: str, owner: str) -> None:
        # Fabric, macOS and Windows do not tell names apart by case.
        if holder := self._owners.get(path.casefold()):
            raise ClashError(f"{path} would hold both {holder} and {owner}. Give one another table under streams.")
        self._owners[path.casefold()] = owner


class ClashError(ConnectorError):
    """Two streams lead to one place."""
