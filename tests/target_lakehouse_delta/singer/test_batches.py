import gzip
import json
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pytest
from pyarrow import parquet

from target_lakehouse_delta.storage.store import Store
from tests.support.singer import TEXT, receipt, records, schema, state

KEYED = schema(keys=["id"], name=TEXT)
FORMATS = ["parquet", "jsonl", "jsonl.gz"]


def content(rows, form):
    if form == "parquet":
        buffer = pa.BufferOutputStream()
        parquet.write_table(rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows), buffer)
        return buffer.getvalue().to_pybytes()
    lines = "".join(json.dumps(row) + "\r\n" for row in rows).encode() + b"\n"
    return gzip.compress(lines) if form.endswith("gz") else lines


def message(url, form):
    encoding = {"format": form.removesuffix(".gz"), "compression": "gzip" if form.endswith("gz") else "none"}
    return {"type": "BATCH", "stream": "items", "encoding": encoding, "manifest": [url]}


@pytest.fixture
def batch(tmp_path):
    def make(rows, form):
        path = tmp_path / f"batch {len(list(tmp_path.glob('batch*')))}.{form}"
        path.write_bytes(content(rows, form))
        return message(path.as_uri(), form)

    return make


@pytest.mark.parametrize("form", FORMATS)
def test_batch_keeps_its_place_among_records_and_counts_for_the_receipt(lakehouse, batch, form):
    lakehouse.load(
        receipt("running", mode="changes"),
        KEYED,
        records([1, 2], name="before"),
        batch([{"id": number, "name": "batch", "extra": 1} for number in (2, 3)], form),
        records([3], name="after"),
        receipt("complete", 5, "changes"),
    ).ok()
    assert (lakehouse.column("name"), lakehouse.column("extra")) == (["before", "batch", "after"], [None, 1, None])
    assert len(list(lakehouse.folder.glob("batch*"))) == 1


@pytest.mark.parametrize("form", FORMATS[:2])
def test_stream_maps_and_flattening_apply_to_batch_rows(lakehouse, batch, form):
    rows = [{"id": number, "ssn": "secret", "home": {"city": "Oslo"}} for number in (1, 2)]
    declared = schema(ssn=TEXT, home={"type": "object", "properties": {"city": TEXT}})
    maps = {"items": {"ssn": None, "__filter__": "id == 2"}}
    lakehouse.load(declared, batch(rows, form), stream_maps=maps, flattening_enabled=True, flattening_max_depth=1).ok()
    assert lakehouse.rows() == [{"id": 2, "home__city": "Oslo"}]


def test_parquet_types_become_the_types_that_fabric_reads(lakehouse, batch):
    noon = datetime(2024, 1, 1, 12, tzinfo=UTC)
    columns = {
        "id": (pa.array([1], pa.int16()), 1),
        "nanos": (pa.array([1704110400_000000_999], pa.timestamp("ns")), noon),
        "zoned": (pa.array([noon], pa.timestamp("ms", "+05:00")), noon),
        "declared": (pa.array(["2024-01-01T12:00:00Z"], pa.large_string()), noon),
        "day": (pa.array([date(2024, 1, 1)]), date(2024, 1, 1)),
        "clock": (pa.array([time(12, 30)]), "12:30:00.000000"),
        "span": (pa.array([90], pa.duration("s")), "PT90S"),
        "money": (pa.array([Decimal("1.50")], pa.decimal128(10, 2)), Decimal("1.50")),
        "wide": (pa.array([Decimal("9" * 50)], pa.decimal256(50, 0)), "9" * 50),
        "unsigned": (pa.array([2**64 - 1], pa.uint64()), Decimal(2**64 - 1)),
        "single": (pa.array([0.1], pa.float32()), 0.1),
        "label": (pa.array(["a"]).dictionary_encode(), "a"),
        "nested": (pa.array([{"a": [1.5, float("nan")]}]), '{"a":[1.5,NaN]}'),
        "bytes": (pa.array([b"\xff"]), "/w=="),
        "nothing": (pa.nulls(1), None),
    }
    table = pa.table({name: array for name, (array, _) in columns.items()})
    lakehouse.load(schema(declared={"type": "string", "format": "date-time"}), batch(table, "parquet")).ok()
    assert lakehouse.rows() == [{name: value for name, (_, value) in columns.items()}]
    assert (lakehouse.types()["money"], lakehouse.types()["nothing"]) == ("decimal(10,2)", "string")
    assert lakehouse.delta().protocol().min_reader_version == 1


@pytest.mark.parametrize("form", FORMATS[:2])
def test_files_are_deleted_only_once_committed(lakehouse, batch, form):
    good, bad = batch([{"id": 1}], form), batch([{"id": 2}, {"id": None}], form)
    lakehouse.load(KEYED, good, state(1), bad, delete_batch_files=True).failed("line 2 of batch", "'id'")
    assert len(list(lakehouse.folder.glob("batch*"))) == 2
    lakehouse.load(KEYED, good, bad, delete_batch_files=True, on_invalid="quarantine").ok()
    assert (lakehouse.ids(), lakehouse.column("line", "items_rejected", by="line")) == ([1, 2], [2])
    assert not list(lakehouse.folder.glob("batch*"))


@pytest.mark.parametrize("form", ["parquet", "jsonl.gz"])
def test_cut_off_or_missing_file_fails(lakehouse, tmp_path, form):
    path = tmp_path / "cut"
    lakehouse.load(KEYED, message(path.as_uri(), form)).failed("cannot read the BATCH file cut")
    path.write_bytes(content([{"id": number} for number in range(1000)], form)[:-9])
    lakehouse.load(KEYED, message(path.as_uri(), form)).failed("cannot read the BATCH file cut")
    assert not lakehouse.has()


@pytest.mark.parametrize(("kind", "form"), [("s3", "parquet"), ("onelake", "jsonl.gz")])
def test_remote_files(lakehouse, remote, kind, form):
    place, _ = remote(kind)
    files = Store(place.uri, place.storage_options).files
    files.put(f"batches/one.{form}", content([{"id": 1}], form))
    settings = {"batch_storage_options": place.storage_options, "delete_batch_files": True}
    lakehouse.load(KEYED, message(f"{place.uri}/batches/one.{form}", form), **settings).ok()
    assert (lakehouse.ids(), files.list().collect()) == ([1], [])


@pytest.mark.parametrize("maps", [{}, {"items": {"name": None}}], ids=["plain", "mapped"])
def test_parquet_keys_finer_than_a_microsecond_do_not_collapse(lakehouse, batch, maps):
    rows = pa.table({"id": [1, 2], "at": pa.array([1001, 1002], pa.timestamp("ns"))})
    declared = schema(keys=["at"], at={"type": "string", "format": "date-time"})
    lakehouse.load(declared, batch(rows, "parquet"), stream_maps=maps).failed("line 1 of batch", "'at'", "finer")
    assert not lakehouse.has()
