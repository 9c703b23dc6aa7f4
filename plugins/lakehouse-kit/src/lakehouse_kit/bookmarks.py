"""Compares the values of a replication key as what they are: "10" is after "9", and a timestamp's offset counts."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from typing import Any

from lakehouse_kit.errors import ConnectorError
from lakehouse_kit.timestamps import assume_utc

Stored = int | str

_NUMBER = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d{1,4})?", re.ASCII)


class UnsortedError(ConnectorError):
    """A stream that claims to be sorted by its replication key is not."""


def ordered(value: object) -> Decimal | datetime | str:
    """The value to compare in place of `value`. A timestamp with no offset counts as UTC."""
    text = str(stored(value))
    if _NUMBER.fullmatch(text):
        return Decimal(text)
    with suppress(ValueError):
        return assume_utc(datetime.fromisoformat(text))
    return text


def stored(value: object) -> Stored:
    """The form kept in STATE. Fractions are text, because a float there crashes SDK targets."""
    if isinstance(value, date):
        return value.isoformat()
    return value if type(value) is int else str(value)


class HighWatermark:
    """The highest value of a replication key so far.

    It passes over timestamps after `not_after`, or one row dated in the future would hide every change until then.
    """

    def __init__(
        self,
        not_after: datetime,
        start: Stored | None = None,
        *,
        order: Callable[[Stored], Any] = ordered,
        is_sorted: bool = False,
        mixed_remedy: str = "Choose another key, or clear the state if the key has changed.",
    ) -> None:
        self.highest = start
        self._not_after, self._order, self._is_sorted, self._mixed_remedy = not_after, order, is_sorted, mixed_remedy
        self._previous: Any = None  # the position of the latest row

    def observe(self, values: Iterable[object]) -> None:
        """Take the key's values in the order of their rows. Nulls do not count."""
        highest_position = None if self.highest is None else self._order(self.highest)
        try:
            for value in (stored(value) for value in values if value is not None):
                position = self._order(value)
                if self._is_sorted and self._previous is not None and position < self._previous:
                    raise UnsortedError(
                        "it sets is_sorted, but a row's replication key is lower than that of the row before it, so a "
                        "checkpoint could skip rows.",
                        "Have the source sort by that key, or unset is_sorted.",
                    )
                self._previous = position
                is_future = isinstance(position, datetime) and position > self._not_after
                if not is_future and (highest_position is None or position > highest_position):
                    self.highest, highest_position = value, position
        except TypeError:
            raise ConnectorError(
                "the replication key mixes numbers, times or text, which have no common order.", self._mixed_remedy
            ) from None
