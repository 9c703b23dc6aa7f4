"""The tap's own types for a hub and its events, so that only the client module knows the Azure library's."""

import base64
import math
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from typing import Any, NamedTuple

from lakehouse_kit import json_text

MAX_NESTING = 100


class Event(NamedTuple):
    sequence: int
    enqueued: datetime
    body: bytes
    key: str | None
    properties: dict[str, Any]
    system_properties: dict[str, Any]
    value: Any = None  # an AMQP value or sequence body with its types, which `body` holds as JSON
    error: str | None = None  # why the AMQP message cannot be read. `body` is then the whole message


class EventBatch(NamedTuple):
    """A partition's next events. There are none when only time has passed."""

    partition: str
    events: list[Event]


class PartitionRange(NamedTuple):
    """The sequence numbers that a partition holds. In an empty one, `first` is `last + 1`."""

    first: int
    last: int
    last_enqueued: datetime


class HubProperties(NamedTuple):
    """The hub's properties at one time."""

    created_at: str
    partition_ids: list[str]
    ranges: dict[str, PartitionRange]  # of the partitions that this run reads

    @property
    def ends(self) -> dict[str, int]:
        return {partition: held.last for partition, held in self.ranges.items()}


def json_safe(value: Any) -> Any:
    """`value` with nothing in it that JSON would lose."""
    if isinstance(value, dict):
        return {field_name(key): json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if (isinstance(value, float) and not math.isfinite(value)) or (
        isinstance(value, Decimal) and not value.is_finite()
    ):
        return str(Decimal(value))  # NaN, Infinity or -Infinity
    return value


def field_name(key: Any) -> str:
    """A map's key as text."""
    if isinstance(key, bytes):
        with suppress(UnicodeDecodeError):
            return key.decode()
    return key if isinstance(key, str) else json_text(json_safe(key)).strip('"')
