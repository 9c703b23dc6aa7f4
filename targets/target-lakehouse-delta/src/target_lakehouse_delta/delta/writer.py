"""Writes batches into a table as one commit, in memory that does not grow with the size of their values."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from deltalake import CommitProperties, DeltaTable, PostCommitHookProperties, write_deltalake
from deltalake.transaction import AddAction, RemoveAction, create_table_with_add_actions

from lakehouse_kit.config.private_files import private_folder
from target_lakehouse_delta.delta.data_files import DataFile
from target_lakehouse_delta.delta.table import KEEP_LOG, LARGE_ROW_BYTES, NEW_TABLE, Table, parquet_properties
from target_lakehouse_delta.storage.spool import Block, slices

#: The most that one file holds, before compression, where rows are large.
PART_BYTES = 64 << 20
_NO_CHECKPOINTS = PostCommitHookProperties(create_checkpoint=False, cleanup_expired_logs=False)


@dataclass(frozen=True, kw_only=True)
class Write:
    table: Table
    schema: pa.Schema
    mode: Any  # "error" creates the table
    schema_mode: Any
    partition_by: list[str]
    properties: CommitProperties
    row_bytes: int

    def stream(self, batches: Iterable[pa.RecordBatch]) -> None:
        """The library's own write. It gathers 8,192 rows at a time, whatever their size."""
        table = self.table
        write_deltalake(
            table.delta or table.store.address(table.path),
            pa.RecordBatchReader.from_batches(self.schema, batches),
            storage_options=table.store.options,
            commit_properties=self.properties,
            post_commithook_properties=KEEP_LOG,
            **self._options(is_first=True),
        )

    def in_parts(self, batches: Iterable[pa.RecordBatch], replaced: Sequence[DataFile] = ()) -> None:
        """Write the rows part by part, and then commit all the files, in place of the `replaced` ones.

        Each part goes through an empty local copy of the table, so the library still encodes it, checks the table's
        constraints and computes the statistics.
        """
        table, actions = self.table, list[Any]()
        with private_folder() as folder:
            if table.delta:
                _create_empty_copy(table.delta, folder)
            for number, part in enumerate(_parts(self.schema, batches)):
                options = self._options(is_first=not number)
                write_deltalake(folder, part, post_commithook_properties=_NO_CHECKPOINTS, **options)
                del part
                actions += self._move_files(folder, version=number + bool(table.delta))
            schema = DeltaTable(folder).schema()
        common: dict[str, Any] = {"partition_by": self.partition_by, "post_commithook_properties": KEEP_LOG}
        if table.delta is None:
            address, store = table.store.address(table.path), table.store.options
            create_table_with_add_actions(
                address,
                schema,
                actions,
                configuration=NEW_TABLE,
                storage_options=store,
                commit_properties=self.properties,
                **common,
            )
            return
        if self.mode == "append" and (added := [one for one in schema.fields if one.name not in table.schema.names]):
            exclusive = CommitProperties(max_commit_retries=0)  # an append of files cannot add columns itself
            table.delta.alter.add_columns(added, commit_properties=exclusive, post_commithook_properties=KEEP_LOG)
        actions += [RemoveAction(file.path, True, time.time_ns() // 1_000_000) for file in replaced]
        table.delta.create_write_transaction(actions, self.mode, schema, commit_properties=self.properties, **common)
        table.delta.update_incremental()

    def _options(self, *, is_first: bool) -> dict[str, Any]:
        return {
            "mode": self.mode if is_first else "append",
            "schema_mode": self.schema_mode if is_first else None,
            "partition_by": self.partition_by,
            "configuration": NEW_TABLE if is_first and self.table.delta is None else None,
            "writer_properties": parquet_properties(self.row_bytes),
        }

    def _move_files(self, folder: Path, version: int) -> Iterator[AddAction]:
        for line in (folder / f"_delta_log/{version:020}.json").read_bytes().splitlines():
            if add := json.loads(line).get("add"):
                path = unquote(add["path"])
                self.table.store.put(f"{self.table.path}/{path}", folder / path)
                (folder / path).unlink()
                yield AddAction(path, add["size"], add["partitionValues"], add["modificationTime"], True, add["stats"])


def has_large_rows(blocks: Iterable[Block]) -> bool:
    """Whether the library's own write would hold too much of them at once."""
    return sum(block.size for block in blocks if block.size >= LARGE_ROW_BYTES * block.rows) > PART_BYTES // 2


def _parts(schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """At least one, which may be empty."""
    waiting, size = list[pa.RecordBatch](), 0
    for piece in (piece for batch in batches for piece in slices(batch, PART_BYTES // 4)):
        if waiting and size + piece.nbytes > PART_BYTES:
            part, waiting, size = [pa.Table.from_batches(waiting, schema)], [], 0
            yield part.pop()  # so that nothing here holds it while the next is read
        waiting.append(piece)
        size += piece.nbytes
    yield pa.Table.from_batches(waiting, schema)


def _create_empty_copy(delta: DeltaTable, folder: Path) -> None:
    protocol, metadata = delta.protocol(), delta.metadata()
    features = {"readerFeatures": protocol.reader_features, "writerFeatures": protocol.writer_features}
    versions = {"minReaderVersion": protocol.min_reader_version, "minWriterVersion": protocol.min_writer_version}
    definition = {
        "id": metadata.id,
        "format": {"provider": "parquet", "options": {}},
        "schemaString": delta.schema().to_json(),
        "partitionColumns": metadata.partition_columns,
        "configuration": metadata.configuration,
    }
    info = {"timestamp": 0, "inCommitTimestamp": 0}
    named = {name: listed for name, listed in features.items() if listed is not None}
    actions = [{"commitInfo": info}, {"protocol": versions | named}, {"metaData": definition}]
    (folder / "_delta_log").mkdir()
    (folder / f"_delta_log/{0:020}.json").write_text("\n".join(map(json.dumps, actions)), encoding="utf-8")
