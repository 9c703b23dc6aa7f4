"""Pure functions over a stream's entry in the state, which keeps the form that singer-sdk gives it."""

from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Any

from lakehouse_kit.bookmarks import ordered
from lakehouse_kit.sdk_streams.records import copied

Entry = dict[str, Any]

#: In a parent's entry: the descendants that were selected while its bookmark moved.
CHILDREN_KEY = "selected_children"

_VALUE = "replication_key_value"
_PROGRESS_KEYS = ("progress_markers", "replication_key_signpost", "starting_replication_value")


def resumable(entry: Entry, *, is_full_table: bool, is_child: bool) -> Entry:
    """A copy of the entry with only what a later run resumes from. If it is empty, that run reads all rows.

    The SDK lists a partition for each parent row, even where that partition has no bookmark.
    """

    def trimmed(part: Entry) -> Entry:
        is_left_over = is_full_table and "replication_key" in part  # from when the stream was incremental
        unused = (*_PROGRESS_KEYS, CHILDREN_KEY, "partitions", *(("replication_key", _VALUE) if is_left_over else ()))
        return {key: value for key, value in part.items() if key not in unused}

    partitions = [part for part in map(trimmed, entry.get("partitions", ())) if len(part) > 1 or not is_child]
    return dict(copied(trimmed(entry) | ({"partitions": partitions} if partitions else {})))


def has_position(entry: Entry) -> bool:
    """Whether a `resumable` entry says where to go on from, so that the stream may send only some of its rows."""
    return any(key != "partitions" for key in entry) or any(len(part) > 1 for part in entry.get("partitions", ()))


def skips_children(entries: Mapping[str, Entry], parent: str, selected_children: Collection[str]) -> bool:
    """Whether the parent's bookmark has moved while one of these descendants was not selected.

    A state that the SDK wrote has no list of them, but it has an entry for each stream that has run.
    """
    known = entries.get(parent, {}).get(CHILDREN_KEY, entries)
    return any(child not in known for child in selected_children)


def is_after(value: object, time: datetime) -> bool:
    return isinstance(position := ordered(value), datetime) and position > time


def without_future(entry: Entry, now: datetime, latest: object) -> Entry | None:
    """The entry with `latest` in place of each bookmark after `now`, or None if there is one and no `latest`.

    The SDK lets one row dated in the future move a sorted stream's bookmark past every change until then.
    """

    def is_future(part: Entry) -> bool:
        return is_after(part.get(_VALUE), now)

    def capped(part: Entry) -> Entry:
        return part | {_VALUE: latest} if is_future(part) else part

    partitions = entry.get("partitions", [])
    if latest is None and any(map(is_future, [entry, *partitions])):
        return None
    return capped(entry) | ({"partitions": list(map(capped, partitions))} if partitions else {})
