"""`maintain` expires the Delta log, and keeps what later loads need of it."""

import json
import os
import sys
import time

import pyarrow.parquet as pq
import pytest

from tests.support.programs import PROJECT, json_file, run
from tests.support.singer import extract, records, schema, state
from tests.target_lakehouse_delta.delta.stamps import changes

NOW = ("maintain", "items", "--retain", "0h", "--force")
EXAMPLE_TAP = (sys.executable, PROJECT / "tests/kit/example_tap.py")


def log_files(lakehouse, pattern):
    return sorted((lakehouse.path / "Tables/items/_delta_log").glob(pattern))


def versions(lakehouse, pattern):
    return [int(file.name[:20]) for file in log_files(lakehouse, pattern)]


def test_entries_expire_with_the_data_files_and_only_the_needed_checkpoints_stay(project):
    lakehouse = project.lakehouse
    lakehouse.load(schema(), records([0])).ok()
    lakehouse.delta().alter.set_table_properties({"delta.checkpointInterval": "3"})
    lakehouse.load(schema(), [[records([number]), state(number)] for number in range(1, 16)], batch_size_rows=1).ok()
    for file in log_files(lakehouse, "0*"):
        version = int(file.name[:20])
        os.utime(file, (time.time() - (8 * 86400 if version <= 4 else 7200 if version <= 12 else 0),) * 2)
    assert project.call("maintain", "items", "--dry-run", "--json").ok().json["tables"][0]["log_files_removed"] == 7
    assert versions(lakehouse, "*.json") == list(range(17))
    for _ in range(2):
        project.call("maintain", "items").ok()
        assert versions(lakehouse, "*.json") == list(range(4, 18))
        assert versions(lakehouse, "*.checkpoint.parquet") == [4, 11, 14, 17]
    earlier = lakehouse.delta()
    earlier.load_as_version(6)
    assert (earlier.scan().read_all().num_rows, lakehouse.ids()) == (6, list(range(16)))


@pytest.mark.parametrize("name", ["checkpoint.parquet", "checkpoint.0000000001.0000000002.parquet"])
def test_half_written_checkpoint_does_not_take_the_place_of_the_log(project, name):
    for number in range(2):
        project.lakehouse.load(extract(records([number]))).ok()
    (project.lakehouse.path / f"Tables/items/_delta_log/{1:020}.{name}").touch()
    project.call(*NOW).ok()
    assert project.lakehouse.ids() == [1]


@pytest.mark.parametrize("another_job_loads", [False, True])
def test_restore_is_still_caught_afterwards(project, another_job_loads):
    lakehouse = project.lakehouse
    lakehouse.load(changes(records([1, 2]), at=1)).ok()
    lakehouse.load(changes(records([3]), at=2, after=1)).ok()
    lakehouse.delta().restore(0)
    lakehouse.delta().delete("id = 1")
    if another_job_loads:
        lakehouse.load(changes(records([9]), at=5, chain=8)).ok()
    project.call(*NOW).ok()
    lakehouse.load(changes(records([4]), at=3, after=2)).failed("lacks rows", "--full-refresh")
    lakehouse.load(changes(records([3, 4]), at=3, after=1)).ok()  # with the state set back too


def test_delete_of_the_last_events_stops_no_log_afterwards(project):
    def load(ids):
        project.lakehouse.load(extract(records(ids, part="0"), "log")).ok()

    for number in range(3):
        load([number])
    project.lakehouse.delta().delete("id = 2")
    project.call(*NOW).ok()
    load([2, 3])
    assert (project.lakehouse.ids(), versions(project.lakehouse, "*.json")[0]) == ([0, 1, 3], 2)


@pytest.mark.parametrize(
    ("flattening", "hiding"),
    [
        ("tap", {"stream_maps": {"items": {"person": None}}}),
        ("tap", {"select": "!items.person.ssn"}),
        ("target", {"select": "!items.person"}),
        ("target", {"target_maps": {"items": {"person": None}}}),
        (None, {"select": "!items.person.ssn"}),
    ],
)
def test_field_that_is_hidden_later_is_gone_from_every_file(project, tmp_path, flattening, hiding):
    def load(ids, stream_maps=None, select=None, target_maps=None):
        rows = [{"id": number, "person": {"ssn": "078-05-1120", "town": "Oslo"}, "person_id": 5} for number in ids]
        config = {"blocks": {"items": [rows]}, "replication_key": "id", "stream_maps": stream_maps}
        tap = [*EXAMPLE_TAP, "--config", json_file(tmp_path, config | (flat if flattening == "tap" else {}))]
        messages = run(tap, env={"MELTANO_EXTRACT__SELECT": json.dumps(["*.*", *filter(None, [select])])}).ok().out
        lakehouse.load(messages, stream_maps=target_maps, **(flat if flattening == "target" else {})).ok()

    def files_with_the_value():
        files = [file for file in (lakehouse.path / "Tables/items").rglob("*") if file.is_file()]
        texts = (str(pq.read_table(one).to_pylist()) if one.suffix == ".parquet" else one.read_text() for one in files)
        return sum("078-05" in text for text in texts)

    lakehouse, flat = (
        project.lakehouse,
        {"flattening_enabled": True, "flattening_max_depth": 2, "flattening_separator": "___"},
    )
    load([1, 2])
    lakehouse.delta().create_checkpoint()
    load([2], **hiding)  # the source has deleted row 1
    assert "078-05" not in str(lakehouse.rows())
    assert lakehouse.column("person_id") == [5, 5]
    if flattening and "ssn" in str(hiding):
        assert lakehouse.column("person___town") == ["Oslo", "Oslo"]
    assert files_with_the_value()
    project.call(*NOW).ok()
    assert not files_with_the_value()
