"""Checks a file's path, and renders rows in the format that its suffix names."""

import re
import tempfile
from collections.abc import Callable, Iterable
from datetime import date
from pathlib import PurePosixPath
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_kit import ConnectorError
from target_lakehouse_delta.arrow import arrow_columns, numbers
from target_lakehouse_delta.storage.spool import rebatch

Batches = Iterable[pa.RecordBatch]

_FORMULA = r"^(\s*[-=+@]|[\t\r])"


def file_path(template: str, run_id: str, day: date) -> str:
    path = template.strip().replace("\\", "/").replace("{date}", day.isoformat())
    path = path.replace("{run_id}", re.sub(r"[^\w-]", "_", run_id))
    folder, *rest = path.split("/")
    if folder != "Files" or not rest or {"", ".", ".."} & set(rest) or re.search(r"[{}:\x00-\x1f]", path):
        raise ConnectorError(
            f"file {template!r} cannot be used.", "Give a path under Files/, with only {run_id} and {date} in braces."
        )
    if PurePosixPath(path).suffix.lower() not in _FORMATS:
        raise ConnectorError(f"file {template!r} has no known format.", f"End it in {', '.join(_FORMATS)}.")
    return path


def render(path: str, schema: pa.Schema, batches: Batches, *, escape_formulas: bool) -> IO[bytes]:
    """Return the content in a temporary file, ready to be read."""
    suffix = PurePosixPath(path).suffix.lower()
    if suffix == ".csv" and escape_formulas:
        names = _escaped(pa.array(schema.names, pa.string())).to_pylist()
        schema = pa.schema(zip(names, schema.types, strict=True))
        batches = (pa.record_batch(list(map(_escaped, batch.columns)), schema=schema) for batch in batches)
    content = tempfile.TemporaryFile()  # noqa: SIM115 - the caller closes it
    _FORMATS[suffix](content, schema, batches)
    content.seek(0)
    return content


def _escaped(array: pa.Array) -> pa.Array:
    """Text that a spreadsheet would run gets a leading apostrophe. A plain negative number is harmless."""
    if array.type != pa.string():
        return array
    runs = pc.and_not(
        pc.match_substring_regex(array, _FORMULA), pc.match_substring_regex(array, numbers.NUMBER_PATTERN)
    )
    return pc.if_else(runs, pc.binary_join_element_wise("'", array, ""), array)


def _write_csv(file: IO[bytes], schema: pa.Schema, batches: Batches) -> None:
    from pyarrow import csv

    with csv.CSVWriter(file, schema) as writer:
        for batch in batches:
            writer.write_batch(batch)


def _write_parquet(file: IO[bytes], schema: pa.Schema, batches: Batches) -> None:
    from pyarrow import parquet

    with parquet.ParquetWriter(file, schema) as writer:
        for batch in rebatch(batches, 1_000_000):
            writer.write_batch(batch)


def _write_jsonl(file: IO[bytes], schema: pa.Schema, batches: Batches) -> None:
    for batch in batches:
        file.writelines(line + b"\n" for line in arrow_columns.as_json(batch))


_FORMATS: dict[str, Callable[[IO[bytes], pa.Schema, Batches], None]] = {
    ".csv": _write_csv,
    ".parquet": _write_parquet,
    ".jsonl": _write_jsonl,
}
