"""A local commit is on the disk before its STATE leaves, and a table that a power cut has damaged is noticed."""

import re
import shutil

import pytest

from tests.support.programs import missing, run
from tests.support.singer import as_bytes, records, schema, snapshot, state


def test_data_log_and_folders_are_synced_before_the_state(lakehouse, tmp_path):
    if not shutil.which("strace"):
        missing("strace")
    trace = ["strace", "--follow-forks", "--decode-fds=path", "--trace=fsync,write", "--output", tmp_path / "calls"]
    streams = {"items": {"partition_by": ["day"]}, "notes": {"file": "Files/bronze/notes.csv"}}
    pipe = [schema(), records([1], day="a b"), schema("notes"), records([1], "notes"), state({"bookmark": 1})]
    run([*trace, *lakehouse.command(streams=streams)], as_bytes(pipe)).ok()
    before_state, found, _ = (tmp_path / "calls").read_text().partition("bookmark")
    synced = re.findall(r"fsync\(\d+<([^>]*)>", before_state)
    table, file = lakehouse.path / "Tables/items", lakehouse.path / "Files/bronze/notes.csv"
    (data,), (entry,) = table.glob("day=*/*.parquet"), table.glob("_delta_log/*.json")
    needed = [data, entry, data.parent, entry.parent, table, table.parent, lakehouse.path, file, file.parent]
    assert found
    assert set(map(str, needed)) <= set(synced)
    assert synced.index(str(data)) < synced.index(str(entry))


@pytest.mark.parametrize("lost", ["*.parquet", "_delta_log/*1.json"])
def test_damaged_table_takes_no_more_rows_until_a_snapshot_replaces_it(lakehouse, lost):
    for number in range(2):
        lakehouse.load(schema(), records([number])).ok()
    next((lakehouse.path / "Tables/items").glob(lost)).write_bytes(b"")
    assert lakehouse.load(schema(), records([2]), state(2)).failed("has lost", "--full-refresh").out == b""
    lakehouse.load(snapshot([1, 2])).ok()
    assert lakehouse.ids() == [1, 2]
