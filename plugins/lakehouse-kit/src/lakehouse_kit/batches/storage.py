"""Where BATCH files are kept: a folder, or an object store."""

import tempfile
import time
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from lakehouse_kit.config.private_files import is_ours
from lakehouse_kit.config.settings import BatchStorage
from lakehouse_kit.errors import ConnectorError, ErrorKind, describe

if TYPE_CHECKING:
    from lakehouse_kit.cloud.object_store import ObjectStore

_TEMPORARY = "lakehouse-batch-"
_KEEP_SECONDS = 24 * 3600


class Draft:
    """A local file that is being written. It is removed with this object, unless it is kept.

    Open it to append. ext4 writes a file that was truncated to the disk at once, which a short-lived one does not need.
    """

    def __init__(self, folder: Path, prefix: str, suffix: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(suffix=suffix, prefix=prefix, dir=folder, delete=False) as file:
            self.path = Path(file.name).absolute()
        self.keep = weakref.finalize(self, self.path.unlink, missing_ok=True).detach

    def crc32(self) -> int:
        checksum = 0
        with self.path.open("rb", buffering=0) as file:
            while data := file.read(1 << 18):
                checksum = zlib.crc32(data, checksum)
        return checksum


class BatchFolder:
    """The files under `batch_config.storage.root`. Those for an object store are written locally, and then uploaded."""

    def __init__(self, storage: BatchStorage) -> None:
        self._storage = storage
        self._folder = storage.folder or Path(tempfile.gettempdir())
        self._prefix = ("" if storage.folder else _TEMPORARY) + storage.prefix

    def new_draft(self, suffix: str) -> Draft:
        return Draft(self._folder, self._prefix, suffix)

    def publish(self, draft: Draft) -> str:
        """Return the address of the finished file, for a manifest."""
        if not self._storage.is_remote:
            draft.keep()
            return f"file://{draft.path.as_posix()}"  # without escapes, as the SDK's targets read it
        store, name = self._store, draft.path.name.removeprefix(_TEMPORARY)
        try:
            store.files.put(name, draft.path)
        except Exception as error:
            cause = f"cannot upload a BATCH file to {store.uri} ({describe(error)})."
            raise ConnectorError(
                cause, "Check batch_config.storage.root and params.", kind=ErrorKind.STORAGE_UNAVAILABLE
            ) from None
        return store.address(name)

    def remove(self, is_unwanted: Callable[[str], bool]) -> None:
        """Remove files by what follows the prefix in their names. This only tidies up, so it raises no error."""
        with suppress(Exception):
            for path in list(self._folder.iterdir()):
                if path.name.startswith(self._prefix) and is_unwanted(path.name.removeprefix(self._prefix)):
                    path.unlink(missing_ok=True)
            prefix = self._storage.prefix
            for file in self._store.files.list_with_delimiter()["objects"] if self._storage.is_remote else ():
                if file["path"].startswith(prefix) and is_unwanted(file["path"].removeprefix(prefix)):
                    self._store.files.delete(file["path"])

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = "Check batch_config.storage.root." if not self._storage.is_remote else "Check TMPDIR."
            cause = f"cannot write a BATCH file in {self._folder}: {error.strerror or error}."
            raise ConnectorError(cause, remedy, kind=ErrorKind.STORAGE_UNAVAILABLE) from None

    @cached_property
    def _store(self) -> "ObjectStore":
        from lakehouse_kit.cloud.object_store import ObjectStore

        return ObjectStore(self._storage.root or "", self._storage.params, "batch_config.storage.params")


def sweep() -> None:
    """Remove the temporary files of earlier days, which a failed run or another target has left."""
    for path in Path(tempfile.gettempdir()).glob(f"{_TEMPORARY}*"):
        with suppress(OSError):
            if is_ours(path) and path.lstat().st_mtime < time.time() - _KEEP_SECONDS:
                path.unlink()
