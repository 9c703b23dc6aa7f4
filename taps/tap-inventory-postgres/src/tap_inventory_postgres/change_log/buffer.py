"""Turns one table's logged changes into whole rows to upsert and keys to delete."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
from psycopg2 import errorcodes

from lakehouse_kit import DELETED_AT, ConnectorError, Rows, Schema
from tap_inventory_postgres.catalog.plan import Messages
from tap_inventory_postgres.change_log.pgoutput import Absent, Begin, Change, Layout, Row
from tap_inventory_postgres.change_log.publication import LoggedTable
from tap_inventory_postgres.connection.errors import sqlstate
from tap_inventory_postgres.connection.session import Session, array, identifier
from tap_inventory_postgres.snapshot.copy import copy
from tap_inventory_postgres.types.columns import Converter
from tap_inventory_postgres.types.timestamps import TIMESTAMP

_DELETED_AT_SCHEMA = {DELETED_AT: {"type": ["string", "null"], "format": "date-time"}}
_UNCHANGED = Absent.UNCHANGED


class ChangeBuffer:
    """Collects a table's changes until the next flush. What the log leaves out of a row is read from the table, by key.

    That may be newer than the log's position. It is still right in the end, since the log has those changes too.
    """

    def __init__(self, session: Session, plan: LoggedTable, position: int) -> None:
        self._session, self.plan, self.position = session, plan, position
        self.needs_snapshot = False  # the log no longer adds up to the table
        # Otherwise two rows may share a key briefly, and a delete does not prove that the key is gone.
        is_deferred = any(part.defers_uniqueness for part in plan.parts)
        self._is_unique = plan.relation.proves_unique(plan.key) and not is_deferred
        self.part_oids = {part.oid for part in plan.parts}
        self._converter = Converter(plan.columns)
        self._key = [at for at, column in enumerate(plan.columns) if column.name in plan.key]
        self._indexes: list[int] | None = None  # of the columns in the log's rows, unless they are the same
        self._width = -1
        self._rows: list[Row] = []
        self._deleted: list[int | None] = []  # for each row, when it was deleted
        self._to_read: dict[tuple[bytes, ...], None] = {}  # the keys of the rows to read from the table
        self._xids = set[int]()  # the transactions that changed those rows

    def schema_message(self) -> Schema:
        schema = self._converter.schema
        return self.plan.schema_message(schema | {"properties": schema["properties"] | _DELETED_AT_SCHEMA})

    def require_snapshot(self) -> None:
        self.needs_snapshot, self._rows, self._deleted, self._to_read = True, [], [], {}

    def set_layout(self, layout: Layout) -> None:
        encoding = self._session.codec
        indexes = {(field.name, field.type_id, field.modifier): at for at, field in enumerate(layout.fields)}
        found = [indexes.get((one.name.encode(encoding), one.type_id, one.modifier), -1) for one in self.plan.columns]
        lacks_column = any(at < 0 and not one.is_generated for at, one in zip(found, self.plan.columns, strict=True))
        if lacks_column or not all(layout.fields[found[at]].is_identity for at in self._key):
            self.require_snapshot()
        self._width = len(layout.fields)
        self._indexes = None if found == list(range(self._width)) else found

    def apply(self, change: Change, transaction: Begin) -> None:
        old, new = self._project(change.old), self._project(change.new)
        if old and new and _UNCHANGED in new:  # such a value is never NULL
            new = [(was or now) if now is _UNCHANGED else now for was, now in zip(old, new, strict=True)]
        if old and (not new or any(old[at] != new[at] for at in self._key)):
            self._rows.append([old[at] if at in self._key else None for at in range(len(old))])
            self._deleted.append(transaction.microseconds)
            if not self._is_unique or _UNCHANGED in self._rows[-1]:
                self._read_later(old, transaction)
        if new and _UNCHANGED in new:
            self._read_later(new, transaction)
        elif new:
            self._rows.append(new)
            self._deleted.append(None)

    def flush(self) -> Messages:
        if self._rows:
            texts = [self._as_text(values) for values in zip(*self._rows, strict=True)]
            yield from self._batch(texts, pa.array(self._deleted, TIMESTAMP))
        try:
            for texts in self._current_rows() if self._to_read else ():
                yield from self._batch(texts, pa.nulls(len(texts[0]), TIMESTAMP))
        except ConnectorError as error:
            if sqlstate(error) != errorcodes.UNDEFINED_COLUMN:
                raise
            self.require_snapshot()  # it has been dropped since the run started
        self._rows, self._deleted, self._to_read, self._xids = [], [], {}, set()

    def _as_text(self, values: Sequence[Any]) -> pa.Array:
        if self.plan.encoding != "UTF8":
            values = [value and self._session.as_utf8(value) for value in values]
        return pa.array(values, pa.binary()).cast(pa.string())

    def _project(self, row: Row | None) -> Row | None:
        if row is not None and len(row) != self._width:
            raise ConnectorError(f"the log's row of {self.plan.relation.sql} does not match its columns.", "Run again.")
        if row is None or self._indexes is None:
            return row
        return [_UNCHANGED if at < 0 else row[at] for at in self._indexes]  # a generated column is never logged

    def _read_later(self, row: Row, transaction: Begin) -> None:
        key = tuple(value for at in self._key if isinstance(value := row[at], bytes))
        if len(key) < len(self._key):
            self.require_snapshot()
        else:
            self._to_read[key] = None
            self._xids.add(transaction.xid)

    def _current_rows(self) -> Iterator[list[pa.Array]]:
        session = self._session
        # A commit is in the log shortly before other sessions see it.
        running = "SELECT transactionid::text::int8 FROM pg_locks WHERE locktype = 'transactionid' AND granted"
        while any(xid in self._xids for (xid,) in session.rows(running)):
            time.sleep(0.05)
        columns = [self.plan.columns[at] for at in self._key]
        names = ", ".join(identifier(column.name) for column in columns)
        typed = ", ".join(f"{identifier(column.name)}::{column.sql_type}" for column in columns)
        arrays = (array(one.decode(session.codec) for one in values) for values in zip(*self._to_read, strict=True))
        keys = f"SELECT {typed} FROM unnest({', '.join(arrays)}) AS keys({names})"
        return copy(session, self.plan.to_copy(f"({names}) IN ({keys})"), self._converter.csv_types)

    def _batch(self, texts: list[pa.Array], deleted: pa.Array) -> Messages:
        batch, has_widened = self._converter.convert(texts)
        if has_widened:
            yield self.schema_message()
        yield Rows(self.plan.stream, batch.append_column(DELETED_AT, deleted))
