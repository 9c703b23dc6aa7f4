"""Creates, confirms and reads the replication slot."""

import logging
import select
import time
from collections.abc import Iterator
from typing import Any

from psycopg2 import errorcodes

from lakehouse_kit import ConnectorError, ErrorKind
from tap_inventory_postgres.change_log import pgoutput
from tap_inventory_postgres.connection.errors import sqlstate
from tap_inventory_postgres.connection.factory import SessionFactory
from tap_inventory_postgres.connection.session import APPLICATION, Session, StallDetector, identifier, literal

RESNAPSHOT = "To take new snapshots, run the tap without its state (meltano run --full-refresh)."
_BUSY_SECONDS = 10
_STATUS = """
SELECT confirmed_flush_lsn::text, plugin = 'pgoutput' AND database = current_database(),
    restart_lsn IS NULL OR to_jsonb(s) ->> 'wal_status' = 'lost'
FROM pg_replication_slots s WHERE slot_name = {slot}
"""

logger = logging.getLogger(APPLICATION)


def parse_lsn(text: str) -> int:
    high, low = text.split("/")
    return int(high, 16) << 32 | int(low, 16)


def format_lsn(position: int) -> str:
    return f"{position >> 32:X}/{position & 0xFFFFFFFF:X}"


class Slot:
    """The pipeline's slot. A position in it covers every transaction whose commit starts before that position."""

    def __init__(self, sessions: SessionFactory, session: Session) -> None:
        self._sessions, self._session, self.name = sessions, session, sessions.settings.replication_slot_name
        self._temporary, self._status_sql = f"{self.name}_run", _STATUS.format(slot=literal(self.name))
        self._drop_sql = f"SELECT pg_drop_replication_slot('{self.name}');"
        #: The server has removed log that the slot needed, so nobody can read from it again.
        self.is_invalidated = False
        #: The position from which the slot held the log when the run started, or None if there was no usable slot.
        self.confirmed = self._confirmed_position()

    def _confirmed_position(self) -> int | None:
        deadline, slot = time.monotonic() + _BUSY_SECONDS, f"the slot {self.name!r}"
        while rows := self._session.rows(self._status_sql):
            ((confirmed, is_ours, is_lost),) = rows
            if not is_ours:
                remedy = "Set another replication_slot_name."
                raise ConnectorError(
                    f"{slot} belongs to another database or plugin.", remedy, kind=ErrorKind.CONFIGURATION
                )
            if confirmed and is_lost:
                self.is_invalidated = True
                return None
            if confirmed:
                return parse_lsn(confirmed)
            if time.monotonic() > deadline:  # a run that was killed may have left its server process at it
                raise ConnectorError(
                    f"{slot} is still being created by another run.",
                    "Run again later.",
                    kind=ErrorKind.SOURCE_UNAVAILABLE,
                )
            time.sleep(0.1)
        return None

    def release(self, stored: int) -> None:
        """Let the server discard the log up to the position that the target has stored, if there is one."""
        if self.confirmed is None:
            return
        if not stored:
            remedy = f"Give each run the state of the one before, or drop the slot: {self._drop_sql}"
            logger.warning("The state has no position in the slot %r, which so keeps its log. %s", self.name, remedy)
        if stored > self.confirmed:
            sql = f"SELECT pg_replication_slot_advance({literal(self.name)}, '{format_lsn(stored)}')"
            self._retry_if_busy(self._session, sql)

    def export_snapshot(self) -> tuple[int, str]:
        """Return a position and the snapshot that the log continues from there. The first one creates the slot."""
        logger.info("Taking a snapshot. It waits for the transactions that are writing now.")
        slot = identifier(self.name) if self.confirmed is None else f"{identifier(self._temporary)} TEMPORARY"
        session = self._sessions.replication_session()
        if self.is_invalidated:
            self._retry_if_busy(self._session, self._drop_sql)
            logger.info("Dropped the slot %r, which the server had invalidated.", self.name)
        rows = self._retry_if_busy(session, f"CREATE_REPLICATION_SLOT {slot} LOGICAL pgoutput EXPORT_SNAPSHOT")
        if self.confirmed is None:
            logger.info("Created the slot %r. It retains log until it is dropped: %s", self.name, self._drop_sql)
        return parse_lsn(rows[0][1]), rows[0][2]

    def read(self, publication: str, start: int, end: int) -> Iterator[tuple[pgoutput.LogMessage, int]]:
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
                    raise ConnectorError(
                        f"another run is using the slot {self.name!r}.", remedy, kind=ErrorKind.SOURCE_UNAVAILABLE
                    ) from error
            time.sleep(0.1)


def _transactions(cursor: Any, end: int, detector: StallDetector) -> Iterator[tuple[pgoutput.LogMessage, int]]:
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
