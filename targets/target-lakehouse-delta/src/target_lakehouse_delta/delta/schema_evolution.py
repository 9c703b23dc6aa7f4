"""Plans the columns that a table has after a load: their names, and types that lose no value.

A record has fields, and a table has columns. Their names differ where Spark or Fabric would refuse a field's.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain

import msgspec
import pyarrow as pa

from lakehouse_kit import ConnectorError
from target_lakehouse_delta.arrow import widening
from target_lakehouse_delta.arrow.blocks import check_width
from target_lakehouse_delta.delta.metadata import field_name, new_column
from target_lakehouse_delta.storage.spool import Block

_REFUSED_IN_NAMES = re.compile(r"[ ,;{}()=`\x00-\x1f\x7f]")  # by Spark or by Fabric
NO_COLUMNS = pa.schema([])

StoredValues = Callable[[str], Iterable[pa.Array]]


class SchemaPlan(msgspec.Struct, frozen=True):
    """A table's columns after a load, and the means to bring any batch into them."""

    schema: pa.Schema
    changes: list[str]  # for the audit log's `schema_changes`
    widens: bool = False  # a stored column changes its type, so the stored rows must be written again

    def column(self, field: str, setting: str) -> pa.Field:
        """Return the column that holds a record's field."""
        for column in self.schema:
            if field_name(column) == field:
                return column
        raise ConnectorError(f"it has no field {field!r}.", f"Check {setting}.")

    def conform(self, batch: pa.RecordBatch, columns: Sequence[str] | None = None) -> pa.RecordBatch:
        """Convert a batch of fields, or of stored columns, to the table's columns and types."""
        schema = self.schema if columns is None else pa.schema([self.schema.field(name) for name in columns])
        arrays = dict(zip(map(field_name, batch.schema), batch.columns, strict=True))
        absent = pa.nulls(len(batch))
        converted = [widening.convert(arrays.get(field_name(column), absent), column.type) for column in schema]
        if len(schema) < len(self.schema):  # copies, since a block's columns share one buffer, which each keeps whole
            converted = [pa.concat_arrays([array]) for array in converted]
        return pa.record_batch(converted, schema=schema)


def plan_schema(
    blocks: Sequence[Block],
    declared: pa.Schema,
    stored: pa.Schema = NO_COLUMNS,
    stored_values: StoredValues | None = None,
    omit: Iterable[str] = (),
    keys: Iterable[str] = (),
) -> SchemaPlan:
    """`stored_values` reads a stored column. Without it the stored rows go away, and only the columns' names count."""
    old = {field_name(column): column for column in stored}
    empty_types = {column.name: column.type for column in declared}
    kinds: dict[str, set[pa.DataType]] = {}
    for schema, filled in {(block.schema, block.filled): None for block in blocks}:
        for column in schema:
            empty_types.setdefault(column.name, column.type)
            if column.name in filled:
                kinds.setdefault(column.name, set()).add(column.type)
    kept = old if stored_values else {}
    fields = [field for field in {**kept, **empty_types} if field in kept or field not in omit]
    check_width(len(fields))
    names = column_names(fields, {field: column.name for field, column in old.items()})

    def plan_column(field: str) -> pa.Field:
        def values() -> Iterator[pa.Array]:
            return (block.load().column(field) for block in blocks if field in block.filled)

        if stored_values and field in old:
            return old[field].with_type(_widened(old[field], kinds.get(field, set()), values, stored_values))
        kind = widening.common_type(kinds[field], values) if field in kinds else empty_types[field]
        if pa.types.is_null(kind):  # Delta's `void` cannot be opened by other readers
            kind = old[field].type if field in old else pa.string()
        return new_column(names[field], kind, field, is_declared=field in declared.names)

    schema = pa.schema(map(plan_column, fields))
    for field, column in zip(fields, schema, strict=True):
        if field in keys and column.type == pa.string():
            _refuse_respelled_key(field, kinds.get(field, set()) | ({kept[field].type} if field in kept else set()))
    widens = any(column.type != schema.field(column.name).type for column in kept.values())
    return SchemaPlan(schema, _changes(stored, schema) if old else [], widens)


def column_names(fields: Iterable[str], stored: Mapping[str, str]) -> dict[str, str]:
    """Name a column for each field, as every Fabric engine accepts it. The `stored` names never change."""
    names, taken = dict(stored), {column.casefold() for column in stored.values()}
    new = {field: _REFUSED_IN_NAMES.sub("_", field) or "_" for field in fields if field not in names}
    for field in sorted(new, key=lambda field: new[field] != field):  # one that is safe as it is goes first
        column = new[field]
        while column.casefold() in taken:
            column += "_" + hashlib.sha256(field.encode()).hexdigest()[:6]
        names[field] = column
        taken.add(column.casefold())
    return names


def _refuse_respelled_key(field: str, kinds: set[pa.DataType]) -> None:
    """A timestamp or a fraction has many spellings, so as text it would no longer match its own key."""
    has_fraction = any(pa.types.is_floating(kind) or (pa.types.is_decimal(kind) and kind.scale) for kind in kinds)
    if len(kinds) > 1 and (has_fraction or any(map(pa.types.is_timestamp, kinds))):
        raise ConnectorError(
            f"the key {field!r} comes both as text and as a timestamp or fraction, so equal keys cannot be matched.",
            "Give it one type, with a stream map such as str(self), and load into a new table.",
        )


def _widened(
    column: pa.Field, kinds: set[pa.DataType], values: widening.Values, stored_values: StoredValues
) -> pa.DataType:
    if kinds <= {column.type} or widening.holds(column.type, values):
        return column.type
    if pa.types.is_nested(column.type) or pa.types.is_binary(column.type):
        raise ConnectorError(
            f"the table's column {column.name!r} is {column.type}, which this target does not write.",
            "Give the stream another table under streams.",
        )
    return widening.common_type(kinds | {column.type}, lambda: chain(values(), stored_values(column.name)))


def _changes(before: pa.Schema, after: pa.Schema) -> list[str]:
    old, new = ({column.name: _type_name(column.type) for column in schema} for schema in (before, after))
    return [
        *(f"added {name} ({kind})" for name, kind in new.items() if name not in old),
        *(f"changed {name} ({old[name]} to {kind})" for name, kind in new.items() if old.get(name, kind) != kind),
        *(f"dropped {name}" for name in old if name not in new),
    ]


def _type_name(kind: pa.DataType) -> str:
    """Return Delta's name for the type."""
    if pa.types.is_decimal(kind):
        return f"decimal({kind.precision},{kind.scale})"
    name = str(kind).partition("[")[0]
    return {"int64": "long", "int32": "integer", "bool": "boolean", "date32": "date"}.get(name, name)
