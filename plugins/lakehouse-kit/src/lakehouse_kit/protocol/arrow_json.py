"""Renders Arrow batches as JSON, a column at a time. Only taps that yield them load this module and need pyarrow."""

from collections.abc import Callable, Container

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_kit.config.settings import JsonSchema
from lakehouse_kit.protocol.messages import Record, json_encoder, json_text
from lakehouse_kit.protocol.non_finite import may_hold_non_finite, spell_non_finite

#: Returns the JSON text of each value and the quote that is still to be put round it, or None for the usual text.
Spelling = Callable[[pa.Array], tuple[pa.Array, str] | None]

_DOUBLE_DIGITS = 15
_RECORDS_MARK = {b"lakehouse.text": b"records"}
_ESCAPES = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"}


def json_schema(schema: pa.Schema) -> JsonSchema:
    return {"type": "object", "properties": {field.name: field_schema(field.type) for field in schema}}


def field_schema(kind: pa.DataType) -> JsonSchema:
    if pa.types.is_dictionary(kind):
        return field_schema(kind.value_type)
    if pa.types.is_decimal(kind):
        return {"type": ["number", "null"], "precision": kind.precision, "scale": kind.scale}
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return {"type": ["string", "null"], "format": "date" if pa.types.is_date(kind) else "date-time"}
    if pa.types.is_struct(kind) or pa.types.is_map(kind):
        return {"type": ["object", "null"]}
    if pa.types.is_nested(kind):
        return {"type": ["array", "null"], "items": {}}
    tests = {"boolean": pa.types.is_boolean, "integer": pa.types.is_integer, "number": pa.types.is_floating}
    return {"type": [next((name for name, test in tests.items() if test(kind)), "string"), "null"]}


def admitting_non_finite(schema: JsonSchema, batch: pa.RecordBatch) -> JsonSchema:
    """JSON has no NaN or infinity, so they go as strings. A column's schema says so once it holds one."""
    columns = zip(batch.schema.names, batch.columns, strict=True)
    names = [name for name, array in columns if _has_non_finite(array)]
    widened = dict.fromkeys(names, {"type": ["number", "string", "null"], "format": "double"})  # noqa: RUF024
    return schema | {"properties": schema["properties"] | widened} if names else schema


def records(batch: pa.RecordBatch) -> list[Record]:
    """The rows as a reader of their JSON would see them."""
    columns = [values(array) for array in batch.columns]
    return [dict(zip(batch.schema.names, row, strict=True)) for row in zip(*columns, strict=True)]


def marked_as_records(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Mark a batch whose floats and timestamps have the text that `records` gives them. A Parquet file keeps the mark.

    A stream map may send some blocks as records and others as columns. A later map that hashes a value's text, perhaps
    into a key, has to get the same text from both.
    """
    return batch.replace_schema_metadata(_RECORDS_MARK)


def with_marked_text(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Turn the timestamps of a batch from `marked_as_records` into their text. Leave any other batch as it is."""
    for at, field in enumerate(batch.schema if _is_marked(batch) else ()):
        if pa.types.is_timestamp(field.type):
            batch = batch.set_column(at, field.name, _iso_text(batch[at]))
    return batch


def _is_marked(batch: pa.RecordBatch) -> bool:
    return _RECORDS_MARK.items() <= (batch.schema.metadata or {}).items()


def lines(batch: pa.RecordBatch, before: str = "", after: str = "\n", spell: Spelling | None = None) -> memoryview:
    """Each row as a JSON object, between `before` and `after`. `spell` may give a column's text in its own way."""
    pieces: list[pa.Array | str] = []
    between, spell = before + "{", spell or (_python_floats if _is_marked(batch) else None)
    for name, array in zip(batch.schema.names, batch.columns, strict=True):
        tokens, quote = (spell and spell(array)) or _tokens(array)
        if quote and tokens.null_count:
            tokens, quote = pc.binary_join_element_wise(quote, tokens, quote, ""), ""
        pieces += [f"{between}{json_text(name)}:{quote}", tokens]
        between = f"{quote},"
    end = between.removesuffix(",") + "}" + after
    return _content(pc.binary_join_element_wise(*pieces, end, "", null_handling="replace", null_replacement="null"))


def _python_floats(array: pa.Array) -> tuple[pa.Array, str] | None:
    """Arrow writes 2.0 as 2."""
    if not (pa.types.is_floating(array.type) and len(array)):
        return None
    return pc.split_pattern(pa.array([json_text(values(array))[1:-1]]), ",").flatten(), ""


def _tokens(array: pa.Array) -> tuple[pa.Array, str]:
    """The JSON text of each value, and the quote that is still to be put round it."""
    kind = array.type
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return _iso_text(array), '"'
    if pa.types.is_string(kind) and not _holds(array, r"[\x00-\x08\x0b\x0c\x0e-\x1f]"):
        for character, escape in _ESCAPES.items() if _holds(array, r'["\\\n\r\t]') else ():
            array = pc.replace_substring(array, character, escape)
        return array, '"'
    is_number = pa.types.is_integer(kind) or pa.types.is_decimal(kind) or pa.types.is_floating(kind)
    if pa.types.is_boolean(kind) or (is_number and not _has_non_finite(array)):
        return array.cast(pa.string()), ""
    return pa.array(map(json_encoder.encode, values(array)), pa.string()), ""


def values(array: pa.Array) -> list[object]:
    """The values as a reader of their JSON would see them."""
    array = as_json_type(array)
    is_nested = pa.types.is_nested(array.type)
    items: list[object] = array.to_pylist(maps_as_pydicts="strict" if is_nested else None)
    is_suspect = _has_non_finite(array) or (is_nested and may_hold_non_finite(items))
    return list(map(spell_non_finite, items)) if is_suspect else items


def as_json_type(array: pa.Array) -> pa.Array:
    """Dates and timestamps become ISO 8601 text, and narrow numbers get 64 bits."""
    if pa.types.is_timestamp(array.type) or pa.types.is_date(array.type):
        return _iso_text(array)
    if pa.types.is_float32(array.type):  # 0.1 stays 0.1
        return array.cast(pa.string()).cast(pa.float64())
    return array.cast(pa.int64()) if pa.types.is_signed_integer(array.type) else array


def as_doubles(decimals: pa.Array) -> pa.Array | None:
    """Return doubles that print as the same numbers, or None if a decimal has too many digits to be sure of that."""
    units = decimals.view(pa.decimal128(38, 0))
    if not 0 <= decimals.type.scale <= _DOUBLE_DIGITS or (pc.max(pc.abs(units)).as_py() or 0) >= 10**_DOUBLE_DIGITS:
        return None
    return pc.divide(units.cast(pa.int64()).cast(pa.float64()), float(10**decimals.type.scale))


def with_doubles(batch: pa.RecordBatch, names: Container[str]) -> pa.RecordBatch:
    """Turn the decimals among these columns into doubles, where that changes no number."""
    for at, field in enumerate(batch.schema):
        if field.name in names and pa.types.is_decimal128(field.type) and (doubles := as_doubles(batch[at])):
            batch = batch.set_column(at, field.name, doubles)
    return batch


def samples(batch: pa.RecordBatch) -> list[Record]:
    """A few records from which the same schema is inferred as from all rows."""
    found: list[Record] = [dict.fromkeys(batch.schema.names)]
    for name, array in zip(batch.schema.names, batch.columns, strict=True):
        if pa.types.is_integer(array.type):
            found += [{name: end} for end in pc.min_max(array).as_py().values()]
        else:
            found += [{name: value} for value in values(array if _has_non_finite(array) else array.drop_null()[:1])]
    return found


def _iso_text(array: pa.Array) -> pa.Array:
    if pa.types.is_date(array.type):
        return array.cast(pa.string())
    text = array.cast(pa.timestamp(array.type.unit)).cast(pa.string())
    return pc.binary_join_element_wise(pc.replace_substring(text, " ", "T", max_replacements=1), "+00:00", "")


def _has_non_finite(array: pa.Array) -> bool:
    return bool(pa.types.is_floating(array.type) and pc.all(pc.is_finite(array)).as_py() is False)


def _content(text: pa.Array) -> memoryview:
    """The bytes of all the strings, one after the other, without a copy."""
    _, offsets, data = text.buffers()
    bounds = memoryview(offsets)[: 4 * (text.offset + len(text) + 1)].cast("i")
    return memoryview(data or b"")[bounds[text.offset] : bounds[-1]]


def _holds(text: pa.Array, pattern: str) -> bool:
    """One search over the whole column, which is many times as fast as one per value."""
    content = pa.py_buffer(_content(text))
    whole = pa.Array.from_buffers(pa.binary(), 1, [None, pa.array([0, len(content)], pa.int32()).buffers()[1], content])
    return bool(pc.match_substring_regex(whole, pattern)[0].as_py())
