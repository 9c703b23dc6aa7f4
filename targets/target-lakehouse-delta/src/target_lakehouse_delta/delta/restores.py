"""Whether a RESTORE or an overwrite has taken loaded rows from a table. Neither rewinds its app transactions.

A DELETE, an UPDATE or an OPTIMIZE is the owner's business, and never counts. The history tells them apart. Where
another engine has cleaned it, the age of the table's files has to.
"""

from collections.abc import Iterator
from datetime import datetime, timedelta, timezone
from enum import Enum, auto
from itertools import count, islice
from typing import Any

import msgspec
import pyarrow.compute as pc

from lakehouse_kit.protocol.receipts import Stamp
from target_lakehouse_delta.delta.table import Outcome, Table

#: When the last load with a receipt began to write its files, in milliseconds since 1970.
WRITTEN = "written"

Entry = dict[str, Any]


class Since(Enum):
    """What has happened to a table since its last load of events."""

    NOTHING = auto()
    RESTORED = auto()
    OVERWRITTEN = auto()
    UNKNOWN = auto()  # the history does not reach back to it


def was_set_back(table: Table, stamp: Stamp, stored_at: int) -> bool:
    """Whether a RESTORE has undone the commit with this stamp. The state may have been set back too."""
    is_undone, has_loads, oldest = False, False, table.version + 1
    for entry, is_in_force in history(table):
        if entry.get("lakehouse.chain") == str(stamp.chain):
            if is_in_force:
                return is_undone and int(entry.get("lakehouse.stamp", 0)) < stamp.at
            is_undone = True
        has_loads, oldest = has_loads or (is_in_force and "lakehouse.commit" in entry), entry["version"]
    if is_undone or has_loads or not oldest:
        return is_undone
    return has_only_older_files(table, (stamp.at == stored_at and table.mark(WRITTEN)) or stamp.at // 1000)


def since_last_events(table: Table) -> Since:
    found = Since.NOTHING
    for entry, is_in_force in history(table):
        outcome = (
            msgspec.json.decode(entry["lakehouse.outcome"], type=Outcome) if "lakehouse.outcome" in entry else None
        )
        if outcome and not outcome.deleted:  # a load that only added rows, though it may have rewritten the others
            if is_in_force:
                return found
            if outcome.inserted:
                return Since.RESTORED
        elif is_in_force and _is_overwrite(entry):
            found = Since.OVERWRITTEN
    return Since.UNKNOWN if found is Since.NOTHING else found


def has_only_older_files(table: Table, written: int) -> bool:
    """A rewrite replaces a load's files with newer ones. A RESTORE leaves only older ones."""
    newest = pc.max(table.add_actions()["modification_time"]).as_py()
    return newest is not None and newest < written


def stamps_in_force(table: Table) -> dict[str, int]:
    """For each chain whose last commit a RESTORE has undone: the stamp of the last one that still counts."""
    undone, settled = dict[str, int](), set[str]()
    for entry, is_in_force in history(table):
        if (chain := entry.get("lakehouse.chain")) is not None and chain not in settled:
            if is_in_force:
                settled.add(chain)
            if chain in undone or not is_in_force:
                undone[chain] = int(entry["lakehouse.stamp"]) if is_in_force else 0
    return undone


def history(table: Table) -> Iterator[tuple[Entry, bool]]:
    """The commits, newest first, each with whether it is in force: no later RESTORE has gone back past it."""
    in_force, until = table.version, None
    for entry in _newest_first(table):
        if until is not None:
            if table.committed_at(entry["version"]) <= until:
                until = None
            else:
                in_force = entry["version"] - 1
        yield entry, entry["version"] <= in_force
        if entry.get("operation") == "RESTORE" and entry["version"] <= in_force:
            parameters = entry["operationParameters"]
            if str(parameters.get("version")).isdigit():
                in_force = int(parameters["version"])
            else:
                until = _restore_time(parameters)


def _restore_time(parameters: dict[str, Any]) -> int:
    """In milliseconds since 1970. Spark writes it with no zone, so there it is the earliest that it can mean."""
    if str(parameters.get("datetime")).isdigit():
        return int(parameters["datetime"])
    try:
        moment = datetime.fromisoformat(str(parameters.get("timestamp")))
    except ValueError:
        return 0
    return int(moment.replace(tzinfo=moment.tzinfo or timezone(timedelta(hours=14))).timestamp() * 1000)


def _is_overwrite(entry: Entry) -> bool:
    operation, parameters = entry.get("operation", ""), entry.get("operationParameters") or {}
    replaces_all = parameters.get("mode") == "Overwrite" and parameters.get("predicate") in (None, "[]")
    return replaces_all or "REPLACE TABLE" in operation or operation == "CLONE"


def _newest_first(table: Table) -> Iterator[Entry]:
    """Each entry costs a request, and the one that is sought is nearly always among the first."""
    read = 0
    for power in count():
        entries = list(table.history(limit=8**power))
        yield from islice(entries, read, None)
        if (read := len(entries)) < 8**power:
            return
