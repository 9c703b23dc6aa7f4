"""Large rows are written in parts, and upserted file by file. `make bench` measures the memory."""

import pyarrow as pa
import pytest
from deltalake import write_deltalake

from target_lakehouse_delta.delta.destination import TableDestination
from target_lakehouse_delta.delta.request import CommitRequest
from target_lakehouse_delta.delta.writers import large_rows
from target_lakehouse_delta.settings import StreamSettings
from target_lakehouse_delta.storage.spool import Spool
from tests.support.foreign_tables import create_table, spark_sql
from tests.support.singer import TEXT, records, schema


@pytest.fixture
def commit_rows(monkeypatch):
    """Loads rows of 10 KB in this process, in parts of a few rows."""
    monkeypatch.setattr(large_rows, "PART_BYTES", 50_000)

    def commit_rows(lakehouse, method, ids, letter, partition_by=None, **more):
        rows = [{"id": number, "day": f"a b%é/{number % 2}", "body": letter * 10_000, **more} for number in ids]
        batch, spool = pa.RecordBatch.from_pylist(rows), Spool()
        keys, settings = ("id",) if method == "upsert" else (), StreamSettings(partition_by=partition_by)
        request = CommitRequest(
            method=method, blocks=[spool.put(batch)], declared=batch.schema, keys=keys, settings=settings
        )
        outcome = TableDestination(lakehouse.store, "Tables/items", spool).commit(request)
        return outcome.inserted, outcome.updated, outcome.deleted

    return commit_rows


def letters(lakehouse):
    return "".join(row["body"][0] for row in lakehouse.rows())


@pytest.mark.parametrize(("kind", "partition_by"), [("local", None), ("local", ["day"]), ("onelake", ["day"])])
def test_each_load_method_is_one_commit(lakehouse, remote, commit_rows, kind, partition_by):
    lakehouse = lakehouse if kind == "local" else remote(kind)[0]
    assert commit_rows(lakehouse, "overwrite", range(20, 30), "x", partition_by) == (10, 0, 0)
    assert commit_rows(lakehouse, "overwrite", range(12), "a", note="new column") == (12, 0, 10)
    before = set(lakehouse.delta().file_uris())
    assert commit_rows(lakehouse, "upsert", [1, 12], "b", note="changed") == (1, 1, 0)
    assert len(before - set(lakehouse.delta().file_uris())) == 1 < len(before)
    assert commit_rows(lakehouse, "append-only", range(13, 19), "c", note=None) == (6, 0, 0)
    assert (letters(lakehouse), lakehouse.delta().version()) == ("abaaaaaaaaaabcccccc", 3)
    assert lakehouse.column("day") == [f"a b%é/{number % 2}" for number in range(19)]
    assert commit_rows(lakehouse, "upsert", [2], "d", note="kept", extra=1.5) == (0, 1, 0)
    assert lakehouse.column("extra")[:4] == [None, None, 1.5, None]
    assert pa.table(lakehouse.delta().scan(["id"], "id = 2"))["id"].to_pylist() == [2]
    if kind == "local":
        found = spark_sql(lakehouse.path / "Tables/items", "SELECT id, day, note, extra FROM t ORDER BY id")
        assert [list(row.values())[:3] for row in found] == [[r["id"], r["day"], r["note"]] for r in lakehouse.rows()]


def test_parts_keep_a_tables_column_mapping_and_constraints(lakehouse, commit_rows):
    columns, check = {"id": "long", "day": "string", "body": "string"}, {"delta.constraints.small": "id < 20"}
    create_table(lakehouse, columns, check, ["columnMapping", "checkConstraints"])
    commit_rows(lakehouse, "overwrite", range(10), "a")
    commit_rows(lakehouse, "upsert", [1], "b")
    with pytest.raises(Exception, match="check constraint `small`"):
        commit_rows(lakehouse, "append-only", range(10, 30), "c")
    assert letters(lakehouse) == "abaaaaaaaa"


def test_values_that_compress_well_are_still_known_to_be_large(lakehouse):
    declared = schema(keys=["id"], body=TEXT)
    lakehouse.load(declared, records(range(800), body="a" * 100_000)).ok()
    assert len(before := set(lakehouse.delta().file_uris())) == 2
    lakehouse.load(declared, records([0], body="b")).ok()
    assert len(before & set(lakehouse.delta().file_uris())) == 1
    assert letters(lakehouse) == "b" + "a" * 799


def test_large_rows_of_another_writer_are_found_by_a_sample(lakehouse):
    write_deltalake(lakehouse.path / "Tables/items", pa.table({"id": range(20), "body": ["a" * 100_000] * 20}))
    lakehouse.load(schema(keys=["id"], body=TEXT), records([0], body="b")).ok()
    assert (letters(lakehouse), next(lakehouse.delta().history(1))["operation"]) == ("b" + "a" * 19, "WRITE")
