"""The stored format: each stream's run is a folder `<raw_uri>/<stream>/<date>/<run>/` of pages and a manifest."""

import re
import uuid
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec

MANIFEST = "manifest.json"
VERSION = 1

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
    bookmark_before: int | str | None = None
    bookmark_after: int | str | None = None
    hides_nulls: bool = False  # as the state had it before the run
    recheck_pages: bool = True
    #: Maps a placeholder to a salted hash of the header value that a replay has to put back.
    header_checks: dict[str, str] = {}
    schema_version: str | None = None  # a hash of `fields`
    fields: list[str] = []
    responses: list[SavedResponse] = []


def new_run_id() -> str:
    """Ids sort by time."""
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}Z-{uuid.uuid4().hex[:6]}"


def stream_folder(stream: str) -> str:
    return re.sub(r"[^\w-]", lambda unsafe: f"+{ord(unsafe[0]):x}+", stream, flags=re.ASCII)


def run_folder(stream: str, run: str) -> str:
    return f"{stream_folder(stream)}/{run[:4]}-{run[4:6]}-{run[6:8]}/{run}"
