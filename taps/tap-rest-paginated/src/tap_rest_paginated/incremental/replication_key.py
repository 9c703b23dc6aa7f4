"""Compares the values of a replication key, and turns a bookmark into a request's filter."""

from contextlib import suppress
from datetime import datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from math import ceil
from typing import Any

from lakehouse_kit import ConnectorError, Record, Stored, excerpt, ordered, stored
from lakehouse_kit.jsonpath import field_getter
from tap_rest_paginated.http.calls import Call
from tap_rest_paginated.incremental import timestamps
from tap_rest_paginated.stream_settings import StreamSettings

DEFAULT_LOOKBACK_SECONDS = 300
#: How far a source's clock may be from ours, time zones included.
SKEW = timedelta(hours=26)
EARLIEST_ZONE = timedelta(hours=14)  # ahead of UTC
LATEST_ZONE = timedelta(hours=12)  # behind it
CLOCK_ERROR = timedelta(minutes=1)
MIXED_VALUES_REMEDY = "Set replication_format, or clear the state if the key has changed."

Position = Any  # a value as it is compared: a datetime, a Decimal or text, the same kind throughout a stream


class ReplicationKey:
    """A stream's replication key, which is a timestamp, a counter that updates raise, or the primary key itself."""

    def __init__(self, settings: StreamSettings) -> None:
        self.name = settings.replication_key or ""
        self.value_of = field_getter(self.name)
        self.format = settings.replication_format or ("iso" if settings.window_days else None)
        self.is_primary_key = settings.primary_keys == [self.name] and not self.format
        self.position = lru_cache(10_000)(self._parse)  # each value of a page is needed twice

    def _parse(self, value: Stored) -> Position:
        if not self.is_primary_key and (timestamp := timestamps.read(value, self.format)):
            return timestamp
        position = ordered(value)
        if self.is_primary_key or (isinstance(position, Decimal) and not self.format):
            return position
        raise ConnectorError(
            f"{excerpt(str(value), 60)!r} is no number or ISO 8601 time, so {self.name} has no order.",
            "Set replication_format to its pattern, such as %d/%m/%Y %H:%M, or check start_value.",
        )

    def version_of(self, record: Record) -> Any:
        """Return the record's position in the form that takes least memory, or None if its key is null."""
        value = self.value_of(record)
        if value is None or value == "":
            return None
        position = self.position(stored(value))
        return position.timestamp() if isinstance(position, datetime) else value if type(value) is int else position

    def is_before(self, value: object, other: object) -> bool:
        try:
            return bool(self.position(stored(value)) < self.position(stored(other)))
        except TypeError:
            raise ConnectorError(f"{self.name} mixes times with other values.", MIXED_VALUES_REMEDY) from None

    def is_counter(self, value: Stored | None) -> bool:
        """Whether updates raise the key, but no clock tells which of its values are older than the run."""
        return not self.is_primary_key and value is not None and isinstance(self.position(value), Decimal)

    def safe_bookmark(self, highest: Stored, started: datetime, elapsed: timedelta, end: datetime | None) -> Stored:
        """Return `highest`, or an earlier time if the read may have missed an update before it.

        Such an update was made during the read. So by the source's own clock it is at most `elapsed` older than the
        newest row, wherever that clock stands.
        """
        if not isinstance(newest := self.position(highest), datetime):
            return highest
        safe = min(newest - elapsed if newest > started - SKEW else newest, started, end or newest)
        if safe == newest:
            return highest
        # Keep the key's UTC offset, since an API reads a filter that has none in that time zone.
        safe, format = safe.astimezone(newest.tzinfo), timestamps.format_of(highest, self.format)
        has_offset = format == "iso" and newest.utcoffset()
        return safe.isoformat(timespec="seconds") if has_offset else timestamps.write(safe, format, highest)


class RequestFilter:
    """The `replication_param` of one read: where it starts, and how its values are written."""

    def __init__(
        self, settings: StreamSettings, key: ReplicationKey, bookmark: Stored | None, start_date: datetime | None = None
    ) -> None:
        self._settings, self._key = settings, key
        self._example = settings.start_value if bookmark is None else bookmark  # of how the API writes a value
        self._assumes_iso = bool(start_date) and bookmark is None and not key.format
        #: The smallest step of time that the filter can express.
        self.unit = timestamps.unit(key.format or "iso")
        first = start_date if settings.start_value is None else key.position(settings.start_value)
        self.start: Position | None = first if bookmark is None else self._look_back(key.position(bookmark), first)

    def check_form(self, values: list[Any]) -> None:
        """With no example of a value, `start_date` was sent as ISO 8601. An API that wants a number may misread it."""
        if self._assumes_iso and values and isinstance(ordered(values[0]), Decimal):
            raise ConnectorError(
                f"start_date was sent as an ISO 8601 time, but {self._key.name} is a number.",
                "Set replication_format if it counts seconds or milliseconds since 1970, and otherwise start_value.",
            )

    def _look_back(self, bookmark: Position, first: Position) -> Position | None:
        """Start a little before the bookmark, since the filter may leave out ties, and rows may commit late."""
        start, configured = bookmark, self._settings.lookback_seconds
        seconds = DEFAULT_LOOKBACK_SECONDS if configured is None else configured
        if seconds and isinstance(bookmark, datetime):
            with suppress(OverflowError):
                start = bookmark - max(timedelta(seconds=seconds), self.unit)
        elif seconds and not self._key.is_primary_key and bookmark != first:
            start = Decimal(ceil(bookmark) - 1)
            if bookmark >= 0 > start:  # an API may refuse a negative number
                return first
        return first if type(first) is type(bookmark) and start < first < bookmark else start

    def last_window_ends(self, now: datetime) -> list[datetime]:
        """Return where the last window should end, and then earlier ends for an API that refuses its own future."""
        ends, offset = [now + self.unit, now, now - CLOCK_ERROR], now.utcoffset() or timedelta()
        if timestamps.names_zone(self._key.format or "iso", self._write(now)):
            return ends
        # The API reads a filter that names no time zone on its own clock, which may be ahead or behind.
        return [now + self.unit + EARLIEST_ZONE - offset, *ends, now - CLOCK_ERROR - LATEST_ZONE - offset]

    def apply(self, call: Call, start: Position | None, end: datetime | None = None) -> Call:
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

    def _write(self, position: Position) -> Stored:
        if isinstance(position, datetime):
            return timestamps.write(position, self._key.format, self._example)
        for known in (self._example, self._settings.start_value):
            if known is not None and self._key.position(known) == position:
                return known
        text = str(self._example)  # a counter may be text, padded with zeros
        return int(position) if type(self._example) is int else str(position).zfill(len(text) * text.startswith("0"))
