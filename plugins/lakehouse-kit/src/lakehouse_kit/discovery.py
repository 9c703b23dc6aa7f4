"""Infers schemas from the first rows of streams, and carries a failed discovery through the catalog to the run."""

import json
from collections.abc import Sequence
from contextlib import closing

from singer_sdk.singerlib import Catalog

from lakehouse_kit.config.settings import JsonSchema
from lakehouse_kit.errors import ConnectorError, RelayedError, error_fields, error_from_fields
from lakehouse_kit.protocol.blocks import Block
from lakehouse_kit.protocol.schema_inference import nested_schema
from lakehouse_kit.stream import LakehouseStream
from lakehouse_kit.stream_messages import Failure, Rows, Schema
from lakehouse_kit.sync import messages_of

SAMPLE_ROWS = 1000
_FAILED = "Discovery failed: "
_CACHED = " (Seen in an earlier discovery: refresh the catalog once it is fixed.)"
_FRESH_SECONDS = 60


def sample(root: LakehouseStream, group: Sequence[LakehouseStream]) -> dict[str, JsonSchema]:
    """Read up to the root's first rows, and return a schema for each stream of its group that declares none."""
    undeclared = [stream for stream in group if stream.infers_schema]
    if not undeclared:
        return {}
    first_blocks: dict[str, Block] = {}
    declared: dict[str, JsonSchema] = {}
    with closing(messages_of(root)) as messages:
        for message in messages:
            match message:
                case Failure(error):
                    raise error
                case Schema(stream, schema, keys):
                    declared[stream.name] = schema
                    stream.primary_keys = stream.primary_keys if keys is None else keys
                case Rows(stream, block) if len(block):
                    first_blocks.setdefault(stream.name, block)
                    if stream is root:
                        break
    return {one.name: _schema_of(first_blocks.get(one.name, []), one.primary_keys) for one in undeclared} | declared


def _schema_of(block: Block, keys: Sequence[str]) -> JsonSchema:
    if isinstance(block, list):
        return nested_schema(block, keys)
    from lakehouse_kit.protocol import arrow_json

    return arrow_json.json_schema(block.schema)


def failed_schema(stream: LakehouseStream, error: ConnectorError) -> JsonSchema:
    """The schema with which a catalog tells the run that the stream's discovery failed."""
    return stream.schema | {"description": _FAILED + json.dumps(error_fields(error))}


def errors_in(catalog: Catalog | None, age_seconds: float) -> dict[str, ConnectorError]:
    """Why the discovery that made the catalog failed, by stream."""
    errors = {}
    for name, entry in (catalog or {}).items():
        if (description := entry.schema.description or "").startswith(_FAILED):
            text = description.removeprefix(_FAILED)
            # A catalog that release 3b73a1c left in Meltano's cache has the error as plain text.
            errors[name] = error = error_from_fields(json.loads(text)) if text.startswith("{") else RelayedError(text)
            if age_seconds > _FRESH_SECONDS:
                error.remedy += _CACHED
    return errors
