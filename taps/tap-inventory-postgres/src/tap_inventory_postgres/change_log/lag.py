"""Logs how much log the replication slot retains, for people and as a Singer metric."""

import logging
from enum import StrEnum

from lakehouse_kit import ConnectorError, log_gauge
from tap_inventory_postgres.connection.session import APPLICATION, Session, literal

# A slot that the server has invalidated has no restart_lsn, and retains nothing.
_RETAINED = """
SELECT bytes::int8, pg_size_pretty(bytes) FROM pg_replication_slots, greatest(
    CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_lsn() END - restart_lsn, 0
) AS bytes
WHERE slot_name = {slot} AND plugin = 'pgoutput' AND database = current_database()
"""

logger = logging.getLogger(APPLICATION)


class Lag(StrEnum):
    BYTES = "replication_slot_lag_bytes"


def report_lag(session: Session, slot: str) -> None:
    """Log nothing if the database has no such slot. A failure to measure fails no run."""
    try:
        rows = session.rows(_RETAINED.format(slot=literal(slot)))
    except ConnectorError as error:
        logger.info("The slot %r could not be measured: %s", slot, error.cause)
        return
    for size, readable in rows:
        log_gauge(Lag.BYTES, size, slot=slot)
        logger.info("The slot %r retains %s of log.", slot, readable)
