"""Each PostgreSQL type's JSON Schema, and the parser of its values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_kit import JsonSchema
from tap_inventory_postgres.types import arrays, timestamps

MAX_DIGITS = 38


@dataclass(frozen=True)
class ColumnType:
    """How one type's values land. `parse` returns text for a block with a value that its Arrow type cannot hold."""

    family: Literal["text", "citext", "integer", "float", "numeric", "date", "timestamp", "timestamptz", "other"]
    schema: JsonSchema
    parse: Callable[[pa.Array], pa.Array] = lambda text: text
    widened_schema: JsonSchema | None = None  # once `parse` has returned text
    csv_type: pa.DataType | None = None  # the CSV reader parses into it just as `parse` would, which saves a pass
    json_element: arrays.Element = arrays.as_string
    is_canonical: bool = True  # equal values are always printed alike, unlike `1 day` and `24 hours`
    labels: Sequence[str] = ()  # of an enum


@dataclass(frozen=True)
class Column:
    name: str
    type: ColumnType
    type_id: int
    modifier: int
    sql_type: str
    number: int = 0
    is_generated: bool = False
    is_not_null: bool = False


def _cast(to: pa.DataType, text: pa.Array) -> pa.Array:
    try:
        return text.cast(to)
    except pa.ArrowInvalid:  # a numeric NaN; a date that is infinite, BC, or has a year of five digits
        return text


_STRING, _NUMBER = {"type": ["string", "null"]}, {"type": ["number", "null"]}
_DECIMAL_STRING = _STRING | {"format": "singer.decimal"}  # the target sizes such a column by its values

TEXT = ColumnType("text", _STRING)
VARIABLE_TEXT = ColumnType("other", _STRING, is_canonical=False)
CITEXT = ColumnType("citext", _STRING | {"x-case-insensitive": True}, is_canonical=False)
BOOLEAN = ColumnType(
    "other", {"type": ["boolean", "null"]}, lambda text: pc.equal(text, "t"), json_element=arrays.as_boolean
)
INTEGER = ColumnType(
    "integer", {"type": ["integer", "null"]}, partial(_cast, pa.int64()), None, pa.int64(), arrays.as_number
)
FLOAT = ColumnType(
    "float", _NUMBER, lambda text: text.cast(pa.float64()), json_element=arrays.as_number, is_canonical=False
)
DATE = ColumnType("date", _STRING | {"format": "date"}, partial(_cast, pa.date32()), _STRING)
UNCONSTRAINED_NUMERIC = ColumnType("numeric", _DECIMAL_STRING, json_element=arrays.as_number, is_canonical=False)


def numeric(modifier: int) -> ColumnType:
    """`modifier` is the column's `atttypmod`."""
    if modifier < 4:
        return UNCONSTRAINED_NUMERIC
    precision, scale = (modifier - 4) >> 16, (((modifier - 4) & 0x7FF) ^ 0x400) - 0x400
    # The scale may be negative, or more than the precision.
    precision, scale = max(precision - min(scale, 0), scale), max(scale, 0)
    if precision > MAX_DIGITS:
        return replace(UNCONSTRAINED_NUMERIC, is_canonical=True)
    size, decimal = {"precision": precision, "scale": scale}, pa.decimal128(precision, scale)
    parse = partial(_cast, decimal)
    return ColumnType("numeric", _NUMBER | size, parse, _DECIMAL_STRING | size, decimal, arrays.as_number)


def money(scale: int) -> ColumnType:
    """Money is printed in the database's locale, whose symbols vary. Its digits count the smallest unit."""

    def parse(text: pa.Array) -> pa.Array:
        units = pc.replace_substring_regex(text, "[^0-9]", "").cast(pa.decimal128(19, 0))
        signed = pc.if_else(pc.match_substring_regex(text, "[-(]"), pc.negate(units), units)
        return signed.view(pa.decimal128(19, scale))

    return ColumnType("other", _NUMBER | {"precision": 19, "scale": scale}, parse)


def timestamp(zone: str | None) -> ColumnType:
    """`zone` is the time zone of values that have no offset, or None for a timestamptz."""
    schema, parse = _STRING | {"format": "date-time"}, partial(timestamps.parse, zone=zone)
    csv_type = pa.timestamp("us") if zone == "UTC" else None
    return ColumnType("timestamp" if zone else "timestamptz", schema, parse, _STRING, csv_type)


def enum(labels: Sequence[str]) -> ColumnType:
    return ColumnType("other", _STRING, labels=labels)


def array(element: ColumnType, delimiter: str) -> ColumnType:
    def parse(text: pa.Array) -> pa.Array:
        values = (one and arrays.to_json(one, element.json_element, delimiter) for one in text.to_pylist())
        return pa.array(values, pa.string())

    return ColumnType("text", _STRING, parse, is_canonical=element.is_canonical, labels=element.labels)
