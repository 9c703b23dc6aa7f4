"""Lists a table's Parquet files, reads them one by one, and finds those that are damaged."""

import io
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from urllib.parse import unquote

import obstore
import pyarrow as pa

from lakehouse_kit import ConnectorError
from target_lakehouse_delta.delta.table import Table
from target_lakehouse_delta.delta.write_errors import DAMAGE_REMEDY

_READ_BYTES = 1 << 20


class DataFile(NamedTuple):
    path: str  # within the table's folder
    size: int
    partition: dict[str, Any]  # the values of the partition columns, each under `partition.<column>`


def data_files(table: Table, predicate: str | None = None) -> list[DataFile]:
    """List the table's files. With a predicate, only those whose statistics allow such a row."""
    partition_columns = (name for name in table.add_actions.column_names if name.startswith("partition."))
    actions = table.add_actions.select(["path", "size_bytes", *partition_columns]).to_pylist()
    files = [DataFile(unquote(action.pop("path")), action.pop("size_bytes"), action) for action in actions]
    if not (predicate and table.delta):
        return files
    kept = {uri.rpartition("/")[2] for uri in table.delta.file_uris(file_pruning_predicate=predicate)}
    return [file for file in files if file.path.rpartition("/")[2] in kept]


def can_read_files(table: Table) -> bool:
    """Whether files can be read and replaced one by one. Features that other engines turn on need the library."""
    actions = table.add_actions
    hides_rows = any(
        name.startswith("deletion_vector.") and actions[name].null_count < len(actions) for name in actions.column_names
    )
    is_elsewhere = any("://" in path for path in actions["path"].to_pylist())  # as in a shallow clone
    has_change_feed = table.properties.get("delta.enableChangeDataFeed") == "true"
    return not (hides_rows or is_elsewhere or has_change_feed or table.has_column_mapping)


def read_file(table: Table, file: DataFile, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
    """Yield the file's rows in the table's types, in batches of bounded size."""
    from pyarrow import parquet

    path = f"{table.path}/{file.path}"
    fields = [table.schema.field(name).with_nullable(True) for name in columns or table.schema.names]
    source: object = table.store.address(path)
    if not table.store.is_local:  # pyarrow cannot take obstore's reader as it is, since that has no `closed`
        raw = obstore.open_reader(table.store.files, path, buffer_size=_READ_BYTES)
        source = SimpleNamespace(closed=False, seek=raw.seek, tell=raw.tell, read=lambda size: bytes(raw.read(size)))
    options = {"buffer_size": _READ_BYTES, "pre_buffer": False, "coerce_int96_timestamp_unit": "us"}
    with parquet.ParquetFile(source, **options) as reader:
        in_file = {name.lower(): name for name in reader.schema_arrow.names}  # Delta's names ignore case
        stored = {field.name: in_file[field.name.lower()] for field in fields if field.name.lower() in in_file}
        for batch in reader.iter_batches(table.batch_rows, columns=list(stored.values()), use_threads=False):
            arrays = [
                batch[stored[field.name]].cast(field.type)
                if field.name in stored
                else pa.repeat(pa.scalar(file.partition.get(f"partition.{field.name}"), field.type), len(batch))
                for field in fields
            ]
            yield pa.record_batch(arrays, schema=pa.schema(fields))


def find_damage(table: Table) -> ConnectorError | None:
    """Look for files that a crash or a person has cut short or deleted."""
    if table.delta is None:
        return None
    store, entry = table.store, table.log_entry(table.version)
    files = {f"{table.path}/{file.path}": file.size for file in data_files(table) if "://" not in file.path}
    if store.is_local:
        lost = [path for path, size in files.items() if not _is_intact(Path(store.address(path)), size)]
        is_entry_empty = (found := store.open(entry)) and not found.size
    else:
        sizes = {item["path"]: item["size"] for item in store.files.list(table.path).collect()}
        lost, is_entry_empty = [path for path in files if sizes.get(path) != files[path]], sizes.get(entry) == 0
    if is_entry_empty:
        what = f"its last commit: version {table.version} of its log is empty"
    elif lost:
        what = f"{len(lost)} of {len(files)} files, which are missing or damaged"
    else:
        return None
    return ConnectorError(f"{table.path} has lost {what}.", DAMAGE_REMEDY)


def _is_intact(path: Path, size: int) -> bool:
    try:
        with path.open("rb") as file:
            return file.seek(-4, io.SEEK_END) == size - 4 and file.read() == b"PAR1"
    except OSError:
        return False
