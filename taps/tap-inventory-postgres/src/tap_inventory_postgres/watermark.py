"""INCREMENTAL: where a run resumes, and how far its bookmark may move.

A transaction takes its timestamp or serial number when it starts, so it can commit a row behind rows that have
been read. A value is therefore a safe bookmark only once every transaction that was open when that value was the
highest has ended, and a later snapshot has been read. Any role may see which are open, in pg_locks.

That holds only for a value that its own transaction took. `late` finds the other rows, unless `lookback` covers them.
"""

import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from lakehouse_kit import ConnectorError, Stored
from lakehouse_kit.previous.stream import LakehouseStream
from tap_inventory_postgres import columns, late
from tap_inventory_postgres.address import APPLICATION
from tap_inventory_postgres.columns import Column
from tap_inventory_postgres.connection import Session, literal, name
from tap_inventory_postgres.identity import Server
from tap_inventory_postgres.plan import Plan

WAIT_SECONDS = 1.0
_PREPARED = "prepared "

# Autovacuum has no user. It, pg_dump and this tap write no rows.
_OPEN = f"""
SELECT l.virtualxid, l.pid FROM pg_locks l JOIN pg_stat_activity a USING (pid)
WHERE l.locktype = 'virtualxid' AND l.mode = 'ExclusiveLock' AND a.datname = current_database()
    AND a.usesysid IS NOT NULL AND split_part(a.application_name, ' ', 1) NOT IN ({literal(APPLICATION)}, 'pg_dump')
    AND l.pid <> pg_backend_pid()
"""
_SEQUENCE = """
SELECT s.seqrelid::regclass::text, has_sequence_privilege(s.seqrelid, 'SELECT, USAGE')
FROM pg_sequence s WHERE s.seqrelid IN (
    SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass AND deptype = 'i'
        AND refobjid = {table} AND refobjsubid = {column}
    UNION SELECT d.refobjid FROM pg_attrdef a JOIN pg_depend d ON d.classid = 'pg_attrdef'::regclass AND d.objid = a.oid
    WHERE a.adrelid = {table} AND a.adnum = {column})
"""


@dataclass(frozen=True)
class Transactions:
    """Those that are open, each with its process."""

    open: dict[str, int]

    @classmethod
    def now(cls, session: Session) -> "Transactions":
        running = dict(session.rows(_OPEN))
        prepared = session.rows("SELECT transaction::text FROM pg_prepared_xacts WHERE database = current_database()")
        return cls(running | {_PREPARED + xid: 0 for (xid,) in prepared})

    def left_of(self, earlier: Collection[str]) -> list[str]:
        # One that has been prepared since goes on under a new name.
        any_running = any(not one.startswith(_PREPARED) for one in earlier)
        return [one for one in self.open if one in earlier or (any_running and one.startswith(_PREPARED))]


def wait_for_transactions(session: Session) -> tuple[list[str], Transactions]:
    """Give the open ones a moment to end. Return those that did not, and all that are open then."""
    now, deadline = Transactions.now(session), time.monotonic() + WAIT_SECONDS
    left = list(now.open)
    while left and time.monotonic() < deadline:
        time.sleep(0.02)
        now = Transactions.now(session)
        left = now.left_of(left)
    return left, now


class Watermark:
    def __init__(self, stream: LakehouseStream, plan: Plan, lookback: int | None, server: Server) -> None:
        self._stream, self._plan, self._lookback, self._server = stream, plan, lookback, server
        self._column = _key_column(stream, plan)
        self._key = name(self._column.name)
        self._shape = plan.shape()
        self._saved = stream.saved if stream.saved.get("replication_key") == stream.replication_key else {}
        if not server.has_timeline_of(self._saved):
            stream.logger.warning(
                "Stream %r: its bookmark is from another server, or from before a failover or a recovery, "
                "so all rows are read.",
                stream.name,
            )
            self._saved = {}
        if self._saved.get("shape", self._shape) != self._shape:
            stream.logger.info("Stream %r: its table or settings have changed, so all rows are read.", stream.name)
            self._saved = {}
        self._start: Stored | None = self._saved.get("replication_key_value")
        self._highest: Stored | None = None

    def measure(self, session: Session, zones: Collection[str], role: str) -> None:
        """Find the highest value that the source has reached. It must come before `wait_for_transactions`."""
        cap = self._clock(zones) if self._is_time else self._sequence(session, role)
        start = None if self._start is None else f"{self._key} >= {literal(self._start)}"
        highest = f"to_json(max({self._key})) #>> '{{}}'"
        value = session.value(self._plan.select(highest, start, f"{self._key} <= {cap}"))
        if value is None and self._start is not None and not self._is_time:  # the numbers may have started again
            self._saved, self._start = {}, None
            value = session.value(self._plan.select(highest, f"{self._key} <= {cap}"))
        self._highest = int(value) if value and isinstance(self._column.kind, columns.Integer) else value

    def resume(self, session: Session, left: list[str], now: Transactions) -> tuple[str | None, dict[str, Any]]:
        """In the run's snapshot: the condition for the rows to read, or None for all, and the state after them."""
        marks, start = self._advance(left, now), self._as_sql(self._start)
        if self._lookback:
            start += f" - interval '{self._lookback} seconds'" if self._is_time else f" - {self._lookback}::int8"
        # Rows that tie with the bookmark are read again, and so are all whose key is NULL.
        since = None if self._start is None else f"{self._key} >= {start} OR {self._key} IS NULL"
        if self._lookback is not None:
            return since, marks
        bookmarks = [start, self._as_sql(marks["replication_key_value"])]
        found = late.find(session, self._plan, self._saved, self._key, bookmarks)
        if since and "shape" in self._saved:  # else the user wrote the bookmark, and wants nothing behind it
            since = found.rows and f"{since} OR {found.rows}"
            if not since:
                self._stream.logger.info(
                    "Stream %r: rows may have changed behind its bookmark, so all are read. "
                    "If you know how late a row can be, set lookback, under streams, to read fewer.",
                    self._stream.name,
                )
        return since, marks | found.marks

    def _as_sql(self, value: Stored | None) -> str:
        return "NULL" if value is None else f"{literal(value)}::{self._column.sql_type}"

    def _advance(self, left: list[str], now: Transactions) -> dict[str, Any]:
        value, pending = self._start, self._saved.get("pending")
        if pending and not (waiting := now.left_of(pending["transactions"])):
            value, pending = pending["value"], None
        elif pending:  # the oldest is kept, so that transactions that always overlap cannot stall the bookmark
            pending = pending | {"transactions": waiting}
        if self._highest is not None and not left:
            value, pending = self._highest, None
        elif self._highest is not None:
            pending = pending or {"value": self._highest, "transactions": left}
            self._stream.logger.warning(
                "Stream %r: open transactions (processes %s) hold its bookmark back, so rows will be read again.",
                self._stream.name,
                sorted(now.open[one] for one in left),
            )
        marks = {"replication_key_value": value, "shape": self._shape, "pending": pending}
        return {"replication_key": self._column.name, "server": self._server.digests} | marks

    @property
    def _is_time(self) -> bool:
        return isinstance(self._column.kind, columns.Timestamp | columns.Date)

    def _clock(self, zones: Collection[str]) -> str:
        """A row dated in the future must not move the bookmark, nor one in an hour that the clock will repeat."""
        if self._column.kind == columns.Timestamp(None):
            return "now()"
        readings = (
            f"(now() + interval '{hours} h') AT TIME ZONE {literal(zone)} - interval '{hours} h'"
            for zone in zones
            for hours in (0, 2)
        )
        return f"least({', '.join(readings)})"

    def _sequence(self, session: Session, role: str) -> str:
        """Likewise, a number that was set by hand ahead of the sequence."""
        cap = "9223372036854775807" if isinstance(self._column.kind, columns.Integer) else "1e100"
        sql = _SEQUENCE.format(table=self._plan.relation.oid, column=self._column.number)
        for sequence, readable in session.rows(sql):
            if readable:
                return f"pg_sequence_last_value({literal(sequence)})"
            if self._lookback is not None:
                self._stream.logger.warning(
                    "Stream %r: a key that is set by hand, ahead of its sequence, would hide later rows. "
                    "To rule that out, ask the administrator for: GRANT SELECT ON SEQUENCE %s TO %s;",
                    *(self._stream.name, sequence, name(role)),
                )
        return cap


def _key_column(stream: LakehouseStream, plan: Plan) -> Column:
    if not stream.replication_key:
        raise ConnectorError("INCREMENTAL needs a replication key.", "Set replication_key for it, under streams.")
    if not plan.key:
        raise ConnectorError(
            "it has no primary key, so reruns would repeat rows.",
            "Name the columns that identify a row in primary_keys, under streams, or use FULL_TABLE.",
        )
    column = plan.column(stream.replication_key, "its replication key")
    if not isinstance(column.kind, columns.Number | columns.Timestamp | columns.Date):
        raise ConnectorError(
            f"its replication key {column.name!r} is {column.sql_type}, which does not rise as rows change.",
            "Choose a timestamp, a date or a number.",
        )
    return column
