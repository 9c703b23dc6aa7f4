"""Parquet BATCH files that join the table as they are. The size limits are lowered, so most tests run in process."""

import struct
import tempfile
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import partial
from itertools import product
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pytest
from deltalake import write_deltalake
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from lakehouse_kit.batches.decimal_text import DecimalText, as_text
from lakehouse_kit.errors import ReportedError
from target_lakehouse_delta.arrow import parquet_file
from target_lakehouse_delta.delta.maintenance.compaction import compact
from target_lakehouse_delta.delta.table import open_table
from target_lakehouse_delta.delta.writers import file_layout, parts
from target_lakehouse_delta.storage.store import Store
from tests.support.programs import Lakehouse
from tests.support.singer import TEXT, receipt, records, schema
from tests.target_lakehouse_delta.singer.whole_files import batch, is_copied, load, loading, path_of

NAMED, KEYED = schema(name=TEXT), schema(keys=["id"], name=TEXT)
TIME = pa.timestamp("us", "UTC")


def items(ids, **columns):
    return pa.table({"id": pa.array(ids, pa.int64()), "name": [f"name {number}" for number in ids]} | columns)


# Each has a field's schema, and values that a file's statistics could get wrong or that the target changes.
TIMES = [datetime(2024, 1, 1, 0, 0, 0, micros, UTC) for micros in (1, 999, 1001)]
COLUMNS = [
    ({"type": ["integer", "null"]}, pa.int64(), [-(2**63), 0, 2**63 - 1]),
    ({"type": "integer"}, pa.int32(), [1, 2]),
    ({"type": "integer", "maximum": 5}, pa.int64(), [1, 9]),
    ({"type": ["boolean", "null"]}, pa.bool_(), [True, False]),
    ({"type": ["number", "null"]}, pa.float64(), [float("nan"), float("inf"), -0.0, 1.5]),
    (TEXT, pa.string(), ["", "é" * 70, "é" * 70 + "z", "\U0010ffff" * 70, "x" * 5000]),
    ({"type": ["object", "null"]}, pa.string(), ['{"a": 1}', "no JSON"]),
    ({"type": ["string", "null"], "format": "date-time"}, TIME, [*TIMES, datetime.max.replace(tzinfo=UTC)]),
    ({"type": ["string", "null"], "format": "date-time"}, TIME, [0, 2**60]),
    ({"type": ["string", "null"], "format": "date-time"}, pa.timestamp("us"), TIMES),
    ({"type": ["string", "null"], "format": "date"}, pa.date32(), [date.min, date(2024, 2, 29), date.max]),
    ({"type": ["number", "null"], "precision": 10, "scale": 2}, pa.decimal128(10, 2), [Decimal("-0.10"), 7]),
    ({}, pa.decimal128(38, 18), [*(Decimal(f"{'9' * 20}.{digit:018}") for digit in (1, 2)), 0, Decimal("-12e-18")]),
]
OPTIONS = [{}, {}, {"load_method": "overwrite"}, {"hard_delete": False}]


@st.composite
def loads(draw):
    field, kind, values = draw(st.sampled_from(COLUMNS))
    ids = st.lists(st.integers(0, 30), min_size=1, max_size=7)
    tables = []
    for numbers in draw(st.lists(ids, min_size=1, max_size=3)):
        column = [draw(st.sampled_from([*values, None])) for _ in numbers]
        tables.append(pa.table({"value": pa.array(column, kind), "id": numbers}))
    return schema(keys=draw(st.sampled_from([[], ["id"]])), value=field), tables


@settings(max_examples=40)
@given(loads(), st.sampled_from(OPTIONS), st.booleans(), st.integers(0, 2))
def test_table_is_the_same_as_when_the_rows_are_encoded_again(drawn, options, with_checksum, first_run):
    declared, tables = drawn
    with tempfile.TemporaryDirectory() as name:
        folder, results = Path(name), []
        files = [batch(folder, rows, with_checksum=with_checksum, row_group_size=4) for rows in tables]
        for min_rows in (1, 100):
            lakehouse, counts = Lakehouse(folder, str(folder / str(min_rows))), []
            for messages in filter(None, (files[:first_run], files if "load_method" in options else files[first_run:])):
                row = load(lakehouse, declared, messages, min_rows=min_rows, on_invalid="quarantine", **options)
                counts.append((row.rows_inserted, row.rows_updated, row.rows_rejected, row.schema_changes))
            results.append((counts, lakehouse.types(), sorted(map(repr, lakehouse.rows()))))
        assert results[0] == results[1]


SQL_TYPES = {pa.int64(): "Int64", pa.bool_(): "Boolean", pa.string(): "Utf8", pa.date32(): "Date32"}
SQL_TYPES |= {pa.decimal128(10, 2): "Decimal128(10, 2)", pa.decimal128(38, 18): "Decimal128(38, 18)"}
SQL_TYPES[TIME] = 'Timestamp(Microsecond, Some("UTC"))'


@pytest.mark.parametrize("kind", SQL_TYPES, ids=str)
def test_statistics_hide_no_row(lakehouse, tmp_path, kind):
    field, _, values = next(column for column in COLUMNS if column[1] == kind)
    files = [batch(tmp_path, pa.table({"id": [0, 1], "value": pa.array([one, None], kind)})) for one in values]
    load(lakehouse, schema(value=field), files)
    assert all(is_copied(lakehouse, file) for file in files)
    from_log = lakehouse.delta()
    from_log.create_checkpoint()
    for delta, value in product((from_log, lakehouse.delta()), pa.array(values, kind).to_pylist()):
        text = f"{value:f}" if isinstance(value, Decimal) else str(value).lower().replace(" ", "T")
        exact = f"arrow_cast('{text}', '{SQL_TYPES[kind]}')"
        assert pa.table(delta.scan(["value"], f"value = {exact}"))["value"].to_pylist() == [value]
        assert len(pa.table(delta.scan(["id"], "value IS NULL"))) == len(values)


@pytest.mark.parametrize("with_checksum", [False, True])
def test_filter_finds_nan_whichever_way_its_file_was_written(lakehouse, tmp_path, with_checksum):
    def found():
        return sorted(pa.table(lakehouse.delta().scan(["id"], "`f.x` > 1e9"))["id"].to_pylist())

    def sent(ids, values):
        return batch(tmp_path, pa.table({"id": ids, "f.x": values}), with_checksum=with_checksum)

    declared, nan = schema(keys=["id"], **{"f.x": {"type": "number"}}), float("nan")
    load(lakehouse, declared, with_nan := sent([1, 2], [1.0, nan]), without := sent([3, 4], [1.0, 2.0]))
    assert (is_copied(lakehouse, with_nan), is_copied(lakehouse, without), found()) == (False, True, [2])
    load(lakehouse, declared, sent([1], [5.0]))  # a merge writes the stored NaN again
    assert found() == [2]
    assert compact(open_table(lakehouse.store, "Tables/items")) and found() == [2]


def test_nan_that_a_merge_brings_is_found(lakehouse):
    declared = schema(keys=["id"], f={"type": "number"})
    load(lakehouse, declared, records([1, 2], f=1.0))
    load(lakehouse, declared, records([2], f=float("nan")))
    assert pa.table(lakehouse.delta().scan(["id"], "f <> 1"))["id"].to_pylist() == [2]


def test_false_statistics_in_a_footer_do_not_reach_the_table(lakehouse, tmp_path):
    file = batch(tmp_path, items([1, 777_777]))
    content = path_of(file).read_bytes()
    footer = len(content) - 8 - struct.unpack("<i", content[-8:-4])[0]
    path_of(file).write_bytes(content[:footer] + content[footer:].replace(*map(struct.Struct("<q").pack, (777_777, 5))))
    assert parquet.read_metadata(path_of(file)).row_group(0).column(0).statistics.max == 5
    load(lakehouse, NAMED, file)
    assert not is_copied(lakehouse, file)
    assert len(pa.table(lakehouse.delta().scan(["id"], "id = 777777"))) == 1


@pytest.mark.parametrize(
    ("written", "options"),
    [
        ({"write_statistics": False}, {}),
        ({"write_page_index": True}, {}),
        ({"compression": "brotli"}, {}),
        ({"use_dictionary": False, "column_encoding": {"id": "DELTA_BINARY_PACKED"}}, {}),
        ({"row_group_size": 1}, {}),
        ({}, {"add_record_metadata": True}),
        ({}, {"stream_maps": {"items": {"name": "name.upper()"}}}),
        ({}, {"streams": {"items": {"partition_by": ["name"]}}}),
    ],
    ids=str,
)
def test_file_that_does_not_suit_is_encoded_again(lakehouse, tmp_path, written, options):
    file = batch(tmp_path, items(range(9)), **written)
    load(lakehouse, NAMED, file, **options)
    assert (lakehouse.ids(), is_copied(lakehouse, file)) == (list(range(9)), False)


@pytest.mark.parametrize(("field", "column"), [("a b", "a_b"), ("NAME", "NAME_")])
def test_file_with_a_name_that_the_table_changes_is_encoded_again(lakehouse, tmp_path, field, column):
    load(lakehouse, NAMED, batch(tmp_path, items([1], **{field: [5]})))
    assert [value for name, value in lakehouse.rows()[0].items() if name.startswith(column)] == [5]


def test_many_small_files_are_joined_and_a_few_stay_beside_records(lakehouse, tmp_path):
    files = [batch(tmp_path, items([number])) for number in range(11)]
    load(lakehouse, NAMED, files[:9])
    assert len(lakehouse.delta().file_uris()) == 1
    assert load(lakehouse, NAMED, files[9], records([11]), files[10]).rows_inserted == 3
    assert (lakehouse.ids(), lakehouse.delta().version()) == (list(range(12)), 1)
    assert is_copied(lakehouse, files[9])


def test_overwrite_changes_the_columns_in_the_same_commit(lakehouse, tmp_path):
    load(lakehouse, NAMED, records([1], name="old"))
    before, file = lakehouse.delta().metadata(), batch(tmp_path, pa.table({"id": [2], "size": [1.5]}))
    load(lakehouse, schema(), file, load_method="overwrite")
    after = lakehouse.delta().metadata()
    assert (lakehouse.rows(), is_copied(lakehouse, file)) == ([{"id": 2, "size": 1.5}], True)
    assert (after.id, after.configuration, lakehouse.delta().version()) == (before.id, before.configuration, 1)


def test_rules_of_the_table_still_hold(lakehouse, tmp_path):
    load(lakehouse, NAMED, records([1]))
    lakehouse.delta().alter.set_table_properties({"delta.appendOnly": "true"})
    with pytest.raises(ReportedError, match="appendOnly"):
        load(lakehouse, NAMED, batch(tmp_path, items([2])), load_method="overwrite")
    lakehouse.delta().alter.add_constraint({"small": "id < 5"})
    with pytest.raises(ReportedError, match="check constraint"):
        load(lakehouse, NAMED, batch(tmp_path, items([7])))
    assert lakehouse.ids() == [1]


def test_overwrite_fails_if_another_writer_commits_first(lakehouse, tmp_path):
    load(lakehouse, NAMED, records([1]))
    copy = parts.copy_into

    def copy_after_a_rival(*arguments):
        write_deltalake(lakehouse.delta(), items([2]), mode="append")
        return copy(*arguments)

    with (
        mock.patch.object(parts, "copy_into", copy_after_a_rival),
        pytest.raises(ReportedError, match="another writer"),
    ):
        load(lakehouse, NAMED, batch(tmp_path, items([3])), load_method="overwrite")
    assert lakehouse.ids() == [1, 2]


@pytest.mark.parametrize(
    ("with_checksum", "error"), [(True, "differs from what the tap wrote"), (False, "cannot read")]
)
def test_damaged_file_fails(lakehouse, tmp_path, with_checksum, error):
    file = batch(tmp_path, items([1], name=["damaged"]), with_checksum=with_checksum)
    path_of(file).write_bytes(path_of(file).read_bytes().replace(b"damaged", b"dam\xffged", 1))
    with pytest.raises(ReportedError, match=error):
        load(lakehouse, NAMED, file)
    assert not lakehouse.has()


def test_null_key_is_found_without_decoding_the_file(lakehouse, tmp_path):
    with pytest.raises(ReportedError, match=r"line 2 of 0\.parquet: column 'id'"):
        load(lakehouse, KEYED, batch(tmp_path, items([1, None, 3]), with_checksum=True))


def test_tap_cannot_change_the_table_through_its_file(lakehouse, tmp_path):
    load(lakehouse, NAMED, file := batch(tmp_path, items([1])))
    parquet.write_table(items([2]), path_of(file))
    with pytest.raises(ReportedError, match="changed before its commit"), loading(lakehouse, NAMED, file):
        parquet.write_table(items([3, 4]), path_of(file))
    assert lakehouse.ids() == [1]


@pytest.mark.parametrize("sizes", [[96], [48, 48], [45, 45, 6]], ids=str)
def test_upsert_of_the_newest_rows_rewrites_only_the_tail(lakehouse, tmp_path, monkeypatch, sizes):
    monkeypatch.setattr(file_layout, "_TAIL_FROM_ROWS", 50)
    ids = iter(range(96))
    files = [batch(tmp_path, items([next(ids) for _ in range(size)])) for size in sizes]
    load(lakehouse, KEYED, files)
    assert [is_copied(lakehouse, file) for file in files] == [*[True] * len(sizes[1:]), sizes[-1] == 6]
    before = set(lakehouse.delta().file_uris())
    load(lakehouse, KEYED, records([94, 95], name="new"))
    assert [parquet.read_metadata(file).num_rows for file in before - set(lakehouse.delta().file_uris())] == [6]
    assert lakehouse.column("name") == [*(f"name {number}" for number in range(94)), "new", "new"]


def test_remote_file_is_uploaded_to_a_remote_table_and_then_deleted(remote, tmp_path):
    place, _ = remote("s3")
    files, count = Store(place.uri, place.storage_options).files, parquet_file.MIN_WHOLE_ROWS
    for version in range(2):
        file = batch(tmp_path, items(range(version, version + count)))
        files.put("batches/one.parquet", path_of(file))
        sent = file | {"manifest": [f"{place.uri}/batches/one.parquet"]}
        closing = receipt("complete", count, source_rows=count)
        place.load(receipt("running"), NAMED, sent, closing, delete_batch_files=True).ok()
    (stored,) = pa.table(place.delta().get_add_actions())["path"].to_pylist()
    assert files.get(f"Tables/items/{stored}").bytes() == path_of(file).read_bytes()
    assert (place.ids(), files.list("batches").collect()) == (list(range(1, count + 1)), [])
    assert place.last_audit("rows_inserted", "rows_deleted", "verified") == (count, count, True)


DECIMAL_TEXT = schema(value={"type": ["string", "null"], "format": "singer.decimal"})
NUMBERS = [None, "0.00", "-0.00", "1.50", "-12.34", "1.5", "7", "1e2", "0.0000001", "NaN", "9" * 37 + ".00"]


@settings(max_examples=40)
@given(
    st.lists(st.lists(st.sampled_from(NUMBERS[:5] * 4 + NUMBERS), min_size=1, max_size=3), min_size=1, max_size=3),
    st.sampled_from([{}, {"stream_maps": {"items": {"hash": "md5(str(value))"}}}]),
)
def test_decimal_text_lands_the_same_when_the_tap_stores_it_as_decimals(blocks, options):
    texts = [pa.record_batch({"id": range(len(block)), "value": pa.array(block, pa.string())}) for block in blocks]
    stored = list(map(partial(DecimalText().as_decimals, schema=DECIMAL_TEXT["schema"]), texts))
    assert list(map(as_text, stored)) == texts
    with tempfile.TemporaryDirectory() as name:
        results = []
        for number, batches in enumerate((texts, stored)):
            lakehouse = Lakehouse(Path(name), f"{name}/{number}")
            load(lakehouse, DECIMAL_TEXT, [batch(Path(name), pa.table(one)) for one in batches], **options)
            results.append((lakehouse.types(), sorted(map(repr, lakehouse.rows()))))
        assert results[0] == results[1]


def test_file_with_decimal_text_of_one_scale_is_copied(lakehouse, tmp_path):
    rows = pa.record_batch({"id": [1, 2, 3], "value": [None, "1.50", "-20.00"]})
    file = batch(tmp_path, pa.table(DecimalText().as_decimals(rows, DECIMAL_TEXT["schema"])))
    load(lakehouse, DECIMAL_TEXT, file)
    assert is_copied(lakehouse, file)
    assert [row["value"] for row in lakehouse.rows()] == [None, Decimal("1.50"), Decimal("-20.00")]
