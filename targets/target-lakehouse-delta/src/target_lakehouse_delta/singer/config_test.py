"""Recognises the input of `meltano config test`, which is a check of the settings and not a load."""

from collections.abc import Iterator
from itertools import chain

import msgspec

from target_lakehouse_delta.singer.messages import Message

_STREAM = "meltano_test_stream"
_TYPES = ["SCHEMA", "RECORD", "STATE", "ACTIVATE_VERSION"]  # the last one is optional
_MAX_BYTES = 4096


def unless_config_test(chunks: Iterator[bytes]) -> Iterator[bytes] | None:
    """Return the same chunks, or None if they are Meltano's test and nothing else.

    A real stream of the same name has other records, so it is loaded.
    """
    held = b""
    for chunk in chunks:
        held += chunk
        if _test_messages(held) is None:
            return chain([held], chunks)
    return None if (_test_messages(held) or 0) >= len(_TYPES) - 1 else iter([held])


def _test_messages(data: bytes) -> int | None:
    """Return how many messages `data` has, or None if Meltano's test does not start with them."""
    if len(data) > _MAX_BYTES:
        return None
    try:
        messages = msgspec.json.Decoder(Message).decode_lines(data)
    except (ValueError, RecursionError):
        return None
    is_test = [message.type for message in messages] == _TYPES[: len(messages)] and all(
        message.stream == _STREAM and (message.type != "RECORD" or b'"Meltano Test Record"' in bytes(message.record))
        for message in messages
        if message.type != "STATE"
    )
    return len(messages) if is_test else None
