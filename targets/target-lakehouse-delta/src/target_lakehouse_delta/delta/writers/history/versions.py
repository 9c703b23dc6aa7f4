"""Works out the versions of each key from its events. It does no I/O.

An event is a row in the table's columns, with its time in `_valid_from` and the columns that this module names. A key's
stored events come first: the ends of its closed versions, as deletes, and its current version. What the tap sent
follows, in order.
"""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_kit import ConnectorError, ErrorKind
from target_lakehouse_delta.arrow.timestamps import TIMESTAMP
from target_lakehouse_delta.delta.keys import IS_DELETE, Key
from target_lakehouse_delta.delta.metadata import IS_CURRENT, VALID_FROM, VALID_TO, Origin, field_name
from target_lakehouse_delta.delta.writers.history.columns import Comparison, differ, differ_in_value

POSITION, UNCHANGED, _KEY_ID = "log position", "unchanged fields", "key id"  # a table's columns have no spaces
#: `POSITION` is null in a stored event. Sent events of one position are one transaction.
EVENT_COLUMNS = pa.schema({IS_DELETE: pa.bool_(), POSITION: pa.int64(), UNCHANGED: pa.string()})


class Versions(NamedTuple):
    rows: pa.RecordBatch  # in place of the current versions among the events
    inserted: int  # versions that follow no other
    updated: int  # versions that replace another, and current ones that have only taken new values
    deleted: int  # versions that closed with none to follow


def of_events(
    events: pa.RecordBatch, key: Key, comparison: Comparison, *, closes_at: int | None, has_unique_keys: bool
) -> Versions:
    """With `closes_at`, a key that was not sent closes then. With `has_unique_keys`, no key may be sent twice."""
    events = _last_of_transactions(_fill_unchanged(_sorted_by_key(events, key)), key, has_unique_keys=has_unique_keys)
    is_stored, is_delete = pc.is_null(events[POSITION]), events[IS_DELETE]
    follows_row = _follows_row(events)
    is_same = pc.and_not(follows_row, _differs_from_previous(events, comparison))
    # Each event that is not a repeat of the row before it starts a period, which is a version unless it is a delete.
    first = pc.indices_nonzero(pc.or_(is_delete, pc.invert(is_same))).cast(pa.int64())
    last = pc.subtract(_next(first, len(events)), 1)
    is_version, was_stored = pc.invert(is_delete.take(first)), is_stored.take(first)
    has_next = _same_as_next(events[_KEY_ID].take(first))
    may_move = pc.and_not(_previous(has_next, False), pc.and_(was_stored, is_version))
    starts = _increasing(events[VALID_FROM].take(first).cast(pa.int64()), may_move)
    ends = pc.if_else(has_next, _next(starts, None), None)
    if closes_at is not None:
        is_gone = pc.and_not(is_stored.take(last), has_next)
        ends = pc.if_else(is_gone, pc.max_element_wise(pc.add(starts, 1), closes_at), ends)

    replaced = pc.and_(has_next, _next(is_version, False)).filter(is_version).true_count
    first, last, starts, ends, was_stored = (one.filter(is_version) for one in (first, last, starts, ends, was_stored))
    added = {VALID_FROM: starts.cast(TIMESTAMP), VALID_TO: ends.cast(TIMESTAMP), IS_CURRENT: pc.is_null(ends)}
    columns = {
        name: added[name] if name in added else events[name].take(last if name in comparison.overwritten else first)
        for name in key.plan.schema.names
    }
    has_new_values = (differ(events[name].take(first), columns[name]) for name in comparison.overwritten)
    amended = pc.and_(_any(has_new_values, len(first)), pc.and_(was_stored, added[IS_CURRENT])).true_count
    rows = pa.record_batch(list(columns.values()), schema=key.plan.schema)
    return Versions(rows, was_stored.false_count - replaced, replaced + amended, len(ends) - ends.null_count - replaced)


def _sorted_by_key(events: pa.RecordBatch, key: Key) -> pa.RecordBatch:
    """Number the keys, and bring each key's events together in their order. Numbers sort much faster than text."""
    ids = pa.repeat(0, len(events)) if key.columns else pa.arange(0, len(events))
    for count, values in enumerate(key.values(events).columns):
        if count > 1:  # the product of three columns' counts could overflow
            ids = pc.dictionary_encode(ids).indices.cast(pa.int64())
        encoded = pc.dictionary_encode(values, null_encoding="encode")
        ids = pc.add(pc.multiply(ids, len(encoded.dictionary)), encoded.indices)
    return events.append_column(_KEY_ID, ids).take(pc.sort_indices(ids))


def _fill_unchanged(events: pa.RecordBatch) -> pa.RecordBatch:
    """Where the change log left a value out, take it from the row before.

    The tap has sent the value that the source has now. A key's last row keeps that, so no mistake can last.
    """
    lists = events[UNCHANGED]
    if lists.null_count == len(lists):
        return events
    may_fill = pc.and_(_follows_row(events), _same_as_next(events[_KEY_ID]))
    distinct = pc.unique(lists).drop_null().to_pylist()
    for at, column in enumerate(events.schema):
        origin = Origin.of(column)
        field = origin.path[0] if origin and origin.is_data else field_name(column)
        if naming := [text for text in distinct if field in text.split("\n")]:
            is_left_out = pc.and_(may_fill, pc.is_in(lists, pa.array(naming)))
            sources = pc.fill_null_forward(pc.if_else(is_left_out, None, pa.arange(0, len(events))))
            events = events.set_column(at, column, events.column(at).take(sources))
    return events


def _last_of_transactions(events: pa.RecordBatch, key: Key, *, has_unique_keys: bool) -> pa.RecordBatch:
    """Keep a key's last event of each transaction, since no reader of the source ever saw the others."""
    positions, has_next = events[POSITION], _same_as_next(events[_KEY_ID])
    if pc.and_(pc.is_null(positions), _follows_row(events)).true_count:
        raise ConnectorError(
            f"the table has several current rows for one value of the key {key.columns}.",
            "Set key_properties to columns that are unique, or give the stream another table under streams.",
            kind=ErrorKind.DATA_REJECTED,
        )
    is_superseded = pc.and_(has_next, _same_as_next(positions))
    if not is_superseded.true_count:
        return events
    if has_unique_keys:
        raise ConnectorError(
            f"the snapshot has several rows for one value of the key {key.columns}.",
            "Set key_properties for the stream, under streams, to columns that are unique.",
            kind=ErrorKind.DATA_REJECTED,
        )
    return events.filter(pc.invert(is_superseded))


def _follows_row(events: pa.RecordBatch) -> pa.Array:
    """Return which events come right after a row of their key, as opposed to a delete or nothing."""
    return _previous(pc.and_not(_same_as_next(events[_KEY_ID]), events[IS_DELETE]), False)


def _differs_from_previous(events: pa.RecordBatch, comparison: Comparison) -> pa.Array:
    before, after = events.slice(0, len(events) - 1), events.slice(1)

    def differences() -> Iterator[pa.Array]:
        for name in comparison.tracked:
            unequal = differ(before[name], after[name])
            if at := comparison.added_at.get(name):
                is_older = pc.less(before[VALID_FROM], pa.scalar(at, TIMESTAMP))
                was_not_read = pc.and_(pc.and_(is_older, pc.is_null(before[POSITION])), pc.is_null(before[name]))
                unequal = pc.and_not(unequal, was_not_read)
            if name in comparison.widened:
                is_pair = pc.equal(before[_KEY_ID], after[_KEY_ID])
                unequal = differ_in_value(before[name], after[name], pc.and_(unequal, is_pair))
            yield unequal

    return pa.concat_arrays([pa.array([True]), _any(differences(), len(before))])


def _increasing(times: pa.Array, may_move: pa.Array) -> pa.Array:
    """Move each time that is not after the one before it to a microsecond later, as when two clocks disagree."""
    if not pc.and_(may_move, pc.less_equal(times, _previous(times, 0))).true_count:
        return times
    moved: list[int] = times.to_pylist()
    for at in pc.indices_nonzero(may_move).to_pylist():
        moved[at] = max(moved[at], moved[at - 1] + 1)
    return pa.array(moved, pa.int64())


def _any(masks: Iterator[pa.Array], length: int) -> pa.Array:
    return reduce(pc.or_, masks, pa.repeat(False, length))


def _next(values: pa.Array, after_last: object) -> pa.Array:
    return pa.concat_arrays([values.slice(1), pa.array([after_last], values.type)])


def _previous(values: pa.Array, before_first: object) -> pa.Array:
    return pa.concat_arrays([pa.array([before_first], values.type), values.slice(0, len(values) - 1)])


def _same_as_next(values: pa.Array) -> pa.Array:
    return pc.fill_null(pc.equal(values, _next(values, None)), False)
