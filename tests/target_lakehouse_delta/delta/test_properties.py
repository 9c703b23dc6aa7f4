"""Column names, upserts and deduplication, on generated values."""

import itertools
import tempfile
from datetime import UTC, datetime
from decimal import Decimal
from unittest import mock

import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from target_lakehouse_delta.delta import keys
from target_lakehouse_delta.delta.destination import TableDestination
from target_lakehouse_delta.delta.request import CommitRequest
from target_lakehouse_delta.delta.schema_evolution import NO_COLUMNS, column_names, plan_schema
from target_lakehouse_delta.delta.table import open_table
from target_lakehouse_delta.storage.spool import Spool
from target_lakehouse_delta.storage.store import Store


@given(st.lists(st.text("aAß S_;", max_size=3), unique=True), st.integers(0, 5))
def test_column_names_differ_and_never_change(fields, known):
    stored = column_names(fields[:known], {})
    columns = column_names(reversed(fields), stored)
    assert columns.items() >= stored.items()
    assert len({column.casefold() for column in columns.values()}) == len(fields)


# Values so close together that a file's statistics, which are rounded or cut, cannot tell them apart.
KEYS = {
    pa.int64(): lambda n: 2**62 + n,
    pa.string(): lambda n: "\U0010ffffé'" * 40 + str(n),
    pa.decimal128(38, 18): lambda n: Decimal(f"12345678901234567890.{n:018}"),
    pa.timestamp("us", "UTC"): lambda n: datetime(2024, 1, 1, 0, 0, 0, 100 + n, UTC),
}
CHANGES = st.lists(st.tuples(st.integers(0, 5), st.sampled_from([1, 2, 1.5, None])), min_size=1, max_size=5)


@settings(max_examples=40)
@given(st.sampled_from(list(KEYS)), st.lists(CHANGES, min_size=2, max_size=4))
def test_upserts_and_deletes_match_a_dictionary(key_type, commits):
    with tempfile.TemporaryDirectory() as folder:
        store, spool, model = Store(folder, {}), Spool(), {}
        for changes in commits:
            blocks = []
            for number, value in changes:
                key = KEYS[key_type](number)
                columns = {"id": pa.array([key], key_type), "v": [value], "_sdc_deleted_at": [None if value else "x"]}
                blocks.append(spool.put(pa.record_batch(columns)))
                model[key] = value
            declared = pa.schema({"id": key_type, "v": pa.int64()})
            request = CommitRequest(method="upsert", blocks=blocks, declared=declared, keys=("id",))
            TableDestination(store, "items", spool).commit(request)
            rows = sorted(
                (row["id"], row["v"]) for batch in open_table(store, "items").scan() for row in batch.to_pylist()
            )
            assert rows == sorted(item for item in model.items() if item[1])


@given(st.lists(st.lists(st.tuples(st.integers(0, 2), st.text("ab", max_size=3)), min_size=1), min_size=1, max_size=4))
def test_last_row_of_a_key_wins_when_keys_are_grouped_a_range_at_a_time(blocks):
    numbered, spool = itertools.count(), Spool()
    rows = [[{"a": a, "b": b, "row": next(numbered)} for a, b in block] for block in blocks]
    kept = [spool.put(pa.RecordBatch.from_pylist(block)) for block in rows]
    request = CommitRequest(method="upsert", blocks=kept, declared=NO_COLUMNS, keys=("a", "b"))
    with mock.patch.object(keys, "_GROUP_ROWS", 3):
        live = keys.KeyedRows(request, plan_schema(kept, NO_COLUMNS)).live()
    last = {(row["a"], row["b"]): row["row"] for block in rows for row in block}
    assert [number for batch in live for number in batch["row"].to_pylist()] == sorted(last.values())
