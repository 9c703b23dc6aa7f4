"""Turns the client's AMQP messages into events."""

from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any

from lakehouse_kit import EPOCH, json_encoder
from tap_eventhub.events import MAX_NESTING, Event
from tap_eventhub.hub.amqp_types import from_amqp

#: The keys under which `client` adds to a message's annotations: its bytes, and why they could not be decoded.
ENCODED, DECODE_ERROR = object(), object()
_EMPTY: dict[str, Any] = {}  # shared by all events that have no properties


def to_event(message: Any) -> Event:
    """A message that cannot be read becomes an undecodable event, or it would stop its partition for good."""
    system, own = message.message_annotations, message.application_properties
    sequence, enqueued = system.pop(b"x-opt-sequence-number"), _enqueued_time(system.pop(b"x-opt-enqueued-time"))
    key, encoded = system.pop(b"x-opt-partition-key", None), system.pop(ENCODED)
    system.pop(b"x-opt-offset", None)
    try:
        if system and DECODE_ERROR in system:
            raise system[DECODE_ERROR]
        if message.properties:
            system |= {name: value for name, value in message.properties._asdict().items() if value is not None}
        body, value = _value_body(message) if message.data is None else (b"".join(message.data), None)
        key = None if key is None else str(from_amqp(key))
        own = from_amqp(own) if own else _EMPTY
        return Event(sequence, enqueued, body, key, own, from_amqp(system) if system else _EMPTY, value)
    except RecursionError:
        reason = f"its AMQP message nests deeper than {MAX_NESTING} levels, which is the limit."
    except Exception as error:
        reason = f"its AMQP message cannot be read ({type(error).__name__})."
    return Event(sequence, enqueued, bytes(encoded), None, _EMPTY, _EMPTY, error=reason)


@lru_cache(64)  # the events of a batch share their time
def _enqueued_time(milliseconds: int) -> datetime:
    return EPOCH + timedelta(milliseconds=milliseconds)


def _value_body(message: Any) -> tuple[bytes, Any]:
    """An AMQP value or sequence, which some senders use in place of bytes: as JSON, and with its types."""
    body = message.value if message.sequence is None else [item for section in message.sequence for item in section]
    if body is None or isinstance(body, bytes):
        return body or b"", None
    value = from_amqp(body, floats_as_decimal=True)
    return json_encoder.encode(value), value
