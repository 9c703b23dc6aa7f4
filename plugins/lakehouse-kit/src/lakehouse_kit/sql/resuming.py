"""Decides where an INCREMENTAL stream resumes. It does no I/O."""

from datetime import datetime
from typing import TypeVar

from lakehouse_kit.bookmarks import Stored
from lakehouse_kit.config.settings import start_time
from lakehouse_kit.errors import ConnectorError, ErrorKind, classified_as
from lakehouse_kit.sql.columns import ChosenColumns
from lakehouse_kit.sql.relation import BaseRelation, C, Column
from lakehouse_kit.sql.state import BaseServer, DatabaseState
from lakehouse_kit.sql.stream import DatabaseStream

S = TypeVar("S", bound=DatabaseState)

READS_ALL = (
    "rows may have changed behind its bookmark, so all are read. "
    "If you know how late a row can be, set lookback, under streams, to read fewer."
)


@classified_as(ErrorKind.CONFIGURATION)
def replication_column(stream: DatabaseStream, relation: BaseRelation[C], chosen: ChosenColumns[C]) -> C:
    if not stream.replication_key:
        raise ConnectorError("INCREMENTAL needs a replication key.", "Set replication_key for it, under streams.")
    if not chosen.key and stream.options.primary_keys is None:  # with [], the user has chosen to append
        remedy = "Name the columns that identify a row in primary_keys, under streams, or use FULL_TABLE."
        raise ConnectorError("it has no primary key, so reruns would repeat rows.", remedy)
    return relation.column(stream.replication_key, "its replication key")


def unordered_key_error(column: Column) -> ConnectorError:
    cause = f"its replication key {column.name!r} is {column.sql_type}, which does not rise as rows change."
    return ConnectorError(cause, "Choose a timestamp, a date or a number.", kind=ErrorKind.CONFIGURATION)


def last_position(stream: DatabaseStream, saved: S, server: BaseServer, shape: str) -> tuple[S, Stored | None]:
    """Return the last run's state and the bookmark to resume from, or empty ones if they no longer apply."""
    if saved.replication_key != stream.replication_key or stream.is_resync:
        return type(saved)(), stream.bookmark
    if not server.has_timeline_of(saved):
        origin = "another server, or from before a failover or a recovery"
        stream.warn(f"its bookmark is from {origin}, so all rows are read.")
    elif saved.shape not in (None, shape):
        stream.inform("its table or settings have changed, so all rows are read.")
    else:
        return saved, stream.bookmark
    return type(saved)(), None


def oldest_wanted(stream: DatabaseStream, *, is_time: bool) -> datetime | None:
    """A later `start_date` does not count once rows have landed, so a full read covers all rows of the table."""
    configured = start_time(stream.tap.settings)
    if configured and not is_time:
        if stream.bookmark is None:
            stream.warn(f"start_date does not apply, since its replication key {stream.replication_key!r} is no time.")
        return None
    if not configured or (stream.bookmark is None and not stream.saved_state.shape):
        return configured
    first = stream.saved_state.start_date
    return min(configured, datetime.fromisoformat(first)) if first else None
