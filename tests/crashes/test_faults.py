"""Stores that fail, and other runs that write at the same time."""

import os
import resource
import threading

import pyarrow as pa
import pytest
from deltalake import write_deltalake

from lakehouse_sandbox.server import Reply
from tests.support.programs import finish, run, send, wait_for
from tests.support.singer import as_bytes, extract, receipt, record, records, schema, snapshot, state
from tests.support.stores import is_commit


@pytest.mark.parametrize("kind", ["onelake", "s3"])
def test_store_that_answers_500_after_applying_each_commit(remote, kind):
    lakehouse, gateway = remote(kind)

    def hook(request, forward):
        if is_commit(request) or is_commit(request, "pipeline_audit_log"):
            reply = forward()
            return Reply(b"", 500) if reply.status < 300 else reply

    gateway.hook = hook
    for messages in (snapshot([7]), snapshot([1, 2]), [schema(), records([3])], [schema(keys=["id"]), records([3, 4])]):
        lakehouse.load(messages).ok()
    assert (lakehouse.ids(), lakehouse.delta().version()) == ([1, 2, 3, 4], 3)
    assert [row["rows_inserted"] for row in lakehouse.audit()] == [1, 2, 1, 1]


def test_store_that_refuses_the_commit(remote):
    lakehouse, gateway = remote("s3")
    lakehouse.load(snapshot([1])).ok()
    gateway.hook = lambda request, _: is_commit(request) and Reply(b"", 403)
    assert lakehouse.load(snapshot([2])).failed("cannot write Tables/items", "permissions").out == b""
    assert (lakehouse.ids(), lakehouse.last_audit("execution_status")) == ([1], "Failed")
    assert lakehouse.last_audit("error_kind") == "access_denied"


def test_audit_row_that_cannot_be_written_fails_the_run_and_is_written_by_the_next(remote):
    lakehouse, gateway = remote("s3")
    gateway.hook = lambda request, _: is_commit(request, "pipeline_audit_log") and Reply(b"", 403)
    lakehouse.load(snapshot([1])).failed("audit rows are left for the next run")
    turn = threading.Lock()

    def in_turn(_, forward):  # moto checks a condition and then writes, so two rival commits could both succeed
        with turn:
            return forward()

    gateway.hook = in_turn
    for target in [lakehouse.start(schema(name)) for name in "abc"]:
        finish(target).ok()
    assert sorted(row["stream"] for row in lakehouse.audit()) == ["a", "b", "c", "items"]


@pytest.mark.parametrize("megabytes", [1, 110], ids=["in the table", "in the temporary file"])
def test_full_disk(lakehouse, megabytes):
    lakehouse.load(snapshot([1])).ok()
    rows = [record({"id": 2, "noise": os.urandom(1 << 19).hex()})] * megabytes

    def no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    result = run(lakehouse.command(), as_bytes(extract(rows)), preexec_fn=no_room).failed("space")
    assert (result.out, lakehouse.ids(), lakehouse.last_audit("execution_status")) == (b"", [1], "Failed")
    assert lakehouse.last_audit("error_kind") == "storage_unavailable"
    lakehouse.load(extract(rows)).ok()
    assert lakehouse.column("noise") == [rows[0]["record"]["noise"]] * megabytes


def racing(lakehouse, gateway, rows):
    """Another writer appends just before the target's next commit."""

    def hook(request, _):
        if is_commit(request):
            gateway.hook = None
            write_deltalake(lakehouse.delta(), pa.table(rows), mode="append")

    gateway.hook = hook


@pytest.mark.parametrize("keys", [[], ["id"]], ids=["append", "upsert"])
def test_widening_rewrite_that_races_an_append_loses_and_doubles_nothing(remote, keys):
    lakehouse, gateway = remote("s3")
    lakehouse.load(schema(), records([1], v=1)).ok()
    racing(lakehouse, gateway, {"id": [2], "v": [2]})
    lakehouse.load(schema(keys=keys), records([3], v="c")).ok()
    assert lakehouse.column("v") == ["1", "2", "c"]


def test_append_that_races_a_widening_rewrite_takes_the_new_type(remote):
    lakehouse, gateway = remote("s3")
    lakehouse.load(schema(), records([1], v=1)).ok()

    def hook(request, _):
        if is_commit(request):
            gateway.hook = None
            lakehouse.load(schema(), records([2], v="b")).ok()

    gateway.hook = hook
    lakehouse.load(schema(), records([3], v=3)).ok()
    assert lakehouse.column("v") == ["1", "b", "3"]


def test_upsert_into_an_empty_table_that_races_another_doubles_no_key(remote):
    lakehouse, gateway = remote("s3")
    lakehouse.load(schema(keys=["id"])).ok()
    racing(lakehouse, gateway, {"id": [1]})
    lakehouse.load(schema(keys=["id"]), records([1, 2])).ok()
    assert lakehouse.ids() == [1, 2]


def test_overwrite_never_absorbs_a_concurrent_commit(remote):
    lakehouse, gateway = remote("s3")
    lakehouse.load(snapshot([1])).ok()
    racing(lakehouse, gateway, {"id": [2]})
    lakehouse.load(snapshot([3])).failed("another writer")
    assert lakehouse.ids() == [1, 2]


def in_steps(ids, stream):
    return [schema(stream), *([records([number], stream), state(number)] for number in ids)]


def log_in_steps(ids):
    steps = [[records([number], part=0), receipt("running", at, "log")] for at, number in enumerate(ids, 1)]
    return [receipt("running", mode="log"), schema(), steps, receipt("complete", len(ids), "log")]


@pytest.mark.parametrize("case", ["different tables", "one table", "one key range", "one log"])
def test_four_runs_at_once_lose_no_row_and_no_audit_row(lakehouse, case):
    targets = [lakehouse.start(batch_size_rows=1) for _ in range(4)]
    for number, target in enumerate(targets):
        own = range(number * 15, number * 15 + 15)
        messages = {
            "different tables": in_steps(own, f"items{number}"),
            "one table": in_steps(own, "items"),
            "one key range": [schema(keys=["id"]), in_steps(range(10), "items")[1:]],
            "one log": log_in_steps(range(10)),
        }
        send(target, messages[case])
    for target in targets:
        target.stdin.close()
        target.stdin = None
    for target in targets:
        finish(target).ok()
    tables = [f"items{number}" for number in range(4)] if case == "different tables" else ["items"]
    count = 60 if "table" in case else 10
    assert [number for table in tables for number in lakehouse.ids(table)] == list(range(count))
    assert [row["execution_status"] for row in lakehouse.audit()] == ["Succeeded"] * 4
    assert sum(row["rows_inserted"] for row in lakehouse.audit()) == count


def test_open_run_is_not_taken_for_a_dead_one(lakehouse):
    target = lakehouse.start(receipt("running"), schema(), records([1]))
    wait_for(lambda: list(lakehouse.path.glob("Files/_lakehouse/open_runs/*.json")), "the target")
    lakehouse.load(schema("other")).ok()
    assert [row["stream"] for row in lakehouse.audit()] == ["other"]
    finish(target, as_bytes([receipt("complete", 1)])).ok()
    assert [row["execution_status"] for row in lakehouse.audit()] == ["Succeeded"] * 2
