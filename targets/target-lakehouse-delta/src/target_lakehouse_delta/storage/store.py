"""A folder on disk or in an object store."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import url2pathname

from obstore.exceptions import BaseError
from obstore.store import AzureStore, LocalStore, ObjectStore, from_url

from lakehouse_kit import ConnectorError
from lakehouse_kit.cloud.object_store import CLOUDS

_RETRIES = 5
_DELETE_BATCH = 256


class Store:
    def __init__(self, uri: str, options: Mapping[str, object], setting: str = "storage_options") -> None:
        uri = uri.strip()
        parts = urlsplit(uri) if "://" in uri else None
        #: The options for the Delta library.
        self.options: dict[str, str] = {}
        self.files: ObjectStore
        if parts is None or parts.scheme == "file":
            folder = Path(url2pathname(parts.netloc + parts.path) if parts else uri).expanduser().resolve()
            if unquote(str(folder)) != str(folder):
                raise ConnectorError(f"The Delta library misreads the % in {folder}.", "Set uri to another folder.")
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise ConnectorError(f"Cannot use the folder {folder}: {error.strerror}.", "Check uri.") from None
            self.uri, self.files = str(folder), LocalStore(folder)
            return
        if parts.scheme not in CLOUDS or parts.query or parts.password:
            raise ConnectorError(
                f"An address that starts with {parts.scheme}:// or holds credentials cannot be used.",
                f"Give a folder, or an abfss://, az:// or s3:// address, with credentials in {setting}.",
            )
        checked = CLOUDS[parts.scheme].check(options, setting)
        self.uri = uri.rstrip("/")
        self.options = checked.store | checked.client | {"max_retries": str(_RETRIES)}
        settings: dict[str, Any] = {"config": checked.store, "client_options": checked.client}
        retries: Any = {"max_retries": _RETRIES, "retry_timeout": timedelta(minutes=3)}
        self.files = from_url(self.uri, retry_config=retries, **settings)

    @property
    def is_local(self) -> bool:
        return isinstance(self.files, LocalStore)

    def folders(self, path: str) -> list[str]:
        return [name.rpartition("/")[2] for name in self.files.list_with_delimiter(path)["common_prefixes"]]

    def put(self, path: str, content: bytes | Path) -> None:
        """Write a file so that it outlasts a power cut."""
        self.files.put(path, content)
        self.sync([path])

    def sync(self, paths: Iterable[str]) -> None:
        """Flush local files to the disk, and then their folders. An object store has done so when it answers."""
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

            delete_each(self.uri, self.options, paths)

    def discard(self, path: str, e_tag: str | None = None) -> None:
        """Delete a file that is harmless when empty, or else empty it, which spares a run a second sign-in.

        With `e_tag`, a file that has changed since is not emptied.
        """
        try:
            self.files.delete(path)
        except FileNotFoundError:
            pass
        except BaseError:
            self.files.put(path, b"", mode={"e_tag": e_tag} if e_tag else "overwrite")

    def address(self, path: str) -> str:
        return f"{self.uri}/{path}"
