"""The folder that `raw_uri` names: on disk, or in an object store."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlsplit
from urllib.request import url2pathname

from lakehouse_kit import CLOUDS, ConnectorError, excerpt
from lakehouse_kit.cloud.extras import import_extra


class StoredFile(NamedTuple):
    """Its size is known before it is read, so that one which is too large can be refused."""

    size: int
    read: Callable[[], bytes]


class RawStore(Protocol):
    def put(self, path: str, content: bytes) -> None:
        """The file appears whole or not at all."""

    def open(self, path: str) -> StoredFile | None: ...

    def folders(self, path: str) -> list[str]: ...


def open_store(uri: str, options: Mapping[str, Any]) -> RawStore:
    uri = uri.strip()
    parts = urlsplit(uri)
    if "://" not in uri or parts.scheme == "file":
        return _Local(Path(url2pathname(parts.netloc + parts.path) if "://" in uri else uri).expanduser())
    if parts.scheme not in CLOUDS or parts.query or parts.password:
        raise ConnectorError(
            "raw_uri must be a folder, or an abfss://, az:// or s3:// address with credentials in raw_storage_options."
        )
    return _Remote(uri.rstrip("/"), options)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ConnectorError(f"cannot use raw_uri: {excerpt(str(error), 300)}.", "Check it, and its sign-in.") from None


class _Local:
    def __init__(self, root: Path) -> None:
        self._root = root

    @_explained()
    def put(self, path: str, content: bytes) -> None:
        draft = self._root / f"{path}.part"
        draft.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content)
        draft.replace(self._root / path)

    @_explained()
    def open(self, path: str) -> StoredFile | None:
        file = self._root / path
        return StoredFile(file.stat().st_size, _explained()(file.read_bytes)) if file.exists() else None

    @_explained()
    def folders(self, path: str) -> list[str]:
        return [folder.name for folder in (self._root / path).glob("*/")]


class _Remote:
    def __init__(self, uri: str, options: Mapping[str, Any]) -> None:
        checked = CLOUDS[urlsplit(uri).scheme].check(options, "raw_storage_options")
        from_url = import_extra("obstore.store", "A remote raw_uri").from_url
        retries = {"max_retries": 5, "retry_timeout": timedelta(minutes=3)}
        settings: dict[str, Any] = {"config": checked.store, "client_options": checked.client, "retry_config": retries}
        with _explained():
            self._files = from_url(uri, **settings)

    @_explained()
    def put(self, path: str, content: bytes) -> None:
        self._files.put(path, content)

    @_explained()
    def open(self, path: str) -> StoredFile | None:
        try:
            file = self._files.get(path)
        except FileNotFoundError:
            return None
        return StoredFile(file.meta["size"], _explained()(lambda: bytes(file.bytes())))

    @_explained()
    def folders(self, path: str) -> list[str]:
        return [prefix.rpartition("/")[2] for prefix in self._files.list_with_delimiter(path)["common_prefixes"]]
