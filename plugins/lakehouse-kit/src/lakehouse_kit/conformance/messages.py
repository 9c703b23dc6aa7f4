"""Parses a run's output into Singer messages, with the rows of BATCH files as RECORDs."""

import gzip
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit
from urllib.request import url2pathname

from msgspec import Struct, convert

from lakehouse_kit.conformance.program import Run
from lakehouse_kit.protocol.messages import Record
from lakehouse_kit.protocol.schema_inference import decode_json

M = TypeVar("M")


class Schema(Struct, tag="SCHEMA"):
    stream: str
    schema: dict[str, Any]
    key_properties: list[str] | None = None


class Row(Struct, tag="RECORD"):
    stream: str
    record: Record
    version: Any = None


class State(Struct, tag="STATE"):
    value: dict[str, Any]


class Activation(Struct, tag="ACTIVATE_VERSION"):
    stream: str
    version: int


class Batch(Struct, tag="BATCH"):
    stream: str
    encoding: dict[str, Any]
    manifest: list[str]


def messages(run: Run) -> Iterator[tuple[int, Schema | Row | State | Activation | str]]:
    """Yield each line's number, with its message or with why it cannot be read."""
    with run.output.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                message = convert(decode_json(line), Schema | Row | State | Activation | Batch)
            except (ValueError, RecursionError) as error:
                yield number, f"is not a Singer message ({error}). Logs belong on standard error."
                continue
            if not isinstance(message, Batch):
                yield number, message
                continue
            try:
                for url in message.manifest:
                    for record in _batch_records(url, message.encoding):
                        yield number, Row(message.stream, convert(record, Record))
            except (OSError, EOFError, ValueError, ImportError, zlib.error) as error:
                yield number, f"names a BATCH file that cannot be read ({error})."


def only(kind: type[M], run: Run) -> Iterator[M]:
    return (message for _, message in messages(run) if isinstance(message, kind))


def row_counts(run: Run) -> Counter[str]:
    return Counter(row.stream for row in only(Row, run))


def _batch_records(url: str, encoding: dict[str, Any]) -> Iterator[object]:
    if not url.startswith("file://"):
        raise ValueError("only file:// addresses are checked")
    # The SDK writes a file URL without escapes, and others with them.
    if not (path := Path(url.removeprefix("file://"))).exists():
        path = Path(url2pathname(urlsplit(url).path))
    if encoding.get("format") == "parquet":
        from pyarrow import parquet

        from lakehouse_kit.protocol import arrow_json

        with parquet.ParquetFile(path) as file:
            for batch in file.iter_batches():
                yield from map(decode_json, bytes(arrow_json.lines(batch)).splitlines())
    else:
        with gzip.open(path) if encoding.get("compression") == "gzip" else path.open("rb") as lines:
            yield from map(decode_json, lines)
