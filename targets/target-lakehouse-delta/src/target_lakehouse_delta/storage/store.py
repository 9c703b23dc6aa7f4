"""The folder that holds a lakehouse or BATCH files, on disk or in an object store."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import unquote

from obstore.exceptions import BaseError
from obstore.store import AzureStore

from lakehouse_kit import ConnectorError, ErrorKind, ObjectStore

_DELETE_BATCH = 256
_REQUESTS_AT_ONCE = 8
T = TypeVar("T")


def side_by_side(request: Callable[[str], T], paths: Sequence[str]) -> list[T]:
    """Make a request for each path, several at a time, and return the results in order."""
    if len(paths) < 2:
        return list(map(request, paths))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(request, paths))


def fault_kind(error: object) -> ErrorKind:
    """Classify a failed request to a store. The libraries give its status only in their text."""
    is_refused = re.search(r"Permission denied|Read-only file system|\b40[13] (Unauthorized|Forbidden)", str(error))
    return ErrorKind.ACCESS_DENIED if is_refused else ErrorKind.STORAGE_UNAVAILABLE


class Store(ObjectStore):
    """The kit's store, with the durable writes and the deletes that a lakehouse needs."""

    def __init__(self, uri: str, options: Mapping[str, object], setting: str = "storage_options") -> None:
        super().__init__(uri, options, setting)
        if not self.is_local:
            return
        if unquote(self.uri) != self.uri:
            raise ConnectorError(f"The Delta library misreads the % in {self.uri}.", "Set uri to another folder.")
        try:
            Path(self.uri).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConnectorError(
                f"Cannot use the folder {self.uri}: {error.strerror}.", "Check uri.", kind=fault_kind(error)
            ) from None

    def put(self, path: str, content: bytes | Path) -> None:
        """Write a file so that it survives a power cut."""
        self.files.put(path, content)
        self.sync([path])

    def sync(self, paths: Iterable[str]) -> None:
        """Flush local files to the disk, and then their folders. An object store has done so before it responds."""
        if not self.is_local:
            return
        root, files = Path(self.uri), [Path(self.address(path)) for path in paths]
        folders = {folder for file in files for folder in file.parents if folder.is_relative_to(root.parent)}
        for path in (*files, *(folders if os.name == "posix" else ())):
            with suppress(FileNotFoundError, PermissionError):  # another engine's file, or a folder above ours
                descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def delete(self, paths: Sequence[str]) -> None:
        """Delete files, also where the store refuses the batch delete that the client always uses."""
        try:
            for start in range(0, len(paths), step := 1 if self.is_local else _DELETE_BATCH):
                with suppress(FileNotFoundError):
                    self.files.delete(paths[start : start + step])
        except BaseError:
            if not isinstance(self.files, AzureStore):
                raise
            from target_lakehouse_delta.storage.azure_deletes import delete_each

            delete_each(self, paths)

    def discard(self, path: str, e_tag: str | None = None) -> None:
        """Delete a file that is harmless when empty, or else empty it, which spares a run a second sign-in.

        With `e_tag`, a file that has changed since is not emptied.
        """
        try:
            with suppress(FileNotFoundError):
                self.files.delete(path)
        except BaseError:
            self.files.put(path, b"", mode={"e_tag": e_tag} if e_tag else "overwrite")
