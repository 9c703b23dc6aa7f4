"""Plans the columns that a table has after a load: their names, and types that lose no value.

A record has fields, and a table has columns. Their names differ where Spark or Fabric would refuse a field's.
"""

import hashlib
from collections.abc import Callable, Container, Iterable, Mapping, Sequence

import msgspec
import pyarrow as pa
from msgspec.structs import replace

from lakehouse_kit import DELETED_AT, ConnectorError, ErrorKind
from target_lakehouse_delta.arrow import column_types, iso_text
from target_lakehouse_delta.arrow.blocks import check_width
from target_lakehouse_delta.arrow.iso_text import TextFormat
from target_lakehouse_delta.arrow.schemas import safe_name
from target_lakehouse_delta.arrow.timestamps import TIMESTAMP
from target_lakehouse_delta.delta import column_planning
from target_lakehouse_delta.delta.column_planning import SentField, StoredValues
from target_lakehouse_delta.delta.metadata import (
    ColumnMark,
    Origin,
    field_name,
    new_column,
    text_format,
    with_text_format,
)
from target_lakehouse_delta.settings import StreamSettings
from target_lakehouse_delta.storage.spool import Block

NO_COLUMNS = pa.schema([])
_NO_SETTINGS = StreamSettings()


class SchemaPlan(msgspec.Struct, frozen=True):
    """A table's columns after a load, and the means to bring any batch into them."""

    schema: pa.Schema
    changes: list[str]  # for the audit log's `schema_changes`
    widens: bool = False  # a stored column changes its type, so the stored rows must be written again
    cleared: Sequence[str] = ()  # the load sets their stored values to null, so those need not fit a new type

    def column(self, field: str, setting: str) -> pa.Field:
        """Return the column that holds a record's field."""
        for column in self.schema:
            if field_name(column) == field:
                return column
        raise ConnectorError(f"it has no field {field!r}.", f"Check {setting}.", kind=ErrorKind.CONFIGURATION)

    def conform(self, batch: pa.RecordBatch, columns: Sequence[str] | None = None) -> pa.RecordBatch:
        """Convert a batch of fields, or of stored columns, to the table's columns and types."""
        schema = self.schema if columns is None else pa.schema([self.schema.field(name) for name in columns])
        arrays = dict(zip(map(field_name, batch.schema), batch.columns, strict=True))
        absent = pa.nulls(len(batch))
        converted = [self._conformed(arrays.get(field_name(column), absent), column) for column in schema]
        if len(schema) < len(self.schema):  # copies, since a block's columns share one buffer, which each keeps whole
            converted = [pa.concat_arrays([array]) for array in converted]
        return pa.record_batch(converted, schema=schema)

    def comparable(self, batch: pa.RecordBatch, columns: Sequence[str] | None = None) -> pa.RecordBatch:
        """Like `conform`, but for comparing sent rows with stored ones, and not for writing."""
        batch = self.conform(batch, columns)
        for at, column in enumerate(batch.schema):
            if written := respelled_format(column):
                batch = batch.set_column(at, column, iso_text.normalized(batch[at], written))
        return batch

    def _conformed(self, array: pa.Array, column: pa.Field) -> pa.Array:
        if array.type == TIMESTAMP and column.type == pa.string() and (written := text_format(column)):
            return iso_text.render(array, written)
        converted, problems = column_types.convert(array, column.type)
        if problems and column.name not in self.cleared:  # the target's own columns skip the checks of a record
            raise ConnectorError(
                f"column {column.name!r} {problems.popitem()[1]}.",
                "Remove it from column_types.",
                kind=ErrorKind.DATA_REJECTED,
            )
        return converted


def respelled_format(column: pa.Field) -> TextFormat | None:
    """Return the format of a text column that once held timestamps, which the source may have spelled otherwise."""
    written = text_format(column) if column.type == pa.string() else None
    return None if written is None or written.is_exact else written


def plan_schema(
    blocks: Sequence[Block],
    declared: pa.Schema,
    stored: pa.Schema = NO_COLUMNS,
    stored_values: StoredValues | None = None,
    omit: Iterable[str] = (),
    keys: Container[str] = (),
    settings: StreamSettings = _NO_SETTINGS,
    has_values: Callable[[str], bool] = lambda _: True,
) -> SchemaPlan:
    """`stored_values` reads a stored column. Without it the stored rows go away.

    A field's type is inferred if `declared` lacks it, or gives it the type null. `has_values` tells whether a stored
    column has anything but nulls.
    """
    old = {field_name(column): column for column in stored}
    empty_types = {column.name: column.type for column in declared}
    declared_types = {name for name, kind in empty_types.items() if kind != pa.null()} | {DELETED_AT}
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
    origins = {column.name: origin for column in declared if (origin := Origin.of(column))}
    copied_formats = {column.name: text_format(column) for column in declared}  # a child table's, from its parent
    given = column_types.GivenTypes(settings.column_types)

    def may_hold_dates(field: str) -> bool:
        if field in kept and pa.types.is_temporal(kept[field].type):
            return True
        is_text = field in old and old[field].type == pa.string() and not ColumnMark.UNTYPED.of(old[field])
        return bool(settings.infer_dates) and not is_text

    formats = column_planning.iso_formats(blocks, filter(may_hold_dates, kinds.keys() - declared_types))

    def sent_field(field: str) -> SentField:
        sent_kinds = frozenset(kinds.get(field, ()))
        return SentField(field, blocks, sent_kinds, field in keys, field in declared_types, formats.get(field))

    def plan_column(field: str) -> pa.Field:
        sent = sent_field(field)
        column, before = new_column(names[field], pa.null(), field, is_declared=field in declared.names), old.get(field)
        column = origins[field].put(column) if field in origins else column
        if kind := given.of(field):
            if before and stored_values:
                column = column_planning.converted(before, kind, sent, stored_values)
            return with_text_format(column.with_type(kind), copied_formats.get(field))
        if before and ColumnMark.UNTYPED.of(before) and sent.kinds:
            first = column_planning.typed_by_values(ColumnMark.UNTYPED.remove(before), sent, None)
            if first.type != pa.string() and not has_values(before.name):
                return first
            sent = replace(sent, iso_format=None)
        if before and stored_values:
            return column_planning.widened(before, sent, stored_values)
        if sent.kinds:
            return column_planning.typed_by_values(column, sent, before)
        is_unknown = empty_types[field] == pa.null()
        return column_planning.without_values(column, before) if is_unknown else column.with_type(empty_types[field])

    schema = pa.schema(map(plan_column, fields))
    for field, column in zip(fields, schema, strict=True):
        if field in keys and column.type == pa.string() and not text_format(column):
            column_planning.refuse_respelled_key(sent_field(field), kept.get(field), stored_values)
    widens = any(stored_form(column) != stored_form(schema.field(column.name)) for column in kept.values())
    return SchemaPlan(schema, list_changes(stored, schema) if old else [], widens)


def stored_form(column: pa.Field) -> tuple[object, ...]:
    """Return what a commit has to record of a column. Other metadata, such as a user's comment, may differ."""
    return column.name, column.type, text_format(column)


def column_names(fields: Iterable[str], stored: Mapping[str, str]) -> dict[str, str]:
    """Name a column for each field, as every Fabric engine accepts it. The `stored` names never change."""
    names, taken = dict(stored), {column.casefold() for column in stored.values()}
    new = {field: safe_name(field) for field in fields if field not in names}
    for field in sorted(new, key=lambda field: new[field] != field):  # one that is safe as it is goes first
        column = new[field]
        while column.casefold() in taken:
            column += "_" + hashlib.sha256(field.encode()).hexdigest()[:6]
        names[field] = column
        taken.add(column.casefold())
    return names


def list_changes(before: pa.Schema, after: pa.Schema) -> list[str]:
    old, new = ({one.name: column_types.type_name(one.type) for one in schema} for schema in (before, after))
    return [
        *(f"added {name} ({kind})" for name, kind in new.items() if name not in old),
        *(f"changed {name} ({old[name]} to {kind})" for name, kind in new.items() if old.get(name, kind) != kind),
        *(f"dropped {name}" for name in old if name not in new),
    ]
