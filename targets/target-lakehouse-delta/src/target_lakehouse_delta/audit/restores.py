"""Restores tables as one run, which leaves an audit row for each of them even if it is killed."""

import uuid
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from msgspec.structs import replace

from lakehouse_kit.errors import ConnectorError, ErrorKind, describe, kind_of
from target_lakehouse_delta.audit.audit_log import AuditRow
from target_lakehouse_delta.audit.open_runs import RunAuditor
from target_lakehouse_delta.delta.maintenance.restore import restore
from target_lakehouse_delta.delta.table import Table

_INTERRUPTED = "The restore was interrupted. Run `lakehouse restore` again."


class TableRestore(NamedTuple):
    name: str
    now: Table
    earlier: Table
    column_changes: list[str]


def restore_tables(
    auditor: RunAuditor, restores: Sequence[TableRestore], before_run: str, reset_state: Callable[[str], str]
) -> list[AuditRow]:
    """Restore the tables in order. Then call `reset_state` with the restore's run id, for a note on what comes next."""
    blank = AuditRow(pipeline_run_id=str(uuid.uuid4()), run_timestamp=datetime.now(UTC), load_method="restore")
    rows = [replace(blank, stream=one.name, target_table=one.name) for one in restores]
    rows = [row.ended(_INTERRUPTED, kind=ErrorKind.INTERRUPTED) for row in rows]
    auditor.save_progress(rows)
    try:
        for at, (_, now, earlier, changes) in enumerate(restores):
            added, note = earlier.rows - now.rows, f"Restored to before run {before_run}."
            rows[at] = replace(
                rows[at],
                table_version=restore(now, earlier, blank.pipeline_run_id, before_run),
                rows_inserted=max(0, added),
                rows_deleted=max(0, -added),
                schema_changes="; ".join(changes) or None,
                note=note,
            )
            auditor.save_progress(rows)
        next_step = reset_state(blank.pipeline_run_id)
        done = {"execution_status": "Restored", "proof": None}
        rows = [replace(row.ended(None), note=f"{row.note} {next_step}", **done) for row in rows]
    except Exception as error:
        failure = ConnectorError(describe(error), _INTERRUPTED, kind=kind_of(error))
        rows = [row.ended(str(failure), kind=failure.kind) for row in rows]
        raise failure from error
    finally:
        auditor.finalize(rows)
    return rows
