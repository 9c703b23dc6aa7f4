"""Compares the last change of each table with the last one that an endpoint or a model was refreshed for."""

from collections.abc import Container, Iterable
from pathlib import Path
from typing import NamedTuple

from lakehouse_cli.project.json_files import read_json, save_json
from lakehouse_cli.tables.audit_entries import AuditEntry, is_restore

_EFFECTS = ("rows_inserted", "rows_updated", "rows_deleted", "schema_changes")


class Change(NamedTuple):
    """The version alone would not do, since a table that is made again starts at 0."""

    run_id: str
    version: int | None


#: By table.
Changes = dict[str, Change]


def last_changes(newest_first: Iterable[AuditEntry], tables: Container[str]) -> Changes:
    """A failed load counts too, since an incremental one keeps the rows up to its last checkpoint."""
    changes: Changes = {}
    for entry in newest_first:
        table, change = entry["target_table"], Change(entry["pipeline_run_id"], entry["table_version"])
        if change.version is not None and (is_restore(entry) or any(entry[name] for name in _EFFECTS)):
            changes.setdefault(table, change)
        if entry["rows_rejected"]:
            changes.setdefault(f"{table}_rejected", change)
    return {table: change for table, change in changes.items() if table in tables}


class RefreshState:
    """The changes that each endpoint and model has, by its id. Hold the lock while using it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._seen = read_json(path, dict[str, Changes]) or {}

    def knows(self, item_id: str) -> bool:
        return item_id in self._seen

    def unseen(self, item_id: str, changes: Changes) -> set[str]:
        seen = self._seen.get(item_id, {})
        return {table for table, change in changes.items() if seen.get(table) != change}

    def save(self, item_id: str, changes: Changes) -> None:
        self._seen[item_id] = self._seen.get(item_id, {}) | changes
        save_json(self._path, self._seen)
