import json
import signal
import subprocess

import pytest

from tests.support.programs import PIPES, Result, finish, run


def statuses(state):
    return {stream: mark["extract"]["status"] for stream, mark in state["bookmarks"].items() if "extract" in mark}


def test_first_state_opens_every_stream_and_drops_old_receipts(command):
    old = {"extract": {"id": "old", "mode": "snapshot", "status": "complete"}, "mine": 1}
    result = run(command({"a": [[{"id": 1}]], "b": []}, state={"bookmarks": {"a": old, "gone": old}})).ok()
    first = result.messages[0]["value"]
    assert statuses(first) == {"a": "running", "b": "running"}
    assert first["bookmarks"]["a"]["extract"]["id"] != "old"
    assert first["bookmarks"]["gone"] == {"mine": 1}
    assert statuses(result.state) == {"a": "complete", "b": "complete"}
    assert (result.receipt("a")["rows"], result.receipt("b")["rows"]) == (1, 0)


def test_failure_is_one_redacted_line_and_spares_the_other_streams(command):
    result = run(command({"a": [[{"id": 1}], "fail"], "b": [[{"id": 2}]]}, password="hunter22"))
    result.failed("Stream 'a': OSError: login with *** refused")
    assert statuses(result.state) == {"a": "failed", "b": "complete"}
    assert result.receipt("a")["error"] == "Stream 'a': OSError: login with *** refused"
    assert "hunter22" not in repr(result)


def test_traceback_shows_at_debug_level_without_the_secret(command):
    result = run(command(["fail"], password="hunter22"), env={"LOGLEVEL": "debug"})
    assert "Traceback" in result.log
    assert "hunter22" not in result.log


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT])
def test_signal_fails_the_open_streams_and_exits_non_zero(command, signum):
    process = subprocess.Popen(command({"a": [[{"id": 1}]], "b": ["hang"], "c": []}), **PIPES)
    while b"hanging" not in process.stderr.readline():
        assert process.poll() is None
    process.send_signal(signum)
    result = finish(process)
    assert result.code == 128 + signum
    assert statuses(result.state) == {"a": "complete", "b": "failed", "c": "failed"}
    assert signum.name in result.receipt("b")["error"]
    assert result.receipt("b")["error_kind"] == "interrupted"


def stopped_while_writing(command):
    """Send SIGTERM once the output has begun, and return the failed run."""
    process = subprocess.Popen(command, **PIPES, bufsize=0)
    start = b""
    while len(start) < 10_000:
        start += process.stdout.read(1000)
    process.terminate()
    rest = finish(process)
    return Result(rest.code, start + rest.out, rest.log).failed("SIGTERM")


def test_signal_during_a_blocked_write_tears_no_line(command):
    result = stopped_while_writing(command(["flood"], schema={"properties": {"id": {}, "text": {}}}))
    assert result.receipt()["rows"] == len(result.records)


def test_signal_while_held_rows_go_out_ends_them_after_a_line_and_moves_no_bookmark(command):
    blocks = [[{"id": number, "text": "x" * 10_000}] * 20 for number in range(100)]  # more than waits in memory
    result = stopped_while_writing(command(blocks, replication_key="id"))
    assert 0 < len(result.records) < 2000
    assert (statuses(result.state), list(result.state["bookmarks"]["items"])) == ({"items": "failed"}, ["extract"])


def test_closed_pipe_is_one_line(command):
    process = subprocess.Popen(command(["flood"]), **PIPES)
    process.stdout.close()
    result = Result(process.wait(60), b"", process.stderr.read().decode()).failed("target stopped reading")
    assert "Exception ignored" not in result.log


def bookmark_state(value):
    return {"bookmarks": {"items": {"replication_key": "at", "replication_key_value": value}}}


def test_bookmark_is_compared_by_value(command):
    blocks = [[{"id": 1, "at": "10"}, {"id": 2, "at": "9"}, {"id": 3, "at": None}]]
    result = run(command(blocks, bookmark_state("8"), replication_key="at")).ok()
    assert "Resuming from '8'" in result.log
    assert result.state["bookmarks"]["items"]["replication_key_value"] == "10"
    assert result.receipt()["mode"] == "changes"


@pytest.mark.parametrize(("is_sorted", "safe"), [(False, 1), (True, 5)])
def test_failure_leaves_the_bookmark_where_it_was_safe(command, is_sorted, safe):
    blocks = [[{"id": 1, "at": 5}], "fail"]
    result = run(command(blocks, bookmark_state(1), replication_key="at", is_sorted=is_sorted)).failed()
    assert result.state["bookmarks"]["items"]["replication_key_value"] == safe


def test_connection_test_reads_each_stream_and_shows_no_values(command, tmp_path):
    blocks = {"a": [[{"id": 1, "hash": "$2b$12$salt"}, {"id": 2}], "fail"], "b": ["fail"]}
    batches = {"encoding": {"format": "jsonl"}, "storage": {"root": f"file://{tmp_path}/batches"}}
    result = run([*command(blocks, batch_config=batches), "--test"]).failed("Stream 'b'")
    assert result.out == b""
    assert "Stream 'a': read 1 records" in result.log
    assert "salt" not in result.log
    assert not (tmp_path / "batches").exists()


def test_receipts_count_under_the_names_and_filters_of_stream_maps(command):
    maps = {"items": {"__alias__": "odd", "__filter__": "id % 2 == 1", "twice": "id * 2", "ssn": "__NULL__"}}
    result = run(command([[{"id": number, "ssn": "x"} for number in (1, 2, 3)]], stream_maps=maps)).ok()
    assert result.records == [{"id": 1, "twice": 2}, {"id": 3, "twice": 6}]
    assert statuses(result.state) == {"odd": "complete"}
    assert (result.receipt("odd")["rows"], result.receipt("odd")["filtered"]) == (2, 1)
    assert result.messages[1]["schema"]["properties"]["twice"]["x-observed"] == {"type": ["integer", "null"]}


def test_flattening(command):
    blocks = {"items": [[{"id": 1, "a": {"b": 2}}]], "clash": [[{"id": 1, "a": {"b": 2}, "a__b": 3}]]}
    result = run(command(blocks, flattening_enabled=True, flattening_max_depth=1))
    result.failed("'clash'", "two fields flatten to 'a__b'")
    assert result.records == [{"id": 1, "a__b": 2}]
    whole = {"type": "object", "properties": {"id": {}, "a": {"type": "object"}, "a__b": {"type": "integer"}}}
    result = run(command(blocks["clash"], flattening_enabled=True, flattening_max_depth=1, schema=whole)).ok()
    assert result.records == [{"id": 1, "a": '{"b":2}', "a__b": 3}]


@pytest.mark.parametrize("declared", [False, True])
def test_deselected_fields_and_unknown_ones_beside_them_are_withheld(command, declared):
    row = {"id": 1, "ssn": "x", "home": {"city": "Oslo", "street": "x"}}
    home = {"type": "object", "properties": {"city": {}, "street": {}}}
    schema = {"type": "object", "properties": {"id": {}, "ssn": {}, "home": home}} if declared else None
    catalog = json.loads(run([*command([[row]], schema=schema), "--discover"]).ok().out)
    for entry in catalog["streams"][0]["metadata"]:
        entry["metadata"]["selected"] = entry["breadcrumb"][-1:] not in (["ssn"], ["street"])
    result = run(command([[row | {"late": "x"}]], catalog=catalog, schema=schema)).ok()
    assert result.records == [{"id": 1, "home": {"city": "Oslo"}}]
    assert b"ssn" not in result.out
    assert "Withheld ['late']" in result.log


def test_unreadable_config_is_one_line(command, tmp_path):
    (tmp_path / "bad.json").write_text('{"password": "hunter22",}')
    result = run([*command([])[:2], "--config", tmp_path / "bad.json"]).failed("bad.json is not JSON")
    assert len(result.log.splitlines()) == 1
    run([*command([])[:2], "--config", tmp_path / "absent.json"]).failed("Cannot read", "absent.json")
