"""Decides whether a run sends every row of a stream. A wrong yes would delete rows, so any doubt means no."""

import re
from collections.abc import Iterator, Mapping

from msgspec import Struct

from lakehouse_kit.with_receipts.catalog import PARENT_KEY, Catalog, CatalogEntry
from lakehouse_kit.with_receipts.tap_state import TapState

_UNLISTED = CatalogEntry()


class Observed(Struct, frozen=True, kw_only=True):
    """What the tap's output has shown of one stream. The numbers give the order of the messages."""

    first_message: int
    first_record: int | None = None
    last_record: int | None = None
    columns: frozenset[str] = frozenset()
    has_key: bool = False
    bookmark_properties: tuple[str, ...] = ()
    read_inside: frozenset[str] = frozenset()  # the streams that were in progress while this one was read
    has_closed_version: bool = False  # an ACTIVATE_VERSION came last, and not straight after the SCHEMA


class Evidence(Struct, frozen=True, kw_only=True):
    catalog: Catalog = {}
    given: TapState = TapState()
    final: TapState | None = None  # the tap's last state, once it has exited
    streams: Mapping[str, Observed] = {}
    known_parents: Mapping[str, list[str]] = {}  # what `likely_parents` found in earlier runs

    def entry(self, stream: str) -> CatalogEntry:
        return self.catalog.get(stream, _UNLISTED)

    def names(self, stream: str) -> frozenset[str]:
        return self.entry(stream).names | {stream}

    def has_bookmark(self, stream: str) -> bool:
        """Whether the tap was given a bookmark for the stream, or has left one for its next run."""
        states = filter(None, (self.given, self.final))
        return any(state.has_bookmark(name) for state in states for name in self.names(stream))


def why_not_snapshot(stream: str, evidence: Evidence) -> str | None:
    """Return why the run may leave out rows of the stream, or None. Until the tap exits, None is not final.

    A first run of an incremental stream is no snapshot either: its table may have rows that the source has dropped.
    """
    entry = evidence.entry(stream)
    if entry.is_incremental or (entry.method is None and evidence.streams[stream].bookmark_properties):
        return ""  # that needs no explanation
    if evidence.has_bookmark(stream):
        return "the tap keeps a bookmark for it."
    for ancestor in _declared_ancestors(stream, evidence):
        if evidence.entry(ancestor).is_incremental or evidence.has_bookmark(ancestor):
            return f"it is a child of the incremental stream {ancestor!r}."
    if parents := likely_parents(stream, evidence):
        return (
            f"its rows may depend on the bookmark of {parents[0]!r}. "
            f"If they do not, set {PARENT_KEY} to '' in the stream's metadata."
        )
    return None


def likely_parents(stream: str, evidence: Evidence) -> list[str]:
    """Return the other bookmarks that may limit the stream's rows. Most catalogs do not name a stream's parent."""
    if evidence.entry(stream).has_no_parent:
        return []
    own, known = evidence.names(stream), evidence.known_parents.get(stream, ())
    keys = {*evidence.given.entries, *(evidence.final.entries if evidence.final else ())} - own
    return sorted(key for key in filter(evidence.has_bookmark, keys) if key in known or _limits(key, stream, evidence))


def is_resumed(stream: str, evidence: Evidence) -> bool:
    """Whether the stream's rows follow on from those of the last run.

    Any of a child's rows may come again with its parent. If it has no key, the target must check all of them.
    """
    keys = [stream]
    if evidence.streams[stream].has_key:
        keys += [*_declared_ancestors(stream, evidence), *likely_parents(stream, evidence)]
    return any(evidence.given.has_bookmark(name) for key in keys for name in evidence.names(key))


def is_proven_empty(stream: str, evidence: Evidence) -> bool:
    """Whether the tap has read a snapshot that has no rows, and has not just sent its SCHEMA and skipped it."""
    if evidence.streams[stream].has_closed_version:
        return True
    entry = evidence.entry(stream)
    may_be_skipped = bool(evidence.given.currently_syncing)  # some taps resume at that stream
    may_be_child = not entry.has_no_parent and any(map(evidence.given.has_bookmark, evidence.given.entries))
    return entry.method == "FULL_TABLE" and not may_be_skipped and not may_be_child


def _declared_ancestors(stream: str, evidence: Evidence) -> Iterator[str]:
    seen = {stream}
    while (parent := evidence.entry(stream).parent) and parent not in seen:
        yield parent
        seen.add(stream := parent)


def _limits(key: str, stream: str, evidence: Evidence) -> bool:
    """Whether this run gives a sign that the bookmark under `key` decides which rows of `stream` are sent."""
    child, final = evidence.streams[stream], evidence.final
    parent = next((evidence.streams[name] for name in sorted(evidence.names(key)) if name in evidence.streams), None)
    started_first = parent is None or parent.first_message < child.first_message
    if started_first and not child.read_inside.isdisjoint(evidence.names(key)):
        return True
    if final is None:
        return False
    # singer-sdk gives every stream an entry, and always starts a parent before its child. Other taps promise neither.
    has_own_entry = not evidence.names(stream).isdisjoint(final.entries)
    if not has_own_entry and _has_column_for(key, child):
        return True
    if parent:
        return (started_first or not has_own_entry) and _are_interleaved(parent, child)
    # No stream of that name was sent. It is a parent that is not selected, or the state has another layout.
    if final.entries.get(key) != evidence.given.entries.get(key):
        return True
    if key in evidence.catalog and stream in evidence.catalog:
        return False
    return not has_own_entry or key in final.top_level


def _are_interleaved(one: Observed, other: Observed) -> bool:
    return all((a.first_record or 0) < (b.last_record or 0) for a, b in ((one, other), (other, one)))


def _has_column_for(parent: str, child: Observed) -> bool:
    """Whether the child has a column such as `order_id`, `_sdc_orders_id` or `parentId` for the parent `orders`."""
    stem = re.sub(r"[^a-z0-9]|(ies|es|s|y|e)$", "", parent.lower())
    pattern = re.compile(rf"(sdc)?(parent|{stem}(ies|es|s|y|e)?)(id|key|uuid|gid|sid|number)")
    return any(pattern.fullmatch(re.sub(r"[^a-z0-9]", "", column.lower())) for column in child.columns)
