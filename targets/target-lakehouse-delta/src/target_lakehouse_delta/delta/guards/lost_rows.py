"""Finds out whether a table lacks rows that were loaded earlier, as after a RESTORE or an overwrite.

Neither rewinds the app transactions, but `lakehouse restore` does. A DELETE, an UPDATE or an OPTIMIZE is the owner's
business, and never counts. Where another engine has cleaned the history, the age of the table's files has to tell.
"""

from collections.abc import Iterator
from datetime import datetime, timedelta, timezone
from typing import Any, Literal

import pyarrow.compute as pc

from lakehouse_kit.protocol.receipts import Stamp
from target_lakehouse_delta.delta.guards import restores
from target_lakehouse_delta.delta.metadata import HistoryEntry, Txn
from target_lakehouse_delta.delta.table import Table


def find_gap(table: Table, stamp: Stamp) -> str | None:
    """Return why the table lacks rows that a tap's state builds on, if it does. Each commit stores its stamp."""
    if table.delta is None:
        return None
    if restores.awaits_state(table):
        return restores.describe_gap(table)
    if (stored := table.metadata.stamp(stamp.chain)) < stamp.at:
        return f"{table.path} lacks rows that the tap sent earlier: it is an older copy, or another lakehouse's"
    if stored < (table.metadata.get(Txn.CLEARED_AT) or 0):
        return f"{table.path} lacks values that the tap sent earlier: a run with another state newly hid their column"
    if _was_undone(table, stamp, is_latest=stamp.at == stored):
        return f"{table.path} was restored to before its last load, so it lacks rows that the tap sent earlier"
    return None


def _was_undone(table: Table, stamp: Stamp, *, is_latest: bool) -> bool:
    """Whether a RESTORE has undone the commit with this stamp. The state may have been set back too."""
    is_undone, has_loads, oldest = False, False, table.version + 1
    for commit, is_in_force in history(table):
        if commit.chain == stamp.chain:
            if is_in_force:
                return is_undone and commit.stamp < stamp.at
            is_undone = True
        has_loads, oldest = has_loads or (is_in_force and commit.id is not None), commit.version
    if is_undone or has_loads or not oldest:
        return is_undone
    # The history has been cleaned, and has none of our loads left.
    return has_only_older_files(table, (is_latest and table.metadata.get(Txn.WRITTEN_AT)) or stamp.at // 1000)


def history(table: Table) -> Iterator[tuple[HistoryEntry, bool]]:
    """Yield the commits, newest first, each with whether it is in force: no later RESTORE has gone back past it.

    The commits that `lakehouse restore` has undone are left out, since it has undone their app transactions too.
    """
    in_force, until, rewound_to = table.version, None, table.version
    for commit in table.history():
        if commit.version > rewound_to:
            continue
        if until is not None:  # a RESTORE to a time goes by when the log entries were modified
            if int(table.store.files.head(table.log_entry(commit.version))["last_modified"].timestamp() * 1000) > until:
                in_force = commit.version - 1
            else:
                until = None
        yield commit, commit.version <= in_force
        if commit.restored is not None and commit.version <= in_force:
            rewound_to = commit.restored
        elif commit.operation == "RESTORE" and commit.version <= in_force:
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
        elif commit.restored is not None and not is_in_force:  # the rows are back, but their positions are not
            return "restored"
        elif is_in_force and _is_overwrite(commit):
            is_overwritten = True
    return "overwritten" if is_overwritten else "unknown"


def has_stale_positions(table: Table) -> bool:
    """Whether the table has lost events but kept their positions, so that a full refresh would be refused too."""
    return bool(table.metadata.get(Txn.HOLDS_EVENTS)) and since_last_events(table) in ("restored", "overwritten")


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


def _is_overwrite(commit: HistoryEntry) -> bool:
    operation, parameters = commit.operation or "", commit.operation_parameters or {}
    replaces_all = parameters.get("mode") == "Overwrite" and parameters.get("predicate") in (None, "[]")
    return replaces_all or "REPLACE TABLE" in operation or operation == "CLONE"
