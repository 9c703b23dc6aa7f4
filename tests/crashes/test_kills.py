"""The target is killed after each of its writes to the store in turn."""

import itertools
import signal

import pytest

from target_lakehouse_delta.storage.store import Store
from tests.support.programs import finish
from tests.support.singer import as_bytes, extract, records, schema, snapshot

# The first load, the one that is killed, and the rows after each.
LOADS = {
    "overwrite": (snapshot([1, 2]), snapshot([2, 3]), [(1, None), (2, None)], [(2, None), (3, None)]),
    "upsert": (
        extract(records([1, 2], v=1), "changes"),
        extract(records([2, 3], v=2), "changes"),
        [(1, 1), (2, 1)],
        [(1, 1), (2, 2), (3, 2)],
    ),
    "widening": (
        extract(records([1, 2], v=1), "changes"),
        extract(records([2], v="b"), "changes"),
        [(1, 1), (2, 1)],
        [(1, "1"), (2, "b")],
    ),
    "log": (
        extract(records([1], part=0), "log"),
        extract(records([1, 2], part=0), "log"),
        [(1, None)],
        [(1, None), (2, None)],
    ),
}


def contents(lakehouse):
    return [(row["id"], row.get("v")) for row in lakehouse.rows()]


def files(lakehouse):
    return Store(lakehouse.uri, lakehouse.storage_options).files


def stopped_after_write(number, signum, lakehouse, gateway, messages):
    """The run's result, or None if it made fewer writes than that."""
    writes, process = itertools.count(1), lakehouse.start(env={"MELTANO_RUN_ID": "stopped"})
    signalled = []

    def hook(request, forward):
        if request.method in ("PUT", "DELETE", "POST") and next(writes) == number:
            reply = forward()
            signalled.append(request)
            process.send_signal(signum)
            return reply

    gateway.hook = hook
    result = finish(process, as_bytes(messages))
    gateway.hook = None
    return result if signalled else None


def stopped_at_each_write(remote, load, signum):
    """For each write of the second load: a lakehouse whose run was stopped there, and that run's result."""
    first, second, _, _ = LOADS[load]
    template, _ = remote("s3")
    template.load(first).ok()
    source = files(template)
    stored = {item["path"]: source.get(item["path"]).bytes() for item in source.list().collect()}
    for step in itertools.count(1):
        lakehouse, gateway = remote("s3")
        copy = files(lakehouse)
        for path, content in stored.items():
            copy.put(path, content)
        if not (stopped := stopped_after_write(step, signum, lakehouse, gateway, second)):
            assert step > 6
            return
        yield lakehouse, stopped


@pytest.mark.parametrize("load", LOADS)
def test_table_is_the_old_or_the_new_one_and_a_rerun_completes_the_audit_log(remote, load):
    _, second, old, new = LOADS[load]
    seen = []
    for lakehouse, stopped in stopped_at_each_write(remote, load, signal.SIGKILL):
        seen.append(contents(lakehouse))
        assert seen[-1] in (old, new)
        assert not stopped.out or seen[-1] == new
        lakehouse.load(second).ok()
        assert contents(lakehouse) == new
        _, row, rerun = lakehouse.audit()
        assert (row["pipeline_run_id"], rerun["execution_status"]) == ("stopped", "Succeeded")
        outcome = ("Succeeded", 1, True) if seen[-1] == new else ("Failed", None, False)
        assert (row["execution_status"], row["table_version"], row["verified"]) == outcome
        assert files(lakehouse).list("Files").collect() == []
        if seen[-1] == new and load != "overwrite":  # the writes after the commit are the same for every load
            break
    assert (seen[0], seen[-1]) == (old, new)


def test_sigterm_lets_a_whole_extract_land_with_its_audit_row(remote):
    for lakehouse, stopped in stopped_at_each_write(remote, "upsert", signal.SIGTERM):
        assert stopped.ok().out
        assert contents(lakehouse) == LOADS["upsert"][-1]
        outcome = lakehouse.last_audit("pipeline_run_id", "execution_status", "table_version", "verified")
        assert outcome == ("stopped", "Succeeded", 1, True)
        assert files(lakehouse).list("Files").collect() == []


def test_file_that_landed_before_the_kill_gets_its_audit_row(remote):
    lakehouse, gateway = remote("s3")
    process = lakehouse.start(streams={"items": {"file": "Files/items.csv"}})
    gateway.hook = lambda request, forward: (
        request.method == "PUT" and request.path.endswith(".csv") and (forward(), process.kill())[0]
    )
    assert finish(process, as_bytes(snapshot([1, 2]))).code == -signal.SIGKILL
    gateway.hook = None
    lakehouse.load(schema("other")).ok()
    row, _ = lakehouse.audit()
    assert (row["target_table"], row["execution_status"], row["rows_inserted"]) == ("Files/items.csv", "Succeeded", 2)


def test_keyless_rows_land_once_after_two_kills_between_commit_and_state(remote):
    lakehouse, gateway = remote("s3")

    def changes(ids):
        return as_bytes(extract(records(ids), "changes", schema(), replication_key="id"))

    for ids in ([1, 1], [1, 1, 2]):
        process = lakehouse.start()
        gateway.hook = lambda request, forward, process=process: (
            request.method == "PUT" and "items/_delta_log" in request.path and (forward(), process.kill())[0]
        )
        killed = finish(process, changes(ids))
        gateway.hook = None
        assert (killed.code, killed.out, lakehouse.ids()) == (-signal.SIGKILL, b"", ids)
    lakehouse.load(changes([1, 1, 2, 2])).ok()
    assert (lakehouse.ids(), [row["rows_inserted"] for row in lakehouse.audit()]) == ([1, 1, 2, 2], [2, 1, 1])
