"""Where a stream lands: a table or a file."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import IO

import msgspec

from lakehouse_kit import DELETED_AT
from lakehouse_kit.protocol.receipts import Mode
from target_lakehouse_delta.delta import layout, refusals, write_errors
from target_lakehouse_delta.delta.keyed import KeyedRows
from target_lakehouse_delta.delta.request import CommitRequest
from target_lakehouse_delta.delta.table import Outcome
from target_lakehouse_delta.files import formats
from target_lakehouse_delta.storage.spool import Block
from target_lakehouse_delta.storage.store import Store


class FileWrite(msgspec.Struct, frozen=True, tag="file"):
    path: str
    digest: str
    rows: int

    def outcome(self, store: Store) -> Outcome | None:
        return Outcome(inserted=self.rows) if formats.is_stored(store, self.path, self.digest) else None


class FileDestination:
    def __init__(self, store: Store, path: str) -> None:
        self.name = path
        self._store = store
        self._written: list[Block] = []

    def prepare(self, request: CommitRequest) -> tuple[FileWrite, Callable[[], Outcome]]:
        """Render the file. Return a description of it, for the open run's file, and the function that stores it."""
        is_snapshot = request.receipt is not None and request.receipt.mode is Mode.SNAPSHOT
        # Changes and events that this run has written before stay in the file.
        earlier = [] if is_snapshot or (request.receipt is None and request.closed) else self._written
        whole = replace(request, blocks=earlier + request.blocks, hard_delete=request.hard_delete and is_snapshot)
        plan = layout.plan(whole.blocks, whole.declared, omit=[DELETED_AT] if whole.hard_delete else [])
        rows, escape = KeyedRows(whole, plan), request.settings.escape_formulas is not False
        content = formats.render(self.name, plan.schema, rows.live(), escape_formulas=escape)
        old, new = formats.stored_size(self._store, self.name), content.seek(0, os.SEEK_END)
        refusals.refuse_unproven_replacement(whole, old, new, "bytes", old_is_trial=False)
        content.seek(0)
        added = rows.count_live() - sum(block.rows for block in earlier)
        write = FileWrite(self.name, formats.digest(iter(lambda: content.read(1 << 20), b"")), added)
        return write, partial(self._put, write, content, whole.blocks)

    def _put(self, write: FileWrite, content: IO[bytes], blocks: list[Block]) -> Outcome:
        with content:
            content.seek(0)
            try:
                self._store.files.put(self.name, content)
            except Exception as error:
                if not write.outcome(self._store):  # a store can apply a write and still respond with an error
                    raise write_errors.explain(error, self.name) from None
        self._store.sync([self.name])
        self._written = blocks
        return Outcome(inserted=write.rows)
