"""Gives each kind of value its JSON Schema and its exact form in Arrow, and converts blocks of rows with them."""

import math
from binascii import hexlify
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, time
from decimal import Decimal
from functools import partial
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_kit import ConnectorError, ErrorKind, JsonSchema, json_text
from lakehouse_kit.sql import timestamps

MAX_DIGITS = 38
#: One column of a block: the driver's Python values, or an Arrow array of its own type or of text.
Values = Any
Family = Literal["text", "integer", "float", "numeric", "date", "timestamp", "timestamptz", "other", "unknown"]

_MISFITS = (ValueError, TypeError, OverflowError, pa.ArrowNotImplementedError)


@dataclass(frozen=True)
class ColumnType:
    """How one type's values land."""

    family: Family
    schema: JsonSchema
    convert: Callable[[Values], pa.Array]  # raises ValueError if a value does not fit. It never rounds one
    widened: "ColumnType | None" = None  # replaces it once a value does not fit
    select: str = "{}"  # the SQL that reads a column
    is_precise: bool = False  # a counter, or a time with microseconds, in which two updates of a row need not tie
    keeps_distinct: bool = True  # values that the database tells apart stay apart


def text_of(value: object) -> str | None:
    """Return any value as text that loses nothing."""
    match value:
        case None | str():
            return value
        case bytes() | bytearray() | memoryview():
            return "\\x" + value.hex()
        case Decimal():
            return f"{value:f}"
        case float() if not math.isfinite(value):
            return str(Decimal(value))
        case date() | time():
            return value.isoformat()
        case bool() | dict() | list():
            return json_text(value)
    return str(value)


def _as_arrow(values: Values, *accepted: Callable[[pa.DataType], bool]) -> pa.Array:
    """Arrow is left to find the type of Python values. If it is given one, it cuts 1.5 down to 1."""
    array = values if isinstance(values, pa.Array) else pa.array(values)
    is_text = array is values and _is_text(array.type)
    if not (is_text or pa.types.is_null(array.type) or any(test(array.type) for test in accepted)):
        raise ValueError(array.type)
    return array


def _is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def _python(values: Values) -> Sequence[Any]:
    return list(values.to_pylist()) if isinstance(values, pa.Array) else values


def _hex(values: pa.Array) -> pa.Array:
    """Return what `text_of` would, from one pass over the array's buffer."""
    data = pc.fill_null(values.cast(pa.binary()), b"")
    _, offsets, contents = data.buffers()
    doubled = pc.multiply_checked(pa.Array.from_buffers(pa.int32(), len(data) + 1, [None, offsets], 0, data.offset), 2)
    buffers = [None, doubled.cast(pa.int32()).buffers()[1], pa.py_buffer(hexlify(contents or b""))]
    prefixes = pc.if_else(values.is_valid(), "\\x", None)
    return pc.binary_join_element_wise(prefixes, pa.Array.from_buffers(pa.string(), len(data), buffers), "")


def _text(values: Values) -> pa.Array:
    if isinstance(values, pa.Array) and values.type in (pa.binary(), pa.large_binary()):
        return _hex(values)
    try:
        return _as_arrow(values, _is_text, pa.types.is_integer).cast(pa.string())
    except _MISFITS:
        return pa.array(map(text_of, _python(values)), pa.string())


def _boolean(values: Values) -> pa.Array:
    array = _as_arrow(values, pa.types.is_boolean, pa.types.is_integer)
    if pa.types.is_integer(array.type) and not set(pc.min_max(array).as_py().values()) <= {0, 1, None}:
        raise ValueError(array.type)
    return array.cast(pa.bool_())


def _boolean_text(values: Values) -> pa.Array:
    """The target spells the stored booleans in this way when it widens their column."""
    return _text([bool(one) if type(one) is int and one in (0, 1) else one for one in _python(values)])


def _integer(values: Values) -> pa.Array:
    return _as_arrow(values, pa.types.is_integer, pa.types.is_decimal).cast(pa.int64())


def _float(values: Values) -> pa.Array:
    array = _as_arrow(values, pa.types.is_floating, pa.types.is_integer)
    return (array.cast(pa.string()) if pa.types.is_float32(array.type) else array).cast(pa.float64())  # 0.1 stays 0.1


def _decimal(to: pa.DataType, values: Values) -> pa.Array:
    if not isinstance(values, pa.Array) and set(map(type, values)) <= {Decimal, type(None)}:
        return pa.array(values, to)
    array = _as_arrow(values, pa.types.is_decimal, pa.types.is_integer, pa.types.is_floating)
    if pa.types.is_floating(array.type) or pa.types.is_integer(array.type):
        # Arrow's parser may give another number, and no error, for one that is out of range.
        sizes = pc.abs(array.cast(pa.float64(), safe=False))
        least, most = pc.min_max(sizes.filter(pc.not_equal(sizes, 0))).as_py().values()
        if least and not (least > 10.0 ** (-to.scale - 1) and most < float(10 ** (to.precision - to.scale))):
            raise ValueError("out of range")
    # A float means the shortest digits that give it, so 0.1 is no 0.1000000000000000055.
    return (array if pa.types.is_decimal(array.type) else array.cast(pa.string())).cast(to)


def _decimal_text(values: Values) -> pa.Array:
    if isinstance(values, pa.Array) and _is_text(values.type):
        return values.cast(pa.string())
    if not set(map(type, numbers := _python(values))) <= {Decimal, int, float, type(None)}:
        raise ValueError("not a number")
    return _text([Decimal(repr(one)) if isinstance(one, float) else one for one in numbers])


def _date(values: Values) -> pa.Array:
    if not isinstance(values, pa.Array) and not set(map(type, values)) <= {date, type(None)}:
        values = _text(values)
    dates = _as_arrow(values, pa.types.is_date).cast(pa.date32())
    pc.min(dates).as_py()  # raises for the year 0
    return dates


def _from_datetimes(zone: str | None, values: Sequence[Any]) -> pa.Array:
    """A driver may give an offset where the column's type has none, or drop one, as Oracle's does."""
    if not set(map(type, values)) <= {datetime, type(None)}:
        return _text(values)
    are_naive = {one.tzinfo is None for one in values if one}
    if True in are_naive and not zone:
        raise ValueError("its offset is lost")
    if len(are_naive) > 1:
        return _text(values)
    return pa.array(values, pa.timestamp("us") if True in are_naive else timestamps.TIMESTAMP)


def _timestamps_or_text(zone: str | None, values: Values) -> pa.Array:
    if not isinstance(values, pa.Array):
        values = _from_datetimes(zone, values)
    if pa.types.is_timestamp(values.type) and (values.type.tz or zone in (None, "UTC")):
        return values.cast(pa.timestamp("us", values.type.tz)).view(timestamps.TIMESTAMP)
    return timestamps.parse(values.cast(pa.string()), zone)


def _timestamp(zone: str | None, values: Values) -> pa.Array:
    if _is_text((array := _timestamps_or_text(zone, values)).type):
        raise ValueError("not a timestamp")
    return array


_STRING, _NUMBER = {"type": ["string", "null"]}, {"type": ["number", "null"]}
_DECIMAL_STRING = _STRING | {"format": "singer.decimal"}  # the target sizes such a column by its values

TEXT = ColumnType("text", _STRING, _text)
#: For a type with no form of its own, such as a time, a UUID or a geometry.
OTHER = ColumnType("other", _STRING, _text)
BINARY = OTHER
JSON = replace(OTHER, schema=_STRING | {"contentMediaType": "application/json"})  # the target's `unnest` reads it
BOOLEAN = ColumnType("other", {"type": ["boolean", "null"]}, _boolean, replace(OTHER, convert=_boolean_text))
DECIMAL_TEXT = ColumnType("numeric", _DECIMAL_STRING, _decimal_text, OTHER)
INTEGER = ColumnType("integer", {"type": ["integer", "null"]}, _integer, DECIMAL_TEXT)
FLOAT = ColumnType("float", _NUMBER, _float, OTHER)
DATE = ColumnType("date", _STRING | {"format": "date"}, _date, OTHER)
#: For a column whose type the database does not tell. Its first values decide.
INFERRED = ColumnType("unknown", _STRING | {"x-inferred": True}, _text)


def decimal(precision: int, scale: int) -> ColumnType:
    precision, scale = max(precision - min(scale, 0), scale), max(scale, 0)  # the scale may be negative, or the larger
    if precision > MAX_DIGITS:
        return DECIMAL_TEXT
    size = {"precision": precision, "scale": scale}
    return ColumnType("numeric", _NUMBER | size, partial(_decimal, pa.decimal128(precision, scale)), DECIMAL_TEXT)


def timestamp(zone: str | None, *, is_precise: bool = False) -> ColumnType:
    """`zone` is the time zone of values that have no offset, or None if all have one."""
    schema, family = _STRING | {"format": "date-time"}, "timestamp" if zone else "timestamptz"
    widened = replace(OTHER, convert=lambda values: timestamps.as_text(_timestamps_or_text(zone, values)))
    keeps_distinct = zone in (None, "UTC")  # in an hour that a zone skips, two times mean one instant
    return ColumnType(family, schema, partial(_timestamp, zone), widened, "{}", is_precise, keeps_distinct)  # type: ignore[arg-type]


def type_of(value: object, zone: str) -> ColumnType:
    """Return the type of a column that holds this value."""
    if isinstance(value, datetime):
        return timestamp(None if value.tzinfo else zone)
    by_class = {bool: BOOLEAN, int: INTEGER, float: FLOAT, Decimal: DECIMAL_TEXT, date: DATE, str: TEXT}
    return INFERRED if value is None else (by_class | {dict: JSON, list: JSON}).get(type(value), OTHER)


class Converter:
    """Turns one stream's blocks into typed batches. A column that has once been widened stays so."""

    def __init__(self, types: Mapping[str, ColumnType], zone: str = "UTC") -> None:
        self.types, self._zone = dict(types), zone

    @property
    def schema(self) -> JsonSchema:
        return {"type": "object", "properties": {name: dict(one.schema) for name, one in self.types.items()}}

    def convert(self, columns: Sequence[Values]) -> pa.RecordBatch:
        pairs = zip(list(self.types), columns, strict=True)
        return pa.record_batch({name: self._convert(name, values) for name, values in pairs})

    def _convert(self, name: str, values: Values) -> pa.Array:
        if self.types[name].family == "unknown":
            self.types[name] = type_of(next((one for one in _python(values) if one is not None), None), self._zone)
        while True:
            try:
                return self.types[name].convert(values)
            except _MISFITS as error:
                if not (widened := self.types[name].widened):  # the error's own text would quote the value
                    cause = f"a value of {name!r} cannot be read ({type(error).__name__})."
                    raise ConnectorError(
                        cause, "Cast that column in a query, or deselect it.", kind=ErrorKind.DATA_REJECTED
                    ) from None
                self.types[name] = widened
