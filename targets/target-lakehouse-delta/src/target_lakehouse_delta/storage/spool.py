"""Holds parsed rows until their commit: in memory up to a budget, beyond it in a nameless temporary file."""

import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import count
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct, field
from msgspec.structs import replace

from lakehouse_kit import ConnectorError, ErrorKind

MEMORY_BYTES = 96 << 20


class Block(Struct, frozen=True, eq=False, weakref=True):
    """A batch of rows in the spool."""

    schema: pa.Schema
    filled: frozenset[str]  # the columns that have a value
    rows: int
    tag: int | None  # the table version that the rows belong to, or in a log their checkpoint
    load: Callable[[], pa.RecordBatch]
    size: int  # in bytes
    file: Any = None  # the `ParquetFile` that has just these values, if a table may take that as it is
    with_nan: frozenset[str] = frozenset()  # the columns that hold NaN
    serial: int = field(default_factory=count().__next__)  # later blocks have higher ones


class Spool:
    """Stores blocks. A block's space is free again once nothing refers to it."""

    def __init__(self) -> None:
        self._in_memory = 0
        self._file: Callable[[], IO[bytes] | None] = lambda: None  # a weak reference: its blocks keep it open
        self._lock = threading.Lock()  # the Delta writer reads blocks from its own threads

    def put(
        self, batch: pa.RecordBatch, tag: int | None = None, reread: Callable[[], pa.RecordBatch] | None = None
    ) -> Block:
        """Store a batch. One that `reread` can read again from its source needs no room in the file."""
        size = batch.get_total_buffer_size()
        fits = self._in_memory + size <= (MEMORY_BYTES // 4 if reread else MEMORY_BYTES)
        load = (lambda: batch) if fits else reread or self._spill(batch)
        arrays = zip(batch.schema.names, batch.columns, strict=True)
        filled = frozenset(name for name, array in arrays if array.null_count < len(array))
        floats = (column.name for column in batch.schema if pa.types.is_floating(column.type))
        with_nan = frozenset(name for name in floats if pc.is_nan(batch[name]).true_count)
        block = Block(batch.schema, filled, len(batch), tag, load, batch.nbytes, with_nan=with_nan)
        return self._counted(block, size) if fits else block

    def put_unread(self, block: Block) -> Block:
        """Take a block whose rows are still in their file. If there is room, they are read from it only once."""
        fits = self._in_memory + block.size <= MEMORY_BYTES // 2
        return self._counted(replace(block, load=cache(block.load)), block.size) if fits else block

    def _counted(self, block: Block, size: int) -> Block:
        self._count(size)
        weakref.finalize(block, self._count, -size)
        return block

    def _count(self, size: int) -> None:
        self._in_memory += size

    def _spill(self, batch: pa.RecordBatch) -> Callable[[], pa.RecordBatch]:
        schema, data = batch.schema, batch.serialize()
        size = len(data)
        try:
            with self._lock:
                file = self._file() or tempfile.TemporaryFile()  # noqa: SIM115
                self._file = weakref.ref(file)
                offset = file.seek(0, os.SEEK_END)
                file.write(data)
                file.flush()
        except OSError as error:
            raise ConnectorError(
                f"cannot hold rows in {tempfile.gettempdir()}: {error.strerror}.",
                "Free space there, or set TMPDIR.",
                kind=ErrorKind.STORAGE_UNAVAILABLE,
            ) from None

        def load() -> pa.RecordBatch:
            buffer = pa.allocate_buffer(size)  # aligned, as the Delta writer needs for decimals
            with self._lock:
                file.seek(offset)
                file.readinto(buffer)  # type: ignore[attr-defined]
            return pa.ipc.read_record_batch(buffer, schema)

        return load


def rebatch(batches: Iterable[pa.RecordBatch], rows: int) -> Iterator[pa.RecordBatch]:
    """Yield the same rows in batches of `rows` or more, or of 32 MB."""
    waiting: list[pa.RecordBatch] = []
    length = size = 0
    for batch in batches:
        waiting.append(batch)
        length, size = length + len(batch), size + batch.nbytes
        if length >= rows or size >= 32 << 20:
            yield pa.concat_batches(waiting)
            waiting, length, size = [], 0, 0
    if waiting:
        yield pa.concat_batches(waiting)
