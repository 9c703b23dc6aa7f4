"""Finds out whether a table lacks rows that a tap's state builds on. Each commit stores its receipt's stamp."""

from lakehouse_kit.protocol.receipts import Stamp
from target_lakehouse_delta.delta.guards import restores
from target_lakehouse_delta.delta.metadata import Txn
from target_lakehouse_delta.delta.table import Table


def find_gap(table: Table, stamp: Stamp) -> str | None:
    """Return why the table lacks them, if it does."""
    if table.delta is None:
        return None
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
    for commit, is_in_force in restores.history(table):
        if commit.chain == stamp.chain:
            if is_in_force:
                return is_undone and commit.stamp < stamp.at
            is_undone = True
        has_loads, oldest = has_loads or (is_in_force and commit.id is not None), commit.version
    if is_undone or has_loads or not oldest:
        return is_undone
    return restores.has_only_older_files(table, (is_latest and table.metadata.get(Txn.WRITTEN_AT)) or stamp.at // 1000)
