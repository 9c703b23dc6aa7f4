"""What the streams of one run share."""

import os
import uuid
from collections.abc import Callable
from datetime import UTC, datetime
from typing import NamedTuple

from lakehouse_kit import ConnectorError
from target_lakehouse_delta import logger
from target_lakehouse_delta.audit.audit_log import AUDIT_TABLE, AuditRow
from target_lakehouse_delta.audit.open_runs import PendingCommit, RunAuditor
from target_lakehouse_delta.delta.destination import TableDestination
from target_lakehouse_delta.files import formats
from target_lakehouse_delta.files.destination import FileDestination
from target_lakehouse_delta.settings import TargetSettings
from target_lakehouse_delta.storage.locations import Locations, reaching_the_lakehouse, table_name
from target_lakehouse_delta.storage.spool import Spool


class _Owner(NamedTuple):
    label: str
    stream: str | None


class Context:
    def __init__(self, settings: TargetSettings, audit_rows: Callable[[], list[AuditRow]]) -> None:
        self.settings = settings
        self._locations = Locations(settings)
        self.store = self._locations.store
        self.spool = Spool()
        self.waiting_bytes = 0  # of records that are not parsed yet
        self.blank_row = AuditRow(
            pipeline_run_id=os.environ.get("MELTANO_RUN_ID") or str(uuid.uuid4()),
            run_timestamp=datetime.now(UTC),
            extractor=os.environ.get("MELTANO_EXTRACTOR_NAME"),
        )
        with reaching_the_lakehouse():
            audit_path = self._locations.table_path(AUDIT_TABLE)
            self.auditor = RunAuditor(self.store, audit_path)
        if self._locations.is_nested and self._locations.address.is_onelake:
            logger.warning("uri leads into the lakehouse, where Fabric finds no table. See `lakehouse doctor`.")
        self._audit_rows = audit_rows
        self._owners = {audit_path.casefold(): _Owner("the audit log", None)}

    def note_progress(self, pending: PendingCommit | None = None) -> None:
        self.auditor.save_progress(self._audit_rows(), pending)

    def destination(self, stream: str) -> TableDestination | FileDestination:
        settings = self.settings.of(stream)
        if settings.file is None:
            return self._table(self._table_name(stream), _Owner(f"stream {stream!r}", stream))
        if settings.table is not None or settings.partition_by:
            raise ConnectorError("file cannot go with table or partition_by.", "Remove one under streams.")
        path = formats.file_path(settings.file, self.blank_row.pipeline_run_id, self.blank_row.run_timestamp.date())
        self._claim(path, _Owner(f"stream {stream!r}", stream))
        return FileDestination(self.store, path)

    def quarantine(self, stream: str) -> TableDestination:
        return self._table(
            f"{self._table_name(stream)}_rejected", _Owner(f"the rejected records of {stream!r}", stream)
        )

    def _table_name(self, stream: str) -> str:
        return table_name((self.settings.of(stream).table or "").strip() or stream)

    def _table(self, name: str, owner: _Owner) -> TableDestination:
        path = self._locations.table_path(name)
        self._claim(path, owner)
        return TableDestination(self.store, path, self.spool)

    def _claim(self, path: str, owner: _Owner) -> None:
        # Fabric, macOS and Windows do not tell names apart by case.
        if holder := self._owners.get(path.casefold()):
            raise ClashError(
                f"{path} would hold both {holder.label} and {owner.label}. Give one another table under streams.",
                holder.stream,
            )
        self._owners[path.casefold()] = owner


class ClashError(ConnectorError):
    """Two streams lead to one place."""

    def __init__(self, message: str, other_stream: str | None) -> None:
        super().__init__(message)
        self.other_stream = other_stream
