"""`doctor` and `status` find what Fabric could not read, and what is damaged."""

import threading

import pytest

from target_lakehouse_delta.public import Lakehouse, TargetSettings
from tests.support.singer import extract, records, schema, snapshot


def problems(project):
    return [line for check in project.call("doctor", "--json").json["checks"] for line in check["problems"]]


def test_table_outside_the_schemas_goes_on_once_it_is_moved_as_doctor_says(project, remote):
    lakehouse, _ = remote("onelake")
    project.loader["config"] = {"uri": lakehouse.uri, "storage_options": lakehouse.storage_options}
    project.save()
    lakehouse.load(extract(records([1]), "changes")).ok()
    assert problems(project) == []
    files = lakehouse.store.files
    files.put("Tables/dbo/schema.json.gz", b"")
    items, audit_log = problems(project)
    assert ("move its folder to Tables/dbo/items" in items, "dbo/pipeline_audit_log" in audit_log) == (True, True)
    for path in [item["path"] for item in files.list("Tables").collect() if "/dbo/" not in item["path"]]:
        files.put(path.replace("Tables/", "Tables/dbo/"), files.get(path).bytes())
        files.delete(path)
    assert {name: table["state"] for name, table in project.status().items()} == {"dbo.items": "ok"}
    lakehouse.load(extract(records([2]), "changes", resumes=True)).ok()
    assert (problems(project), lakehouse.ids("dbo/items")) == ([], [1, 2])
    assert project.call("query", "--json", "SELECT count(*) AS n FROM dbo.items").ok().json == [{"n": 2}]


def test_table_with_more_columns_than_fabric_reads(project):
    project.lakehouse.load(schema(), records([1], **{f"c{number}": 1 for number in range(1024)})).ok()
    (problem,) = problems(project)
    assert "1,025 columns" in problem


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: bytes(len(data))], ids=["emptied", "zeroed"])
def test_status_notices_a_damaged_file(project, damage):
    project.lakehouse.load(snapshot([1])).ok()
    assert project.status()["items"]["proof"] == "source_count"
    (file,) = project.lakehouse.path.glob("Tables/items/*.parquet")
    file.write_bytes(damage(file.read_bytes()))
    items = project.status()["items"]
    assert (items["state"], "lost 1 of 1 files" in items["last_error"]) == ("unreadable", True)
    assert project.call("status", "--max-age", "1d").code == 1
    assert problems(project) == [items["last_error"]]
    assert "lost 1 of 1 files" in project.call("maintain").text
    next(project.lakehouse.path.glob("Tables/pipeline_audit_log/*.parquet")).write_bytes(b"")
    project.call("status").refused("pipeline_audit_log has lost 1 of 1 files")


def test_settling_dead_runs_starts_no_thread(tmp_path):
    lakehouse, before = Lakehouse(TargetSettings(uri=str(tmp_path))), set(threading.enumerate())
    lakehouse.recover_dead_runs()
    assert set(threading.enumerate()) <= before
