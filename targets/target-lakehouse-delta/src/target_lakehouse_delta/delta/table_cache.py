"""Opens one table again and again, and reads only what has been committed since the last time."""

from target_lakehouse_delta.delta.log_copy import LogCopy, actions_in, entry_path
from target_lakehouse_delta.delta.table import Table, open_table
from target_lakehouse_delta.storage.store import Store

_MAX_NEW_ENTRIES = 8


class TableCache:
    """Keeps the copy of a remote table's log, and the app transactions that have been looked up in any table."""

    def __init__(self, store: Store, path: str) -> None:
        self._store, self._path = store, path
        self._log_copy = None if store.is_local else LogCopy(store, path)
        self._version, self._transactions = -1, dict[str, int | None]()
        self._entry: bytes | None = None  # the log entry of that version

    def open(self) -> Table:
        """Return the latest version. A `Table` from an earlier call is out of use."""
        table = open_table(self._store, self._path, self._log_copy)
        table.transactions.update(self._carried_to(table))
        self._version, self._transactions = table.version, table.transactions
        self._entry = table.read_log(entry_path(table.version)) if table.delta else None
        return table

    def _carried_to(self, table: Table) -> dict[str, int | None]:
        """Return the known app transactions with the changes since, or none if the table is not the same one."""
        may_expire = "delta.setTransactionRetentionDuration" in table.properties
        if may_expire or not (self._entry and 0 <= table.version - self._version <= _MAX_NEW_ENTRIES):
            return {}
        known, *new = (table.read_log(entry_path(version)) for version in range(self._version, table.version + 1))
        if known != self._entry or None in new:
            return {}
        changes = (txn for entry in new if entry for txn in actions_in(entry, "txn"))
        return self._transactions | {txn["appId"]: txn["version"] for txn in changes}
