"""A kept run as a stream's source. It makes no request."""

import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import cached_property, partial

import msgspec
from requests.structures import CaseInsensitiveDict

from lakehouse_kit import ConnectorError, is_secret
from tap_rest_paginated.http import urls
from tap_rest_paginated.http.calls import Call, Download, Response
from tap_rest_paginated.http.http_errors import NotSavedError
from tap_rest_paginated.http.parsing import Parser
from tap_rest_paginated.http.response_secrets import REDACTED
from tap_rest_paginated.raw_pages.masking import Masks
from tap_rest_paginated.raw_pages.recorder import MANIFEST, MANIFEST_VERSION, Kept, Manifest, run_folder, stream_folder
from tap_rest_paginated.raw_pages.store import RawStore, StoredFile
from tap_rest_paginated.settings import TapSettings

_RUN = re.compile(r"\d{8}T\d{12}Z-[0-9a-f]{6}")


def find_run(store: RawStore, stream: str, wanted: str) -> str:
    """The id of the run that `replay` names: by its id, by its folder, or as `latest`."""
    if wanted.strip().lower() != "latest":
        if named := _RUN.search(wanted):
            return named[0]
        raise ConnectorError(f"replay names no run: {wanted!r}.", "Give the name of a run's folder, or latest.")
    for day in sorted(store.folders(stream_folder(stream)), reverse=True):
        if runs := list(filter(_RUN.fullmatch, store.folders(f"{stream_folder(stream)}/{day}"))):
            return max(runs)
    raise ConnectorError("raw_uri holds no run of this stream to replay.", "Check raw_uri.")


class Replay:
    def __init__(self, store: RawStore, parser: Parser, settings: TapSettings, stream: str, run: str) -> None:
        self._store = store
        self._parser = parser
        self._base_url = settings.base_url
        self._base_secrets = {
            name for name, value in urls.params_of(settings.base_url).items() if is_secret(name, value)
        }
        self._masks = Masks(settings.key_like_headers, settings.key_like_params, run)
        self._folder = run_folder(stream, run)
        self.manifest = self._read_manifest()
        self._waiting: dict[bytes, deque[Kept]] = defaultdict(deque)
        for kept in self.manifest.responses:
            request = kept.request
            call = Call(request["url"], request["method"], tuple(request["headers"].items()), request["body"])
            self._waiting[self._key(call)].append(kept)

    def _key(self, call: Call) -> bytes:
        """The same for a call and for what the manifest has of it, which may be masked already or still in clear."""
        url = urls.without_params(urls.with_https(call.url, self._base_url), lambda name, _: name in self._base_secrets)
        return msgspec.json.encode(
            self._masks.request(call.method, url, call.headers, call.body), order="deterministic"
        )

    @cached_property
    def _values(self) -> dict[str, str]:
        return self._masks.unchanged(self.manifest.header_checks)

    def _read_manifest(self) -> Manifest:
        file = self._store.open(f"{self._folder}/{MANIFEST}")
        if file is None:
            raise self._incomplete("it has no manifest")
        try:
            manifest = msgspec.json.decode(file.read(), type=Manifest)
        except msgspec.DecodeError as error:
            raise self._incomplete(f"its manifest is damaged: {error}") from None
        if manifest.manifest_version > MANIFEST_VERSION:
            raise ConnectorError(f"a later release kept the run {self._folder}.", "Upgrade the tap to replay it.")
        if manifest.status != "complete":
            raise self._incomplete(f"its status is {manifest.status}")
        return manifest

    def expect(self, calls: Sequence[Call]) -> None:
        """Files need no head start."""

    def get(self, call: Call, *, retry: bool = True) -> Response:
        waiting = self._waiting.get(self._key(call))
        if not waiting:
            raise NotSavedError(
                f"the run {self._folder} holds no response to this {call}. "
                "Replay it with the base_url, path, params, headers, body and paging that it was kept with."
            )
        kept = waiting.popleft()
        file = self._store.open(f"{self._folder}/{kept.file}") if re.fullmatch(r"\d+\.\w+", kept.file) else None
        if file is None:
            raise self._incomplete(f"{kept.file} is missing")
        headers = CaseInsensitiveDict(
            {name: self._restored(text.encode()).decode() for name, text in kept.headers.items()}
        )
        url = kept.redirected_to or call.url
        response = Response(call, url, kept.status, headers, masked=kept.masked, is_retry=kept.is_retry)
        return self._parser.parse(Download(response, file.size, partial(self._content, kept, file)))

    def _content(self, kept: Kept, file: StoredFile) -> bytes:
        content = file.read()
        if hashlib.sha256(content).hexdigest() != kept.sha256:
            raise self._incomplete(f"{kept.file} is changed")
        return self._restored(content) if kept.masked else content

    def _restored(self, content: bytes) -> bytes:
        for mark, value in self._values.items() if REDACTED.encode() in content else ():
            content = content.replace(mark.encode(), value.encode())
        return content

    def prove_used(self) -> None:
        if left := min((kept.file for waiting in self._waiting.values() for kept in waiting), default=None):
            raise ConnectorError(
                f"the replay of {self._folder} never asked for {left}, so it would lack rows. Replay it with the "
                "paging that it was kept with. Paging by a header that may hold a secret cannot be replayed."
            )

    def _incomplete(self, why: str) -> ConnectorError:
        return ConnectorError(f"the kept run {self._folder} is incomplete ({why}).", "Set replay to a complete one.")
