"""Reads what a load does to each row of a stream's table, since the same has to happen to its children."""

from datetime import UTC, datetime
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from lakehouse_kit import DELETED_AT, ConnectorError, ErrorKind
from lakehouse_kit.protocol.receipts import COMMIT_POSITION, COMMIT_TIME, UNCHANGED_FIELDS
from target_lakehouse_delta.arrow.timestamps import TIMESTAMP
from target_lakehouse_delta.checks.groups import group_numbers, has_repeats, last_in_group
from target_lakehouse_delta.checks.load_view import supersedes
from target_lakehouse_delta.delta.keys import IS_DELETE, Key, is_deleted
from target_lakehouse_delta.delta.metadata import Origin
from target_lakehouse_delta.delta.request import ROW_NUMBER, Load
from target_lakehouse_delta.delta.schema_evolution import SchemaPlan
from target_lakehouse_delta.delta.writers import stored_rows

_SHARED = pa.schema({DELETED_AT: TIMESTAMP, COMMIT_TIME: TIMESTAMP, COMMIT_POSITION: pa.int64()})
_FACTS = pa.schema([(ROW_NUMBER, pa.int64()), (IS_DELETE, pa.bool_()), *_SHARED, (UNCHANGED_FIELDS, pa.string())])


class ParentRows(Struct, frozen=True):
    """The rows that the guards and the checks have left in a load, in order."""

    keys: pa.Table
    groups: pa.Array | None  # a number for each key, unless no key comes twice
    #: A row with no number was not sent: it deletes a key, or keeps the stored row in place of a rejected one.
    numbers: pa.Array
    is_delete: pa.Array
    shared: dict[str, pa.Array]  # the columns that a row's children take from it, if any row has a value
    unchanged: pa.Array  # the fields that a change log has left out, as lines of text

    def only(self, is_kept: pa.Array) -> Self:
        if not is_kept.false_count:
            return self
        shared = {name: values.filter(is_kept) for name, values in self.shared.items()}
        numbers, is_delete, unchanged = (one.filter(is_kept) for one in (self.numbers, self.is_delete, self.unchanged))
        groups = self.groups and self.groups.filter(is_kept)
        return type(self)(self.keys.filter(is_kept), groups, numbers, is_delete, shared, unchanged)

    @property
    def is_last(self) -> pa.Array:
        every_row = pa.repeat(True, len(self.numbers))
        if self.groups is None:
            return every_row
        return pc.equal(last_in_group(self.groups, every_row), pa.arange(0, len(every_row)))

    @property
    def is_kept(self) -> pa.Array:
        """Which are stored rows that stay in place of rejected ones."""
        is_soft_delete = pc.is_valid(self.shared[DELETED_AT]) if DELETED_AT in self.shared else False
        return pc.and_not(pc.is_null(self.numbers), pc.or_(self.is_delete, is_soft_delete))

    def successors(self) -> pa.Array:
        """Return for each row the place of the next one with its key, or null."""
        if self.groups is None:
            return pa.nulls(len(self.numbers), pa.int64())
        order = pc.sort_indices(self.groups).cast(pa.int64())
        following = pa.concat_arrays([order.slice(1), pa.nulls(1, pa.int64())])
        return pc.if_else(self.is_last, None, following.take(pc.inverse_permutation(order)))

    def that_bring(self, field: str | None) -> Self:
        """Leave out the versions in which a change log did not send the field, since it had not changed."""
        if self.groups is None or self.unchanged.null_count == len(self.unchanged):
            return self
        naming = [text for text in pc.unique(self.unchanged).drop_null().to_pylist() if field in text.split("\n")]
        return self.only(pc.or_(self.is_last, pc.invert(pc.is_in(self.unchanged, pa.array(naming, pa.string())))))


def read(load: Load, plan: SchemaPlan, key_fields: list[str], *, keeps_deleted: bool) -> ParentRows:
    """`keeps_deleted` says that a delete is a soft one, and so the children of a row's earlier versions stay too."""
    is_history = load.method == "history"
    if load.parents and load.keys:
        load = stored_rows.delete_former_children(load, plan)
    has_deletes = not (load.receipt and load.is_snapshot) and (is_history or (load.hard_delete and bool(load.keys)))
    key, now = Key(plan, key_fields if load.blocks else (), load.comparisons), datetime.now(UTC)
    keys, facts = [], []
    for block in load.blocks:
        batch = block.load()
        wanted = block.filled & {ROW_NUMBER, *(load.commit_columns if is_history else ())}
        columns = {name: batch[name] for name in wanted if batch[name].type == _FACTS.field(name).type}
        columns[IS_DELETE] = is_deleted(batch) if has_deletes else pa.repeat(False, len(batch))
        if keeps_deleted and DELETED_AT in block.filled:
            times = batch[DELETED_AT] if batch[DELETED_AT].type == TIMESTAMP else pa.scalar(now, TIMESTAMP)
            columns[DELETED_AT] = pc.if_else(is_deleted(batch), times, None)
        keys.append(key.values(batch))
        facts.append(pa.table(columns))
    table = pa.concat_tables([_FACTS.empty_table(), *facts], promote_options="default")
    found = {name: table[name].combine_chunks() for name in _FACTS.names}
    shared = {name: found[name] for name in _SHARED.names if found[name].null_count < len(table)}
    values = pa.Table.from_batches(keys, key.schema)
    is_generated = Origin("row_id") in map(Origin.of, key.schema)  # and so unique
    groups = pa.arange(0, 0) if is_generated else group_numbers(values)
    repeats = len(groups) and has_repeats(groups, pa.repeat(True, len(groups)))
    if groups.null_count or (repeats and not supersedes(load)):
        raise ConnectorError(
            f"its key {key_fields} is {'repeated' if repeats else 'null'} in a row, so that row's children could not "
            "be told from others.",
            "Set key_properties for it under streams to columns that are unique, or to [] to have a key generated.",
            kind=ErrorKind.DATA_REJECTED,
        )
    rows = ParentRows(
        values, groups if repeats else None, found[ROW_NUMBER], found[IS_DELETE], shared, found[UNCHANGED_FIELDS]
    )
    has_versions = (keeps_deleted and load.method == "upsert") or (is_history and COMMIT_POSITION in shared)
    return rows if has_versions else rows.only(rows.is_last)
