"""Avro object container files, which carry their schema."""

import functools
import io
import json
from collections.abc import Iterator
from typing import Any

import fastavro

from lakehouse_kit import Record
from tap_eventhub.bodies.formats import BodyFormat, Decompressor, UndecodableError

_MAGIC = b"Obj\x01"
_SYNC_BYTES = 16
_INNER = ("type", "fields", "items", "values")
_METADATA: Any = fastavro.parse_schema({"type": "map", "values": "bytes"})
_read: Any = fastavro.schemaless_reader


class Avro(BodyFormat):
    """fastavro's own reader would unpack a block of any size, and parse the schema again for each event."""

    def decode(self, body: bytes) -> Iterator[Record]:
        if not body.startswith(_MAGIC):
            raise UndecodableError("it is not an Avro container, which starts with its schema.")
        file, decompressor = io.BytesIO(body[len(_MAGIC) :]), Decompressor(self.settings.max_body_mb)
        metadata, sync = _read(file, _METADATA), file.read(_SYNC_BYTES)
        schema, codec = _parsed(metadata["avro.schema"]), metadata.get("avro.codec", b"null")
        if codec not in (b"null", b"deflate"):
            raise UndecodableError("its Avro codec is neither null nor deflate.")
        while len(_MAGIC) + file.tell() < len(body):
            count, data = _read(file, "long"), _read(file, "bytes")
            if file.read(_SYNC_BYTES) != sync:
                raise UndecodableError("an Avro block is cut short or damaged.")
            block = io.BytesIO(data if codec == b"null" else decompressor.inflate(data))
            for _ in range(count):
                yield _read(block, schema)


@functools.lru_cache(16)
def _parsed(schema: bytes) -> Any:
    named: dict[str, Any] = {}
    parsed = fastavro.parse_schema(json.loads(schema), named)
    _refuse_empty_items(parsed, named)
    return parsed


def _refuse_empty_items(schema: Any, named: dict[str, Any]) -> None:
    """A few bytes can claim billions of array items that take no bytes themselves."""
    if isinstance(schema, dict) and schema.get("type") == "array" and _takes_no_bytes(schema["items"], named):
        raise UndecodableError("its Avro schema has an array of items that hold nothing.")
    for inner in schema if isinstance(schema, list) else map(schema.get, _INNER) if isinstance(schema, dict) else ():
        _refuse_empty_items(inner, named)


def _takes_no_bytes(schema: Any, named: dict[str, Any]) -> bool:
    schema = named.get(schema, schema) if isinstance(schema, str) else schema
    if not isinstance(schema, dict):
        return bool(schema == "null")
    if "fields" in schema:
        return all(_takes_no_bytes(field["type"], named) for field in schema["fields"])
    return bool(schema["type"] == "null" or schema.get("size") == 0)
