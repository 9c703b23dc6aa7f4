"""Whether a table has the rows that a tap's state builds on. Each commit stores its receipt's stamp."""

import time

from deltalake import CommitProperties
from deltalake.transaction import Transaction

from lakehouse_kit.protocol.receipts import Stamp
from target_lakehouse_delta.delta import restores
from target_lakehouse_delta.delta.table import Table

_CLEARED = "cleared"  # when a new mask last took values away, also from the rows of other chains


def marks(table: Table, stamp: Stamp | None, *, clears: bool) -> dict[str, int]:
    found = {_CLEARED: time.time_ns() // 1000} if clears else {}
    if stamp:
        at = max(stamp.at, found.get(_CLEARED) or table.mark(_CLEARED) or 0)
        found |= {_name(stamp): at} if _stored(table, stamp) < at else {}
    return found


def notes(stamp: Stamp) -> dict[str, str]:
    return {"chain": str(stamp.chain), "stamp": str(stamp.at)}


def gap_before(table: Table, stamp: Stamp) -> str | None:
    if table.delta is None:
        return None
    if (stored := _stored(table, stamp)) < stamp.at:
        return f"{table.path} lacks rows that the tap sent earlier: it is an older copy, or another lakehouse's"
    if stored < (table.mark(_CLEARED) or 0):
        return f"{table.path} lacks values that the tap sent earlier: a run with another state newly hid their column"
    if restores.was_set_back(table, stamp, stored):
        return f"{table.path} was restored to before its last load, so it lacks rows that the tap sent earlier"
    return None


def rewind(table: Table) -> None:
    """Set back the stamps of commits that a RESTORE has undone, before the history that tells of it is deleted."""
    in_force = {f"stamp.{chain}": at for chain, at in restores.stamps_in_force(table).items()}
    if marks := [Transaction(f"lakehouse.{name}", at) for name, at in in_force.items() if table.mark(name) != at]:
        before = table.version
        table.commit_no_rows(CommitProperties(max_commit_retries=0, app_transactions=marks))
        table.sync(before)


def _name(stamp: Stamp) -> str:
    return f"stamp.{stamp.chain}"


def _stored(table: Table, stamp: Stamp) -> int:
    return table.mark(_name(stamp)) or 0
