"""Explains a table's state to a reader who is not an engineer. The page and the alerts use the same words."""

from lakehouse_cli.output import ago, count
from lakehouse_cli.tables.audit_entries import AuditEntry, is_restore, rows_written
from lakehouse_cli.tables.health import Health
from lakehouse_kit import ErrorKind

_CAUSES: dict[str | None, str] = {
    ErrorKind.SOURCE_UNAVAILABLE: "The source could not be reached, or stopped answering.",
    ErrorKind.STORAGE_UNAVAILABLE: "The lakehouse could not be reached or written.",
    ErrorKind.INCOMPLETE: "The source's data could not be confirmed as complete.",
    ErrorKind.INTERRUPTED: "The run was interrupted before it finished.",
    ErrorKind.ACCESS_DENIED: "The sign-in was refused, or lacks a permission.",
    ErrorKind.CONFIGURATION: "A setting of the load is wrong or out of date.",
    ErrorKind.DATA_REJECTED: "The data failed a check, or does not fit the table.",
    ErrorKind.RELOAD_REQUIRED: "The load cannot continue from where it left off, so everything must be loaded again.",
}
_STATES = {
    "stale": "The table has not been loaded for longer than it should.",
    "restored": "The table was put back to an earlier version, and has had no load since.",
    "missing": "The table was loaded, and is now gone from the lakehouse.",
    "unreadable": "The table cannot be read.",
}


def plain_cause(kind: str | None) -> str:
    """Return what went wrong, given an `ErrorKind`, which may be missing or from a later release."""
    return _CAUSES.get(kind, "The load ended with an error.")


def plain_state(health: Health) -> str:
    """Return why a table needs attention."""
    return _STATES.get(health.state) or plain_cause(health.last_error_kind)


def plain_effect(health: Health) -> str:
    """Return what a table holds after a failed run."""
    if partial := health.partial_load:
        if is_restore(partial):
            return "The table may be partly restored."
        if partial["load_method"] == "overwrite":
            return f"The table now has only the {count(rows_written(partial), 'row')} that arrived before the failure."
        kept = "keeps its last load, and also" if health.loaded_at else "has only"
        return f"The table {kept} the changes that were saved before the failure."
    if not health.loaded_at:
        return "The table has no rows." if health.rows is None else "The table is as it was."
    return f"The table keeps its last load, from {ago(health.loaded_at)}."


def plain_changes(entries: list[AuditEntry]) -> str:
    """Return what these loads did to their tables, such as "Added 609 rows, updated 2 rows"."""
    replaced = [entry for entry in entries if entry["load_method"] == "overwrite"]
    changed = [entry for entry in entries if entry["load_method"] != "overwrite"]
    updated = sum(entry["rows_updated"] or 0 for entry in changed)
    numbers = {
        "loaded": sum(map(rows_written, replaced)),
        "added": sum(map(rows_written, changed)) - updated,
        "updated": updated,
        "deleted": sum(entry["rows_deleted"] or 0 for entry in changed),
        "rejected": sum(entry["rows_rejected"] or 0 for entry in entries),
    }
    text = ", ".join(f"{verb} {count(number, 'row')}" for verb, number in numbers.items() if number)
    return text.capitalize() or ("Loaded 0 rows" if replaced else "No new rows")
