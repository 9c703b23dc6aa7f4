"""Each PostgreSQL type's JSON Schema, and its values from the text that the server prints.

Snapshots and the change log both bring that text, so they cannot disagree about a value.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_kit import JsonSchema
from tap_inventory_postgres import arrays

MAX_DIGITS = 38
TIMESTAMP = pa.timestamp("us", "UTC")
_YEAR_1, _YEAR_2037, _YEAR_10000 = -62_135_596_800_000_000, 2_114_380_800_000_000, 253_402_300_800_000_000
_CALENDAR_CYCLE = timedelta(days=146_097)  # 400 years, after which dates and weekdays repeat


class Text:
    """Any type with no better form. A subclass returns text too, for a block with a value that its type lacks."""

    element = staticmethod(arrays.as_string)

    @property
    def has_one_spelling(self) -> bool:
        """Whether values that the database takes for equal are always printed alike."""
        return True

    def labels(self) -> Sequence[str]:
        return ()

    def read_as(self) -> pa.DataType:
        """A type into which the CSV reader parses it just as `convert` would, which saves a pass."""
        return pa.string()

    def schema(self, *, widened: bool = False) -> JsonSchema:
        return {"type": ["string", "null"]}

    def convert(self, text: pa.Array) -> pa.Array:
        return text


class VariableText(Text):
    """A type that prints equal values in several ways, such as the intervals `1 day` and `24 hours`."""

    has_one_spelling = False


class CaseInsensitiveText(Text):
    """citext. The keyword has the target match such a key without regard to case."""

    has_one_spelling = False

    def schema(self, *, widened: bool = False) -> JsonSchema:
        return super().schema() | {"x-case-insensitive": True}


@dataclass(frozen=True)
class Enumeration(Text):
    values: Sequence[str]

    def labels(self) -> Sequence[str]:
        return self.values


class Boolean(Text):
    element = staticmethod(arrays.as_boolean)

    def schema(self, *, widened: bool = False) -> JsonSchema:
        return {"type": ["boolean", "null"]}

    def convert(self, text: pa.Array) -> pa.Array:
        return pc.equal(text, "t")


class Number(Text):
    element = staticmethod(arrays.as_number)


class Integer(Number):
    def read_as(self) -> pa.DataType:
        return pa.int64()

    def schema(self, *, widened: bool = False) -> JsonSchema:
        return {"type": ["integer", "null"]}

    def convert(self, text: pa.Array) -> pa.Array:
        return text.cast(pa.int64())


class Float(Text):
    element = staticmethod(arrays.as_number)
    has_one_spelling = False  # 0 and -0

    def schema(self, *, widened: bool = False) -> JsonSchema:
        return {"type": ["number", "null"]}

    def convert(self, text: pa.Array) -> pa.Array:
        return text.cast(pa.float64())


class LongNumeric(Number):
    """Of more digits than a decimal holds, or of no fixed scale. The target sizes it by its values."""

    def schema(self, *, widened: bool = False) -> JsonSchema:
        return {"type": ["string", "null"], "format": "singer.decimal"}


class UnconstrainedNumeric(LongNumeric):
    has_one_spelling = False  # 1.0 and 1.00


@dataclass(frozen=True)
class Numeric(Number):
    precision: int
    scale: int

    def read_as(self) -> pa.DataType:
        return pa.decimal128(self.precision, self.scale)

    def schema(self, *, widened: bool = False) -> JsonSchema:
        kind = LongNumeric().schema() if widened else {"type": ["number", "null"]}
        return kind | {"precision": self.precision, "scale": self.scale}

    def convert(self, text: pa.Array) -> pa.Array:
        try:
            return text.cast(pa.decimal128(self.precision, self.scale))
        except pa.ArrowInvalid:  # NaN
            return text


@dataclass(frozen=True)
class Money(Text):
    """Printed in the database's locale, whose symbols vary. The digits are the amount in its smallest unit."""

    scale: int

    def schema(self, *, widened: bool = False) -> JsonSchema:
        return Numeric(19, self.scale).schema()

    def convert(self, text: pa.Array) -> pa.Array:
        units = pc.replace_substring_regex(text, "[^0-9]", "").cast(pa.decimal128(19, 0))
        signed = pc.if_else(pc.match_substring_regex(text, "[-(]"), pc.negate(units), units)
        return signed.view(pa.decimal128(19, self.scale))


class Date(Text):
    def schema(self, *, widened: bool = False) -> JsonSchema:
        return super().schema() | ({} if widened else {"format": "date"})

    def convert(self, text: pa.Array) -> pa.Array:
        try:
            return text.cast(pa.date32())
        except pa.ArrowInvalid:  # infinity, BC, or a year of five digits
            return text


@dataclass(frozen=True)
class Timestamp(Text):
    #: What its values mean if they have no offset, or None if they have one.
    zone: str | None

    def read_as(self) -> pa.DataType:
        return pa.timestamp("us") if self.zone == "UTC" else pa.string()

    def schema(self, *, widened: bool = False) -> JsonSchema:
        return super().schema() | ({} if widened else {"format": "date-time"})

    def convert(self, text: pa.Array) -> pa.Array:
        with suppress(pa.ArrowInvalid):
            if (array := self._by_arrow(text)) is not None:
                return array
        moments = [self._moment(value) for value in text.to_pylist()]
        if not any(isinstance(moment, str) for moment in moments):
            return pa.array(moments, TIMESTAMP)
        # Spelled as the target spells the timestamps that it has already stored.
        spelled = (one.isoformat().replace("+00:00", "Z") if isinstance(one, datetime) else one for one in moments)
        return pa.array(spelled, pa.string())

    def _by_arrow(self, text: pa.Array) -> pa.Array | None:
        array = text.cast(pa.timestamp("us") if self.zone else TIMESTAMP)
        is_local, limit = self.zone not in (None, "UTC"), _YEAR_10000
        if is_local:  # Arrow knows no summer time after 2037
            array, limit = pc.assume_timezone(array, self.zone, ambiguous="latest"), _YEAR_2037
        ends = pc.min_max(array.view(pa.int64())).as_py()
        return array.view(TIMESTAMP) if ends["min"] is None or _YEAR_1 <= ends["min"] <= ends["max"] < limit else None

    def _moment(self, text: str | None) -> datetime | str | None:
        if text is None:
            return None
        # In another zone, the first and last hours that UTC can hold fall in 1 BC and in 10000, which Python lacks.
        readable, shift = text, timedelta()
        if text.startswith("10000-"):
            readable, shift = f"9600{text[5:]}", _CALENDAR_CYCLE
        elif text.startswith("0001-") and text.endswith(" BC"):
            readable, shift = f"0400{text[4:-3]}", -_CALENDAR_CYCLE
        try:
            moment = datetime.fromisoformat(readable)
            if not self.zone:
                return moment.astimezone(UTC) + shift
            # Of the two readings of an hour that a zone skips or repeats, PostgreSQL takes the later.
            zone = ZoneInfo(self.zone)
            return max(moment.replace(tzinfo=zone, fold=fold).astimezone(UTC) for fold in (0, 1)) + shift
        except (ValueError, OverflowError):
            return text


@dataclass(frozen=True)
class Array(Text):
    of: Text
    delimiter: str

    @property
    def has_one_spelling(self) -> bool:
        return self.of.has_one_spelling

    def labels(self) -> Sequence[str]:
        return self.of.labels()

    def convert(self, text: pa.Array) -> pa.Array:
        values = (one and arrays.to_json(one, self.of.element, self.delimiter) for one in text.to_pylist())
        return pa.array(values, pa.string())


def numeric(modifier: int) -> Text:
    """From a column's `atttypmod`."""
    if modifier < 4:
        return UnconstrainedNumeric()
    precision, scale = (modifier - 4) >> 16, (((modifier - 4) & 0x7FF) ^ 0x400) - 0x400
    # The scale may be negative, or more than the precision.
    precision, scale = max(precision - min(scale, 0), scale), max(scale, 0)
    return Numeric(precision, scale) if precision <= MAX_DIGITS else LongNumeric()


@dataclass(frozen=True)
class Column:
    name: str
    kind: Text
    type_id: int
    modifier: int
    sql_type: str
    number: int = 0
    is_generated: bool = False
    is_not_null: bool = False


class Converter:
    """Turns blocks of text into batches. A column that has once needed text stays text."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._columns = columns
        self._widened = set[str]()

    @property
    def schema(self) -> JsonSchema:
        properties = {one.name: one.kind.schema(widened=one.name in self._widened) for one in self._columns}
        return {"type": "object", "properties": properties}

    def read_as(self) -> list[pa.DataType]:
        return [pa.string() if one.name in self._widened else one.kind.read_as() for one in self._columns]

    def convert(self, texts: Sequence[pa.Array]) -> pa.RecordBatch:
        converted = {}
        for column, text in zip(self._columns, texts, strict=True):
            if text.type != pa.string():
                converted[column.name] = text.view(TIMESTAMP) if pa.types.is_timestamp(text.type) else text
                continue
            array = column.kind.convert(text)
            if array.type == pa.string():
                self._widened.add(column.name)
            elif column.name in self._widened:
                array = _spelled(array) if array.type == TIMESTAMP else text
            converted[column.name] = array
        return pa.record_batch(converted)


def _spelled(moments: pa.Array) -> pa.Array:
    text = moments.view(pa.timestamp("us")).cast(pa.string())
    return pc.replace_substring_regex(text, r"^(.*) ([^.]*)(?:\.0+|(\.[0-9]+))$", r"\1T\2\3Z")
