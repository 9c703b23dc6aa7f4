"""Discovery for streams with no declared schema: the fields of their first rows."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from lakehouse_kit.config.settings import JsonSchema
from lakehouse_kit.errors import ConnectorError
from lakehouse_kit.protocol.blocks import Block
from lakehouse_kit.protocol.schema_inference import nested_schema

if TYPE_CHECKING:
    from lakehouse_kit.previous.stream import LakehouseStream

SAMPLE_ROWS = 1000
_FAILED = "Discovery failed: "
_CACHED = " (Seen in an earlier discovery: refresh the catalog once it is mended.)"
_FRESH_SECONDS = 60


class Sample:
    def __init__(self) -> None:
        self.first: Block = []

    def send(self, block: Block) -> None:
        self.first = self.first if len(self.first) else block

    def schema(self, keys: Sequence[str]) -> JsonSchema:
        if isinstance(self.first, list):
            return nested_schema(self.first, keys)
        from lakehouse_kit.protocol import arrow_json

        return arrow_json.json_schema(self.first.schema)


def sample(leader: "LakehouseStream", group: Sequence["LakehouseStream"]) -> None:
    """Read the leader's first rows, so that the catalog can list the fields of its whole group."""
    if not any(stream.infers_schema for stream in group):
        return
    samples = {stream: Sample() for stream in (leader, *group)}
    for stream, outlet in samples.items():
        stream.outlet, stream.limit = outlet, SAMPLE_ROWS
    try:
        leader.send(next(filter(len, leader.get_blocks()), []))
    finally:
        for stream in samples:
            stream.outlet = stream.limit = None
    for stream, outlet in samples.items():
        stream.sampled = outlet.schema(stream.primary_keys)


def mark_failed(stream: "LakehouseStream", reason: str) -> None:
    """Put a failed discovery into the catalog, for the run to report."""
    stream.sampled = stream.schema | {"description": _FAILED + reason}


def has_failed(stream: "LakehouseStream") -> str:
    """Why the discovery that made the input catalog failed, if it did."""
    catalog = stream.tap.input_catalog
    entry = catalog.get(stream.name) if catalog else None
    description = (entry.schema.description if entry else None) or ""
    return description.removeprefix(_FAILED) if description.startswith(_FAILED) else ""


def refuse_failed(stream: "LakehouseStream") -> None:
    # Such a catalog lists no fields, so running on would send the ones that the user deselects.
    if reason := has_failed(stream):
        raise ConnectorError(reason + (_CACHED if stream.tap.catalog_age > _FRESH_SECONDS else ""))
