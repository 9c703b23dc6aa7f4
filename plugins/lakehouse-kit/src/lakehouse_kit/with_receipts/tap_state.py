"""Finds the bookmarks in another project's state, which may have any shape."""

import re
from functools import cached_property
from typing import Any, Self

from msgspec import Struct

# singer-sdk keeps this in a stream's state, or in a partition's, for just as long as it reads the stream.
_SDK_MARKER = "starting_replication_value"
_SDK_BOOKMARK = re.compile(rb'"replication_key_value": ?(?:"[^"\\]*"|[-.0-9]+)')
_SYNCING = re.compile(rb'"currently_syncing"\s*:\s*("(?:[^"\\]|\\.)*"|[^"])')
# Taps keep these for full-table streams too. None of them makes a run skip rows.
_NOT_BOOKMARKS = {
    _SDK_MARKER,
    "activate_versions",
    "context",
    "currently_syncing",
    "initial_full_table_complete",
    "last_replication_method",
    "replication_key",
    "replication_key_signpost",
    "version",
    "versions",
}
_MAX_OFFSET = 10**9  # a larger number may be a time in seconds since 1970


class TapState(Struct, frozen=True, dict=True):
    """A tap's state by key. A key is one under `bookmarks` or at the top, and is usually a stream's name."""

    entries: dict[str, Any] = {}
    top_level: frozenset[str] = frozenset()  # the keys that are not under `bookmarks`
    currently_syncing: object = None

    @classmethod
    def parse(cls, value: object) -> Self:
        top = dict(value) if isinstance(value, dict) else {"state": value}
        streams: Any = top.pop("bookmarks") if isinstance(top.get("bookmarks"), dict) else {}
        others = {key: [entry, streams[key]] if key in streams else entry for key, entry in top.items()}
        others = {key: entry for key, entry in others.items() if key not in _NOT_BOOKMARKS}
        return cls(streams | others, frozenset(others), top.get("currently_syncing"))

    @cached_property
    def bookmarks(self) -> frozenset[str]:
        """The keys whose entries hold anything that could make the tap skip rows."""
        return frozenset(key for key, entry in self.entries.items() if _has_bookmark(entry))

    def column_names(self, key: str) -> list[str]:
        """Return what may name the column that a bookmark is a value of, such as `id` for `{"last_id": 7}`."""
        entry = self.entries.get(key)
        names = [entry.get("replication_key"), *entry] if isinstance(entry, dict) else [key]
        return [one for name in names if isinstance(name, str) for one in (name, re.sub("^(last|max)_", "", name))]

    def is_offset(self, key: str) -> bool:
        entry = self.entries.get(key)
        return type(entry) is int and entry < _MAX_OFFSET

    def in_progress(self, given: Self) -> set[str]:
        """Return the streams that singer-sdk is reading. A marker that `given` has too may be left from a crash."""
        return {key for key, entry in self.entries.items() if _marked(entry) - _marked(given.entries.get(key))}


def show_same_streams(states: bytes) -> bool:
    """Whether these STATE lines, one after the other, all say the same about which streams are being read."""
    if _SDK_MARKER.encode() in states:
        return len(set(_SDK_BOOKMARK.sub(b"", states).split(b"\n"))) == 1
    first = _SYNCING.search(states)
    return not first or states.count(first[0]) == states.count(b'"currently_syncing"') == states.count(b"\n") + 1


def _has_bookmark(value: object) -> bool:
    if isinstance(value, dict):
        return any(_has_bookmark(item) for key, item in value.items() if key not in _NOT_BOOKMARKS)
    return any(map(_has_bookmark, value)) if isinstance(value, list) else value not in (None, "")


def _marked(entry: object) -> set[str]:
    """Return the contexts that have singer-sdk's marker: that of the stream itself, and those of its partitions."""
    if not isinstance(entry, dict):
        return set()
    partitions = entry.get("partitions")
    parts = [entry, *partitions] if isinstance(partitions, list) else [entry]
    return {repr(part.get("context")) for part in parts if isinstance(part, dict) and _SDK_MARKER in part}
