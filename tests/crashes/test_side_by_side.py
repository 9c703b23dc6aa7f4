"""Runs that commit several tables at once."""

import json
import signal
import threading

import pytest

from lakehouse_sandbox.server import Reply
from tests.support.programs import finish
from tests.support.singer import as_bytes, records, schema, state
from tests.support.stores import is_commit
from tests.support.workloads import nightly_run

STREAMS = ["first", "second", "third"]


def together(gateway, then):
    """Hold each stream's commit until all have come, and then call `then(stream, forward)`."""
    barrier = threading.Barrier(len(STREAMS), timeout=60)

    def hook(request, forward):
        for stream in STREAMS:
            if is_commit(request, stream):
                barrier.wait()
                return then(stream, forward)

    gateway.hook = hook


def outcomes(lakehouse, run_id):
    rows = (row for row in lakehouse.audit() if row["pipeline_run_id"] == run_id)
    return [(row["execution_status"], row["rows_inserted"]) for row in rows]


def test_table_that_fails_holds_back_its_state_and_all_later_ones(remote):
    lakehouse, gateway = remote("onelake")
    together(gateway, lambda stream, _: stream == "second" and Reply(b"", 403))
    result = lakehouse.load(nightly_run(0, streams=STREAMS), env={"MELTANO_RUN_ID": "run"})
    last_state = json.loads(result.failed("second", "permissions").out.splitlines()[-1])
    assert {name: one["extract"]["status"] for name, one in last_state["bookmarks"].items()} == {"first": "complete"}
    assert outcomes(lakehouse, "run") == [("Succeeded", 100), ("Failed", 0), ("Succeeded", 100)]
    assert list(map(lakehouse.has, STREAMS)) == [True, False, True]


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGTERM], ids=["SIGKILL", "SIGTERM"])
def test_signal_during_the_commits_leaves_right_audit_rows(remote, signum):
    lakehouse, gateway = remote("onelake")
    target = lakehouse.start(env={"MELTANO_RUN_ID": "stopped"})
    stored = threading.Barrier(len(STREAMS), lambda: target.send_signal(signum), timeout=60)

    def store_and_signal(stream, forward):
        reply = Reply(b"", 403) if stream == "first" else forward()
        stored.wait()
        return reply

    together(gateway, store_and_signal)
    assert b"complete" not in finish(target, as_bytes(nightly_run(0, streams=STREAMS))).out
    gateway.hook = None
    if signum == signal.SIGKILL:
        lakehouse.load(schema("other")).ok()
    assert outcomes(lakehouse, "stopped") == [("Failed", 0), ("Succeeded", 100), ("Succeeded", 100)]


def test_plain_append_waits_for_the_other_commits_since_its_rows_would_come_again(remote):
    lakehouse, gateway = remote("onelake")
    together(gateway, lambda stream, _: stream == "third" and Reply(b"", 403))
    keyed = [[schema(stream, keys=["id"]), records([1], stream)] for stream in STREAMS]
    assert lakehouse.load(schema(), records([1]), keyed, state(1)).failed("third").out == b""
    assert list(map(lakehouse.has, ["items", *STREAMS])) == [False, True, True, False]
