"""Decides how far a bookmark may move. It does no I/O, and knows nothing of PostgreSQL.

A transaction takes its timestamp or serial number when it starts, so it can commit a row behind rows that have
been read. A value is therefore a safe bookmark only once every transaction that was open when that value was the
highest has ended, and a later snapshot has been read.
"""

from collections.abc import Collection

from lakehouse_kit import Stored
from tap_inventory_postgres.state import Pending

PREPARED = "prepared "  # starts the name of a prepared transaction


def still_open(earlier: Collection[str], now: Collection[str]) -> list[str]:
    """Of the transactions open `now`, those that may be `earlier` ones: preparing one gives it a new name."""
    any_running = any(not one.startswith(PREPARED) for one in earlier)
    return [one for one in now if one in earlier or (any_running and one.startswith(PREPARED))]


def advance(
    bookmark: Stored | None, pending: Pending | None, highest: Stored | None, blocking: list[str], now: Collection[str]
) -> tuple[Stored | None, Pending | None]:
    """Return the next bookmark and pending value. `blocking` were open when `highest` was read, and still are `now`."""
    if highest is not None and not blocking:
        return highest, None
    if pending and (waiting := still_open(pending.transactions, now)):
        # The oldest is kept, so that transactions that always overlap cannot stall the bookmark.
        return bookmark, Pending(pending.value, waiting)
    return pending.value if pending else bookmark, None if highest is None else Pending(highest, blocking)
