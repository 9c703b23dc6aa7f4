"""Runs a compiled stream map on an Arrow batch. Columns that no expression sets are passed on as they are."""

from collections.abc import Container, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_kit.fields import arrow_expressions
from lakehouse_kit.fields.arrow_expressions import BatchRows
from lakehouse_kit.fields.compiled_maps import CompiledMap
from lakehouse_kit.fields.expressions import UnsupportedError
from lakehouse_kit.fields.flattening import Flattener, json_texts
from lakehouse_kit.fields.selection import FieldPath
from lakehouse_kit.protocol import arrow_json
from lakehouse_kit.protocol.receipts import DELETED_AT


def map_batch(compiled: CompiledMap, rows: BatchRows, computed: Container[str]) -> pa.RecordBatch:
    """Return the mapped rows, or raise. A copied column keeps its Arrow type, unless it is one of `computed`."""
    names = rows.batch.schema.names
    if compiled.refuses_deletes and DELETED_AT in names and rows.batch[DELETED_AT].null_count < len(rows):
        raise UnsupportedError
    if compiled.filter:
        rows = rows.where(arrow_expressions.passes(compiled.filter, rows))
    start = names if compiled.start_from is None else filter(names.__contains__, compiled.start_from)
    columns = {name: None if name in compiled.assignments else rows.unchanged(name) for name in start}
    for name, expression in compiled.assignments.items():
        if expression is None:
            columns.pop(name, None)
        elif name not in computed and (copied := expression.scope.field_named_by(expression.node)) is not None:
            columns[name] = rows.column(copied)
        else:
            columns[name] = arrow_expressions.values(expression, rows)
    if compiled.flattener:
        flat = [one for name, array in columns.items() for one in _flattened(compiled.flattener, (name,), array)]
        if len(columns := dict(flat)) < len(flat):
            raise UnsupportedError
    if not columns:
        raise UnsupportedError
    return pa.record_batch(columns | {name: rows.unchanged(name) for name in compiled.kept if name in names})


def _flattened(flattener: Flattener, path: FieldPath, array: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    name, is_flattened = flattener.column_for(path)
    if not pa.types.is_nested(array.type):
        yield name, array
    elif not (is_flattened and (pa.types.is_struct(array.type) or pa.types.is_map(array.type))):
        texts = pa.array(json_texts(arrow_json.values(array)), pa.string())
        yield name, pc.if_else(array.is_null(), None, texts)
    elif pa.types.is_struct(array.type) and not array.null_count:
        for field, child in zip(array.type, array.flatten(), strict=True):
            if not pa.types.is_nested(child.type):  # a timestamp or a float is rendered otherwise inside an object
                arrow_expressions.checked(child.cast(pa.int64()) if pa.types.is_integer(child.type) else child)
            yield from _flattened(flattener, (*path, field.name), child)
    else:  # the rows have different fields
        raise UnsupportedError
