"""Measures how long after they happened an event table's events reached the hub."""

from datetime import datetime, timedelta

import msgspec

from lakehouse_cli.tables import sql
from target_lakehouse_delta.public import Table

ENQUEUED, LATENESS = "_eh_enqueued_time", "_eh_lateness_seconds"
WINDOW = timedelta(hours=24)


class Lateness(msgspec.Struct, frozen=True):
    """Covers the 24 hours up to the newest event. The seconds are null where events have no time of their own."""

    newest_event: datetime
    rows: int
    median_seconds: float | None = None
    p95_seconds: float | None = None
    max_seconds: float | None = None


def lateness_of(table: Table) -> Lateness | None:
    columns = table.schema.names
    if ENQUEUED not in columns or (events := table.with_data().delta) is None:
        return None
    newest = sql.scalar(f"SELECT max({ENQUEUED}) FROM events", tables := {"events": events})
    if not isinstance(newest, datetime):
        return None
    figures = ["count(*) AS rows"]
    if LATENESS in columns:
        late = f"CAST({LATENESS} AS DOUBLE)"
        figures += [
            f"percentile_cont(0.5) WITHIN GROUP (ORDER BY {late}) AS median_seconds",
            f"percentile_cont(0.95) WITHIN GROUP (ORDER BY {late}) AS p95_seconds",
            f"max({late}) AS max_seconds",
        ]
    query = f"SELECT {', '.join(figures)} FROM events WHERE {ENQUEUED} >= '{(newest - WINDOW).isoformat()}'"
    return Lateness(newest, **sql.execute(query, tables).read_all().to_pylist()[0])
