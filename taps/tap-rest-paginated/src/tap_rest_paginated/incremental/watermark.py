"""Where an incremental read starts, and how far its bookmark may move."""

from contextlib import suppress
from datetime import datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from math import ceil
from typing import Any

from lakehouse_kit import ConnectorError, Record, Stored, excerpt, ordered
from tap_rest_paginated.http.calls import Call
from tap_rest_paginated.incremental import timestamps
from tap_rest_paginated.response.paths import field_getter
from tap_rest_paginated.stream_settings import StreamSettings

DEFAULT_LOOKBACK = 300
#: How far a source's clock may be from ours, time zones included.
SKEW = timedelta(hours=26)
EARLIEST_ZONE = timedelta(hours=14)
LATEST_ZONE = timedelta(hours=12)
CLOCK_ERROR = timedelta(minutes=1)

Position = Any  # a datetime, a Decimal or text: the same kind throughout a stream


class Watermark:
    def __init__(self, settings: StreamSettings, bookmark: Stored | None, started: datetime) -> None:
        self.key = settings.replication_key or ""
        self.value_of = field_getter(self.key)
        self.bookmark = bookmark
        self.started = started
        #: The API has shown records whose key is null, and its filter has not returned one.
        self.hides_nulls = False
        #: The highest value that was read, as the API wrote it.
        self.highest: Any = None
        self._settings = settings
        self._format = settings.replication_format or ("iso" if settings.window_days else None)
        self._is_id = settings.primary_keys == [self.key] and not self._format
        self._like = bookmark if bookmark is not None else settings.start_value
        self._position = lru_cache(10_000)(self._read)  # each value of a page is needed twice

    def position(self, value: object) -> Position:
        return self._position(stored(value))

    def version_of(self, record: Record) -> Any:
        """The record's position, in the form that takes least memory. None if it has none."""
        value = self.value_of(record)
        if value is None or value == "":
            return None
        position = self.position(value)
        return position.timestamp() if isinstance(position, datetime) else value if type(value) is int else position

    def _read(self, value: Stored) -> Position:
        if not self._is_id and (moment := timestamps.read(value, self._format)):
            return moment
        position = ordered(value)
        if self._is_id or (isinstance(position, Decimal) and not self._format):
            return position
        raise ConnectorError(
            f"{excerpt(str(value), 60)!r} is no number or ISO 8601 time, so {self.key} has no order.",
            "Set replication_format to its pattern, such as %d/%m/%Y %H:%M, or check start_value.",
        )

    def is_before(self, value: object, other: object) -> bool:
        try:
            return bool(self.position(value) < self.position(other))
        except TypeError:
            raise self._mixed() from None

    def _mixed(self) -> ConnectorError:
        return ConnectorError(
            f"{self.key} mixes times with other values, which have no common order.",
            "Set replication_format, or clear the state if the key has changed.",
        )

    @property
    def is_counter(self) -> bool:
        """Whether updates raise the key, but no clock tells which of its values are older than the run."""
        return not self._is_id and self.highest is not None and isinstance(self.position(self.highest), Decimal)

    def start(self) -> Position | None:
        """A little before the bookmark: the filter may leave out ties, and rows may commit late."""
        first: Position = None if self._settings.start_value is None else self.position(self._settings.start_value)
        if self.bookmark is None:
            return first
        start = mark = self.position(self.bookmark)
        seconds = DEFAULT_LOOKBACK if self._settings.lookback_seconds is None else self._settings.lookback_seconds
        if isinstance(mark, datetime):
            with suppress(OverflowError):
                start = mark - max(timedelta(seconds=seconds), self.unit if seconds else timedelta())
        elif seconds and not self._is_id and mark != first:
            start = Decimal(ceil(mark) - 1)
            if mark >= 0 > start:  # an API may refuse a negative number
                return first
        return first if type(first) is type(mark) and start < first < mark else start

    def horizons(self, start: datetime) -> list[datetime]:
        """Where the last window ends, and then nearer ends for an API that refuses what is in its future.

        An API may read a filter that names no zone on a clock that is ahead, or behind.
        """
        now, offset = self.started.astimezone(start.tzinfo), start.utcoffset() or timedelta()
        ends = [now + self.unit, now, now - CLOCK_ERROR]
        if not timestamps.names_zone(self._format or "iso", self._write(now)):
            ends = [now + self.unit + EARLIEST_ZONE - offset, *ends, now - CLOCK_ERROR - LATEST_ZONE - offset]
        return ends

    @property
    def unit(self) -> timedelta:
        return timestamps.unit(self._format or "iso")

    def filtered(self, call: Call, start: Position | None, end: datetime | None = None) -> Call:
        settings = self._settings
        if start is None or not settings.replication_param:
            return call
        first, last = self._write(start), end and self._write(end)
        if template := settings.replication_template:
            first = template.replace("{start}", str(first)).replace("{end}", str(last))
        values: dict[str, Any] = {settings.replication_param: first}
        if settings.replication_end_param:
            values[settings.replication_end_param] = last
        return call.with_values(settings.replication_location, values)

    def _write(self, position: Position) -> Any:
        if isinstance(position, datetime):
            return timestamps.write(position, self._format, self._like)
        for known in (self._like, self._settings.start_value):
            if known is not None and self.position(known) == position:
                return known
        like = str(self._like)  # a counter may be text, padded with zeros
        return int(position) if type(self._like) is int else str(position).zfill(len(like) * like.startswith("0"))

    def note(self, records: list[Record]) -> list[Any]:
        """Follow the highest value, and return the records' values but for the nulls."""
        values = [value for value in map(self.value_of, records) if value is not None and value != ""]
        positions = {self.position(value): value for value in map(stored, values)}
        if self.highest is not None:
            positions[self.position(self.highest)] = self.highest
        # A row dated in the future says nothing about the source's clock.
        latest = self.started + SKEW
        try:
            top = max((one for one in positions if not isinstance(one, datetime) or one <= latest), default=None)
        except TypeError:
            raise self._mixed() from None
        self.highest = None if top is None else positions[top]
        return values

    def advance(self, value: Any, reading_time: timedelta, end: datetime | None = None) -> None:
        """Move the bookmark towards `value`, but not past an update that the read may have missed.

        Such an update was made during the read. So by the source's own clock it is at most `reading_time` older
        than the newest row, wherever that clock stands.
        """
        if value is None:
            return
        if isinstance(moment := self.position(value), datetime):
            safe = moment - reading_time if moment > self.started - SKEW else moment
            if (safe := min(safe, self.started, end or safe)) < moment:
                # It keeps the key's offset: an API reads a filter that has none in that time zone.
                safe, format = safe.astimezone(moment.tzinfo), timestamps.format_of(value, self._format)
                is_zoned = format == "iso" and moment.utcoffset()
                value = safe.isoformat(timespec="seconds") if is_zoned else timestamps.write(safe, format, value)
        if self.bookmark is None or self.is_before(self.bookmark, value):
            self.bookmark = value


def stored(value: object) -> Stored:
    return value if type(value) is int else str(value)
