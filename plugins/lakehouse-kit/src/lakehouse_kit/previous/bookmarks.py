"""Bookmarks compared as what they are: "10" is after "9", and offsets in timestamps count."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, date, datetime
from decimal import Decimal

from lakehouse_kit.errors import ConnectorError

Stored = int | str

_NUMBER = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d{1,4})?", re.ASCII)


def ordered(value: object) -> Decimal | datetime | str:
    """The value to compare in place of `value`. A timestamp with no offset counts as UTC."""
    text = str(stored(value))
    if _NUMBER.fullmatch(text):
        return Decimal(text)
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return text


def stored(value: object) -> Stored:
    """The form kept in STATE. Fractions are text, because a float there crashes SDK targets."""
    if isinstance(value, date):
        return value.isoformat()
    return value if type(value) is int else str(value)


def advance(bookmark: Stored | None, values: Iterable[object], started: datetime) -> Stored | None:
    """The greatest of `bookmark` and `values`, but no timestamp after `started`, the start of the run.

    Without that cap, one row dated in the future would hide every change until then.
    """
    try:
        latest = max((value for value in values if value is not None), key=ordered, default=None)
        if latest is None:
            return bookmark
        if isinstance(moment := ordered(latest), datetime) and moment > started:
            latest = started
        return stored(latest if bookmark is None else max(bookmark, latest, key=ordered))
    except TypeError:
        raise ConnectorError(
            "the replication key mixes numbers, timestamps or text, which have no common order.",
            "Choose another key, or clear the state if the key has changed.",
        ) from None
