"""A delivery's rows with the last row of each key only, and its deletes set apart."""

from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from target_lakehouse_delta.lakehouse.delivery import DELETED_AT, Delivery
from target_lakehouse_delta.lakehouse.layout import Layout

# No column of a table has a space in its name.
IS_DELETE = "is delete"
_ROW = "row number"
_JOIN_ROWS = 500_000


class KeyedRows:
    def __init__(self, delivery: Delivery, layout: Layout) -> None:
        self._blocks = delivery.blocks
        self._layout = layout
        self._deletes = delivery.hard_delete and any(DELETED_AT in block.filled for block in self._blocks)
        self.keys = [layout.column(key, "key_properties") for key in delivery.keys] if self._blocks else []
        self._is_last = self._find_last_rows() if self.keys else None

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
        ours = pa.Table.from_batches(self.flagged(self.keys))
        for batch in rebatch(stored, _JOIN_ROWS):
            numbers = pa.arange(0, len(batch))
            matched = pa.table(batch.select(self.keys).append_column(_ROW, numbers)).join(
                ours, self.keys, join_type="inner"
            )
            deleted = pc.sum(matched[IS_DELETE]).as_py() or 0
            yield batch.filter(pc.invert(pc.is_in(numbers, matched[_ROW]))), len(matched) - deleted, deleted

    def _is_delete(self, fields: pa.RecordBatch) -> pa.Array:
        if not self._deletes or DELETED_AT not in fields.schema.names:
            return pa.repeat(False, len(fields))
        marks = fields[DELETED_AT]
        return pc.fill_null(pc.not_equal(marks, ""), False) if marks.type == pa.string() else pc.is_valid(marks)

    def _find_last_rows(self) -> pa.Array | None:
        """A mask over all rows, or None if no key repeats."""
        keys = pa.Table.from_batches(self._layout.conform(block.load(), self.keys) for block in self._blocks)
        numbers = pa.arange(0, len(keys))
        groups = keys.append_column(_ROW, numbers).group_by(self.keys, use_threads=False).aggregate([(_ROW, "max")])
        return None if len(groups) == len(keys) else pc.is_in(numbers, groups.column(groups.num_columns - 1))


def rebatch(batches: Iterable[pa.RecordBatch], rows: int) -> Iterator[pa.RecordBatch]:
    """The same rows in batches of `rows` or more, or of 32 MB."""
    waiting: list[pa.RecordBatch] = []
    count = size = 0
    for batch in batches:
        waiting.append(batch)
        count, size = count + len(batch), size + batch.nbytes
        if count >= rows or size >= 32 << 20:
            yield pa.concat_batches(waiting)
            waiting, count, size = [], 0, 0
    if waiting:
        yield pa.concat_batches(waiting)
