"""Skips most STATE messages of a tap that sends one after every record.

A STATE is the tap's whole state, so a later one that has already arrived stands in for it.
"""

import re
from collections.abc import Callable
from itertools import compress, repeat
from operator import not_
from typing import NamedTuple

import msgspec
from msgspec import Raw

from lakehouse_kit.protocol.receipts import RECEIPT_KEY

_MIN_STATES = 64
_PROBE_BYTES, _MIN_PROBED_STATES = 32 << 10, 4
_STATE_START = re.compile(rb'\n(\{"type": ?"STATE")')


class _Message(msgspec.Struct, gc=False):
    type: str
    value: Raw = Raw()


_MESSAGES = msgspec.json.Decoder(_Message)


class Thinned(NamedTuple):
    """A chunk without the STATE messages between its first and its last one."""

    head: bytes  # up to and with the first STATE
    body: bytes
    tail: bytes  # from the last STATE on
    is_kept: list[bool]  # for each line between the head and the tail


def thin_states(chunk: bytes, may_skip: Callable[[bytes], bool] = bool) -> Thinned | None:
    """Return None if the chunk has few STATEs, or any that count: those with a receipt, or that `may_skip` refuses.

    `may_skip` gets the lines of all the STATEs.
    """
    starts = _STATE_START.findall(chunk, 0, _PROBE_BYTES)
    if len(starts) < _MIN_PROBED_STATES or not chunk.endswith(b"\n"):
        return None
    lines = chunk.split(b"\n")
    is_state = list(map(bytes.startswith, lines, repeat(starts[0])))
    states, count = b"\n".join(compress(lines, is_state)), is_state.count(True)
    if count < _MIN_STATES or f'"{RECEIPT_KEY}'.encode() in states or not may_skip(states):
        return None
    try:
        messages = _MESSAGES.decode_lines(states)
    except (ValueError, RecursionError):  # a broken line may hold a record, so its reader must see it
        return None
    if len(messages) != count or not all(message.type == "STATE" and message.value for message in messages):
        return None
    start, end = is_state.index(True) + 1, len(lines) - 1 - is_state[::-1].index(True)
    is_kept = list(map(not_, is_state[start:end]))
    body = b"\n".join([*compress(lines[start:end], is_kept), b""])
    return Thinned(b"\n".join([*lines[:start], b""]), body, b"\n".join(lines[end:]), is_kept)
