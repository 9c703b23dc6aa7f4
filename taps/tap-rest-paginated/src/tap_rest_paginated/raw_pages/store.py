"""The stored format: each stream's run is a folder `<raw_uri>/<stream>/<date>/<run>/` of pages and a manifest."""

import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec

from lakehouse_kit import ConnectorError, ErrorKind, ObjectStore, StoredFile, excerpt

VERSION = 1
_RUN_ID = re.compile(r"\d{8}T\d{12}Z-[0-9a-f]{6}")

Status = Literal["running", "complete", "partial", "failed"]


class SavedResponse(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    file: str
    request: dict[str, Any]
    redirected_to: str | None = None
    status: int
    time: datetime
    headers: dict[str, str]
    sha256: str
    is_redacted: bool = msgspec.field(default=False, name="masked")
    is_retry: bool = False


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    manifest_version: int = VERSION
    stream: str
    run: str
    source_id: str | None = None  # of the top-level stream
    status: Status = "running"
    mode: str
    started: datetime
    start_date: datetime | None = None  # if it applies to the stream
    bookmark_before: int | str | None = None
    bookmark_after: int | str | None = None
    hides_nulls: bool = False  # as the state had it before the run
    recheck_pages: bool = True
    #: Maps a placeholder to a salted hash of the header value that a replay has to put back.
    header_checks: dict[str, str] = {}
    schema_version: str | None = None  # a hash of `fields`
    fields: list[str] = []
    responses: list[SavedResponse] = []

    @property
    def folder(self) -> str:
        return _run_folder(self.stream, self.run)


def new_run_id() -> str:
    """Ids sort by time."""
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}Z-{uuid.uuid4().hex[:6]}"


def incomplete(folder: str, reason: str) -> ConnectorError:
    return ConnectorError(f"the saved run {folder} is incomplete ({reason}).", "Set replay to a complete one.")


@contextmanager
def _naming_the_setting() -> Iterator[None]:
    try:
        yield
    except ConnectorError:
        raise
    except Exception as error:
        raise ConnectorError(
            f"cannot use raw_uri: {excerpt(str(error), 300)}.",
            "Check it, and its sign-in.",
            kind=ErrorKind.STORAGE_UNAVAILABLE,
        ) from None


class RawStore(ObjectStore):
    """The folder that `raw_uri` names, on disk or in an object store. Its errors name that setting."""

    @_naming_the_setting()
    def __init__(self, uri: str, options: Mapping[str, object]) -> None:
        super().__init__(uri, options, "raw_storage_options")

    put = _naming_the_setting()(ObjectStore.put)

    @_naming_the_setting()
    def open(self, path: str) -> StoredFile | None:
        file = super().open(path)
        return file and StoredFile(file.size, _naming_the_setting()(file.read))

    def write_manifest(self, manifest: Manifest) -> None:
        self.put(f"{manifest.folder}/manifest.json", msgspec.json.format(msgspec.json.encode(manifest)))

    def read_manifest(self, stream: str, wanted: str) -> Manifest:
        """Return that of the run which `wanted` names: by its id, its folder, or `latest`. It must be complete."""
        folder = _run_folder(stream, run := self._find_run(stream, wanted))
        if (file := self.open(f"{folder}/manifest.json")) is None:
            raise incomplete(folder, "it has no manifest")
        try:
            manifest = msgspec.json.decode(file.read(), type=Manifest)
        except msgspec.DecodeError as error:
            raise incomplete(folder, f"its manifest is damaged: {error}") from None
        if manifest.manifest_version > VERSION:
            raise ConnectorError(f"a later release saved the run {folder}.", "Upgrade the tap to replay it.")
        if manifest.status != "complete":
            raise incomplete(folder, f"its status is {manifest.status}")
        return msgspec.structs.replace(manifest, stream=stream, run=run)  # the folder may have been renamed

    @_naming_the_setting()
    def _find_run(self, stream: str, wanted: str) -> str:
        if wanted.strip().lower() != "latest":
            if named := _RUN_ID.search(wanted):
                return named[0]
            raise ConnectorError(f"replay names no run: {wanted!r}.", "Give the name of a run's folder, or latest.")
        for day in sorted(self.folders(folder := _stream_folder(stream)), reverse=True):
            if runs := list(filter(_RUN_ID.fullmatch, self.folders(f"{folder}/{day}"))):
                return max(runs)
        raise ConnectorError("raw_uri holds no run of this stream to replay.", "Check raw_uri.")


def _stream_folder(stream: str) -> str:
    return re.sub(r"[^\w-]", lambda unsafe: f"+{ord(unsafe[0]):x}+", stream, flags=re.ASCII)


def _run_folder(stream: str, run: str) -> str:
    return f"{_stream_folder(stream)}/{run[:4]}-{run[4:6]}-{run[6:8]}/{run}"
