"""Runs SQL over Delta tables, with the DataFusion engine inside the Delta library."""

import os
import threading
from collections.abc import Callable, Mapping
from typing import Any

import pyarrow as pa
from deltalake import DeltaTable, QueryBuilder

from lakehouse_kit import in_background
from target_lakehouse_delta.public import with_exact_decimals

_STACK_BYTES = 200 << 20  # addresses only: memory is taken as it is used


def with_deep_stacks(work: Callable[[], None]) -> None:
    """The engine recurses once for each term or step of a query, and a full stack would end the process.

    It sizes its own threads when it first opens a table, so that must be part of `work`.
    """
    os.environ["RUST_MIN_STACK"] = str(_STACK_BYTES // 4)
    previous = threading.stack_size(_STACK_BYTES)
    done = in_background(work)
    threading.stack_size(previous)
    try:
        done.result()
    except (KeyboardInterrupt, SystemExit) as stop:  # Python aborts if it winds down while the engine is at work
        os._exit(getattr(stop, "code", 130))


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def schema_of(table: DeltaTable) -> pa.Schema:
    return pa.schema(table.schema().to_arrow())


def is_numeric(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind))


def scalar(sql: str, tables: Mapping[str, DeltaTable]) -> Any:
    return execute(sql, tables).read_all()[0][0].as_py()


def execute(
    sql: str, tables: Mapping[str, DeltaTable], unions: Mapping[str, list[str]] | None = None
) -> pa.RecordBatchReader:
    """Run a query. A table's name may have a schema before a dot. Each of `unions` is a view of some of the tables."""
    engine = QueryBuilder()
    for name, table in tables.items():
        if "." in name:
            engine.execute(f"CREATE SCHEMA IF NOT EXISTS {quoted(name.partition('.')[0])}")
        engine.register(_qualified(name), table)
    for name, members in (unions or {}).items():
        union = " UNION ALL BY NAME ".join(f"SELECT * FROM {_qualified(member)}" for member in members)
        engine.execute(f"CREATE VIEW {quoted(name)} AS {union}")
    result = pa.RecordBatchReader.from_stream(engine.execute(with_exact_decimals(sql, engine)))
    names: list[str] = []
    for column in result.schema:  # a join can give two columns one name
        name = column.name
        while name in names:
            name += "_"
        names.append(name)
    schema = pa.schema(zip(names, map(_stored_type, result.schema.types), strict=True))
    batches = (batch.rename_columns(names).cast(schema, safe=False) for batch in result)
    return pa.RecordBatchReader.from_batches(schema, batches)


def _qualified(name: str) -> str:
    return ".".join(map(quoted, name.split(".", 1)))


def _stored_type(kind: pa.DataType) -> pa.DataType:
    """Return the type that a table would hold such values in."""
    if pa.types.is_dictionary(kind):
        return _stored_type(kind.value_type)
    if pa.types.is_string_view(kind) or pa.types.is_large_string(kind):
        return pa.string()
    if pa.types.is_time64(kind):
        return pa.time64("us")
    if pa.types.is_duration(kind):
        return pa.duration("us")
    return pa.timestamp("us", kind.tz) if pa.types.is_timestamp(kind) else kind
