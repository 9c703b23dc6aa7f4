"""Holds a table's columns fixed, for `on_schema_change: fail`."""

import pyarrow as pa
from msgspec.structs import replace

from lakehouse_kit import ConnectorError, ErrorKind, excerpt
from lakehouse_kit.protocol.receipts import METADATA_PREFIX
from target_lakehouse_delta.delta.guards import absent_columns
from target_lakehouse_delta.delta.metadata import Txn, field_name, is_undeclared
from target_lakehouse_delta.delta.request import CommitRequest, Load
from target_lakehouse_delta.delta.schema_evolution import list_changes
from target_lakehouse_delta.delta.table import Table
from target_lakehouse_delta.delta.writers.commits import plan_columns

_MAX_PRECISION = 38


def hold_columns(load: Load) -> Load:
    """Raise if the load would add, drop or retype a column. Return it with the table's columns fixed."""
    table = load.table
    writes = load.rows or load.parents or load.newly_hidden or load.method in ("overwrite", "history")
    if not (writes and _has_columns_to_hold(table, load)):
        return load
    # A field that has no value, and that nobody has declared, says nothing about the source's columns.
    known = {field for block in load.blocks for field in block.filled}
    known.update(() if load.inferred else load.declared.names)
    sent = {*load.declared.names, *(field for block in load.blocks for field in block.schema.names)}
    held = replace(load, keeps_columns=True, left_out=[one for one in sent - known if not _is_metadata(one)])
    columns = {column.name: column for column in plan_columns(held, keep_stored=load.method != "overwrite").schema}
    if load.method == "overwrite":  # a snapshot takes a newly declared type even if the old one holds its values
        own = plan_columns(load, keep_stored=False).schema
        columns |= {column.name: column for column in own if _has_declared_type(load, column)}
    absent = absent_columns.find(load)
    if (load.rows or load.method == "overwrite") and not absent_columns.are_accepted(load, absent):
        columns = {name: column for name, column in columns.items() if name not in absent}
    before, after = (
        pa.schema(one for one in schema if not _is_metadata(one.name)) for schema in (table.schema, columns.values())
    )
    if changes := list_changes(before, after):
        raise _changed(changes, "the stream")
    return absent_columns.forget_returned(held, absent)


def refuse_new_child_tables(table: Table, request: CommitRequest, stream: str, names: list[str]) -> None:
    """Under `unnest`, a new array is a new field of the table whose rows hold it, though it adds no column there."""
    if request.settings.on_schema_change == "fail" and _has_columns_to_hold(table, request):
        raise _changed([f"added the child table {name}" for name in names], repr(stream))


def _changed(changes: list[str], stream: str) -> ConnectorError:
    return ConnectorError(
        f"on_schema_change is fail, and the columns have changed: {excerpt('; '.join(changes), 800)}.",
        f"To accept that, set on_schema_change: evolve for {stream}, under streams, for one run.",
        kind=ErrorKind.DATA_REJECTED,
    )


def _has_columns_to_hold(table: Table, request: CommitRequest) -> bool:
    """An inferred schema only guesses before its first rows, and a restore to before them undoes the columns."""
    if table.rows or table.delta is None or table.metadata.get(Txn.RESTORED):
        return bool(table.rows)
    return not request.inferred or any(commit.outcome.inserted for commit in table.history())


def _has_declared_type(load: Load, column: pa.Field) -> bool:
    """Whether the column's type comes from the SCHEMA, rather than from this run's values."""
    field = field_name(column)
    if load.inferred or is_undeclared(column) or pa.types.is_null(load.declared.field(field).type):
        return False
    return not (pa.types.is_decimal(column.type) and column.type.precision == _MAX_PRECISION)


def _is_metadata(name: str) -> bool:
    return name.startswith(METADATA_PREFIX)
