"""Decides whether a run sends every row of a stream. A wrong yes would delete rows, so any doubt means no."""

import re
from collections.abc import Iterator, Mapping

from msgspec import Struct

from lakehouse_kit.with_receipts.catalog import PARENT_KEY, Catalog, CatalogEntry
from lakehouse_kit.with_receipts.tap_state import TapState

_UNLISTED = CatalogEntry()
_PLURAL = "(ies|es|s|y|e)"
# A file tap sends the whole of a changed file again, so equal rows of one file are repeats.
_FILE_COLUMNS = ("_sdc_source_file", "_smart_source_file", "_sdc_path")


class Observed(Struct, frozen=True, kw_only=True):
    """What the tap's output has shown of one stream. The numbers give the order of the messages, from 1."""

    first_message: int
    first_record: int = 0
    last_record: int = 0
    columns: frozenset[str] = frozenset()
    has_key: bool = False
    bookmark_properties: tuple[str, ...] = ()
    has_closed_version: bool = False  # an ACTIVATE_VERSION came, and not straight after the SCHEMA
    has_opened_version: bool = False  # one came before any row
    version_end: int = 0  # the first one after a row
    # The streams that the STATEs around its messages show as being read: by singer-sdk's marker, and by name.
    in_progress: frozenset[str] = frozenset()
    currently_syncing: frozenset[str] = frozenset()


class Evidence(Struct, frozen=True, kw_only=True):
    catalog: Catalog = {}
    given: TapState = TapState()
    final: TapState | None = None  # the tap's last state, once it has exited
    streams: Mapping[str, Observed] = {}
    known_parents: Mapping[str, list[str]] = {}  # what `likely_parents` found in earlier runs

    @property
    def states(self) -> list[TapState]:
        return [self.given, self.final] if self.final else [self.given]

    def entry(self, stream: str) -> CatalogEntry:
        return self.catalog.get(stream, _UNLISTED)

    def names(self, stream: str) -> frozenset[str]:
        return self.entry(stream).names | {stream}

    def observed(self, stream: str) -> Observed | None:
        return next((self.streams[name] for name in sorted(self.names(stream)) if name in self.streams), None)

    def has_entry(self, stream: str) -> bool:
        """Whether the state names the stream. singer-sdk gives an entry to each stream that it reads."""
        return any(name in state.entries for state in self.states for name in self.names(stream))

    def has_bookmark(self, stream: str) -> bool:
        """Whether the tap was given a bookmark for the stream, or has left one for its next run."""
        return any(name in state.bookmarks for state in self.states for name in self.names(stream))


def why_not_snapshot(stream: str, evidence: Evidence) -> str | None:
    """Return why the run may leave out rows of the stream, or None. Until the tap exits, None is not final.

    A first run of an incremental stream is no snapshot either: its table may have rows that the source has dropped.
    """
    entry, seen = evidence.entry(stream), evidence.streams[stream]
    if _is_initial_snapshot(stream, evidence):
        return None
    if entry.is_incremental or (entry.method is None and seen.bookmark_properties):
        return ""  # that needs no explanation
    if evidence.has_bookmark(stream):
        return "the tap's state has a bookmark for it."
    for ancestor in _declared_ancestors(stream, evidence):
        if evidence.entry(ancestor).is_incremental or evidence.has_bookmark(ancestor):
            return f"it is a child of the incremental stream {ancestor!r}."
    if parents := likely_parents(stream, evidence):
        return (
            f"its rows may depend on the bookmark {parents[0]!r}. "
            f"If you know that they do not, set {PARENT_KEY} to '' in the stream's metadata."
        )
    if evidence.final and not seen.last_record and _may_be_skipped(stream, evidence):
        return "it had no rows, and the tap may have skipped it."
    return None


def likely_parents(stream: str, evidence: Evidence) -> list[str]:
    """Return the other bookmarks that may limit the stream's rows. Most catalogs do not name a stream's parent."""
    if evidence.entry(stream).has_no_parent:
        return []
    keys = {key for state in evidence.states for key in state.bookmarks} - evidence.names(stream)
    known = evidence.known_parents.get(stream, ())
    return sorted(key for key in keys if key in known or _may_limit(key, stream, evidence))


def is_resumed(stream: str, evidence: Evidence) -> bool:
    """Whether the stream's rows follow on from those of the last run.

    Any of a child's rows may come again with its parent. If it has no key, the target must check all of them. The same
    goes for a bookmark that belongs to no stream, unless it is an offset: then a row that equals a stored one is new.
    """
    keys = [stream, *filter(evidence.given.is_offset, _unowned_bookmarks(stream, evidence))]
    if evidence.streams[stream].has_key:
        keys += [*_declared_ancestors(stream, evidence), *likely_parents(stream, evidence)]
    return any(name in evidence.given.bookmarks for key in keys for name in evidence.names(key))


def replication_key(stream: str, evidence: Evidence) -> str | None:
    """Return the column that decides which rows the tap sends, if anything names it."""
    seen, keys = evidence.streams[stream], [*sorted(evidence.names(stream)), *_unowned_bookmarks(stream, evidence)]
    declared = seen.bookmark_properties if len(seen.bookmark_properties) == 1 else ()
    in_state = (name for key in keys if key in evidence.given.bookmarks for name in evidence.given.column_names(key))
    names = (evidence.entry(stream).replication_key, *declared, *in_state, *_FILE_COLUMNS)
    return next((name for name in names if name in seen.columns), None)


def is_declared_full(stream: str, evidence: Evidence) -> bool:
    """Whether the tap or its catalog says that the stream has every row. Only then may no rows empty its table."""
    return evidence.entry(stream).method == "FULL_TABLE" or evidence.streams[stream].has_closed_version


def _is_initial_snapshot(stream: str, evidence: Evidence) -> bool:
    """Whether a LOG_BASED stream with no bookmark sends its whole table between two ACTIVATE_VERSIONs, and no more.

    The log will not bring the deletes from before that snapshot, so only replacing the table can remove their rows.
    """
    seen = evidence.streams[stream]
    others = evidence.catalog.keys() - evidence.names(stream)
    if evidence.entry(stream).method != "LOG_BASED" or not evidence.given.bookmarks <= others:
        return False
    if seen.version_end:
        return seen.has_opened_version and seen.last_record < seen.version_end
    return evidence.final is None and (seen.has_opened_version or not seen.last_record)


def _unowned_bookmarks(stream: str, evidence: Evidence) -> list[str]:
    """Return the given bookmarks that belong to no stream, unless the catalog says that this one is a full table."""
    if evidence.entry(stream).method == "FULL_TABLE":
        return []
    keys = evidence.given.bookmarks & evidence.given.top_level
    return sorted(key for key in keys if key not in evidence.catalog and key not in evidence.streams)


def _declared_ancestors(stream: str, evidence: Evidence) -> Iterator[str]:
    seen = {stream}
    while (parent := evidence.entry(stream).parent) and parent not in seen:
        yield parent
        seen.add(stream := parent)


def _may_limit(key: str, stream: str, evidence: Evidence) -> bool:
    """Whether this run gives a sign that the bookmark under `key` decides which rows of `stream` are sent."""
    child, parent, final = evidence.streams[stream], evidence.observed(key), evidence.final
    has_entry = evidence.has_entry(stream)
    if not evidence.names(key).isdisjoint(child.currently_syncing):
        return True
    # singer-sdk sends a parent's SCHEMA before its children, or a stream map's copy of it, and its RECORD after them.
    is_nested = parent is not None and parent.first_message < child.first_message < parent.last_record
    if parent and (has_entry or (is_nested and stream not in evidence.catalog)):
        return is_nested
    if not parent and key in child.in_progress:  # a parent that is not selected
        return True
    if final is None:  # the stream may yet get an entry, and the other one may yet start
        return False
    if not has_entry and _has_column_for(key, child):
        return True
    if parent:  # other taps promise no order, but most take turns between a parent and its children
        return parent.first_record < child.last_record and child.first_record < parent.last_record
    if final.entries.get(key) != evidence.given.entries.get(key):  # it was read, but not sent under this name
        return True
    if key in evidence.catalog and stream in evidence.catalog:  # an old bookmark of a stream that is not selected
        return False
    return not has_entry or key in final.top_level  # the state has a layout of its own, or the stream was renamed


def _may_be_skipped(stream: str, evidence: Evidence) -> bool:
    """Whether the tap may have named a stream without reading it. With no rows, nothing shows that it is a child."""
    if not evidence.streams[stream].columns:  # it has had no SCHEMA
        return True
    if evidence.streams[stream].has_closed_version:
        return False
    if evidence.given.currently_syncing:  # some taps resume at that stream
        return True
    shows_order = evidence.has_entry(stream) and all(map(evidence.observed, evidence.given.bookmarks))
    return bool(evidence.given.bookmarks) and not (shows_order or evidence.entry(stream).has_no_parent)


def _has_column_for(parent: str, child: Observed) -> bool:
    """Whether the child has a column such as `order_id`, `_sdc_orders_id` or `parentId` for the parent `orders`."""
    stem = re.sub(f"[^a-z0-9]|{_PLURAL}$", "", parent.lower())
    pattern = re.compile(f"(sdc)?(parent|{stem}{_PLURAL}?)(id|key|uuid|gid|sid|number)")
    return any(pattern.fullmatch(re.sub("[^a-z0-9]", "", column.lower())) for column in child.columns)
