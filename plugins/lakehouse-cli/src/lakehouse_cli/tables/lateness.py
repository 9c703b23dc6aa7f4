"""Measures how long after they happened an event table's events reached the hub."""

from datetime import datetime, timedelta

import msgspec
from deltalake import DeltaTable

from lakehouse_cli.tables import sql

ENQUEUED, LATENESS = "_eh_enqueued_time", "_eh_lateness_seconds"
WINDOW = timedelta(hours=24)


class Lateness(msgspec.Struct, frozen=True):
    """Covers the 24 hours up to the newest event. The seconds are null where events have no time of their own."""

    newest_event: datetime
    rows: int
    median_seconds: float | None = None
    p95_seconds: float | None = None
    max_seconds: float | None = None


def lateness_of(table: DeltaTable) -> Lateness | None:
    columns, tables = {field.name for field in table.schema().fields}, {"events": table}
    newest = sql.scalar(f"SELECT max({ENQUEUED}) FROM events", tables) if ENQUEUED in columns else None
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
