"""Chooses a load's partition columns, and refuses the values that a partition's folder cannot hold."""

from urllib.parse import quote

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_kit import ConnectorError, ErrorKind, classified_as
from target_lakehouse_delta.delta.metadata import HISTORY_COLUMNS, IS_CURRENT
from target_lakehouse_delta.delta.request import Load
from target_lakehouse_delta.delta.schema_evolution import SchemaPlan
from target_lakehouse_delta.delta.table import Table

_READ_AS_NULL = pa.array(["", "__HIVE_DEFAULT_PARTITION__"])
_MAX_FOLDER_NAME = 255
_MAX_IN_OBJECT_STORE = 800  # a whole path may have 1,024 characters


def wanted_columns(load: Load, plan: SchemaPlan) -> list[str]:
    table, wanted = load.table, load.settings.partition_by
    columns = table.partition_columns if wanted is None else [plan.column(name, "partition_by").name for name in wanted]
    if load.method == "history":
        return [IS_CURRENT, *(name for name in columns if name != IS_CURRENT)]
    return [name for name in columns if not (table.is_history_table and name in HISTORY_COLUMNS)]


def choose_columns(load: Load, plan: SchemaPlan, *, overwrite: bool) -> list[str]:
    table, columns, stored = load.table, wanted_columns(load, plan), load.table.partition_columns
    if columns != stored and table.delta and not overwrite:
        raise ConnectorError(
            f"partition_by is {columns}, but the table is partitioned by {stored}.",
            "Match it, or run once with load_method: overwrite.",
            kind=ErrorKind.CONFIGURATION,
        )
    if columns and set(columns) >= set(plan.schema.names):
        raise ConnectorError(
            "partition_by names every column, which leaves none for the files.",
            "Name fewer.",
            kind=ErrorKind.CONFIGURATION,
        )
    for block in load.blocks if columns else ():
        batch = plan.conform(block.load(), columns)
        for name in columns:
            if batch[name].type == pa.string():
                _check_values(table, name, pc.unique(batch[name]).drop_null())
    return columns


@classified_as(ErrorKind.DATA_REJECTED)
def _check_values(table: Table, column: str, values: pa.Array) -> None:
    if pc.any(pc.is_in(values, _READ_AS_NULL)).as_py():
        raise ConnectorError(
            f"the partition column {column!r} holds empty text, which Delta would store as null.",
            "Partition by another column, or replace the value with a stream map.",
        )
    limit = _MAX_FOLDER_NAME if table.store.is_local else _MAX_IN_OBJECT_STORE
    longest = max((len(f"{column}={quote(value, safe='')}".encode()) for value in values.to_pylist()), default=0)
    if longest > limit and not table.has_column_mapping:  # such a table has no partition folders
        raise ConnectorError(
            f"a value of the partition column {column!r} is too long for a folder name: {longest:,} characters once "
            f"percent-encoded, and {limit} is the limit.",
            "Partition by another column, or by a hash from a stream map.",
        )
