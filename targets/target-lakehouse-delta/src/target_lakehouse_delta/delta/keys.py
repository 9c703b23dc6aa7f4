"""Compares keys as the source does, and finds the stored rows that have given keys."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from target_lakehouse_delta.delta.layout import Layout
from target_lakehouse_delta.delta.table import Table, quoted
from target_lakehouse_delta.storage.spool import rebatch

#: The types whose file statistics are exact, so that a filter on them may skip files.
EXACT_TYPES = (pa.int64(), pa.string(), pa.date32())
_LEFT, _RIGHT = "left row", "right row"  # no column that we name has a space
_JOIN_ROWS = 500_000
_MAX_LISTED_VALUES = 1000
_MAX_LISTED_BYTES = 64 << 10


@dataclass(frozen=True)
class Key:
    """The columns of a layout by which rows are matched."""

    layout: Layout
    columns: list[str]
    case_insensitive: frozenset[str] = frozenset()

    @classmethod
    def of(cls, layout: Layout, fields: Sequence[str], case_insensitive: Iterable[str] = ()) -> "Key":
        columns = {field: layout.column(field, "key_properties") for field in fields}
        folded = (columns[field] for field in case_insensitive if field in columns)
        texts = frozenset(name for name in folded if layout.schema.field(name).type == pa.string())
        return cls(layout, list(columns.values()), texts)

    @property
    def is_plain(self) -> bool:
        """Whether equal keys have equal bytes, so that the Delta library matches them as `values` does."""
        types = (self.layout.schema.field(name).type for name in self.columns)
        return not (self.case_insensitive or any(map(pa.types.is_floating, types)))

    def values(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """The batch's keys, with one spelling for those that are equal: `Ann` and `ann`, -0.0 and 0.0, or two NaNs."""
        keys = self.layout.conform(batch, self.columns)
        return pa.record_batch([self._normalized(name, keys[name]) for name in self.columns], schema=keys.schema)

    def _normalized(self, name: str, array: pa.Array) -> pa.Array:
        if pa.types.is_floating(array.type):
            zero, nan = (pa.scalar(value, array.type) for value in (0.0, float("nan")))
            return pc.if_else(pc.is_nan(array), nan, pc.add(array, zero))
        return pc.utf8_lower(array) if name in self.case_insensitive else array

    def all_values(self, batches: Iterable[pa.RecordBatch]) -> pa.Table:
        schema = pa.schema([self.layout.schema.field(name) for name in self.columns])
        return pa.Table.from_batches(rebatch(map(self.values, batches), 100_000), schema)

    def matches(
        self, batches: Iterable[pa.RecordBatch], wanted: pa.Table
    ) -> Iterator[tuple[pa.RecordBatch, pa.Array, pa.Array]]:
        """The rows in large batches, each with two arrays: its rows that have a `wanted` key, and that key's row."""
        right = wanted.select(self.columns).append_column(_RIGHT, pa.arange(0, len(wanted)))
        for batch in rebatch(batches, _JOIN_ROWS):
            left = pa.table(self.values(batch).append_column(_LEFT, pa.arange(0, len(batch))))
            smaller, larger = sorted((left, right), key=len)  # Arrow hashes the right-hand side
            pairs = larger.join(smaller, self.columns, join_type="inner").select([_LEFT, _RIGHT]).sort_by(_LEFT)
            yield batch, pairs[_LEFT].combine_chunks(), pairs[_RIGHT].combine_chunks()

    def candidates(self, table: Table, wanted: pa.Table, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
        """Stored rows in the layout's types: all that have a `wanted` key, and perhaps others."""
        stored = table.schema.names
        if len(wanted) and set(self.columns) <= set(stored):
            present = columns and [name for name in dict.fromkeys(columns) if name in stored]
            for batch in table.scan(present, self.predicate(table, wanted)):
                yield self.layout.conform(batch, present)

    def predicate(self, table: Table, wanted: pa.Table) -> str | None:
        """SQL that holds for every row with a `wanted` key, or None if no column can narrow the search."""
        stored = {column.name: column.type for column in table.schema}
        usable = [
            name
            for name in self.columns
            if name not in self.case_insensitive and stored.get(name) == wanted[name].type in EXACT_TYPES
        ]
        return " AND ".join(filter(None, (_one_of(name, wanted[name]) for name in usable))) or None


def _one_of(column: str, values: pa.ChunkedArray) -> str | None:
    distinct = pc.unique(values).drop_null()
    if not len(distinct):
        return None
    if len(distinct) <= _MAX_LISTED_VALUES and distinct.nbytes <= _MAX_LISTED_BYTES:
        return f"{quoted(column)} IN ({', '.join(map(_literal, distinct.to_pylist()))})"
    low, high = map(_literal, pc.min_max(distinct).as_py().values())
    return f"{quoted(column)} >= {low} AND {quoted(column)} <= {high}"


def _literal(value: object) -> str:
    return str(value) if isinstance(value, int) else "'" + str(value).replace("'", "''") + "'"
