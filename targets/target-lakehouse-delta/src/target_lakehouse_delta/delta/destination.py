"""Where a stream lands: a table or a file."""

from collections.abc import Callable
from functools import partial

import msgspec

from lakehouse_kit.protocol.receipts import Receipt, Stamp
from target_lakehouse_delta.delta import data_files, load_methods, refusals, stamps
from target_lakehouse_delta.delta.positions import Positions
from target_lakehouse_delta.delta.request import CommitRequest
from target_lakehouse_delta.delta.table import Outcome, Table
from target_lakehouse_delta.storage.spool import Spool
from target_lakehouse_delta.storage.store import Store


class TableWrite(msgspec.Struct, frozen=True, tag="table"):
    """A commit that is about to be made, described so that a later run can tell whether it was."""

    path: str
    commit_id: str
    after: int

    def outcome(self, store: Store) -> Outcome | None:
        table = Table(store, self.path)
        table.refresh()
        return table.find(self.commit_id, self.after)


class TableDestination:
    """The Delta table that a stream loads into. Each method looks at the table as it is now."""

    def __init__(self, store: Store, path: str, spool: Spool) -> None:
        self.name = ".".join(path.split("/")[1:])
        self._table = Table(store, path)
        self._spool = spool
        self._is_checked = False

    def prepare(self, request: CommitRequest) -> tuple[TableWrite, Callable[[], Outcome]]:
        """Return a description of the commit, for the open run's file, and the function that makes it."""
        table = self._current()
        if table.store.is_local and not (self._is_checked or request.method == "overwrite"):
            data_files.refuse_damaged(table)  # as a power cut in the middle of a commit can leave it
        self._is_checked = True
        write = TableWrite(table.path, request.id, table.version)
        return write, partial(load_methods.load, table, request, self._spool)

    def commit(self, request: CommitRequest) -> Outcome:
        """Commit rows that the audit log need not account for if the run dies."""
        return self.prepare(request)[1]()

    def active_version(self) -> tuple[int | None, bool]:
        """Return the table's active Singer version, and whether it has rows."""
        table = self._current()
        return table.mark("version"), bool(table.rows)

    def check_overwrite(self, request: CommitRequest) -> None:
        """Raise now if the overwrite would be refused."""
        refusals.refuse_unproven_overwrite(request, self._current())

    def find_position_gap(self, receipt: Receipt) -> str | None:
        """Describe the events that lie between the table's last ones and where the tap starts, if any."""
        return Positions(self._current(), receipt, self._spool).gap_before(receipt.starts, receipt.ends)

    def find_lost_rows(self, stamp: Stamp) -> str | None:
        """Describe why the table lacks rows that the tap's state builds on, if it does."""
        return stamps.gap_before(self._current(), stamp)

    def _current(self) -> Table:
        self._table.refresh()
        return self._table
