"""What one entry of the audit log says."""

from datetime import datetime
from typing import Any, cast

#: An audit row, by column name.
AuditEntry = dict[str, Any]

SUCCEEDED, FAILED, RUNNING, RESTORED = "Succeeded", "Failed", "Running", "Restored"
#: Ends the name of a stream of events that could not be decoded. Each run has a row for it, which is mostly empty.
DEAD_LETTER_SUFFIX = "_undecodable"


def is_restore(entry: AuditEntry) -> bool:
    """Whether `lakehouse restore` wrote it, and no load."""
    return bool(entry["load_method"] == "restore")


def has_table(entry: AuditEntry) -> bool:
    """False for a run that failed before discovery ended: it has no stream, or one named after a select pattern."""
    return bool(entry["target_table"]) and not set("*?") & set(entry["stream"] or "")


def has_proof(entry: AuditEntry) -> bool:
    """Whether the load is known to be whole, however its run ended. Old rows have only `verified`."""
    return bool(entry["verified"] or entry["proof"] == "exit_code")


def rows_written(entry: AuditEntry) -> int:
    """Return the rows that the load added or updated. `rows_transferred` also counts those that the table had."""
    if entry["rows_inserted"] is None:
        return int(entry["rows_transferred"] or 0)
    return int(entry["rows_inserted"] + (entry["rows_updated"] or 0))


def is_empty_dead_letter(entry: AuditEntry) -> bool:
    return (entry["stream"] or "").endswith(DEAD_LETTER_SUFFIX) and not entry["rows_transferred"]


def label_of(entry: AuditEntry) -> str:
    if has_table(entry):
        return str(entry["target_table"])
    return f"({entry['extractor'] or entry['stream'] or 'unknown source'})"


def time_of(entry: AuditEntry) -> datetime:
    return cast("datetime", entry["finished_at"] or entry["run_timestamp"])
