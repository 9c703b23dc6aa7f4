"""Where a stream lands: a table or a file."""

import os
from collections.abc import Callable
from dataclasses import replace

import msgspec

from lakehouse_kit import DELETED_AT
from lakehouse_kit.protocol.receipts import Mode
from target_lakehouse_delta.delta import data_files, files, layout, load_methods, refusals, write_errors
from target_lakehouse_delta.delta.delivery import Delivery
from target_lakehouse_delta.delta.keyed import KeyedRows
from target_lakehouse_delta.delta.spool import Block, Spool
from target_lakehouse_delta.delta.table import Outcome, Table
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


class FileWrite(msgspec.Struct, frozen=True, tag="file"):
    path: str
    digest: str
    rows: int

    def outcome(self, store: Store) -> Outcome | None:
        return Outcome(inserted=self.rows) if files.is_stored(store, self.path, self.digest) else None


Write = TableWrite | FileWrite
Announce = Callable[[Write], None]


class TableDestination:
    def __init__(self, store: Store, path: str, spool: Spool) -> None:
        self.name = ".".join(path.split("/")[1:])
        self.table = Table(store, path)
        self._spool = spool
        self._is_checked = False

    def deliver(self, delivery: Delivery, announce: Announce = lambda _: None) -> Outcome:
        self.table.refresh()
        if self.table.store.is_local and not (self._is_checked or delivery.method == "overwrite"):
            data_files.refuse_damaged(self.table)  # as a power cut in the middle of a commit can leave it
        self._is_checked = True
        announce(TableWrite(self.table.path, delivery.id, self.table.version))
        return load_methods.load(self.table, delivery, self._spool)


class FileDestination:
    def __init__(self, store: Store, path: str) -> None:
        self.name = path
        self._store = store
        self._written: list[Block] = []

    def deliver(self, delivery: Delivery, announce: Announce) -> Outcome:
        """Write the file anew. Changes and events that this run has written before stay in it."""
        is_snapshot = delivery.receipt is not None and delivery.receipt.mode is Mode.SNAPSHOT
        earlier = [] if is_snapshot or (delivery.receipt is None and delivery.closed) else self._written
        whole = replace(delivery, blocks=earlier + delivery.blocks, hard_delete=delivery.hard_delete and is_snapshot)
        plan = layout.plan(whole.blocks, whole.declared, omit=[DELETED_AT] if whole.hard_delete else [])
        rows, escape = KeyedRows(whole, plan), delivery.settings.escape_formulas is not False
        with files.render(self.name, plan.schema, rows.live(), escape_formulas=escape) as content:
            old, new = files.stored_size(self._store, self.name), content.seek(0, os.SEEK_END)
            refusals.refuse_unproven_replacement(whole, old, new, "bytes", old_is_trial=False)
            content.seek(0)
            added = rows.count_live() - sum(block.rows for block in earlier)
            write = FileWrite(self.name, files.digest(iter(lambda: content.read(1 << 20), b"")), added)
            announce(write)
            content.seek(0)
            try:
                self._store.files.put(self.name, content)
            except Exception as error:
                if not write.outcome(self._store):  # a store can apply a write and still answer with an error
                    raise write_errors.explain(error, self.name) from None
            self._store.sync([self.name])
        self._written = whole.blocks
        return Outcome(inserted=added)
