"""The target's own stream maps. A delete passes through them as a delete, whatever they do to other records."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

from lakehouse_kit import DELETED_AT, JsonSchema, Record
from lakehouse_kit.fields.stream_maps import MappedStream, map_keys, map_stream
from lakehouse_kit.protocol.receipts import METADATA_PREFIX
from target_lakehouse_delta.settings import TargetSettings


def mapped_streams(
    settings: TargetSettings, name: str, schema: JsonSchema, keys: Sequence[str], has_deletes: Callable[[], bool]
) -> list[MappedStream]:
    """`has_deletes` says whether `_sdc_deleted_at` makes a record a delete now. In a snapshot it is data."""
    streams = map_stream(settings, name, schema, keys)
    table_keys = [settings.of(stream.name).key_properties or stream.keys for stream in streams]
    all_keys = {*keys, *(key for some in table_keys for key in some)}
    key_maps = cache(lambda: map_keys(settings, name, schema, keys, all_keys))

    def transform(at: int, record: Record) -> Record | None:
        if not (record.get(DELETED_AT) and has_deletes()):
            return next(iter(streams[at].apply([record])), None)
        metadata = {field: value for field, value in record.items() if field.startswith(METADATA_PREFIX)}
        if any(value is not None for field, value in record.items() if field not in all_keys and field not in metadata):
            return next(({DELETED_AT: record[DELETED_AT]} | one for one in streams[at].apply([record])), None)
        (mapped,) = key_maps()[at].apply([record])
        kept = {field: value for field, value in metadata.items() if field in streams[at].schema["properties"]}
        return kept | {key: mapped.get(key) for key in table_keys[at]} | {DELETED_AT: record[DELETED_AT]}

    def passing_deletes(at: int, stream: MappedStream) -> MappedStream:
        declared = {field: one for field, one in schema["properties"].items() if field == DELETED_AT and has_deletes()}
        properties = stream.schema["properties"] | declared
        return replace(stream, schema=stream.schema | {"properties": properties}, transform=partial(transform, at))

    return [
        passing_deletes(at, stream) if stream.rule and DELETED_AT not in stream.rule else stream
        for at, stream in enumerate(streams)
    ]
