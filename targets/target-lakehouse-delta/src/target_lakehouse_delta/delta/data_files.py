"""A table's Parquet files, one by one: whether they are intact, and their rows in batches of bounded size."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import obstore
import pyarrow as pa

from lakehouse_kit import ConnectorError
from target_lakehouse_delta.delta.table import Table
from target_lakehouse_delta.delta.write_errors import DAMAGE_REMEDY

_READ_BYTES = 1 << 20


@dataclass(frozen=True)
class DataFile:
    path: str  # within the table's folder
    size: int
    partition: dict[str, Any]


def data_files(table: Table, predicate: str | None = None) -> list[DataFile]:
    """The files that the table has now. With a predicate, only those whose statistics allow such a row."""
    if table.delta is None:
        return []
    actions = table.add_actions()
    names = [name for name in actions.column_names if name.startswith("partition.")]
    partitions = {name.removeprefix("partition."): actions[name].to_pylist() for name in names}
    files = [
        DataFile(unquote(path), size, {name: values[at] for name, values in partitions.items()})
        for at, (path, size) in enumerate(
            zip(*actions.select(["path", "size_bytes"]).to_pydict().values(), strict=True)
        )
    ]
    if predicate is None:
        return files
    kept = {uri.rpartition("/")[2] for uri in table.delta.file_uris(file_pruning_predicate=predicate)}
    return [file for file in files if file.path.rpartition("/")[2] in kept]


def can_read_files(table: Table) -> bool:
    """Whether files can be read and replaced one by one. Features that other engines turn on need the library."""
    actions, properties = table.add_actions(), table.properties
    hides_rows = any(
        name.startswith("deletion_vector.") and actions[name].null_count < len(actions) for name in actions.column_names
    )
    is_elsewhere = any("://" in path for path in actions["path"].to_pylist())  # as in a shallow clone
    has_change_feed = properties.get("delta.enableChangeDataFeed") == "true"
    return not (hides_rows or is_elsewhere or has_change_feed or table.has_column_mapping)


def read_file(table: Table, file: DataFile, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
    """The file's rows in the table's types."""
    from pyarrow import parquet

    schema, path = table.schema, f"{table.path}/{file.path}"
    fields = [schema.field(name).with_nullable(True) for name in columns or schema.names]
    source = table.store.address(path) if table.store.is_local else _RemoteFile(table, path)
    options = {"buffer_size": _READ_BYTES, "pre_buffer": False, "coerce_int96_timestamp_unit": "us"}
    with parquet.ParquetFile(source, **options) as reader:
        in_file = {name.lower(): name for name in reader.schema_arrow.names}  # Delta's names ignore case
        stored = {field.name: in_file[field.name.lower()] for field in fields if field.name.lower() in in_file}
        for batch in reader.iter_batches(table.batch_rows, columns=list(stored.values()), use_threads=False):
            arrays = [
                batch[stored[field.name]].cast(field.type)
                if field.name in stored
                else pa.repeat(pa.scalar(file.partition.get(field.name), field.type), len(batch))
                for field in fields
            ]
            yield pa.record_batch(arrays, schema=pa.schema(fields))


class _RemoteFile(io.RawIOBase):
    def __init__(self, table: Table, path: str) -> None:
        self._reader = obstore.open_reader(table.store.files, path, buffer_size=_READ_BYTES)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        return bytes(self._reader.read(None if size < 0 else size))

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._reader.seek(offset, whence)

    def tell(self) -> int:
        return self._reader.tell()


def find_damage(table: Table) -> str | None:
    """What a crash of the machine, or a hand, has done to the table's files, as the end of a sentence."""
    if table.delta is None:
        return None
    store = table.store
    files = {f"{table.path}/{file.path}": file.size for file in data_files(table) if "://" not in file.path}
    entry = f"{table.path}/_delta_log/{table.version:020}.json"
    if store.is_local:
        damaged = [path for path, size in files.items() if not _is_intact(Path(store.address(path)), size)]
        is_entry_empty = Path(store.address(entry)).exists() and not Path(store.address(entry)).stat().st_size
    else:
        sizes = {item["path"]: item["size"] for page in store.files.list(table.path) for item in page}
        damaged, is_entry_empty = [path for path in files if sizes.get(path) != files[path]], sizes.get(entry) == 0
    if is_entry_empty:
        return f"has lost its last commit: version {table.version} of its log is empty"
    return f"has lost {len(damaged)} of {len(files)} files, which are missing or damaged" if damaged else None


def refuse_damaged(table: Table) -> None:
    if damage := find_damage(table):
        raise ConnectorError(f"{table.path} {damage}.", DAMAGE_REMEDY)


def _is_intact(path: Path, size: int) -> bool:
    try:
        with path.open("rb") as file:
            return file.seek(-4, io.SEEK_END) == size - 4 and file.read() == b"PAR1"
    except OSError:
        return False
