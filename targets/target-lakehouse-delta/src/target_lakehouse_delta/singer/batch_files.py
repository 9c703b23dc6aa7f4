"""Reads the files that a BATCH message names, local or remote."""

import gzip
import os
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import pyarrow as pa

from lakehouse_kit import ConnectorError, describe
from lakehouse_kit.protocol.lines import whole_lines
from target_lakehouse_delta.arrow.arrow_columns import ArrowRows
from target_lakehouse_delta.arrow.blocks import Records
from target_lakehouse_delta.settings import TargetSettings
from target_lakehouse_delta.storage.store import Store

_PARQUET_ROWS = 65_536
_GROUP_BYTES = 48 << 20
_PIECE_BYTES = 16 << 20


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

    def read(self, encoding: dict[str, Any]) -> Iterator[Records | ArrowRows]:
        if encoding.get("format") not in ("jsonl", "parquet"):
            cause = f"BATCH format {encoding.get('format')!r} is unknown."
            raise ConnectorError(cause, "Have the tap write jsonl or parquet.")
        try:
            with self._open() as file:
                if encoding["format"] == "parquet":
                    yield from self._parquet(file)
                else:
                    zipped = encoding.get("compression") == "gzip" or self.name.endswith(".gz")
                    yield from self._jsonl(gzip.open(file) if zipped else file)  # noqa: SIM115
        except Exception as error:
            raise ConnectorError(
                f"cannot read the BATCH file {self.name} ({describe(error)}).",
                "Check that the tap and the target see the same storage.",
            ) from error

    def delete(self) -> None:
        if self._store:
            self._store.delete([self._path])
        else:
            Path(self._path).unlink(missing_ok=True)

    def _open(self) -> IO[bytes]:
        if not self._store:
            return Path(self._path).open("rb")
        file = tempfile.TemporaryFile()  # noqa: SIM115 - the caller closes it
        file.writelines(self._store.files.get(self._path))
        file.seek(0)
        return file

    def _parquet(self, file: IO[bytes]) -> Iterator[ArrowRows]:
        from pyarrow import parquet

        reader = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        row, status = 1, os.fstat(file.fileno())
        for group in range(reader.num_row_groups):
            size = reader.metadata.row_group(group)
            row_bytes = _row_bytes(reader, group)
            is_small = size.num_rows <= 2 * _PARQUET_ROWS and size.num_rows * row_bytes <= _GROUP_BYTES
            if is_small and size.num_rows and not self._store:  # its commit can read it again, so it is not spooled
                reread = partial(self._read_group, group, (status.st_size, status.st_mtime_ns))
                yield ArrowRows(reread(), row, self.name, reread)
                row += size.num_rows
                continue
            for batch in reader.iter_batches(max(1, min(_PARQUET_ROWS, _PIECE_BYTES // row_bytes)), [group]):
                yield ArrowRows(batch, row, self.name)
                row += len(batch)

    def _read_group(self, group: int, opened_as: tuple[int, int]) -> pa.RecordBatch:
        from pyarrow import parquet

        status = Path(self._path).stat()
        if (status.st_size, status.st_mtime_ns) != opened_as:
            raise ConnectorError(
                f"the BATCH file {self.name} changed before its commit.", "Give each run its own folder."
            )
        with pa.memory_map(self._path) as file:
            table = parquet.ParquetFile(file).read_row_group(group, use_threads=False)
        return table.combine_chunks().to_batches()[0]

    def _jsonl(self, file: IO[bytes] | gzip.GzipFile) -> Iterator[Records]:
        first = 1
        for chunk in whole_lines(file.read):
            texts = chunk.split(b"\n")
            lines = [number for number, text in enumerate(texts, first) if text.strip()]
            if lines:
                yield Records(b"\n".join([texts[number - first] for number in lines]), lines, file=self.name)
            first += len(texts) - 1


def _row_bytes(reader: Any, group: int) -> int:
    """About how much memory a row of the group takes. Dictionary encoding hides that, so then a few rows tell."""
    size = reader.metadata.row_group(group)
    has_dictionary = any(size.column(at).has_dictionary_page for at in range(size.num_columns))
    first = next(reader.iter_batches(16, [group]), None) if has_dictionary else None
    return int(max(1, size.total_byte_size // max(1, size.num_rows), first.nbytes // len(first) if first else 0))
