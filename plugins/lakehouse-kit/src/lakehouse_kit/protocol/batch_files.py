"""BATCH output: rows go into files, and the pipe carries only their names."""

import gzip
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

from lakehouse_kit.config.private_files import is_ours
from lakehouse_kit.config.settings import BatchConfig
from lakehouse_kit.errors import ConnectorError
from lakehouse_kit.protocol.blocks import Block, rendered
from lakehouse_kit.protocol.messages import message_line
from lakehouse_kit.protocol.output import Output

_TEMPORARY = "lakehouse-batch-"
_KEEP_SECONDS = 24 * 3600
_MAX_BYTES = 32 << 20


class BatchWriter:
    """Buffers rows and writes them to files. Records have no fixed columns, so only Arrow batches become Parquet."""

    def __init__(self, config: BatchConfig, stream: str, output: Output) -> None:
        self._config = config
        self._stream, self._output = stream, output
        self._waiting: list[Block | bytes | memoryview] = []
        self._columns: object = None  # the Arrow schema of what waits, or None for JSON
        self._rows = self._bytes = 0
        #: The rows that BATCH messages have named.
        self.sent = 0

    def add(self, block: Block) -> None:
        as_parquet = not isinstance(block, list) and self._config.encoding.format == "parquet"
        if (columns := getattr(block, "schema", None) if as_parquet else None) != self._columns:
            self.flush()
            self._columns = columns
        start = 0
        while start < len(block):
            part = block[start : start + self._config.batch_size - self._rows]
            item = part if as_parquet else rendered(part)
            self._waiting.append(item)
            start, self._rows = start + len(part), self._rows + len(part)
            self._bytes += getattr(item, "nbytes", len(item))
            if self._rows >= self._config.batch_size or self._bytes >= _MAX_BYTES:
                self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        storage, compression = self._config.storage, self._config.encoding.compression
        kind = "jsonl" if self._columns is None else "parquet"
        suffix = ".jsonl.gz" if (kind, compression) == ("jsonl", "gzip") else f".{kind}"
        folder = storage.folder or Path(tempfile.gettempdir())
        prefix = ("" if storage.folder else _TEMPORARY) + storage.prefix
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(suffix=suffix, prefix=prefix, dir=folder, delete=False) as file:
                self._write(file, compression)
        except OSError as error:
            raise ConnectorError(
                f"cannot write a BATCH file in {folder}: {error.strerror or error}.", "Check batch_config.storage.root."
            ) from None
        # Without escapes, as the SDK's targets read it.
        url = "file://" + Path(file.name).absolute().as_posix()
        encoding = {"format": kind, "compression": compression}
        self._output.write(self._stream, message_line("BATCH", stream=self._stream, encoding=encoding, manifest=[url]))
        self.sent += self._rows
        self._waiting, self._rows, self._bytes = [], 0, 0

    def _write(self, file: IO[bytes], compression: str) -> None:
        if self._columns is not None:
            import pyarrow as pa
            from pyarrow import parquet

            # The file lives only until its commit, so nothing that makes it smaller or searchable pays off.
            plain = {"use_dictionary": False, "write_statistics": False, "store_decimal_as_integer": True}
            table = pa.Table.from_batches(self._waiting)
            parquet.write_table(table, file.name, compression=compression, write_batch_size=1 << 15, **plain)
        else:
            with gzip.open(file, "wb", compresslevel=1) if compression == "gzip" else file as output:
                output.writelines(self._waiting)  # type: ignore[arg-type]


def sweep() -> None:
    """Remove the temporary files of earlier days, which a failed run or another target has left."""
    for path in Path(tempfile.gettempdir()).glob(f"{_TEMPORARY}*"):
        with suppress(OSError):
            if is_ours(path) and path.lstat().st_mtime < time.time() - _KEEP_SECONDS:
                path.unlink()
