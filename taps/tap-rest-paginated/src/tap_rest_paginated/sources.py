"""Gives each stream of a group its source: the API, the API with its pages kept, or a kept run."""

import logging
import sys
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property

from msgspec.structs import replace

from lakehouse_kit import ConnectorError, Mode, Record, Stored, ThreadPool
from lakehouse_kit.previous.stream import LakehouseStream
from tap_rest_paginated.endpoint import Endpoint
from tap_rest_paginated.http.calls import Source
from tap_rest_paginated.http.memory import MemoryBudget
from tap_rest_paginated.http.parsing import Parser
from tap_rest_paginated.http.prefetch import Prefetcher
from tap_rest_paginated.http.transport import Transport
from tap_rest_paginated.raw_pages.hidden_fields import HiddenFields
from tap_rest_paginated.raw_pages.manifest import Manifest, Status, new_run_id
from tap_rest_paginated.raw_pages.redaction import Redactor
from tap_rest_paginated.raw_pages.replay import Replay, find_run, read_manifest
from tap_rest_paginated.raw_pages.store import RawStore, open_store
from tap_rest_paginated.raw_pages.writer import RawPageWriter
from tap_rest_paginated.settings import TapSettings
from tap_rest_paginated.stream_settings import StreamSettings

_logger = logging.getLogger("tap-rest-paginated")


class Shared:
    """What all the streams of a run use together."""

    def __init__(self, settings: TapSettings) -> None:
        self.settings = settings
        self.run = new_run_id()
        #: By name. The tap fills it in.
        self.streams: dict[str, LakehouseStream] = {}
        self.memory = MemoryBudget(settings.max_memory_mb)
        self.parser = Parser(settings.base_url, settings.max_response_mb, self.memory)
        self.transport = Transport(settings, self.parser, settings.auth, settings.path_key)
        self.workers = ThreadPool(settings.max_concurrency)
        self.writers = ThreadPool(4)
        if settings.max_concurrency > 1:
            # A worker needs the interpreter after each read of its socket, and would wait up to 5 ms each time.
            sys.setswitchinterval(0.0005)

    @cached_property
    def store(self) -> RawStore:
        return open_store(self.settings.raw_uri or "", self.settings.raw_storage_options)

    def redactor(self, run: str) -> Redactor:
        return Redactor(self.settings.key_like_headers, self.settings.key_like_params, run)


class Sources:
    """For one stream that has no parent, and its descendants."""

    def __init__(
        self, shared: Shared, root: str, mode: Mode, bookmark: Stored | None, *, hides_nulls: bool, is_sample: bool
    ) -> None:
        #: When the read began, and the state that it began with. A replay has those of the kept run.
        self.started, self.bookmark, self.hides_nulls = datetime.now(UTC), bookmark, hides_nulls
        self.replayed: Manifest | None = None
        #: The identity of the root stream's source, to keep with its pages.
        self.source_id: str | None = None
        self._shared = shared
        self._mode = mode
        self._is_sample = is_sample
        self._replays: list[Replay] = []
        self._recorders: dict[str, RawPageWriter] = {}
        shared.memory.latest = None  # the stream before this one has sent all its rows
        if wanted := shared.settings.replay:
            self.replayed = read_manifest(shared.store, root, find_run(shared.store, root, wanted))
            self.started, self.bookmark = self.replayed.started, self.replayed.bookmark_before
            self.hides_nulls = self.replayed.hides_nulls
            if mode is Mode.SNAPSHOT and self.bookmark is not None:
                raise ConnectorError("the kept run holds only changes, so it is no snapshot. Replay it as incremental.")

    def endpoint(self, settings: StreamSettings, ahead: int = 0) -> Endpoint:
        shared, call = self._shared, self._shared.settings.call_of(settings)
        if not self.replayed:
            return Endpoint(settings, call, self._live(settings), ahead)
        manifest = read_manifest(shared.store, settings.name, self.replayed.run)
        replay = Replay(shared.store, shared.parser, shared.redactor(manifest.run), manifest, shared.settings.base_url)
        self._replays.append(replay)
        if (kept := manifest.recheck_pages) != settings.recheck_pages:
            told = "Stream %r: the run was kept with recheck_pages: %s, so its replay uses that, not the setting."
            _logger.info(told, settings.name, str(kept).lower())
        return Endpoint(replace(settings, recheck_pages=kept), call, replay, ahead, is_replay=True)

    def _live(self, settings: StreamSettings) -> Source:
        shared, stream = self._shared, settings.name
        live = Prefetcher(shared.transport, shared.workers)
        if self._is_sample or not shared.settings.raw_uri:
            return live
        columns = settings.columns.names
        hidden = None if shared.settings.allow_unmasked_raw_pages else HiddenFields(shared.streams[stream], columns)
        records_path = settings.records_path or settings.collection_reference
        manifest = Manifest(
            stream=stream,
            run=shared.run,
            source_id=self.source_id,
            mode=self._mode.value,
            started=self.started,
            bookmark_before=self.bookmark,
            hides_nulls=self.hides_nulls,
            recheck_pages=settings.recheck_pages,
        )
        self._recorders[stream] = RawPageWriter(
            live, shared.store, shared.writers, shared.redactor(shared.run), manifest, records_path, hidden
        )
        _logger.info("Stream %r: keeping its responses in %s under raw_uri.", stream, self._recorders[stream].folder)
        return self._recorders[stream]

    def note(self, stream: str, records: list[Record]) -> None:
        if recorder := self._recorders.get(stream):
            recorder.add_fields(records)

    def close(self, status: Status, bookmark: Stored | None = None) -> None:
        for replay in self._replays if status == "complete" and not self._is_sample else ():
            replay.check_all_read()
        for recorder in reversed(self._recorders.values()):  # the root's manifest vouches for all, so it is last
            recorder.close(status, bookmark)

    def fail(self) -> None:
        with suppress(ConnectorError):  # the first failure is the one to report, and `running` is incomplete too
            self.close("failed")
