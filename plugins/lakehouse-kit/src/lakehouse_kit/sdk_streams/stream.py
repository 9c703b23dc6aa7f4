"""Describes a stock singer-sdk stream to the kit: its schema, its keys, its parent and whether it sends all rows."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

from singer_sdk import Stream
from singer_sdk.singerlib import CatalogEntry, SelectionMask

from lakehouse_kit.config.meltano import extractor_name
from lakehouse_kit.errors import ConnectorError
from lakehouse_kit.hosts import canonical_host
from lakehouse_kit.protocol.receipts import DELETED_AT, Mode
from lakehouse_kit.sdk_streams import bookmarks
from lakehouse_kit.stream import LakehouseStream, TapInterface


class SdkStream(LakehouseStream):
    """Stands for an SDK stream in the kit's sync. It has no `get_blocks`: `SdkSync` runs the stream itself."""

    handles_start_date = True

    def __init__(self, tap: TapInterface, stream: Stream, entry: CatalogEntry | None) -> None:
        """The SDK's SCHEMA comes from `entry`, in the tap's `catalog`. Some taps correct their schemas there."""
        schema = stream.effective_schema
        if entry and entry.schema.properties:
            listed = entry.schema.to_dict()
            schema = listed | {"properties": schema.get("properties", {}) | listed["properties"]}
        super().__init__(tap, schema, stream.name)
        self.sdk_stream = stream
        #: The SDK makes a stream the child of every stream of its `parent_stream_type`.
        self.sdk_parents: list[SdkStream] = []
        self.primary_keys, self.replication_key = stream.primary_keys, stream.replication_key
        self.forced_replication_method = stream.replication_method
        if self.replication_method == "LOG_BASED" and DELETED_AT in schema.get("properties", {}):
            self.kept_columns = (DELETED_AT,)
        saved = stream.tap_state.get("bookmarks", {}).get(stream.name, {})
        self._has_position = bookmarks.has_position(self.resumable(saved))

    @cached_property
    def mask(self) -> SelectionMask:
        """It lists each declared field. The kit may withhold one that has no metadata, as if it were new."""
        mask = self.sdk_stream.mask
        return SelectionMask({breadcrumb: mask[breadcrumb] for breadcrumb in (*mask, *_breadcrumbs(self.schema))})

    @cached_property
    def mode(self) -> Mode:
        return Mode.SNAPSHOT if self._reads_all_rows else Mode.CHANGES

    @cached_property
    def origin(self) -> str | None:  # type: ignore[override]
        stream: Any = self.sdk_stream
        with suppress(Exception):  # it has neither address, or the read will fail and say why
            url: str = stream.url_base if hasattr(stream, "url_base") else stream.connector.sqlalchemy_url
            return urlsplit(url).hostname
        return None

    @property
    def source_identities(self) -> Sequence[object]:
        return [[extractor_name() or self.tap_name, canonical_host(self.origin or ""), self.name]]

    @property
    def state_holders(self) -> list[LakehouseStream]:
        return []

    def check_catalog_edits(self) -> None:
        """The stream's own `apply_catalog` has decided, and it may have replication methods of its own."""

    @property
    def selected_descendants(self) -> list[str]:
        return sorted({one.name for one in self.sdk_stream.descendent_streams if one.selected})

    def resumable(self, entry: bookmarks.Entry) -> bookmarks.Entry:
        is_full_table = self.replication_method == "FULL_TABLE"
        return bookmarks.resumable(entry, is_full_table=is_full_table, is_child=bool(self.sdk_parents))

    def lacks_rows_of(self, cut_short: Container[LakehouseStream]) -> bool:
        return self in cut_short or any(parent.lacks_rows_of(cut_short) for parent in self.sdk_parents)

    @property
    def is_capped(self) -> bool:
        """Whether it may end early with no error. A SQL stream shows that by what it does to a stand-in query."""
        stream: Any = self.sdk_stream
        query: Any = SimpleNamespace(limit=lambda rows: query if rows is None else None)
        try:
            has_limit = hasattr(stream, "apply_query_limit") and stream.apply_query_limit(query) is not query
        except AttributeError:  # it uses another clause, such as FETCH
            has_limit = True
        return has_limit or stream.ABORT_AT_RECORD_COUNT is not None

    @property
    def follows_a_position(self) -> bool:
        """Whether it or an ancestor goes on from where an earlier run ended."""
        entry = self.resumable(self.tap.run_context.state.streams.get(self.name, {}))
        return bookmarks.has_position(entry) or any(parent.follows_a_position for parent in self.sdk_parents)

    @property
    def _reads_all_rows(self) -> bool:
        """A full-table stream sends only some rows if it keeps a position of its own, or if a parent does.

        The SDK moves no bookmark for a parent that is not selected, so that one starts from the beginning each time.
        """
        is_incremental = self.replication_method != "FULL_TABLE" and (self.selected or self.config.get("start_date"))
        return not (is_incremental or self._has_position) and all(parent._reads_all_rows for parent in self.sdk_parents)


def refuse_lost_sql_base(tap: type) -> None:
    has_sql_streams = hasattr(getattr(tap, "default_stream_class", None), "connector_class")
    if has_sql_streams and not hasattr(tap, "tap_connector"):
        remedy = f"Write: class {tap.__name__}(LakehouseTap, SQLTap)."
        raise ConnectorError("A tap with a default_stream_class needs the SDK's SQLTap as a base class too.", remedy)


def adapt(
    tap: TapInterface, streams: Iterable[Stream], catalog: Mapping[str, CatalogEntry]
) -> dict[str, LakehouseStream]:
    """Each of a tap's streams as the kit runs it, by name."""
    adapted = {
        one.name: one if isinstance(one, LakehouseStream) else SdkStream(tap, one, catalog.get(one.name))
        for one in streams
    }
    for stream in adapted.values():
        if not isinstance(stream, SdkStream):
            if stream.parent_stream_type or stream.child_streams or type(stream).partitions is not Stream.partitions:
                raise ConnectorError(
                    "a LakehouseStream takes no part in the SDK's parent_stream_type or partitions.",
                    "Base it on an SDK stream class alone, or loop over those inside get_blocks.",
                    stream=stream.name,
                )
            continue
        for child in (adapted[one.name] for one in stream.sdk_stream.child_streams):
            if isinstance(child, SdkStream):
                child.sdk_parents.append(stream)
                # A child of several parents is whole only when they all are, so they join one group.
                if child.parent and (root := _root(stream)) is not _root(child):
                    root.parent = child.parent
                child.parent = stream
    return adapted


def _breadcrumbs(schema: Any, inside: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    for name, field in schema.get("properties", {}).items() if isinstance(schema, dict) else ():
        yield (breadcrumb := (*inside, "properties", name))
        yield from _breadcrumbs(field, breadcrumb)


def _root(stream: LakehouseStream) -> LakehouseStream:
    return [stream, *stream.ancestors][-1]
