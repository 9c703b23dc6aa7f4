import csv
import json

import pytest
from pyarrow import parquet

from target_lakehouse_delta.storage.store import Store
from tests.support.singer import TEXT, extract, receipt, record, records, schema, snapshot

READERS = {
    "csv": lambda path: [{"id": int(row["id"]), "name": row["name"]} for row in csv.DictReader(path.open(newline=""))],
    "parquet": lambda path: parquet.read_table(path).to_pylist(),
    "jsonl": lambda path: list(map(json.loads, path.read_text().splitlines())),
}


def to(path, **settings):
    return {"streams": {"items": {"file": path, **settings}}}


@pytest.mark.parametrize("form", READERS)
def test_stream_lands_as_one_audited_file(lakehouse, form):
    rows = [{"id": 1, "name": 'é, "b"\nc'}, {"id": 2, "name": "d"}]
    path = f"Files/bronze/{{date}}/{{run_id}}.{form}"
    lakehouse.load(extract(list(map(record, rows))), env={"MELTANO_RUN_ID": "../7"}, **to(path)).ok()
    landed = f"Files/bronze/{lakehouse.last_audit('run_timestamp').date()}/___7.{form}"
    assert READERS[form](lakehouse.path / landed) == rows
    assert lakehouse.last_audit("target_table", "rows_inserted", "verified") == (landed, 2, True)
    assert not lakehouse.has()


def test_failed_or_unproven_load_leaves_the_old_file(lakehouse):
    settings = to("Files/items.csv")
    lakehouse.load(snapshot(range(100)), **settings).ok()
    before = (lakehouse.path / "Files/items.csv").read_bytes()
    lakehouse.load(receipt("running"), schema(), records([1]), **settings).failed("still open")
    lakehouse.load(snapshot([1], status="partial"), **settings).failed("capped run")
    lakehouse.load(schema(), records([1]), **settings).failed("nothing says that the tap finished")
    assert (lakehouse.path / "Files/items.csv").read_bytes() == before


def test_changes_of_a_run_share_its_file(lakehouse):
    deleted = records([1], _sdc_deleted_at="2024-01-01")
    messages = [extract(records([1]), "changes"), extract(deleted, "changes", id="two")]
    lakehouse.load(messages, **to("Files/{run_id}.jsonl")).ok()
    (path,) = (lakehouse.path / "Files").glob("*.jsonl")
    assert READERS["jsonl"](path) == [{"id": 1, "_sdc_deleted_at": None}, {"id": 1, "_sdc_deleted_at": "2024-01-01"}]
    assert lakehouse.last_audit("rows_transferred", "rows_inserted") == (2, 2)


@pytest.mark.parametrize("escape", [True, False])
def test_formulas_stay_text_in_csv(lakehouse, escape):
    formulas, harmless = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\tx", " =A1"], ["-5", "a=b", "-1.5e3"]
    rows = [record({"id": -1, "@name": text}) for text in formulas + harmless]
    lakehouse.load(schema(**{"@name": TEXT}), rows, **to("Files/a.csv", escape_formulas=escape)).ok()
    quote = "'" if escape else ""
    assert list(csv.reader((lakehouse.path / "Files/a.csv").read_text().splitlines())) == [
        ["id", f"{quote}@name"],
        *(["-1", quote + text] for text in formulas),
        *(["-1", text] for text in harmless),
    ]


@pytest.mark.parametrize("path", ["Files/../Tables/a.csv", "/tmp/a.csv", "Files/{stream}.csv", "Files/a.xlsx"])
def test_bad_path_is_refused(lakehouse, path):
    lakehouse.load(snapshot([1]), **to(path)).failed(path)


def test_file_in_onelake(remote):
    lakehouse, _ = remote("onelake")
    lakehouse.load(snapshot([1]), **to("Files/exports/items.csv")).ok()
    files = Store(lakehouse.uri, lakehouse.storage_options).files
    assert [item["path"] for item in files.list("Files").collect()] == ["Files/exports/items.csv"]
    assert files.get("Files/exports/items.csv").bytes() == b'"id"\n1\n'
