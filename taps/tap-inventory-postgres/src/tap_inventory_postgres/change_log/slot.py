"""Creates, confirms and reads the replication slot."""

import select
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from psycopg2 import errorcodes

from lakehouse_kit import ConnectorError
from tap_inventory_postgres.change_log import pgoutput
from tap_inventory_postgres.connection.errors import sqlstate
from tap_inventory_postgres.connection.factory import SessionFactory
from tap_inventory_postgres.connection.session import Session, StallDetector, identifier, literal

RESNAPSHOT = "To take new snapshots, run the tap without its state (meltano run --full-refresh)."
_BUSY_SECONDS = 10
_STATUS = """
SELECT confirmed_flush_lsn::text, plugin = 'pgoutput' AND database = current_database(),
    restart_lsn IS NULL OR to_jsonb(s) ->> 'wal_status' = 'lost', pg_size_pretty(pg_current_wal_lsn() - restart_lsn)
FROM pg_replication_slots s WHERE slot_name = {slot}
"""


def parse_lsn(text: str) -> int:
    high, low = text.split("/")
    return int(high, 16) << 32 | int(low, 16)


def format_lsn(position: int) -> str:
    return f"{position >> 32:X}/{position & 0xFFFFFFFF:X}"


class SlotStatus(NamedTuple):
    confirmed: int
    retained: str


class Slot:
    """The pipeline's slot. A position in it covers every transaction whose commit starts before that position."""

    def __init__(self, sessions: SessionFactory, session: Session) -> None:
        self._sessions, self._session, self.name = sessions, session, sessions.settings.replication_slot_name
        self._temporary = f"{self.name}_run"
        self.drop_sql = f"SELECT pg_drop_replication_slot('{self.name}');"

    def pooler_problems(self) -> list[ConnectorError]:
        """Some proxies pass replication connections on, so only an attempt can tell."""
        try:
            if self._session.is_pooled:
                self._sessions.replication_session().close()
        except ConnectorError:
            cause = "LOG_BASED needs a direct connection: this one goes through a pooler, such as PgBouncer, and "
            remedy = "Set host and port to the server's own, or use FULL_TABLE or INCREMENTAL."
            return [ConnectorError(f"{cause}opened no replication connection.", remedy)]
        return []

    def status(self) -> SlotStatus | None:
        deadline, slot = time.monotonic() + _BUSY_SECONDS, f"the slot {self.name!r}"
        while (rows := self._session.rows(_STATUS.format(slot=literal(self.name)))) and rows[0][1] and not rows[0][0]:
            if time.monotonic() > deadline:  # a run that was killed may have left its server process at it
                raise ConnectorError(f"{slot} is still being created by another run.", "Run again later.")
            time.sleep(0.1)
        for confirmed, is_ours, is_lost, retained in rows:
            if not is_ours:
                remedy = "Set another replication_slot_name."
                raise ConnectorError(f"{slot} belongs to another database or plugin.", remedy)
            if is_lost:
                remedy = RESNAPSHOT.replace("run the", f"run {self.drop_sql} and then the")
                raise ConnectorError(f"the server has removed log that {slot} needed.", remedy)
            return SlotStatus(parse_lsn(confirmed), retained)
        return None

    def confirm(self, position: int) -> None:
        sql = f"SELECT pg_replication_slot_advance({literal(self.name)}, '{format_lsn(position)}')"
        self._retry_if_busy(self._session, sql)

    def export_snapshot(self, *, is_first: bool) -> tuple[int, str]:
        """Return a position and the snapshot that the log continues from there. It waits for open writers."""
        slot = identifier(self.name) if is_first else f"{identifier(self._temporary)} TEMPORARY"
        session = self._sessions.replication_session()
        rows = self._retry_if_busy(session, f"CREATE_REPLICATION_SLOT {slot} LOGICAL pgoutput EXPORT_SNAPSHOT")
        return parse_lsn(rows[0][1]), rows[0][2]

    def read(self, publication: str, start: int, end: int) -> Iterator[tuple[pgoutput.Message, int]]:
        """Yield whole transactions from `start` to `end`. Each message comes with the bytes read so far."""
        session = self._sessions.replication_session()
        # psycopg2 confirms what a keepalive reports, stored or not. So it reads a copy, which ends with the session.
        copy = f"SELECT pg_copy_logical_replication_slot({literal(self.name)}, {literal(self._temporary)}, true)"
        self._retry_if_busy(session, copy)
        cursor: Any = session.connection.cursor()
        options = f"proto_version '1', publication_names '{identifier(publication)}'"
        command = f"START_REPLICATION SLOT {identifier(self._temporary)} LOGICAL {format_lsn(start)} ({options})"
        try:
            with session.translating_errors():
                session.run(lambda: cursor.start_replication_expert(command, decode=False))
                yield from _transactions(cursor, end, StallDetector(session))
        finally:
            session.close()

    def _retry_if_busy(self, session: Session, sql: str) -> list[tuple[Any, ...]]:
        """The server takes a while to see that an earlier run has gone."""
        deadline = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                return session.rows(sql)
            except ConnectorError as error:
                if sqlstate(error) not in (errorcodes.DUPLICATE_OBJECT, errorcodes.OBJECT_IN_USE):
                    raise
                if time.monotonic() > deadline:
                    remedy = "Wait for it, or give each pipeline its own replication_slot_name."
                    raise ConnectorError(f"another run is using the slot {self.name!r}.", remedy) from error
            time.sleep(0.1)


def _transactions(cursor: Any, end: int, detector: StallDetector) -> Iterator[tuple[pgoutput.Message, int]]:
    is_inside, read = False, 0
    while is_inside or cursor.wal_end < end:
        received = cursor.read_message()
        if received is None:
            if (is_inside or cursor.wal_end < end) and not select.select([cursor], [], [], 0.05)[0]:
                cursor.send_feedback(reply=True, force=True)  # the reply says how far the server has read
                detector.check((read, cursor.wal_end))
            continue
        message = pgoutput.decode(received.payload)
        if type(message) is pgoutput.Begin:
            if message.commit_at >= end:
                return
            is_inside = True
        elif type(message) is pgoutput.Commit:
            is_inside = False
        read += received.data_size
        yield message, read
