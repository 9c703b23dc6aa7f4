"""A kept run as a stream's source. It makes no request."""

import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import cached_property

import msgspec
from requests.structures import CaseInsensitiveDict

from lakehouse_kit import ConnectorError
from tap_rest_paginated import answers
from tap_rest_paginated.calls import Call, Response
from tap_rest_paginated.masking import Masks
from tap_rest_paginated.raw_pages import MANIFEST, MANIFEST_VERSION, Kept, Manifest, run_folder, stream_folder
from tap_rest_paginated.raw_store import RawStore

_RUN = re.compile(r"\d{8}T\d{12}Z-[0-9a-f]{6}")


class NotKeptError(ConnectorError):
    """The kept run never made this request."""


def find_run(store: RawStore, stream: str, wanted: str) -> str:
    """The id of the run that `replay` names: by its id, by its folder, or as `latest`."""
    if wanted.strip().lower() != "latest":
        if named := _RUN.search(wanted):
            return named[0]
        raise ConnectorError(f"replay names no run: {wanted!r}. Give the name of a run's folder, or latest.")
    for day in sorted(store.folders(stream_folder(stream)), reverse=True):
        if runs := list(filter(_RUN.fullmatch, store.folders(f"{stream_folder(stream)}/{day}"))):
            return max(runs)
    raise ConnectorError("raw_uri holds no run of this stream to replay. Check raw_uri.")


class Replay:
    def __init__(self, store: RawStore, masks: Masks, stream: str, run: str) -> None:
        self._store = store
        self._masks = masks
        self._folder = run_folder(stream, run)
        self.manifest = self._read_manifest()
        self._waiting: dict[bytes, deque[Kept]] = defaultdict(deque)
        for kept in self.manifest.responses:
            self._waiting[_key(kept.request)].append(kept)

    @cached_property
    def _values(self) -> dict[str, str]:
        return self._masks.unchanged(self.manifest.header_checks, self.manifest.run)

    def _read_manifest(self) -> Manifest:
        content = self._store.get(f"{self._folder}/{MANIFEST}")
        if content is None:
            raise self._incomplete("it has no manifest")
        try:
            manifest = msgspec.json.decode(content, type=Manifest)
        except msgspec.DecodeError as error:
            raise self._incomplete(f"its manifest is damaged: {error}") from None
        if manifest.manifest_version > MANIFEST_VERSION:
            raise ConnectorError(f"a later release kept the run {self._folder}. Upgrade the tap to replay it.")
        if manifest.status != "complete":
            raise self._incomplete(f"its status is {manifest.status}")
        return manifest

    def expect(self, calls: Sequence[Call]) -> None:
        """Files need no head start."""

    def get(self, call: Call, *, retry: bool = True) -> Response:
        waiting = self._waiting.get(_key(self._masks.call(call)))
        if not waiting:
            raise NotKeptError(
                f"the run {self._folder} holds no response to this {call}. "
                "Replay it with the base_url, path, params, headers, body and paging that it was kept with."
            )
        kept = waiting.popleft()
        content = self._store.get(f"{self._folder}/{kept.file}") if re.fullmatch(r"\d+\.\w+", kept.file) else None
        if content is None or hashlib.sha256(content).hexdigest() != kept.sha256:
            raise self._incomplete(f"{kept.file} is {'missing' if content is None else 'changed'}")
        url, headers = kept.redirected_to or call.url, CaseInsensitiveDict(kept.headers)
        for mark, value in self._values.items() if kept.masked else ():
            content = content.replace(mark.encode(), value.encode())
        response = Response(call, url, kept.status, headers, content, masked=kept.masked, is_retry=kept.is_retry)
        return answers.parse(response, url)

    def prove_used(self) -> None:
        if left := min((kept.file for waiting in self._waiting.values() for kept in waiting), default=None):
            raise ConnectorError(
                f"the replay of {self._folder} never asked for {left}, so it would lack rows. Replay it with the "
                "paging that it was kept with. Paging by a header that may hold a secret cannot be replayed."
            )

    def _incomplete(self, why: str) -> ConnectorError:
        return ConnectorError(f"the kept run {self._folder} is incomplete ({why}). Set replay to a complete one.")


def _key(request: object) -> bytes:
    return msgspec.json.encode(request, order="deterministic")
