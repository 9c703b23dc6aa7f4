"""Writes the audit log: one row per stream per run, and before it `Running` rows while a long run lasts."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Literal, Self

import msgspec
import pyarrow as pa
from msgspec.structs import asdict, fields, replace

from lakehouse_kit import ErrorKind
from lakehouse_kit.protocol.receipts import Proof
from target_lakehouse_delta.arrow.timestamps import TIMESTAMP
from target_lakehouse_delta.delta import transaction
from target_lakehouse_delta.delta.maintenance.compaction import compact_if_due
from target_lakehouse_delta.delta.metadata import Outcome, Txn
from target_lakehouse_delta.delta.request import Load
from target_lakehouse_delta.delta.table_cache import TableCache
from target_lakehouse_delta.delta.writers.load_methods import append
from target_lakehouse_delta.storage.spool import Spool

AUDIT_TABLE = "pipeline_audit_log"
KILLED = "The target was killed before the run ended. Run it again."


class AuditRow(msgspec.Struct, frozen=True, kw_only=True):
    """A row of the audit log. Its fields are the table's columns, in order."""

    pipeline_run_id: str
    run_timestamp: datetime
    source_table: str | None = None
    rows_transferred: int = 0
    execution_status: Literal["Succeeded", "Failed", "Running", "Restored"] = "Failed"
    extractor: str | None = None
    stream: str | None = None
    target_table: str | None = None
    load_method: str | None = None
    source_rows: int | None = None
    verified: bool = False
    proof: Proof | None = None
    rows_inserted: int = 0
    rows_updated: int = 0
    rows_deleted: int = 0
    rows_rejected: int = 0
    table_version: int | None = None
    schema_changes: str | None = None
    finished_at: datetime | None = None
    error: str | None = None
    note: str | None = None
    error_kind: str | None = None  # an `ErrorKind`. It is text, since a newer release may know more of them

    def plus(self, outcome: Outcome) -> Self:
        return replace(
            self,
            rows_inserted=self.rows_inserted + outcome.inserted,
            rows_updated=self.rows_updated + outcome.updated,
            rows_deleted=self.rows_deleted + outcome.deleted,
            table_version=outcome.version,
            schema_changes="; ".join(filter(None, (self.schema_changes, *outcome.changes))) or None,
        )

    def ended(self, error: str | None, proof: Proof = Proof.NONE, *, kind: ErrorKind | None = None) -> Self:
        """A failed load has no proof."""
        return replace(
            self,
            execution_status="Succeeded" if error is None else "Failed",
            error=error,
            error_kind=kind and kind.value,
            proof=proof if error is None else None,
            verified=error is None and proof.verifies,
            finished_at=datetime.now(UTC),
        )

    def running(self) -> Self:
        return replace(self.ended(None), execution_status="Running", proof=None)


_TYPES = {int: pa.int64(), int | None: pa.int64(), bool: pa.bool_(), datetime: TIMESTAMP, datetime | None: TIMESTAMP}
AUDIT_SCHEMA = pa.schema({field.name: _TYPES.get(field.type, pa.string()) for field in fields(AuditRow)})
_IDENTITY = ["pipeline_run_id", "run_timestamp", "stream"]


def append_rows(audit_log: TableCache, rows: Sequence[AuditRow], *, unless_present: bool = False) -> None:
    """Add rows to the audit log. With `unless_present`, several runs may recover the same rows, and one adds them."""

    def write(load: Load) -> None:
        records = [asdict(row) for row in rows]
        if unless_present:
            ended = load.table.scan(_IDENTITY, "execution_status != 'Running'")
            present = {tuple(row.values()) for batch in ended for row in batch.to_pylist()}
            records = [row for row in records if tuple(row[name] for name in _IDENTITY) not in present]
            load = replace(load, updates={Txn.RECOVERED: load.table.version + 1})  # makes two such commits conflict
        if records:
            append(replace(load, blocks=[load.spool.put(pa.RecordBatch.from_pylist(records, AUDIT_SCHEMA))]))

    empty = Load(method="append-only", declared=AUDIT_SCHEMA, table=audit_log.open(), spool=Spool())
    table, _ = transaction.commit(empty, write)
    compact_if_due(table)
