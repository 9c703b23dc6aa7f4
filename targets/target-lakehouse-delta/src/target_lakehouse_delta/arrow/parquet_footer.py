"""Reads what a Parquet file's footer says about its values, and checks that against the values themselves.

Engines skip row groups by the footer's statistics, so a file may join a table only if they are true.
"""

from collections.abc import Iterable
from decimal import Decimal
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from target_lakehouse_delta.arrow.arrow_columns import is_stored

# What Spark and Fabric's other engines all read.
_CODECS = {"SNAPPY", "ZSTD", "GZIP"}
_ENCODINGS = {"PLAIN", "PLAIN_DICTIONARY", "RLE_DICTIONARY", "RLE", "BIT_PACKED"}


class GroupStatistics(NamedTuple):
    """The footer's claims about one row group."""

    rows: int
    nulls: list[int]  # for each column
    bounds: pa.RecordBatch  # each column's minimum and maximum, or two nulls if the footer has none


def read_statistics(reader: Any) -> list[GroupStatistics] | None:
    """Return the statistics of each row group, or None if the file's format keeps it out of a table."""
    schema, footer = reader.schema_arrow, reader.metadata
    if not all(map(is_stored, schema.types)) or len(set(schema.names)) != footer.num_columns:
        return None
    found = []
    for group in map(footer.row_group, range(footer.num_row_groups)):
        chunks = [group.column(at) for at in range(group.num_columns)]
        if group.sorting_columns or not all(map(_is_portable, chunks, schema.types)):
            return None
        try:
            bounds = pa.record_batch(list(map(_bounds, chunks, schema.types)), names=schema.names)
        except ValueError:
            return None
        found.append(GroupStatistics(group.num_rows, [chunk.statistics.null_count for chunk in chunks], bounds))
    return found if sum(group.rows for group in found) == footer.num_rows else None


def sample_rows(groups: list[GroupStatistics]) -> pa.RecordBatch:
    """Return a few rows that have each column's extremes, and a null wherever the file has one."""
    samples = []
    for group in groups:
        columns = []
        for ends, nulls in zip(group.bounds.columns, group.nulls, strict=True):
            filled = ends.fill_null(pa.scalar("0").cast(ends.type)) if ends.null_count and nulls < group.rows else ends
            columns.append(filled.take(pa.array([0, 1, None if nulls else 0])))
        samples.append(pa.record_batch(columns, schema=group.bounds.schema))
    return pa.concat_batches(samples)


def describes(group: GroupStatistics, batches: Iterable[pa.RecordBatch]) -> bool:
    """Return whether the statistics are true of the row group's batches."""
    nulls = [0] * len(group.nulls)
    for batch in batches:
        for at, (array, bounds) in enumerate(zip(batch.columns, group.bounds.columns, strict=True)):
            nulls[at] += array.null_count
            if not bounds.null_count:
                found = pc.min_max(array)
                if pc.less(found["min"], bounds[0]).as_py() or pc.greater(found["max"], bounds[1]).as_py():
                    return False
    return nulls == group.nulls


def _is_portable(chunk: Any, kind: pa.DataType) -> bool:
    # Engines also skip rows by page indexes and Bloom filters, which pyarrow cannot read and so cannot check.
    has_index = chunk.has_column_index or chunk.has_offset_index or chunk.bloom_filter_offset
    is_unusual = chunk.physical_type == "INT96" or (chunk.physical_type == "BYTE_ARRAY" and kind != pa.string())
    is_readable = chunk.compression in _CODECS and _ENCODINGS.issuperset(chunk.encodings) and not chunk.file_path
    return bool(is_readable and not (has_index or is_unusual) and chunk.statistics and chunk.statistics.has_null_count)


def _bounds(chunk: Any, kind: pa.DataType) -> pa.Array:
    """Raise `ValueError` if they are unusable, or missing for no good reason."""
    statistics = chunk.statistics
    if not statistics.has_min_max:  # writers give none for long text, or for NaN
        if kind in (pa.string(), pa.float64()) or statistics.null_count == chunk.num_values:
            return pa.nulls(2, kind)
        raise ValueError("no bounds")
    ends = [statistics.min_raw, statistics.max_raw]
    if pa.types.is_decimal(kind):
        unscaled = (int.from_bytes(end, signed=True) if isinstance(end, bytes) else end for end in ends)
        ends = [Decimal(f"{number}e{-kind.scale}") for number in unscaled]
    if not ends[0] <= ends[1]:  # also if one is NaN
        raise ValueError("no order")
    return pa.array(ends, kind)
