"""Finds where a run resumes, and where the next one will. A run calls `measure` before its transaction begins."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import NamedTuple
from zoneinfo import ZoneInfo

from lakehouse_kit import ConnectorError, ErrorKind, Stored, assume_utc, stored
from lakehouse_kit.sql import appending, resuming
from lakehouse_kit.sql.state import BaseServer
from tap_sql.catalog import keys
from tap_sql.catalog.plan import Plan
from tap_sql.dialects.facts import KeyValue, ReplicationKey
from tap_sql.incremental.checksums import Checksums
from tap_sql.incremental.late_rows import late_rows, take_checksums
from tap_sql.relation import Column
from tap_sql.session import Session
from tap_sql.stream import TableState

_TIMES = ("date", "timestamp", "timestamptz")
_NUMBERS = ("integer", "numeric", "float", "unknown")  # the last is a column with no type and no values yet


class Resumption(NamedTuple):
    condition: str | None = None  # that the rows to read meet, or None for all
    builds_on_last_run: bool = False
    bookmark: Stored | None = None  # the next run's
    state: TableState = TableState()


class Watermark:
    """Where an INCREMENTAL stream stands."""

    def __init__(self, plan: Plan, column: Column, key: ReplicationKey, server: BaseServer) -> None:
        self._plan, self._column, self._key, self._server = plan, column, key, server
        self._zone, self._is_time = ZoneInfo(plan.dialect.settings.source_timezone), key.family in _TIMES
        self._shape, self._row_format = plan.shape(key.family), appending.row_format(plan.stream, plan)
        self._start_date = resuming.oldest_wanted(plan.stream, is_time=self._is_time)
        self._saved, bookmark = resuming.last_position(plan.stream, plan.stream.saved_state, server, self._shape)
        try:
            #: The bookmark to resume from, or None for a full read.
            self.start = None if bookmark is None else self._value(bookmark)
        except (ValueError, ArithmeticError):
            cause = f"its bookmark {bookmark!r} is no value of {column.name!r}, which is {column.sql_type}."
            raise ConnectorError(cause, "Correct the state, or clear it.", kind=ErrorKind.RELOAD_REQUIRED) from None

    @property
    def first_condition(self) -> str | None:
        """The condition that the rows of a full read meet, or None for all rows."""
        return self._from(self._value(self._start_date)) if self._start_date else None

    def resume(self, session: Session) -> Resumption:
        """Return which rows to read, and the bookmark and the state after them."""
        stream, start = self._plan.stream, self.start
        scans = stream.options.lookback is None and self._key.settled is None and not stream.limit
        end = self._highest(session) if self._key.settled is None else self._key.settled
        # The last run relied on this one's checksums to find its late rows, but this one computes none.
        if self._key.settled is not None and self._saved.checksums:
            start = None
            stream.inform("rows may have come in behind its bookmark, so all are read.")
        if start is not None and (end is None or end < start):  # type: ignore[operator]
            if self._is_time or not self._saved.shape:
                end = start
            elif not scans:  # the numbers may have started again
                start = None
        since, checksums = None if start is None else self._from(self._looking_back(start)), None
        if scans:
            since, checksums = self._with_late_rows(session, since, [start, end])
        start_date = self._start_date.isoformat() if self._start_date else None
        state = TableState(
            server=self._server.digests,
            shape=self._shape,
            row_format=self._row_format,
            start_date=start_date,
            checksums=checksums,
        )
        return Resumption(since or self.first_condition, bool(since), None if end is None else stored(end), state)

    def _with_late_rows(
        self, session: Session, since: str | None, bookmarks: list[KeyValue | None]
    ) -> tuple[str | None, str]:
        """Return `since` widened to the late rows, and the next run's checksums. `bookmarks` are the last and next."""
        plan, key, wanted = self._plan, self._key, self.first_condition
        bounds = [None if one is None else key.literal(one) for one in bookmarks]
        behind_last, behind_next = take_checksums(session, plan, self._column, key, bounds, wanted)
        if since and self._saved.shape:  # with no shape the user wrote the bookmark, and wants no older row
            late = late_rows(plan, self._column, key, Checksums.decode(self._saved.checksums), behind_last)
            if late is None:
                since = None
                plan.stream.inform(resuming.READS_ALL)
            elif late:
                since += f" OR ({late} AND ({wanted or '1 = 1'}))"
                plan.stream.inform("rows may have come in behind its bookmark, so some older rows are read again.")
        return since, behind_next.encode()

    def _from(self, value: KeyValue) -> str:
        """Rows that tie with the bookmark are read again, and so are all whose key is NULL."""
        return f"{self._key.sql} >= {self._key.literal(value)} OR {self._key.sql} IS NULL"

    def _looking_back(self, start: KeyValue) -> KeyValue:
        lookback = self._plan.stream.options.lookback or 0
        if not isinstance(start, date):
            return start - lookback
        back = timedelta(seconds=lookback) if isinstance(start, datetime) else timedelta(days=-(-lookback // 86_400))
        oldest = self._value(self._start_date or datetime(1000, 1, 2, tzinfo=UTC))  # which every database can hold
        assert isinstance(oldest, date)
        return start - min(back, max(start - oldest, timedelta()))

    def _highest(self, session: Session) -> KeyValue | None:
        """A row that is dated in the future must not move the bookmark, nor must NaN or an infinity."""
        key, ceiling = self._key, None if self._key.family == "integer" else "1e38"
        if self._is_time:
            ceiling = key.literal(self._now(session))
        below = ceiling and f"{key.sql} <= {ceiling}"
        highest = session.value(self._plan.select(f"MAX({key.sql})", below, self.first_condition))
        try:
            return None if highest is None else self._value(key.parse(highest))
        except (ValueError, ArithmeticError):  # such as MySQL's zero date
            return None

    def _now(self, session: Session) -> KeyValue:
        """Return the earliest of the clocks that may have set the key, and no time in an hour that will repeat."""
        now, hours = datetime.now(UTC), timedelta(hours=2)
        times = [self._value(now)]
        if self._key.family == "timestamp":
            times.append((now + hours).astimezone(self._zone).replace(tzinfo=None) - hours)
        if isinstance(server := session.value(self._plan.dialect.select("CURRENT_TIMESTAMP")), datetime):
            times.append(self._value(server))
        return min(times)

    def _value(self, given: object) -> KeyValue:
        """Return a bookmark, a time or the driver's value in the form in which the key is compared."""
        if not self._is_time:
            if not (number := Decimal(str(given))).is_finite() or number.adjusted() > 100:
                raise ValueError(given)
            return int(number) if number == int(number) else number
        time = given if isinstance(given, datetime) else datetime.fromisoformat(str(given))
        if self._key.family == "date":
            return time.date()
        if self._key.family == "timestamptz":
            return assume_utc(time).astimezone(UTC)
        return time.astimezone(self._zone).replace(tzinfo=None) if time.tzinfo else time


def measure(session: Session, server: BaseServer, plan: Plan) -> Watermark:
    column = resuming.replication_column(plan.stream, plan.relation, plan)
    key = plan.dialect.replication_key(session, plan.relation, column)
    if key.family not in (*_TIMES, *_NUMBERS):
        raise resuming.unordered_key_error(column)
    keys.check_maps(plan)
    return Watermark(plan, column, key, server)
