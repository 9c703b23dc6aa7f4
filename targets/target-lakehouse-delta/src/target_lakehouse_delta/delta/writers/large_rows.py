"""Writes large rows as one commit, in memory that does not grow with the size of their values."""

import json
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from deltalake import CommitProperties, DeltaTable, PostCommitHookProperties, WriterProperties, write_deltalake
from deltalake.transaction import AddAction, RemoveAction, create_table_with_add_actions

from lakehouse_kit import private_folder
from target_lakehouse_delta.delta.data_files import DataFile
from target_lakehouse_delta.delta.table import LARGE_ROW_BYTES, Table
from target_lakehouse_delta.delta.transaction import KEEP_LOG
from target_lakehouse_delta.storage.spool import Block

#: The most that one file holds, before compression, where rows are large.
PART_BYTES = 64 << 20
_ROW_GROUP_BYTES = 16 << 20
_NO_CHECKPOINTS = PostCommitHookProperties(create_checkpoint=False, cleanup_expired_logs=False)


def are_large(blocks: Iterable[Block]) -> bool:
    """Whether the library's own write would hold too much: it gathers 8,192 rows at a time, whatever their size."""
    return sum(block.size for block in blocks if block.size >= LARGE_ROW_BYTES * block.rows) > PART_BYTES // 2


def parquet_properties(row_bytes: int) -> WriterProperties:
    """Direct Lake likes large row groups, but a reader holds a whole one, so large rows get small ones."""
    is_large = row_bytes >= LARGE_ROW_BYTES
    return WriterProperties(
        compression="SNAPPY",
        max_row_group_size=max(1, _ROW_GROUP_BYTES // row_bytes) if is_large else 2 << 20,
        write_batch_size=max(1, (1 << 20) // row_bytes) if is_large else None,
        dictionary_page_size_limit=256 << 10,  # gives up early on columns that never repeat
    )


def write_in_parts(
    table: Table,
    schema: pa.Schema,
    batches: Iterable[pa.RecordBatch],
    replaced: list[DataFile],
    options: dict[str, Any],
) -> None:
    """Write the rows part by part, and then commit all the files, in place of the `replaced` ones.

    Each part goes through an empty local copy of the table, so the library still encodes it, checks the table's
    constraints and computes the statistics. `options` are arguments of its `write_deltalake`.
    """
    actions: list[Any] = []
    of_part: dict[str, Any] = options | {"commit_properties": None, "post_commithook_properties": _NO_CHECKPOINTS}
    with private_folder() as folder:
        if table.delta:
            _create_empty_copy(table.delta, folder)
        for number, part in enumerate(_parts(schema, batches)):
            write_deltalake(folder, part, **of_part)
            of_part |= {"mode": "append", "schema_mode": None, "configuration": None}  # the first part has set those
            del part
            actions += _move_files(table, folder, version=number + bool(table.delta))
        written = DeltaTable(folder).schema()
    commit = {name: options[name] for name in ("partition_by", "commit_properties", "post_commithook_properties")}
    if table.delta is None:
        commit |= {"configuration": options["configuration"], "storage_options": table.store.options}
        create_table_with_add_actions(table.store.address(table.path), written, actions, **commit)
        return
    if options["mode"] == "append" and (added := [one for one in written.fields if one.name not in table.schema.names]):
        exclusive = CommitProperties(max_commit_retries=0)  # an append of files cannot add columns itself
        table.delta.alter.add_columns(added, commit_properties=exclusive, post_commithook_properties=KEEP_LOG)
    actions += [RemoveAction(file.path, True, time.time_ns() // 1_000_000) for file in replaced]
    table.delta.create_write_transaction(actions, options["mode"], written, **commit)
    table.delta.update_incremental()


def _move_files(table: Table, folder: Path, version: int) -> Iterator[AddAction]:
    for line in (folder / f"_delta_log/{version:020}.json").read_bytes().splitlines():
        if add := json.loads(line).get("add"):
            path = unquote(add["path"])
            table.store.put(f"{table.path}/{path}", folder / path)
            (folder / path).unlink()
            yield AddAction(path, add["size"], add["partitionValues"], add["modificationTime"], True, add["stats"])


def _parts(schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Yield at least one part, which may be empty."""
    waiting, size = list[pa.RecordBatch](), 0
    for batch in batches:
        step = max(1, len(batch) * PART_BYTES // max(PART_BYTES, 4 * batch.nbytes))  # rows in a quarter of a part
        for piece in (batch.slice(start, step) for start in range(0, len(batch), step)):
            if waiting and size + piece.nbytes > PART_BYTES:
                part, waiting, size = [pa.Table.from_batches(waiting, schema)], [], 0
                yield part.pop()  # so that nothing here holds it while the next is read
            waiting.append(piece)
            size += piece.nbytes
    yield pa.Table.from_batches(waiting, schema)


def _create_empty_copy(delta: DeltaTable, folder: Path) -> None:
    """Write the first log entry of a table that has the same protocol, columns and properties."""
    protocol, metadata = delta.protocol(), delta.metadata()
    versions = {"minReaderVersion": protocol.min_reader_version, "minWriterVersion": protocol.min_writer_version}
    features = {"readerFeatures": protocol.reader_features, "writerFeatures": protocol.writer_features}
    definition = {
        "id": metadata.id,
        "format": {"provider": "parquet", "options": {}},
        "schemaString": delta.schema().to_json(),
        "partitionColumns": metadata.partition_columns,
        "configuration": metadata.configuration,
    }
    times = {"timestamp": 0, "inCommitTimestamp": 0}
    actions = [{"commitInfo": times}, {"protocol": versions | features}, {"metaData": definition}]
    (folder / "_delta_log").mkdir()
    (folder / f"_delta_log/{0:020}.json").write_text("\n".join(map(json.dumps, actions)), encoding="utf-8")
