"""Writes Singer messages to standard output, with one write for a whole block of records."""

import sys
from collections.abc import Sequence
from typing import Any

import msgspec

from lakehouse_kit.config.settings import JsonSchema
from lakehouse_kit.errors import ConnectorError

Record = dict[str, Any]

json_encoder = msgspec.json.Encoder(decimal_format="number")


class TargetGoneError(ConnectorError):
    """Nobody reads standard output any more."""


def write_state(state: dict[str, Any]) -> None:
    write_lines(json_encoder.encode_lines([{"type": "STATE", "value": state}]))


def write_schema(stream: str, schema: JsonSchema, keys: Sequence[str]) -> None:
    message = {"type": "SCHEMA", "stream": stream, "schema": schema, "key_properties": keys}
    write_lines(json_encoder.encode_lines([message]))


def write_batch(stream: str, encoding: dict[str, str], url: str) -> None:
    message = {"type": "BATCH", "stream": stream, "encoding": encoding, "manifest": [url]}
    write_lines(json_encoder.encode_lines([message]))


def record_start(stream: str) -> str:
    """A RECORD line up to its record."""
    return f'{{"type":"RECORD","stream":{json_encoder.encode(stream).decode()},"record":'


def write_lines(lines: bytes | memoryview) -> None:
    """Write whole, already rendered lines."""
    output, rest = sys.stdout.buffer, memoryview(lines)
    try:
        while rest:  # under PYTHONUNBUFFERED a signal cuts a write short
            rest = rest[output.write(rest) :]
        output.flush()
    except BrokenPipeError:
        raise TargetGoneError("The target stopped reading. Its own log says why.") from None
