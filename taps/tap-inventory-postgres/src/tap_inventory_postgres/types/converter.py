"""Turns blocks of text columns into typed Arrow batches."""

from collections.abc import Sequence

import pyarrow as pa

from lakehouse_kit import JsonSchema
from tap_inventory_postgres.types.columns import Column
from tap_inventory_postgres.types.timestamps import TIMESTAMP, as_text


class Converter:
    """Converts one stream's blocks. A column that has once been widened to text stays text."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._types = {column.name: column.type for column in columns}
        self._widened = set[str]()

    @property
    def schema(self) -> JsonSchema:
        widened = {name: self._types[name].widened_schema for name in self._widened}
        properties = {name: dict(widened.get(name) or one.schema) for name, one in self._types.items()}
        return {"type": "object", "properties": properties}

    def csv_types(self) -> list[pa.DataType]:
        return [(name not in self._widened and one.csv_type) or pa.string() for name, one in self._types.items()]

    def convert(self, texts: Sequence[pa.Array]) -> pa.RecordBatch:
        converted = {}
        for (name, column_type), text in zip(self._types.items(), texts, strict=True):
            if text.type != pa.string():  # the CSV reader has parsed it
                array = text.view(TIMESTAMP) if pa.types.is_timestamp(text.type) else text
            elif (array := column_type.parse(text)).type == pa.string():
                self._widened.add(name)
            elif name in self._widened:
                array = as_text(array) if array.type == TIMESTAMP else text
            converted[name] = array
        return pa.record_batch(converted)
