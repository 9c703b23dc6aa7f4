"""Writes Singer messages to standard output, with one write for a whole block of records."""

import sys
from typing import Any

import msgspec

from lakehouse_kit.errors import ConnectorError

Record = dict[str, Any]

json_encoder = msgspec.json.Encoder(decimal_format="number")


class TargetGoneError(ConnectorError):
    """Nobody reads standard output any more."""


def json_text(value: object) -> str:
    return json_encoder.encode(value).decode()


def message_line(kind: str, **fields: object) -> bytes:
    return json_encoder.encode_lines([{"type": kind, **fields}])


def write_message(kind: str, **fields: object) -> None:
    write_lines(message_line(kind, **fields))


def write_lines(lines: bytes | memoryview) -> None:
    """Write whole, already rendered lines."""
    output, rest = sys.stdout.buffer, memoryview(lines)
    try:
        while rest:  # under PYTHONUNBUFFERED a signal cuts a write short
            rest = rest[output.write(rest) :]
        output.flush()
    except BrokenPipeError:
        raise TargetGoneError("The target stopped reading. Its own log says why.") from None
