"""Keeps the responses that a stream reads, under `<raw_uri>/<stream>/<date>/<run>/`, with a manifest."""

import hashlib
import re
import threading
import uuid
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal

import msgspec

from lakehouse_kit import Record, ThreadPool
from tap_rest_paginated.http import urls
from tap_rest_paginated.http.calls import Call, Response, Source
from tap_rest_paginated.http.http_errors import HttpError
from tap_rest_paginated.raw_pages.hidden_fields import HiddenFields
from tap_rest_paginated.raw_pages.masking import Masks
from tap_rest_paginated.raw_pages.page_secrets import PageSecrets
from tap_rest_paginated.raw_pages.store import RawStore

MANIFEST = "manifest.json"
MANIFEST_VERSION = 1
#: A larger page is written at once, so that pages do not pile up in memory.
MAX_QUEUED_BYTES = 1 << 20

Status = Literal["running", "complete", "partial", "failed"]


class Kept(msgspec.Struct, kw_only=True, omit_defaults=True):
    file: str
    request: dict[str, Any]
    redirected_to: str | None = None
    status: int
    time: datetime
    headers: dict[str, str]
    sha256: str
    masked: bool = False
    is_retry: bool = False


class Manifest(msgspec.Struct, kw_only=True):
    manifest_version: int = MANIFEST_VERSION
    stream: str
    run: str
    source_id: str | None = None  # of the stream that has no parent
    status: Status = "running"
    mode: str
    started: datetime
    bookmark_before: int | str | None = None
    bookmark_after: int | str | None = None
    hides_nulls: bool = False  # as the state had it before the run
    recheck_pages: bool = True
    #: By mark, a salted hash of each header's value that replay has to put back.
    header_checks: dict[str, str] = {}
    #: Changes when the records gain or lose a field.
    schema_version: str | None = None
    fields: list[str] = []
    responses: list[Kept] = []


def new_run_id() -> str:
    """Ids sort by time."""
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}Z-{uuid.uuid4().hex[:6]}"


def stream_folder(stream: str) -> str:
    return re.sub(r"[^\w-]", lambda sign: f"+{ord(sign[0]):x}+", stream, flags=re.ASCII)


def run_folder(stream: str, run: str) -> str:
    return f"{stream_folder(stream)}/{run[:4]}-{run[4:6]}-{run[6:8]}/{run}"


class Recorder:
    """A source that keeps what another one gives. Token requests never pass through a source."""

    def __init__(
        self,
        source: Source,
        store: RawStore,
        writers: ThreadPool,
        masks: Masks,
        manifest: Manifest,
        *,
        records_path: str | None,
        hidden: HiddenFields | None,
    ) -> None:
        self.manifest = manifest
        self._source = source
        self._store = store
        self._writers = writers
        self._masks = masks
        self._secrets = PageSecrets(masks, records_path)
        self._hidden = hidden
        self._folder = run_folder(manifest.stream, manifest.run)
        self._fields: set[str] = set()
        self._marks: set[str] = set()
        self._lock = threading.Lock()
        self._writing: deque[Future[None]] = deque()
        self._failure: BaseException | None = None
        self._write_manifest()

    def expect(self, calls: Sequence[Call]) -> None:
        self._source.expect(calls)

    def get(self, call: Call, *, retry: bool = True) -> Response:
        try:
            response = self._source.get(call, retry=retry)
        except HttpError as error:
            if error.response:
                self._keep(error.response)
            raise
        self._keep(response)
        return response

    def note(self, records: list[Record]) -> None:
        self._fields.update(*records)

    def close(self, status: Status) -> None:
        with self._lock:
            self._await_writes(0)
            self.manifest.status, self.manifest.fields = status, sorted(map(self._masks.text, self._fields))
            self.manifest.header_checks = self._masks.checks(self._marks)
            self.manifest.schema_version = hashlib.sha256(msgspec.json.encode(self.manifest.fields)).hexdigest()[:12]
            self._write_manifest()

    def _keep(self, response: Response) -> None:
        masks, call, utf8 = self._masks, response.call, response.utf8
        if self._hidden:
            self._hidden.check(utf8)
        response.memory.need_scratch(3 * len(utf8))
        secrets = self._secrets.find(response)
        masked = masks.content(utf8, secrets.anywhere, secrets.in_links)
        content = response.content if masked is utf8 else masked
        redirected_to = None if response.url == call.url else masks.text(urls.shown(response.url), secrets.anywhere)
        with self._lock:
            kept = Kept(
                file=f"{len(self.manifest.responses) + 1:06}.{'txt' if response.body is None else 'json'}",
                request=masks.request(call.method, call.url, call.headers, call.body, secrets.in_request),
                redirected_to=redirected_to,
                status=response.status,
                time=datetime.fromtimestamp(response.time, UTC),
                headers=masks.headers(response.headers, secrets.anywhere),
                sha256=hashlib.sha256(content).hexdigest(),
                masked=masked is not utf8,
                is_retry=response.is_retry,
            )
            self.manifest.responses.append(kept)
            self._marks.update(masks.marks_in(content) if kept.masked else ())
            self._writing.append(self._writers.submit(partial(self._store.put, f"{self._folder}/{kept.file}", content)))
            self._await_writes(2 * self._writers.count if len(content) <= MAX_QUEUED_BYTES else 0)

    def _await_writes(self, leave: int) -> None:
        """A failed write fails all that follows, so that no manifest says complete over a missing file."""
        while len(self._writing) > leave and not self._failure:
            self._failure = self._writing.popleft().exception()
        if self._failure:
            raise self._failure

    def _write_manifest(self) -> None:
        self._store.put(f"{self._folder}/{MANIFEST}", msgspec.json.format(msgspec.json.encode(self.manifest)))
