"""Parses a replication key's values as timestamps, and formats timestamps as the API wants them."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from lakehouse_kit import EPOCH, Stored, assume_utc, ordered


def read(value: object, format: str | None) -> datetime | None:
    """Return the time that `value` stands for, if any. One with no offset counts as UTC."""
    if format and "%" in format:
        with suppress(ValueError):
            return assume_utc(datetime.strptime(str(value), format))  # noqa: DTZ007
    position = ordered(value)
    if isinstance(position, Decimal) and (format or 10**9 <= position < 5 * 10**9 or 10**12 <= position < 5 * 10**12):
        with suppress(OverflowError):
            return EPOCH + timedelta(milliseconds=int(position * (1 if _is_milliseconds(position, format) else 1000)))
    return position if isinstance(position, datetime) else None


def write(time: datetime, format: str | None, example: object) -> Stored:
    """Format `time`, rounded down. With no `format`, it is written the way that `example` is."""
    format = format or format_of(example, None)
    if format.startswith("epoch"):
        return max(0, (time - EPOCH) // unit(format))
    if format == "date":
        return time.date().isoformat()
    if format != "iso":
        return (time.astimezone(UTC) if re.search("(?<!%)Z$", format) else time).strftime(format)
    text = time.astimezone(UTC).replace(tzinfo=None).isoformat(timespec="seconds")
    with suppress(ValueError):
        if format_of(example, None) == "iso" and not datetime.fromisoformat(str(example)).tzinfo:
            return text.replace("T", str(example)[10:11] or "T")
    return f"{text}Z"


def names_zone(format: str, written: Stored) -> bool:
    return format.startswith("epoch") or "%z" in format or str(written).endswith("Z")


def format_of(value: object, format: str | None) -> str:
    """Return the format that `value` is written in. `format` is the one that the user has set."""
    if format and "%" in format:
        with suppress(ValueError):
            datetime.strptime(str(value), format)  # noqa: DTZ007
            return format
    if isinstance(number := ordered(value), Decimal):
        return "epoch_milliseconds" if _is_milliseconds(number, format) else "epoch_seconds"
    return "date" if len(str(value)) == len("2026-01-31") else "iso"


def unit(format: str) -> timedelta:
    """Return the smallest step that shows in `format`."""
    if format == "epoch_milliseconds":
        return timedelta(milliseconds=1)
    if format in ("iso", "epoch_seconds") or "%S" in format or "%T" in format:
        return timedelta(seconds=1)
    return timedelta(minutes=1) if "%M" in format else timedelta(hours=1) if "%H" in format else timedelta(days=1)


def _is_milliseconds(number: Decimal, format: str | None) -> bool:
    # A field and its filter may use different units, so the size decides wherever it can.
    return number >= 10**11 or (format == "epoch_milliseconds" and number < 10**9)
