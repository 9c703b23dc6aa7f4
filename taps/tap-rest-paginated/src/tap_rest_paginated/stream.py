"""The stream that each entry of `streams` becomes. A top-level stream also yields the rows of its descendants."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property
from itertools import chain
from typing import Any, cast
from urllib.parse import urlsplit

from singer_sdk.singerlib import Catalog

from lakehouse_kit import (
    Bookmark,
    Checkpoint,
    ConnectorError,
    LakehouseStream,
    LakehouseTap,
    Message,
    Mode,
    Record,
    Report,
    Rows,
    State,
    Stored,
    ordered,
)
from tap_rest_paginated.child_streams.call_template import CallTemplate
from tap_rest_paginated.child_streams.parent_columns import PARENT_KEY, ChildSets
from tap_rest_paginated.child_streams.reader import ChildReader, naming_errors
from tap_rest_paginated.endpoint import Endpoint
from tap_rest_paginated.incremental.reader import IncrementalReader
from tap_rest_paginated.incremental.replication_key import ReplicationKey
from tap_rest_paginated.incremental.state import RestState, shape_hash
from tap_rest_paginated.pagination.result import PagingResult
from tap_rest_paginated.raw_pages.manifest import Manifest
from tap_rest_paginated.raw_pages.replay import find_run, read_manifest
from tap_rest_paginated.source_identity import source_identity
from tap_rest_paginated.sources import Client, Sources
from tap_rest_paginated.stream_settings import StreamSettings


class RestStream(LakehouseStream):
    """Reads one endpoint, as a snapshot or from its bookmark on. Start at `get_blocks`."""

    parent: "RestStream | None"
    state_class = RestState

    def __init__(self, tap: LakehouseTap[Any], client: Client, settings: StreamSettings) -> None:
        super().__init__(tap, name=settings.name)
        self.settings, self._client, self._api = settings, client, client.settings
        self.primary_keys = settings.primary_keys
        self.replication_key = settings.replication_key
        self.field_schemas = settings.field_schemas
        self.kept_columns = (PARENT_KEY,) if settings.parent else ()
        self.origin = urlsplit(self._api.base_url).hostname
        self._key = ReplicationKey(settings) if settings.replication_key else None

    def apply_catalog(self, catalog: Catalog) -> None:
        """A catalog may make the stream a snapshot, but it may not change the key that the settings filter by."""
        super().apply_catalog(catalog)
        if self.parent or (self._key and self.mode is Mode.CHANGES):
            self.replication_key = self.settings.replication_key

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

    def get_blocks(self) -> Iterator[Message]:
        for stream in self._group()[1:]:
            if self.mode is Mode.CHANGES and stream.is_active and not stream.primary_keys:
                raise ConnectorError(f"its child {stream.name!r} is upserted, so it needs a key.", "Set primary_keys.")
        self._client.memory.release_latest()  # the stream before this one has sent all its rows
        start = self._replayed or Manifest(
            stream=self.name,
            run=self._client.run,
            source_id=self._source_id,
            mode=self.mode.value,
            started=datetime.now(UTC),
            bookmark_before=self.bookmark if self._key else None,
            hides_nulls=self._hid_nulls,
        )
        if self.mode is Mode.SNAPSHOT and start.bookmark_before is not None:
            raise ConnectorError("the saved run holds only changes, so it is no snapshot.", "Replay it as incremental.")
        sources = Sources(self._client, start)
        try:
            yield from self._read(sources, start)
        except BaseException:
            with suppress(ConnectorError):  # report the first failure; a manifest left `running` is incomplete too
                sources.close("failed")
            raise

    def _read(self, sources: Sources, start: Manifest) -> Iterator[Message]:
        reads_all = start.bookmark_before is None or not self.settings.replication_param
        for stream in self._group():
            yield Report(stream, resumes=not reads_all, source_identities=[stream._source_id])
        endpoint, children = sources.endpoint(self, self.settings), self._child_readers(sources)
        descendants = [reader for child in children for reader in child.with_descendants()]
        changes, saves_state = None, self._key is not None and self.mode is Mode.CHANGES
        if self._key:
            changes = IncrementalReader(endpoint, start.bookmark_before, start.started, hides_nulls=start.hides_nulls)
            yield Bookmark(self, start.bookmark_before)  # or the kit would take the bookmark from the rows
        # A capped run saves no state, and that is known only at its end.
        may_checkpoint = saves_state and not (self._replayed or any(one.settings.cap for one in self._group()))
        for item in (reader := changes or endpoint.pages()):
            if not isinstance(item, Checkpoint):
                yield Report(self, source_rows=reader.result.source_rows)
                yield from self._rows(item, children, sources)
            elif changes and may_checkpoint:
                reads = [(endpoint, reader.result), *((one.endpoint, one.result) for one in descendants)]
                if not any(one.is_in_doubt(result, reads_all=reads_all) for one, result in reads):
                    yield from self._state(changes.bookmark, hides_nulls=False)
                    yield item

        reads_all &= self.limit is None
        remarks = changes.remarks(saves_state=saves_state) if changes else []
        yield _final_report(self, endpoint, reader.result, remarks, reads_all)
        yield from (_final_report(one.stream, one.endpoint, one.result, one.remarks, reads_all) for one in descendants)
        # The bookmark may not pass parents whose children were cut short.
        has_capped_child = self.mode is Mode.CHANGES and any(one.result.is_capped for one in descendants)
        yield Report(self, partial=(is_partial := reader.result.is_capped or has_capped_child))
        sources.close("partial" if is_partial else "complete", changes.bookmark if changes else None)
        if changes and saves_state and self._replayed:
            yield from self._state(self._bookmark_after(self._replayed), changes.hides_nulls or self._hid_nulls)
        elif changes and saves_state:
            yield from self._state(changes.bookmark, changes.hides_nulls)

    def _rows(self, parents: list[Record], children: list[ChildReader], sources: Sources) -> Iterator[Message]:
        """Yield a page's descendants and then its own rows, in smaller blocks if memory is short."""
        for message in chain(*(child.read(parents) for child in children), [Rows(self, parents)]):
            if isinstance(message, Rows) and not self.limit:
                sources.add_fields(message.stream.name, message.block)
                yield from (Rows(message.stream, block) for block in self._client.memory.blocks(message.block))
            else:
                yield message

    # Child streams

    def _group(self) -> list["RestStream"]:
        """Return this stream and the descendants that have to be read, or nothing if it need not be read itself."""
        below = [stream for child in cast("list[RestStream]", self.children) for stream in child._group()]
        return [self, *below] if below or self.is_active or not self.parent else []

    def _child_readers(self, sources: Sources) -> list[ChildReader]:
        workers = self._client.workers
        return [
            ChildReader(one, sources.endpoint(one, one.settings), workers, one._sets, one._child_readers(sources))
            for one in self._group()
            if one.parent is self
        ]

    @property
    def _sets(self) -> ChildSets | None:
        if not self.parent or self.mode is not Mode.CHANGES:
            return None
        template = CallTemplate(self._api.call_of(self.settings), self.settings)
        return ChildSets(self.settings, template.fields, self.parent.settings.primary_keys, self.parent._sets)

    # State

    @cached_property
    def saved_state(self) -> RestState:
        """Discard a state that was saved for another source or other settings. An older one lacks those hashes."""
        state = cast("RestState", super().saved_state)
        # An older shape may cover a parameter in clear, if its name did not yet count as a secret's.
        values = (str(value) for one in self._with_ancestors for _, value in self._api.call_of(one).values())
        has_same_shape = state.shape in (self._shape, None) or state.shape in map(self._hash_shape, values)
        if has_same_shape and state.source_id in (self._source_id, None):
            return state
        self.logger.info("Stream %r: its settings have changed, so its bookmark no longer holds.", self.name)
        return RestState()

    def bookmark_order(self, value: Stored) -> Any:
        return self._key.position(value) if self._key else ordered(value)

    def _state(self, bookmark: Stored | None, hides_nulls: bool) -> Iterator[Message]:
        yield Bookmark(self, bookmark)
        for stream in self._group():
            shape, source_id = (None, None) if bookmark is None else (stream._shape, stream._source_id)
            yield State(stream, RestState(shape=shape, source_id=source_id, hides_nulls=hides_nulls or None))

    def _bookmark_after(self, replayed: Manifest) -> Stored | None:
        """Return the saved run's bookmark, unless that would pass over changes that the table never got.

        It may be earlier than the present one: old rows have replaced newer ones, which the next run reads again.
        """
        present, start = self.bookmark, replayed.bookmark_before
        if start is None or (present is not None and self._key and not self._key.is_before(present, start)):
            return replayed.bookmark_after
        message = "Stream %r: the saved run starts at %s, after the bookmark, so the table lacks the changes in between"
        self.logger.warning(f"{message} until the next live run.", self.name, start)
        return present

    @property
    def _hid_nulls(self) -> bool:
        return self.mode is Mode.CHANGES and any(stream.saved_state.hides_nulls for stream in self._group())

    @cached_property
    def _replayed(self) -> Manifest | None:
        if not (wanted := self._api.replay):
            return None
        return read_manifest(self._client.store, self.name, find_run(self._client.store, self.name, wanted))

    @cached_property
    def _source_id(self) -> str:
        if self.parent:
            return source_identity(self._api, self.settings, self.parent._source_id)
        return (self._replayed and self._replayed.source_id) or source_identity(self._api, self.settings)

    @cached_property
    def _shape(self) -> str:
        return self._hash_shape()

    def _hash_shape(self, in_clear: str = "") -> str:
        added = [PARENT_KEY] if self._sets and self._sets.is_hashed else []  # stored rows get it from a full read
        return shape_hash(self._api, self._with_ancestors, [self.fields.map_rules, *added], in_clear)

    @property
    def _with_ancestors(self) -> list[StreamSettings]:
        return [self.settings, *(self.parent._with_ancestors if self.parent else ())]


def _final_report(
    stream: LakehouseStream, endpoint: Endpoint, result: PagingResult, remarks: list[str], reads_all: bool
) -> Report:
    with naming_errors(stream):
        note = " ".join([*endpoint.check(result, reads_all=reads_all), *remarks]) or None
    if note:
        stream.logger.warning("Stream %r: %s", stream.name, note)
    return Report(stream, source_rows=result.source_rows, partial=result.is_capped, proof=result.proof, note=note)
