import json
import os
import time

import pytest

from lakehouse_sandbox.server import Reply
from tests.lakehouse_cli.fixtures import ago, audit_row, write_audit, write_table
from tests.support.programs import finish
from tests.support.singer import extract, receipt, records, schema, snapshot
from tests.support.stores import account_signature


def make_old(*paths):
    for path in paths:
        os.utime(path, (time.time() - 8 * 86400,) * 2)


def test_it_joins_files_and_removes_only_old_orphans(project):
    lakehouse = project.lakehouse
    for name in ("items", "foreign"):
        for number in range(4):
            write_table(lakehouse, name, {"id": [number], "day": ["a b%20/é"]}, partition_by=["day"])
    write_audit(lakehouse, audit_row("items", ago(hours=1)))
    folder = lakehouse.path / "Tables/items"
    orphans = [folder / "part-killed.parquet", folder / "part-half.parquet#1"]
    young = [folder / "part-in-flight.parquet", folder / "part-in-flight.parquet#1"]
    for path in (*orphans, *young):
        path.write_bytes(b"12345")
    write_table(lakehouse, "items/in_a_schema", {"id": [1]})
    (project.folder / "outside").mkdir()
    (folder / "link").symlink_to(project.folder / "outside")
    others = [folder / "link/mine.parquet", folder / "deletion_vector_1.bin", *folder.glob("in_a_schema/*.parquet")]
    for path in others:
        path.touch()
    make_old(*orphans, *others, *folder.glob("day=*/*"))

    def items(*args):
        return next(
            one for one in project.call("maintain", "--json", *args).ok().json["tables"] if one["table"] == "items"
        )

    assert items("--dry-run")["files_removed"] == 2
    assert all(path.exists() for path in orphans) and lakehouse.delta().version() == 3
    done = items()
    assert (done["files_joined"], done["files_removed"], done["bytes_freed"]) == (3, 2, 10)
    assert [path.exists() for path in (*orphans, *young)] == [False, False, True, True]
    assert len(lakehouse.delta().file_uris()) == 1 and lakehouse.ids() == [0, 1, 2, 3]
    earlier = lakehouse.delta()
    earlier.load_as_version(3)
    assert earlier.scan().read_all().num_rows == 4
    assert lakehouse.delta("foreign").version() == 3

    project.call("maintain", "--retain", "0h").refused("--force")
    assert items("--retain", "0h", "--force")["files_removed"] == 6
    assert len(list(folder.glob("day=*/*"))) == 1 and lakehouse.ids() == [0, 1, 2, 3]
    assert all(path.exists() for path in others) and not any(path.exists() for path in young)


def test_a_log_table_still_skips_its_stored_events_afterwards(project):
    def load(ids):
        declared = schema(part={"type": "string"})
        project.lakehouse.load(extract(records(ids, part="0"), "log", declared)).ok()

    load([1])
    load([2])
    assert "items" in project.call("maintain", "--retain", "0h", "--force").ok().text
    load([1, 2, 3])
    assert project.lakehouse.ids() == [1, 2, 3]


def test_it_keeps_out_of_the_way_of_a_running_load(project):
    lakehouse = project.lakehouse
    write_table(lakehouse, "items", {"id": [1]})
    target = lakehouse.start(receipt("running"), schema(), records([1, 2]))
    project.wait_for_load()
    project.call("maintain", "--retain", "0h", "--force").refused("running")
    assert "Skipped" in project.call("maintain").ok().text
    finish(target, json.dumps(receipt("complete", 2)).encode() + b"\n").ok()


def test_a_tables_own_short_retention_takes_no_file_of_a_running_load(project):
    lakehouse = project.lakehouse
    brief = {"delta.deletedFileRetentionDuration": "interval 0 days"}
    write_table(lakehouse, "items", {"id": [1]}, configuration=brief)
    (in_flight := lakehouse.path / "Tables/items/part-in-flight.parquet").touch()
    target = lakehouse.start(receipt("running"), schema(), records([2]), load_method="append-only")
    project.wait_for_load()
    assert "Skipped" not in project.call("maintain", "items").ok().text and in_flight.exists()
    finish(target, json.dumps(receipt("complete", 1)).encode() + b"\n").ok()
    project.call("maintain", "items").ok()
    assert not in_flight.exists() and lakehouse.ids() == [1, 2]


@pytest.mark.parametrize("way", ["azure_storage_token", "azure_storage_sas_key", "azure_use_azure_cli"])
def test_where_batch_deletes_are_refused_each_file_is_deleted_by_itself(project, remote, tmp_path, way):
    lakehouse, gateway = remote("onelake")
    for ids in ([1], [2], [3]):
        lakehouse.load(snapshot(ids)).ok()
    files = lakehouse.store.files

    def data_files():
        return [item["path"] for item in files.list("Tables/items").collect() if "/part-" in item["path"]]

    live = lakehouse.delta().file_uris()[0].rpartition("/")[2]
    files.put(next(path for path in data_files() if live not in path), b"")  # as format 1 left it
    token = {"accessToken": "t", "tokenType": "Bearer", "expiresOn": "2099-01-01 00:00:00.000000"}
    (tmp_path / "az").write_text(f"#!/bin/sh\necho '{json.dumps(token)}'\n")
    (tmp_path / "az").chmod(0o755)
    options = {name: value for name, value in lakehouse.storage_options.items() if not name.endswith("key")}
    options[way] = {"token": "a fixed token", "key": account_signature(), "cli": True}[way.rpartition("_")[2]]
    project.loader["config"] = {"uri": lakehouse.uri, "storage_options": options}
    project.save()
    gateway.hook = lambda request, _: Reply(b"", 400) if request.params.get("comp") == "batch" else None
    arguments = ("maintain", "items", "--retain", "0h", "--force", "--json")
    passes = [project.call(*arguments, PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}").ok().json for _ in range(2)]
    assert [one["tables"][0]["files_removed"] for one in passes] == [2, 0]
    assert set(gateway.tokens) == {"token": {"a fixed token"}, "key": set(), "cli": {"t"}}[way.rpartition("_")[2]]
    assert (lakehouse.ids(), data_files()) == ([3], [f"Tables/items/{live}"])
