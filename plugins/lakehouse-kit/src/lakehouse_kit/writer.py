"""Singer messages to standard output, one write for a whole block of records."""

import sys
from collections.abc import Sequence
from typing import Any

import msgspec

from lakehouse_kit.errors import ConnectorError
from lakehouse_kit.settings import JsonSchema

Record = dict[str, Any]

json_encoder = msgspec.json.Encoder(decimal_format="number")


class TargetGoneError(ConnectorError):
    """Nobody reads standard output any more."""


def write_state(state: dict[str, Any]) -> None:
    write_lines(json_encoder.encode_lines([{"type": "STATE", "value": state}]))


def write_schema(stream: str, schema: JsonSchema, keys: Sequence[str]) -> None:
    message = {"type": "SCHEMA", "stream": stream, "schema": schema, "key_properties": keys}
    write_lines(json_encoder.encode_lines([message]))


def write_records(stream: str, records: Sequence[Record]) -> None:
    messages = [{"type": "RECORD", "stream": stream, "record": record} for record in records]
    write_lines(json_encoder.encode_lines(messages))


def write_lines(lines: bytes) -> None:
    """Write whole, already rendered lines."""
    output, rest = sys.stdout.buffer, memoryview(lines)
    try:
        while rest:  # under PYTHONUNBUFFERED a signal cuts a write short
            rest = rest[output.write(rest) :]
        output.flush()
    except BrokenPipeError:
        raise TargetGoneError("The target stopped reading. Its own log says why.") from None
