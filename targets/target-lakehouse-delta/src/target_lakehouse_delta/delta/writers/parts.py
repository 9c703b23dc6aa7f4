"""Writes a commit's files part by part, and then commits them all at once."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from deltalake import CommitProperties, DeltaTable, PostCommitHookProperties, write_deltalake
from deltalake.transaction import AddAction, RemoveAction, create_table_with_add_actions

from lakehouse_kit import private_folder
from target_lakehouse_delta.arrow.parquet_file import ParquetFile
from target_lakehouse_delta.delta.data_files import DataFile
from target_lakehouse_delta.delta.table import Table
from target_lakehouse_delta.delta.transaction import KEEP_LOG
from target_lakehouse_delta.delta.writers.whole_files import copy_into

_NO_CHECKPOINTS = PostCommitHookProperties(create_checkpoint=False, cleanup_expired_logs=False)
_COPIES_AT_ONCE = 3


def write_in_parts(
    table: Table,
    parts: Iterable[pa.Table | pa.RecordBatchReader],
    replaced: list[DataFile],
    options: dict[str, Any],
    files: Sequence[ParquetFile] = (),
) -> None:
    """Write at least one part, copy the BATCH `files`, and commit all that in place of the `replaced` files.

    Each part goes through an empty local copy of the table, so the library still encodes it, checks the table's
    constraints and computes the statistics. `options` are arguments of its `write_deltalake`.
    """
    actions: list[Any] = []
    of_part: dict[str, Any] = options | {"commit_properties": None, "post_commithook_properties": _NO_CHECKPOINTS}
    with private_folder() as folder, ThreadPoolExecutor(_COPIES_AT_ONCE) as pool:
        copies = pool.map(partial(copy_into, table), files)
        moved: Iterable[AddAction] = ()
        if table.delta:
            _create_empty_copy(table.delta, folder)
        for number, part in enumerate(parts):
            write_deltalake(folder, part, **of_part)
            of_part |= {"mode": "append", "schema_mode": None, "configuration": None}  # the first part has set those
            del part
            actions += moved  # the part before, which was stored while this one was encoded
            moved = pool.map(partial(_move_file, table, folder), _added(folder, number + bool(table.delta)))
        actions += [*moved, *copies]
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


def _added(folder: Path, version: int) -> Iterator[dict[str, Any]]:
    lines = (folder / f"_delta_log/{version:020}.json").read_bytes().splitlines()
    return filter(None, (json.loads(line).get("add") for line in lines))


def _move_file(table: Table, folder: Path, add: dict[str, Any]) -> AddAction:
    path = unquote(add["path"])
    table.store.put(f"{table.path}/{path}", folder / path)
    (folder / path).unlink()
    return AddAction(path, add["size"], add["partitionValues"], add["modificationTime"], True, add["stats"])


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
