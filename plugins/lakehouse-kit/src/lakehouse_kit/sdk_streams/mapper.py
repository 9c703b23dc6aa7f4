"""Stands in for the SDK's stream maps, which the kit applies itself."""

import copy
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from singer_sdk import Stream
from singer_sdk.mapper import PluginMapper, SameRecordTransform, StreamMap

from lakehouse_kit.protocol.messages import Record
from lakehouse_kit.stream import LakehouseStream


def filters_only(streams: Mapping[str, Stream], config: Mapping[str, Any], logger: logging.Logger) -> PluginMapper:
    """A mapper that changes no record. A parent's filter still makes the SDK skip that row's children."""
    mapper = PluginMapper(copy.deepcopy(dict(config)), logger)
    for name, stream in streams.items():
        if not isinstance(stream, LakehouseStream):
            if stream.child_streams:
                mapper.register_raw_stream_schema(name, copy.deepcopy(stream.effective_schema), stream.primary_keys)
            mapper.stream_maps[name] = [_FilterOnly(stream, mapper.stream_maps.get(name, ()))]
    return mapper


class _FilterOnly(SameRecordTransform):
    def __init__(self, stream: Stream, maps: Sequence[StreamMap]) -> None:
        super().__init__(stream.name, stream.effective_schema, stream.primary_keys, flattening_options=None)
        self._maps = maps

    def get_filter_result(self, record: Record) -> bool:
        return not self._maps or self._maps[0].get_filter_result(record)
