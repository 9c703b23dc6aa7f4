"""Reads a local Parquet BATCH file in pieces, as often as its commit needs them."""

import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_kit import ConnectorError, ErrorKind, describe
from lakehouse_kit.batches import decimal_text
from lakehouse_kit.runtime.threads import in_background
from target_lakehouse_delta.arrow import parquet_footer
from target_lakehouse_delta.arrow.arrow_columns import ArrowRows, keeps_values
from target_lakehouse_delta.arrow.blocks import BlockParser, Parsed

#: A smaller file is encoded again with the other rows of its commit, which takes no time to speak of.
MIN_WHOLE_ROWS = 65_536
_PIECE_ROWS, _PIECE_BYTES = 65_536, 16 << 20
_GROUP_BYTES = 48 << 20


class Piece(NamedTuple):
    """Some rows of one row group."""

    group: int
    number: int  # within the group
    rows: int
    size: int  # an estimate, in memory


class ParquetFile:
    """The file is opened anew for each read, since a load may have thousands. Any read fails if it has changed."""

    def __init__(self, path: Path, name: str, crc32: int | None = None, *, is_download: bool = False) -> None:
        """`crc32` is the checksum that the file's writer has sent."""
        self.path, self.name, self._is_download = path, name, is_download
        self._identity, self._footer = self._identify(), None
        with self._open() as reader:
            self._footer, groups = reader.metadata, range(reader.num_row_groups)
            self.schema: pa.Schema = reader.schema_arrow
            self.pieces = [_pieces(reader, group) for group in groups]  # for each row group
            is_large = len(self) >= MIN_WHOLE_ROWS
            #: None unless the file may join a table as it is. Until `parse_whole`, they are only the footer's claims.
            self.statistics = parquet_footer.read_statistics(reader) if is_large else None
            # pyarrow computes a footer from the values, and the checksum proves that each byte is as it wrote it.
            self._is_checked = crc32 is not None and (reader.metadata.created_by or "").startswith("parquet-cpp-arrow")
        self._lock = threading.Lock()  # the Delta writer reads from its own threads
        self._cursor: tuple[int, int, Iterator[pa.RecordBatch]] | None = None  # the next piece's group and number
        if crc32 is not None and crc32 != self._checksum():
            raise ConnectorError(
                f"the BATCH file {name} differs from what the tap wrote.", "Run again.", kind=ErrorKind.INCOMPLETE
            )

    def __len__(self) -> int:
        return sum(piece.rows for group in self.pieces for piece in group)

    @property
    def size(self) -> int:
        return self._identity[0]

    def parse_whole(self, parser: BlockParser) -> Parsed | None:
        """Return rows that stand for all of the file's, or None unless the parser would leave each value as it is."""
        columns = parser.columns_with(self.schema.names)
        if not (self.statistics and all(keeps_values(columns[field.name], field.type) for field in self.schema)):
            return None
        parsed = ArrowRows(parquet_footer.sample_rows(self.statistics), 1, self.name).parse(parser)
        is_same = all(parsed.columns[field.name].type == field.type for field in self.schema)
        return parsed if is_same and not parsed.invalid and self._check_statistics() and not self._has_nan() else None

    def blocks(self) -> Iterator[ArrowRows]:
        """Yield the rows once, from the first to the last."""
        row = 1
        for pieces in filter(None, self.pieces):
            group = pieces[0].group
            is_small = len(pieces) <= 2 and sum(piece.size for piece in pieces) <= _GROUP_BYTES
            if is_small and not self._is_download:  # its commit can read it again, so it is not spooled
                reread = partial(self._read_whole_group, group)
                yield ArrowRows(batch := reread(), row, self.name, reread)
                row += len(batch)
                continue
            for batch in self._read_group(group):
                yield ArrowRows(decimal_text.as_text(batch), row, self.name)
                row += len(batch)

    def read(self, piece: Piece) -> pa.RecordBatch:
        """A row group can only be decoded from its start, so this is quick for pieces that are read in order."""
        with self._lock:
            cursor, self._cursor = self._cursor, None
            if not cursor or cursor[0] != piece.group or cursor[1] > piece.number:
                cursor = (piece.group, 0, self._read_group(piece.group))
            _, number, batches = cursor
            for _ in range(number, piece.number):
                next(batches)
            batch = next(batches)
            if piece is self.pieces[piece.group][-1]:
                next(batches, None)  # closes the file
            else:
                self._cursor = (piece.group, piece.number + 1, batches)
            return batch

    def read_columns(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Yield all rows, with only those of these columns that the file has."""
        columns = [name for name in self.schema.names if name in names]
        for pieces in filter(None, self.pieces):
            yield from self._read_group(pieces[0].group, columns)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raise if the file is not the one that was opened, before or after the block."""
        self._refuse_change()
        yield
        self._refuse_change()

    def _check_statistics(self) -> bool:
        groups = ((one, self._read_group(at)) for at, one in enumerate(self.statistics or ()) if one.rows)
        self._is_checked = self._is_checked or all(
            parquet_footer.describes(statistics, _read_ahead(batches)) for statistics, batches in groups
        )
        return self._is_checked

    def _has_nan(self) -> bool:
        """A footer's bounds leave out NaN, so an engine would skip its row group for a filter that it passes."""
        floats = [field.name for field in self.schema if pa.types.is_floating(field.type)]
        if not floats:
            return False
        with self._open() as reader:
            batches = reader.iter_batches(_PIECE_ROWS, columns=floats)
            return any(pc.is_nan(array).true_count for batch in batches for array in batch.columns)

    def _read_whole_group(self, group: int) -> pa.RecordBatch:
        return decimal_text.as_text(pa.concat_batches(self._read_group(group)))

    def _read_group(self, group: int, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
        pieces = self.pieces[group]
        with self._open() as reader:
            for piece, batch in zip(pieces, reader.iter_batches(pieces[0].rows, [group], columns), strict=True):
                if len(batch) != piece.rows:
                    raise ValueError("its footer miscounts its rows")
                for array in () if self._is_checked else batch.columns:
                    array.validate(full=True)  # the reader checks neither UTF-8 nor a decimal's precision
                self._refuse_change()
                yield batch

    def _checksum(self) -> int:
        crc32 = 0
        with self.unchanged(), self.path.open("rb", buffering=0) as file:
            for data in iter(partial(file.read, 1 << 18), b""):
                crc32 = zlib.crc32(data, crc32)
        return crc32

    @contextmanager
    def _open(self) -> Iterator[Any]:
        from pyarrow import parquet

        options = {"buffer_size": 1 << 20, "pre_buffer": False, "page_checksum_verification": True}
        with reading(self.name), self.unchanged(), pa.OSFile(str(self.path)) as file:
            yield parquet.ParquetFile(file, metadata=self._footer, **options)

    def _identify(self) -> tuple[int, ...]:
        with reading(self.name):
            status = self.path.stat()
        return status.st_size, status.st_mtime_ns, status.st_ino

    def _refuse_change(self) -> None:
        if self._identify() != self._identity:
            raise ConnectorError(
                f"the BATCH file {self.name} changed before its commit.", "Give each run its own folder."
            )


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn any error into one that names the BATCH file."""
    try:
        yield
    except ConnectorError:
        raise
    except Exception as error:
        raise ConnectorError(
            f"cannot read the BATCH file {name} ({describe(error)}).",
            "Check that the tap and the target see the same storage.",
        ) from error


def _read_ahead(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Decode the next batch while the caller works on this one."""
    coming = in_background(partial(next, batches, None))
    while (batch := coming.result()) is not None:
        coming = in_background(partial(next, batches, None))
        yield batch


def _pieces(reader: Any, group: int) -> list[Piece]:
    rows, row_bytes = reader.metadata.row_group(group).num_rows, _row_bytes(reader, group)
    step = max(1, min(_PIECE_ROWS, _PIECE_BYTES // row_bytes))
    counts = (min(step, rows - start) for start in range(0, rows, step))
    return [Piece(group, number, count, count * row_bytes) for number, count in enumerate(counts)]


def _row_bytes(reader: Any, group: int) -> int:
    """About how much memory a row of the group takes. Dictionary encoding hides that, so then a few rows tell."""
    size = reader.metadata.row_group(group)
    has_dictionary = any(size.column(at).has_dictionary_page for at in range(size.num_columns))
    first = next(reader.iter_batches(16, [group]), None) if has_dictionary else None
    return int(max(1, size.total_byte_size // max(1, size.num_rows), first.nbytes // len(first) if first else 0))
