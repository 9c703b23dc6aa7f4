"""Compares two tables as bags of rows: no key is needed, and a row that is there twice counts twice."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from deltalake import DeltaTable

from lakehouse_cli.tables import sql
from lakehouse_cli.tables.sql import quoted
from lakehouse_kit import DELETED_AT

Row = dict[str, Any]


class Difference(msgspec.Struct, frozen=True, kw_only=True):
    kind: Literal["changed", "only_in_source", "only_in_lakehouse"]
    copies: int
    columns: list[str] = []
    source: Row | None = None
    lakehouse: Row | None = None


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    """A changed row counts on both sides: its new form is only in the source, its old only in the lakehouse."""

    source_rows: int
    lakehouse_rows: int
    only_in_source: int
    only_in_lakehouse: int
    column_differences: list[str]
    differences: list[Difference]

    @property
    def is_match(self) -> bool:
        return not (self.only_in_source or self.only_in_lakehouse or self.column_differences)


def types_of(table: DeltaTable) -> dict[str, pa.DataType]:
    """Return the types of all columns but `_sdc_*`."""
    schema = pa.schema(table.schema().to_arrow())
    return {column.name: column.type for column in schema if not column.name.startswith("_sdc_")}


def compare(source: DeltaTable, stored: DeltaTable, keys: Sequence[str], limit: int) -> Comparison:
    ours, theirs = types_of(stored), types_of(source)
    shared = [name for name in theirs if name in ours]
    keys = keys if set(keys) <= set(shared) else []
    tables = {"source": source, "stored": stored}
    is_soft = DELETED_AT in pa.schema(stored.schema().to_arrow()).names
    live = f"stored WHERE {DELETED_AT} IS NULL" if is_soft else "stored"

    def scalar(query: str) -> int:
        return int(sql.execute(query, tables).read_all()[0][0].as_py())

    column_differences = [f"{name} is only in the source" for name in theirs if name not in ours]
    # An upsert keeps a dropped column. It is a difference while it holds values.
    column_differences += [
        f"{name} is only in the lakehouse"
        for name in ours
        if name not in theirs and scalar(f"SELECT count({quoted(name)}) FROM {live}")
    ]
    source_rows, stored_rows = scalar("SELECT count(*) FROM source"), scalar(f"SELECT count(*) FROM {live}")
    missing, surplus, sample = source_rows, stored_rows, list[tuple[Row, int]]()
    if shared:
        retyped = [name for name in shared if ours[name] != theirs[name]]
        column_differences += [
            f"{name} is {theirs[name]} in the source and {ours[name]} in the lakehouse" for name in retyped
        ]
        picked = ", ".join(f"{_comparable(name, ours[name], theirs[name])} AS c{at}" for at, name in enumerate(shared))
        columns = ", ".join(f"c{at}" for at in range(len(shared)))
        order = ", ".join(f"c{shared.index(name)}" for name in dict.fromkeys([*keys, *shared]))
        both = f"SELECT {picked}, 1 AS side FROM source UNION ALL SELECT {picked}, -1 AS side FROM {live}"
        query = f"SELECT {columns}, sum(side) AS n FROM ({both}) GROUP BY {columns} HAVING n <> 0 ORDER BY {order}"
        missing = surplus = 0
        for batch in sql.execute(query, tables):
            missing += pc.sum(pc.max_element_wise(batch["n"], 0), min_count=0).as_py()
            surplus -= pc.sum(pc.min_element_wise(batch["n"], 0), min_count=0).as_py()
            for row in batch[: max(4 * limit - len(sample), 0)].to_pylist():
                *values, copies = row.values()
                sample.append((dict(zip(shared, values, strict=True)), copies))
    return Comparison(
        source_rows=source_rows,
        lakehouse_rows=stored_rows,
        only_in_source=missing,
        only_in_lakehouse=surplus,
        column_differences=column_differences,
        differences=pair(sample, keys, limit),
    )


def _comparable(name: str, one: pa.DataType, other: pa.DataType) -> str:
    """Types differ only where the source has a value that the stored column cannot hold."""
    numeric = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    if one == other or all(any(test(kind) for test in numeric) for kind in (one, other)):
        return quoted(name)
    return f"CAST({quoted(name)} AS VARCHAR)"


def pair(rows: Sequence[tuple[Row, int]], keys: Sequence[str], limit: int) -> list[Difference]:
    """Join the two forms of a changed row: by key, or else the nearest that has most of its values.

    A positive count is of copies that only the source has. This only shapes the report, never the verdict.
    """
    left, found = list(rows), list[Difference]()
    while left and len(found) < limit:
        row, copies = left.pop(0)
        candidates = [(_changed(row, other), at) for at, (other, times) in enumerate(left) if times == -copies]
        candidates = [
            (changed, at)
            for changed, at in candidates
            if (not set(changed) & set(keys) if keys else 2 * len(changed) <= len(row))
        ]
        changed, at = min(candidates, key=lambda candidate: len(candidate[0]), default=([], None))
        other = None if at is None else left.pop(at)[0]
        source, lakehouse = (row, other) if copies > 0 else (other, row)
        kind: Any = "changed" if other else "only_in_source" if source else "only_in_lakehouse"
        found.append(Difference(kind=kind, copies=abs(copies), columns=changed, source=source, lakehouse=lakehouse))
    return found


def _changed(one: Row, other: Row) -> list[str]:
    return [name for name in one if repr(one[name]) != repr(other[name])]  # as text, NaN equals itself
