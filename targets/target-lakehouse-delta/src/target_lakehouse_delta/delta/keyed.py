"""A request's rows with the last row of each key only, and its deletes set apart."""

from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_kit import DELETED_AT
from target_lakehouse_delta.delta.keys import Key
from target_lakehouse_delta.delta.layout import Layout
from target_lakehouse_delta.delta.request import CommitRequest

# No column of a table has a space in its name.
IS_DELETE = "is delete"
_ROW = "row number"
_GROUP_ROWS = 700_000
_MAX_PARTS = 32


class KeyedRows:
    def __init__(self, request: CommitRequest, layout: Layout, *, keeps_duplicates: bool = False) -> None:
        self._blocks = request.blocks
        self._layout = layout
        self._deletes = request.hard_delete and any(DELETED_AT in block.filled for block in self._blocks)
        self.key = Key.of(layout, request.keys if self._blocks else (), request.case_insensitive)
        self.keys = self.key.columns
        self._is_last = self._find_last_rows() if self.keys and not keeps_duplicates else None

    def flagged(self, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
        """The rows in the table's columns, and `IS_DELETE`."""
        start = 0
        for block in self._blocks:
            fields = block.load()
            batch = self._layout.conform(fields, columns).append_column(IS_DELETE, self._is_delete(fields))
            yield batch if self._is_last is None else batch.filter(self._is_last.slice(start, block.rows))
            start += block.rows

    def live(self) -> Iterator[pa.RecordBatch]:
        for batch in self.flagged():
            kept = batch.filter(pc.invert(batch[IS_DELETE])) if self._deletes else batch
            yield kept.drop_columns(IS_DELETE)

    def count_live(self) -> int:
        if self._deletes:
            return sum(map(len, self.live()))
        return sum(block.rows for block in self._blocks) if self._is_last is None else self._is_last.true_count

    def split(self, stored: Iterable[pa.RecordBatch]) -> Iterator[tuple[pa.RecordBatch, int, int]]:
        """For stored rows: those that no key here touches, and how many are updated and deleted."""
        if not self.keys:
            yield from ((batch, 0, 0) for batch in stored)
            return
        is_delete = pa.concat_arrays([batch[IS_DELETE] for batch in self.flagged(self.keys)]) if self._deletes else None
        for batch, theirs, ours in self.key.matches(stored, self.key.all_values(self.flagged(self.keys))):
            deleted = 0 if is_delete is None else is_delete.take(ours).true_count
            yield batch.filter(pc.invert(pc.is_in(pa.arange(0, len(batch)), theirs))), len(theirs) - deleted, deleted

    def _is_delete(self, fields: pa.RecordBatch) -> pa.Array:
        return is_deleted(fields) if self._deletes else pa.repeat(False, len(fields))

    def _find_last_rows(self) -> pa.Array | None:
        """A mask over all rows, or None if no key repeats."""
        keys = self.key.all_values(block.load() for block in self._blocks)
        is_last = None
        for in_range in _key_ranges(keys):
            part = keys.filter(in_range)
            numbers = pa.arange(0, len(part))
            groups = part.append_column(_ROW, numbers).group_by(self.keys, use_threads=False).aggregate([(_ROW, "max")])
            if len(groups) < len(part):
                is_last = pa.repeat(True, len(keys)) if is_last is None else is_last
                is_last = pc.replace_with_mask(is_last, in_range, pc.is_in(numbers, groups.columns[-1]))
        del keys
        pa.default_memory_pool().release_unused()  # the Delta writer has an allocator of its own
        return is_last


def is_deleted(batch: pa.RecordBatch) -> pa.Array:
    """Which rows have a `_sdc_deleted_at`."""
    if DELETED_AT not in batch.schema.names:
        return pa.repeat(False, len(batch))
    times = batch[DELETED_AT]
    return pc.fill_null(pc.not_equal(times, ""), False) if times.type == pa.string() else pc.is_valid(times)


def _key_ranges(keys: pa.Table) -> Iterator[pa.Array]:
    """Masks that split the rows by key. Grouping takes about 150 bytes a row, so it gets a part at a time."""
    parts = min(len(keys) // _GROUP_ROWS + 1, _MAX_PARTS)
    rest = pa.repeat(True, len(keys))
    if parts > 1:
        sample = pa.concat_tables(keys.slice(row, 1) for row in range(0, len(keys), len(keys) // (16 * parts) + 1))
        name = max(keys.column_names, key=lambda name: pc.count_distinct(sample[name]).as_py())
        ordered = sample[name].sort()
        if pa.types.is_floating(ordered.type):  # nothing is less than NaN, which sorts last
            ordered = pc.if_else(pc.is_nan(ordered), float("inf"), ordered)
        for part in range(1, parts):
            below = pc.less(keys[name], ordered[len(ordered) * part // parts]).combine_chunks()
            yield pc.and_(rest, below)
            rest = pc.invert(below)
    yield rest
