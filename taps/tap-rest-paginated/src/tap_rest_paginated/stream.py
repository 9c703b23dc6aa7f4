"""The stream that each entry of `streams` becomes. A top-level stream and its descendants are read as one group."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, cast
from urllib.parse import urlsplit

from msgspec import structs
from singer_sdk.singerlib import Catalog

from lakehouse_kit import (
    Bookmark,
    Checkpoint,
    ConnectorError,
    ErrorKind,
    LakehouseStream,
    Message,
    Mode,
    Report,
    Stored,
    ordered,
    parse_duration,
    start_time,
)
from tap_rest_paginated.child_streams.parent_columns import PARENT_KEY, ParentColumns
from tap_rest_paginated.child_streams.reader import ChildReader
from tap_rest_paginated.group import GroupReader
from tap_rest_paginated.incremental.reader import IncrementalReader
from tap_rest_paginated.incremental.replication_key import ReplicationKey
from tap_rest_paginated.incremental.state import Fingerprint, GroupState, RestState
from tap_rest_paginated.raw_pages.store import Manifest
from tap_rest_paginated.source_identity import source_identity
from tap_rest_paginated.sources import Client, Sources
from tap_rest_paginated.stream_settings import StreamSettings


class RestStream(LakehouseStream):
    """Reads one endpoint, as a snapshot or from its bookmark on. Start at `get_blocks`."""

    parent: "RestStream | None"
    state_class = RestState
    handles_start_date = True

    def __init__(self, tap: Any, client: Client, settings: StreamSettings) -> None:
        super().__init__(tap, name=settings.name)
        self.settings, self._client, self._api = settings, client, client.settings
        self.primary_keys = settings.primary_keys
        self.replication_key = settings.replication_key
        self.field_schemas = settings.field_schemas
        self.kept_columns = (PARENT_KEY,) if settings.parent else ()
        self.origin = urlsplit(self._api.base_url).hostname
        self._key = ReplicationKey(settings) if settings.replication_key else None
        if settings.resync_every and not self._api.replay:  # the saved run may hold only changes
            self.resync_every = parse_duration(settings.resync_every)

    def get_blocks(self) -> Iterator[Message]:
        is_sample = self.limit is not None and not self.tap.input_catalog  # a catalog may yet give a child its key
        for stream in () if is_sample else self._group()[1:]:
            if self.mode is Mode.CHANGES and stream.is_active and not stream.primary_keys:
                raise ConnectorError(
                    f"its child {stream.name!r} is upserted, so it needs a key.",
                    "Set primary_keys.",
                    kind=ErrorKind.CONFIGURATION,
                )
        start_date, given = self._filter_start(), self.settings.start_value
        first = self._key.position(given) if self._key and given is not None else start_date
        fingerprints: dict[LakehouseStream, Fingerprint] = {stream: stream._fingerprint for stream in self._group()}
        state = GroupState(self, fingerprints, self._replayed, first if isinstance(first, datetime) else None)
        # A manifest says where a read starts, whether or not its pages are saved. A replay starts where its run did.
        start = self._replayed or Manifest(
            stream=self.name,
            run=self._client.run,
            source_id=self._source_id,
            mode=self.mode.value,
            started=datetime.now(UTC),
            start_date=start_date,
            bookmark_before=self.bookmark if self._key else None,
            hides_nulls=state.hides_nulls,
        )
        if self._replayed and self.mode is Mode.SNAPSHOT and (start.bookmark_before is not None or start.start_date):
            raise ConnectorError(
                "the saved run holds only changes, so it is no snapshot.",
                "Replay it as incremental.",
                kind=ErrorKind.CONFIGURATION,
            )
        reads_all = start.bookmark_before is None or not self.settings.replication_param
        for stream in self._group():
            yield Report(stream, resumes=not reads_all, source_identities=[stream._source_id])
        sources = Sources(self._client, start)
        try:
            endpoint = sources.endpoint(self, self.settings)
            group = GroupReader(self, endpoint, self._child_readers(sources), sources, reads_all)
            yield from self._read_changes(group, start, state) if self._key else self._read_all(group)
        except BaseException:
            with suppress(ConnectorError):  # report the first failure; a manifest left `running` is incomplete too
                sources.close("failed")
            raise

    def _filter_start(self) -> datetime | None:
        """Return `start_date` if it applies: to changes that the API filters by a time, with no `start_value`."""
        settings, start = self.settings, start_time(self._api)
        if not start or settings.start_value is not None or not (self._key or self.mode is Mode.CHANGES):
            return None
        if self.mode is Mode.SNAPSHOT and not self._api.ad_hoc:  # an ad hoc read is to see the rows that loads see
            if settings.window_days:
                raise ConnectorError(
                    "a snapshot ignores start_date, so its windows have no start.",
                    "Set start_value.",
                    kind=ErrorKind.CONFIGURATION,
                )
            return None
        is_time = not self._key or self._key.format or not self._key.is_primary_key
        if settings.replication_param and is_time:
            return self._earliest_start(start)
        if self.bookmark is None:
            reason = "it has no replication_param" if is_time else "its replication key is its primary key"
            self.logger.warning("Stream %r: start_date does not apply, since %s.", self.name, reason)
        return None

    def _earliest_start(self, configured: datetime) -> datetime | None:
        """Once rows have landed, a later `start_date` does not count, or a full read would skip changes to them."""
        states = [(one, self.tap.run_context.state.of(one.name, RestState)) for one in self._group()]
        earlier = [state.start_date for one, state in states if state.source_id == one._source_id]
        if None in earlier and not self.settings.window_days:
            return None
        return min([configured, *filter(None, earlier)])

    def _read_all(self, group: GroupReader) -> Iterator[Message]:
        pages = group.endpoint.pages()
        for block in pages:
            yield from group.rows(block, pages.result)
        yield from group.finish(pages.result)

    def _read_changes(self, group: GroupReader, start: Manifest, state: GroupState) -> Iterator[Message]:
        changes = IncrementalReader(
            group.endpoint,
            start.bookmark_before,
            start.started,
            start.start_date,
            hides_nulls=start.hides_nulls,
            is_resync=self.is_resync,
        )
        yield Bookmark(self, start.bookmark_before)  # or the kit would take the bookmark from the rows
        for block in changes:
            if not isinstance(block, Checkpoint):
                yield from group.rows(block, changes.result)
            elif not group.is_in_doubt(changes.result):
                yield from state.checkpoint(changes.bookmark)
        yield from group.finish(changes.result, changes.remarks(saves_state=state.is_saved), changes.bookmark)
        yield from state.finish(changes.bookmark, hides_nulls=changes.hides_nulls)

    def _group(self) -> list["RestStream"]:
        """Return this stream and the descendants that have to be read, or nothing if it need not be read itself."""
        below = [stream for child in cast("list[RestStream]", self.children) for stream in child._group()]
        return [self, *below] if below or self.is_active or not self.parent else []

    def _child_readers(self, sources: Sources) -> list[ChildReader]:
        workers = self._client.workers
        return [
            ChildReader(child, sources.endpoint(child, child.settings), columns, workers, child._child_readers(sources))
            for child in self._group()
            if child.parent is self and (columns := child._parent_columns)
        ]

    @cached_property
    def _parent_columns(self) -> ParentColumns | None:
        if not (parent := self.parent):
            return None
        keys = parent.settings.primary_keys if self.mode is Mode.CHANGES else None
        return ParentColumns(self.settings, self._api.call_of(self.settings), keys, parent._parent_columns)

    @cached_property
    def _replayed(self) -> Manifest | None:
        return self._client.store.read_manifest(self.name, self._api.replay) if self._api.replay else None

    @cached_property
    def _source_id(self) -> str:
        if self.parent:
            return source_identity(self._api, self.settings, self.parent._source_id)
        return (self._replayed and self._replayed.source_id) or source_identity(self._api, self.settings)

    @cached_property
    def _fingerprint(self) -> Fingerprint:
        ancestors = self.parent._fingerprint.streams if self.parent else []
        # The stored rows get a new `PARENT_KEY` column only from a full read.
        added = [PARENT_KEY] if self._parent_columns and self._parent_columns.is_hashed else []
        if_set = filter(None, [self.fields.overrides.valid, sorted(self.fields.rules.excluded)])
        rules: list[object] = [self.fields.map_rules, *added, *if_set]
        return Fingerprint(self._source_id, self._api, [self.settings, *ancestors], rules)

    # What the kit asks of a stream

    def apply_catalog(self, catalog: Catalog) -> None:
        """A catalog may make the stream a snapshot, but it may not change the key that the settings filter by."""
        super().apply_catalog(catalog)
        if self.parent or (self._key and self.mode is Mode.CHANGES):
            self.replication_key = self.settings.replication_key
        # Paging tells repeated rows by this key. `check_catalog_edits` refuses an incremental stream with none.
        if (keys := self.catalog_edits.key_properties) or (keys is not None and not self._key):
            self.settings = structs.replace(self.settings, primary_keys=keys)
            self._key = self._key and ReplicationKey(self.settings)

    def check_catalog_edits(self) -> None:
        method, key = self.catalog_edits.replication_method, self.catalog_edits.replication_key
        root = [self, *self.ancestors][-1]
        if self.parent and (key not in (None, root.replication_key) or method not in (None, root.replication_method)):
            cause = (
                f"a child stream is read as its parent {self.parent.name!r} is, so it has no replication of its own."
            )
            raise ConnectorError(cause, "Remove replication-method and replication-key from its metadata.")
        if self.mode is Mode.CHANGES and key not in (None, root.replication_key):
            cause = f"its metadata has the replication-key {key!r}, but its settings have {root.replication_key!r}."
            raise ConnectorError(cause, "Remove it from the metadata, or change replication_key.")
        super().check_catalog_edits()
        if self.mode is Mode.CHANGES and not (self.primary_keys or self.parent):
            raise ConnectorError("it is INCREMENTAL with no key, so reruns would repeat rows.", "Set primary_keys.")

    @property
    def mode(self) -> Mode:
        return self.parent.mode if self.parent else super().mode

    @property
    def source(self) -> str:
        return (self.settings.path or "").partition("?")[0].strip("/ ") or self.name

    @property
    def source_identities(self) -> list[str]:
        """A replay reports those of the saved run, once it has read the manifest."""
        return [] if self._api.replay else [self._source_id]

    @cached_property
    def saved_state(self) -> RestState:
        if self._fingerprint.matches(state := cast("RestState", super().saved_state)):
            return state
        self.logger.info("Stream %r: its settings have changed, so its bookmark no longer holds.", self.name)
        return RestState()

    def bookmark_order(self, value: Stored) -> Any:
        return self._key.position(value) if self._key else ordered(value)
