"""Reads the files that a BATCH message names, local or remote."""

import gzip
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from lakehouse_kit import ConnectorError, private_folder
from lakehouse_kit.protocol.lines import whole_lines
from target_lakehouse_delta.arrow.blocks import Records
from target_lakehouse_delta.arrow.parquet_file import ParquetFile, reading
from target_lakehouse_delta.settings import TargetSettings
from target_lakehouse_delta.storage.store import Store


class BatchFile:
    """One JSON Lines or Parquet file of a BATCH message's manifest."""

    def __init__(self, url: str, settings: TargetSettings) -> None:
        self._store: Store | None = None
        folder, _, self._path = url.rpartition("/")
        self.name = self._path.partition("?")[0]
        if "://" in url and not url.startswith("file://"):
            setting = "batch_storage_options" if settings.batch_storage_options else "storage_options"
            self._store = Store(folder, getattr(settings, setting), setting)
        else:
            # The SDK writes a file URL without escapes, and others with them.
            self._path = url.removeprefix("file://")
            if url.startswith("file://") and not Path(self._path).exists():
                self._path = url2pathname(urlsplit(url).path)

    def read(self, encoding: dict[str, Any], crc32: int | None) -> Iterator[Records | ParquetFile]:
        if encoding.get("format") not in ("jsonl", "parquet"):
            cause = f"BATCH format {encoding.get('format')!r} is unknown."
            raise ConnectorError(cause, "Have the tap write jsonl or parquet.")
        with reading(self.name), ExitStack() as downloads:
            path = self._download(self._store, downloads) if self._store else Path(self._path)
            if encoding["format"] == "parquet":
                parquet = ParquetFile(path, self.name, crc32, is_download=bool(self._store))
                weakref.finalize(parquet, downloads.pop_all().close)  # its commit may read or copy it
                yield parquet
            else:
                is_zipped = encoding.get("compression") == "gzip" or self.name.endswith(".gz")
                with gzip.open(path) if is_zipped else path.open("rb") as file:
                    yield from self._jsonl(file)

    def delete(self) -> None:
        if self._store:
            self._store.delete([self._path])
        else:
            Path(self._path).unlink(missing_ok=True)

    def _download(self, store: Store, downloads: ExitStack) -> Path:
        path = downloads.enter_context(private_folder()) / "batch"
        with path.open("wb") as file:
            file.writelines(store.files.get(self._path))
        return path

    def _jsonl(self, file: IO[bytes] | gzip.GzipFile) -> Iterator[Records]:
        first = 1
        for chunk in whole_lines(file.read):
            texts = chunk.split(b"\n")
            lines = [number for number, text in enumerate(texts, first) if text.strip()]
            if lines:
                yield Records(b"\n".join([texts[number - first] for number in lines]), lines, file=self.name)
            first += len(texts) - 1
