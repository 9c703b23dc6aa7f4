"""The folder that `raw_uri` names, on disk or in an object store."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from lakehouse_kit import ConnectorError, ObjectStore, StoredFile, excerpt


@contextmanager
def _naming_the_setting() -> Iterator[None]:
    try:
        yield
    except ConnectorError:
        raise
    except Exception as error:
        raise ConnectorError(f"cannot use raw_uri: {excerpt(str(error), 300)}.", "Check it, and its sign-in.") from None


class RawStore(ObjectStore):
    """The kit's store, with errors that name the setting to check."""

    @_naming_the_setting()
    def __init__(self, uri: str, options: Mapping[str, object]) -> None:
        super().__init__(uri, options, "raw_storage_options")

    put = _naming_the_setting()(ObjectStore.put)
    folders = _naming_the_setting()(ObjectStore.folders)

    @_naming_the_setting()
    def open(self, path: str) -> StoredFile | None:
        file = super().open(path)
        return file and StoredFile(file.size, _naming_the_setting()(file.read))
