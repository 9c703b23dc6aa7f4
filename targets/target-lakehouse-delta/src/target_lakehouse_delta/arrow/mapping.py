"""Runs the target's own stream maps on Arrow columns: those of flat RECORD lines, and those of Parquet BATCH files.

An expression has to see what it would see in the record's JSON. If that is in doubt, or a row is invalid, this module
returns None, and the block is mapped as records. So no error comes from here, where the rows are not yet masked.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cache, reduce
from typing import Any, TypedDict

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_kit import ConnectorError, Record
from lakehouse_kit.fields.arrow_expressions import BatchRows, checked
from lakehouse_kit.fields.arrow_maps import map_batch
from lakehouse_kit.fields.compiled_maps import CompiledMap
from lakehouse_kit.fields.expressions import UnsupportedError
from lakehouse_kit.fields.stream_maps import MappedStream
from target_lakehouse_delta.arrow import loose_json, numbers, widening
from target_lakehouse_delta.arrow.arrow_columns import ArrowRows, as_json, normalized, typed_column
from target_lakehouse_delta.arrow.blocks import BlockParser, Parsed, Prepared, Records
from target_lakehouse_delta.arrow.flat import ARROW_TYPES, Columns, FlatReader, checked_column, is_flat
from target_lakehouse_delta.arrow.nested import FlatteningParser
from target_lakehouse_delta.arrow.schemas import Column, Form, columns_of


class ColumnMapper:
    """Maps a block, and gives its columns the types that `parser` would give the mapped records."""

    def __init__(self, mapped: MappedStream, compiled: CompiledMap, parser: BlockParser) -> None:
        self._compiled, self._computed, self._parser = compiled, mapped.computed, parser
        #: Parses and maps the stream's RECORD lines, if they are flat.
        self.flat: FlatReader | None = None
        with suppress(ConnectorError):  # the schema of a field that the map removes need not be valid
            source = [replace(column, rules=None) for column in columns_of(mapped.source_schema)]
            copied = [column for name, column in parser.columns.items() if name not in mapped.computed]
            if source and all(map(is_flat, source + copied)):
                self.flat = _MappingReader(source, compiled.fields_read, self._map_lines)
        self._chunk_parser = BlockParser([], self.flat)
        self._nested: FlatteningParser | None = None
        if compiled.flattener and not (compiled.has_rule or self.flat):
            with suppress(Exception):
                self._nested = FlatteningParser(mapped.source_schema, compiled.flattener, parser)

    def parse(self, rows: Records | Prepared) -> Parsed | None:
        if isinstance(rows, Records) and self._nested:
            return self._nested.parse(rows)
        if isinstance(rows, Records):
            columns = self.flat and self.flat.read_records(rows.data, len(rows))
        elif isinstance(rows, ArrowRows):
            columns = self._map_parquet(rows.batch)
        else:
            return rows.parse(self._chunk_parser)
        return Parsed(columns) if columns else None

    def _map_lines(self, rows: BatchRows) -> Columns | None:
        def typed(column: Column, array: pa.Array) -> pa.Array | None:
            kind = ARROW_TYPES[column.only_type]
            return checked_column(column, array.cast(kind)) if array.type in (kind, pa.null()) else None

        columns = self._map(rows, typed)
        if columns and self._compiled.has_rule and not any(self._compiled.assignments.values()):
            # The SDK leaves out a record that has no field left, and here that looks like one with only nulls.
            return None if reduce(pc.and_, map(pc.is_null, columns.values())).true_count else columns
        return columns

    def _map_parquet(self, batch: pa.RecordBatch) -> Columns | None:
        if self._compiled.flattener and any(map(pa.types.is_nested, batch.schema.types)):
            return None
        return self._map(
            _ParquetRows(batch), lambda column, array: None if column.form is Form.ANY else _valid(column, array)
        )

    def _map(self, rows: BatchRows, copied: Callable[[Column, pa.Array], pa.Array | None]) -> Columns | None:
        """`copied` gives a column that no expression sets its type."""
        with suppress(Exception):
            batch = map_batch(self._compiled, rows, self._computed)
            arrays, columns = dict(zip(batch.schema.names, batch.columns, strict=True)), {}
            for name, column in self._parser.columns_with(arrays).items():
                is_computed = name in self._computed and self._compiled.assignments.get(name)
                columns[name] = (_computed if is_computed else copied)(column, arrays.get(name, pa.nulls(len(batch))))
            return None if any(array is None for array in columns.values()) else columns
        return None


def _valid(column: Column, array: pa.Array) -> pa.Array | None:
    array, problems = typed_column(column, array)
    return None if problems else array


def _computed(column: Column, array: pa.Array) -> pa.Array | None:
    if array.null_count == len(array):
        array = pa.nulls(len(array))
    if pa.types.is_decimal(array.type) and column.form not in (Form.DECIMAL, Form.NUMBER):
        # In JSON, 2 and 2.0 would give such a column different types.
        if column.form is not Form.ANY or pc.round(array).equals(array):
            return None
        column = replace(column, form=Form.NUMBER)
    return _valid(column, array)


class _MappingReader(FlatReader):
    def __init__(self, columns: Sequence[Column], read: set[str], map_rows: Callable[[BatchRows], Columns | None]):
        """`read` has the fields that the expressions read."""
        super().__init__(columns)
        record = TypedDict("record", dict.fromkeys(read, Any), total=False)  # type: ignore[misc]
        self._record_decoder = msgspec.json.Decoder(record, float_hook=Decimal)
        message = msgspec.defstruct("Message", [("record", record)], gc=False)
        self._message_decoder: Any = msgspec.json.Decoder(message, float_hook=Decimal)
        self._map_rows = map_rows

    def _typed(self, arrays: Columns, data: bytes, *, has_envelopes: bool) -> Columns | None:
        def decode() -> list[Any]:
            if has_envelopes:
                return [message.record for message in self._message_decoder.decode_lines(data)]
            return self._record_decoder.decode_lines(data)

        return self._map_rows(_JsonRows(pa.record_batch(arrays), decoded=cache(decode)))


@dataclass(frozen=True, kw_only=True)
class _JsonRows(BatchRows):
    """Rows from Arrow's JSON reader, which makes a null of an absent field, and a double of any `number`."""

    decoded: Callable[[], list[Record]]  # decodes the lines again, but only the fields that expressions read

    def column(self, name: str) -> pa.Array:
        array = self.unchanged(name)
        if array.null_count and not all(name in record for record in self.records({name})):
            raise UnsupportedError
        return array

    def operand(self, name: str) -> pa.Array:
        array = checked(self.column(name))
        if array.type == pa.float64() and (array := numbers.short_fractions_as_decimals(array)) is None:
            raise UnsupportedError
        return array

    def records(self, names: set[str]) -> list[Record]:
        records = self.decoded()
        return records if self.positions is None else [records[row] for row in self.positions.to_pylist()]


class _ParquetRows(BatchRows):
    """Rows that stand for the records that `as_json` makes of them."""

    def operand(self, name: str) -> pa.Array:
        array = normalized(self.column(name), keep_nanoseconds=True)
        if pa.types.is_timestamp(array.type) or pa.types.is_date(array.type):
            return widening.to_text(array)
        if pa.types.is_floating(array.type) or getattr(array.type, "scale", None) == 0:  # a decimal; an integer
            raise UnsupportedError
        return checked(array)

    def records(self, names: set[str]) -> list[Record]:
        columns = {name: self.column(name) for name in names.intersection(self.batch.schema.names)}
        return list(map(loose_json.loads, as_json(pa.record_batch(columns)))) if columns else [{}] * len(self)
