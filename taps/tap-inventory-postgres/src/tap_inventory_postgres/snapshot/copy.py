"""Reads a query's rows as blocks of columns, through COPY's text format and Arrow's CSV reader."""

import queue
from collections.abc import Callable, Generator
from concurrent.futures import wait
from typing import Any

import psycopg2
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from lakehouse_kit import ConnectorError, ErrorKind
from tap_inventory_postgres.connection.session import Session, StallDetector

CHUNK_BYTES = 2 << 20
_ESCAPES = {rb"\b": b"\b", rb"\f": b"\f", rb"\n": b"\n", rb"\r": b"\r", rb"\t": b"\t", rb"\v": b"\v"}
_BACKSLASH = b"\xff"  # UTF-8 has no such byte, so it can stand in for one


class _Chunks:
    """The file that psycopg2 writes to in the background. It gathers the rows into chunks, for the main thread."""

    def __init__(self) -> None:
        self.queue: queue.Queue[bytearray | None] = queue.Queue(4)
        self.is_wanted = True
        self._rows = self._gather()
        next(self._rows)
        # Resuming a generator costs half of what a call does, even to a BufferedWriter.
        self.write, self.close = self._rows.send, self._rows.close

    def _gather(self) -> Generator[None, bytes, None]:
        while True:
            self._chunk = chunk = bytearray(b"\n")  # or Arrow would drop a U+FEFF that starts the first value
            try:
                while len(chunk) < CHUNK_BYTES:
                    chunk += yield
            finally:
                if self.is_wanted and len(chunk) > 1:
                    self.queue.put(chunk)

    def take(self, session: Session) -> bytes | bytearray | None:
        detector = StallDetector(session)
        while True:
            try:
                return self.queue.get(timeout=1)
            except queue.Empty:
                detector.check(len(self._chunk))

    def abandon(self) -> None:
        self.is_wanted = False
        while not self.queue.empty():
            self.queue.get()


def copy(session: Session, source: str, types: Callable[[], list[pa.DataType]]) -> Generator[list[pa.Array], None, int]:
    """Yield each block's columns as the types that `types` returns then, or all as text if a value does not fit.

    Return the number of rows, as the server has counted them.
    """
    pa.enable_signal_handlers(False)  # the CSV reader's own can lose a SIGTERM
    chunks, rows = _Chunks(), 0
    sql = session.with_settings(f"COPY {source} TO STDOUT")

    def receive() -> int:
        try:
            cursor: Any = session.connection.cursor()
            cursor.copy_expert(sql, chunks)
            return int(cursor.rowcount)
        except SystemError as error:  # psycopg2 trips over its own error when the connection breaks
            raise psycopg2.OperationalError("it broke during a COPY") from error
        finally:
            chunks.close()
            chunks.queue.put(None)

    sent = session.start(receive)
    try:
        while chunk := chunks.take(session):
            chunk = session.as_utf8(chunk)
            try:
                columns = parse(chunk, types())
            except pa.ArrowInvalid:
                columns = parse(chunk, [pa.string()] * len(types()))
            rows += len(columns[0])
            yield columns
        wait([sent])
    finally:
        if not sent.done():
            chunks.abandon()
            session.cancel()
            wait([sent], 2)
    with session.translating_errors():
        if sent.result() != rows:
            raise ConnectorError(
                f"the server sent {sent.result():,} rows, but {rows:,} were read.",
                "Run again.",
                kind=ErrorKind.INCOMPLETE,
            )
    return sent.result()


def parse(chunk: bytes | bytearray, types: list[pa.DataType]) -> list[pa.Array]:
    """Split the rows at their tabs. Nothing is quoted, which is quicker than CSV for the server and for the reader."""
    names = [str(number) for number in range(len(types))]
    table = pyarrow.csv.read_csv(
        pa.BufferReader(chunk),
        pyarrow.csv.ReadOptions(column_names=names, skip_rows=1, block_size=len(chunk) + 1, use_threads=False),
        pyarrow.csv.ParseOptions(delimiter="\t", quote_char=False, ignore_empty_lines=False),
        pyarrow.csv.ConvertOptions(
            column_types=dict(zip(names, types, strict=True)),
            null_values=[r"\N"],
            strings_can_be_null=True,
            check_utf8=False,  # the server has checked it
        ),
    )
    columns = [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]
    return list(map(_unescaped, columns)) if b"\\" in chunk else columns


def _unescaped(column: pa.Array) -> pa.Array:
    """COPY puts a backslash before each backslash, and writes a letter after one for six control characters."""
    if column.type != pa.string() or b"\\" not in column.buffers()[2].to_pybytes():
        return column
    text = pc.replace_substring(column.view(pa.binary()), rb"\\", _BACKSLASH)
    content = text.buffers()[2].to_pybytes()
    for escape, character in _ESCAPES.items() if b"\\" in content else ():
        if escape in content:
            text = pc.replace_substring(text, escape, character)
    content = text.buffers()[2].to_pybytes().replace(_BACKSLASH, b"\\")
    return pa.Array.from_buffers(column.type, len(text), [*text.buffers()[:2], pa.py_buffer(content)])
