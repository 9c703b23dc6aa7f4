"""`upsert`: updates, inserts and deletes rows by key, with a MERGE or by rewriting files."""

from dataclasses import replace

import pyarrow as pa

from target_lakehouse_delta.delta.data_files import DataFile, can_read_files, data_files, read_file
from target_lakehouse_delta.delta.guards import refusals
from target_lakehouse_delta.delta.keys import EXACT_TYPES, IS_DELETE, KeyedRows
from target_lakehouse_delta.delta.metadata import Outcome, Txn
from target_lakehouse_delta.delta.table import LARGE_ROW_BYTES, Table, quoted
from target_lakehouse_delta.delta.transaction import KEEP_LOG
from target_lakehouse_delta.delta.writers import large_rows, partitions, stored_rows
from target_lakehouse_delta.delta.writers.load import Load

_MERGE_ROWS = 1_000_000
#: The library's merge is faster than replacing files, but may hold the rows of all files that could have a key.
_MERGE_BYTES = 1 << 30


def write(load: Load) -> None:
    table = load.table
    if load.has_nothing_to_add and not load.newly_hidden:
        return
    # The types of a table that an empty extract made are guesses: its keys would stay text for ever.
    is_guess = load.request.inferred and not table.rows and table.metadata.get(Txn.SOURCE) is not None
    refusals.refuse_unknown_key(table, load.request)
    load, plan = stored_rows.complete(load, keep_stored=not is_guess)
    rows = KeyedRows(load.request, plan)
    if not is_guess and (load.newly_hidden or plan.widens):
        load.rewrite(rows)
    elif not table.rows:
        load.insert(rows, overwrite=is_guess)
    elif load.request.rows:  # else its parents have no children, now or before
        _update(load, rows)


def _update(load: Load, rows: KeyedRows) -> None:
    """Choose the quickest way that fits in memory and matches keys as the source does."""
    table, request = load.table, load.request
    partitions.choose_columns(table, request, rows.plan, overwrite=False)  # a MERGE needs its checks too
    if table.metadata.get(Txn.ROW_BYTES) is None:  # format 1, or another engine's table
        sampled = table.sample_row_bytes()
        table = Table(table.store, table.path, table.delta, sampled)
        load = replace(load, table=table).with_updates({Txn.ROW_BYTES: sampled})
    is_large = (
        large_rows.are_large(request.blocks) or table.row_bytes >= LARGE_ROW_BYTES or table.stored_bytes > _MERGE_BYTES
    )
    touches_most_files = request.rows > max(_MERGE_ROWS, table.rows / 4)
    if not touches_most_files and (is_large or not rows.key.is_plain) and can_read_files(table):
        load.rewrite(rows, _files_with_keys(table, rows))
    elif not touches_most_files and rows.key.is_plain:
        _merge(load.with_row_size(request.blocks), rows)
    else:
        load.rewrite(rows)


def _files_with_keys(table: Table, rows: KeyedRows) -> list[DataFile]:
    key = rows.key
    wanted = key.all_values(rows.flagged(key.columns))
    return [
        file
        for file in data_files(table, key.predicate(table, wanted))
        if any(len(found) for _, found, _ in key.matches(read_file(table, file, key.columns), wanted))
    ]


def _merge(load: Load, rows: KeyedRows) -> None:
    table, schema, columns = load.table, rows.plan.schema, load.written_columns(rows.plan)
    assert table.delta
    fields = (schema.field(name).with_nullable(True) for name in columns)  # a delete may bring only its key
    flagged = pa.schema([*fields, pa.field(IS_DELETE, pa.bool_())])
    batches = (pa.record_batch(batch.columns, schema=flagged) for batch in rows.flagged(columns))
    # Skipping files by their statistics needs the source in memory, and keys whose statistics are exact.
    is_exact = all(schema.field(key).type in EXACT_TYPES for key in rows.key.columns)
    merge = table.delta.merge(
        pa.RecordBatchReader.from_batches(flagged, batches),
        " AND ".join(f"target.{quoted(key)} = source.{quoted(key)}" for key in rows.key.columns),
        source_alias="source",
        target_alias="target",
        merge_schema=len(schema) > len(table.schema),
        streamed_exec=not is_exact or load.request.rows > _MERGE_ROWS,
        commit_properties=load.commit_properties(Outcome(changes=rows.plan.changes)),
        writer_properties=large_rows.parquet_properties(table.row_bytes),
        post_commithook_properties=KEEP_LOG,
    )
    # Every column is set, so a field that the last record lacks does not keep an older value.
    values, is_delete = {quoted(name): f"source.{quoted(name)}" for name in columns}, f"source.{quoted(IS_DELETE)}"
    merge = merge.when_matched_delete(is_delete).when_matched_update(values)
    merge.when_not_matched_insert(values, f"NOT {is_delete}").execute()
