"""Reads from a table's history whether a RESTORE or an overwrite has taken loaded rows away.

Neither rewinds the app transactions. A DELETE, an UPDATE or an OPTIMIZE is the owner's business, and never counts.
Where another engine has cleaned the history, the age of the table's files has to tell.
"""

from collections.abc import Iterator
from datetime import datetime, timedelta, timezone
from itertools import count
from typing import Any, Literal

import pyarrow.compute as pc

from target_lakehouse_delta.delta.metadata import Commit
from target_lakehouse_delta.delta.table import Table


def history(table: Table) -> Iterator[tuple[Commit, bool]]:
    """Yield the commits, newest first, each with whether it is in force: no later RESTORE has gone back past it."""
    in_force, until = table.version, None
    for commit in _newest_first(table):
        if until is not None:  # a RESTORE to a time goes by when the log entries were modified
            if int(table.store.files.head(table.log_entry(commit.version))["last_modified"].timestamp() * 1000) > until:
                in_force = commit.version - 1
            else:
                until = None
        yield commit, commit.version <= in_force
        if commit.operation == "RESTORE" and commit.version <= in_force:
            parameters = commit.operation_parameters or {}
            if str(parameters.get("version")).isdigit():
                in_force = int(parameters["version"])
            else:
                until = _restore_time(parameters)


def since_last_events(table: Table) -> Literal["unchanged", "restored", "overwritten", "unknown"]:
    """Return what has happened since the last load of events, or "unknown" if the history does not reach it."""
    is_overwritten = False
    for commit, is_in_force in history(table):
        if commit.id and not commit.outcome.deleted:  # it only added rows, though it may have rewritten the others
            if is_in_force:
                return "overwritten" if is_overwritten else "unchanged"
            if commit.outcome.inserted:
                return "restored"
        elif is_in_force and _is_overwrite(commit):
            is_overwritten = True
    return "overwritten" if is_overwritten else "unknown"


def has_only_older_files(table: Table, written_at: int | None) -> bool:
    """A rewrite replaces a load's files with newer ones. A RESTORE leaves only older ones."""
    newest = pc.max(table.add_actions["modification_time"]).as_py()
    return newest is not None and newest < (written_at or 0)


def _restore_time(parameters: dict[str, Any]) -> int:
    """Return milliseconds since 1970. Spark writes no zone, so there it is the earliest time that it can mean."""
    if str(parameters.get("datetime")).isdigit():
        return int(parameters["datetime"])
    try:
        time = datetime.fromisoformat(str(parameters.get("timestamp")))
    except ValueError:
        return 0
    return int(time.replace(tzinfo=time.tzinfo or timezone(timedelta(hours=14))).timestamp() * 1000)


def _is_overwrite(commit: Commit) -> bool:
    operation, parameters = commit.operation or "", commit.operation_parameters or {}
    replaces_all = parameters.get("mode") == "Overwrite" and parameters.get("predicate") in (None, "[]")
    return replaces_all or "REPLACE TABLE" in operation or operation == "CLONE"


def _newest_first(table: Table) -> Iterator[Commit]:
    """Each entry costs a request, and the one that is sought is nearly always among the first."""
    read = 0
    for power in count():
        commits = table.history(limit=8**power)
        yield from commits[read:]
        if (read := len(commits)) < 8**power:
            return
