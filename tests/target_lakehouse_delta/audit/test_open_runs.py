"""When a later run writes the audit rows of a run that left its file in `open_runs`, and when it must not."""

import json
import os
import socket
import time
from datetime import UTC, datetime

import pyarrow as pa
import pytest

from target_lakehouse_delta.audit import open_runs
from target_lakehouse_delta.audit.audit_log import KILLED, AuditRow
from target_lakehouse_delta.audit.open_runs import PendingCommit, RunAuditor, recover_dead_runs
from target_lakehouse_delta.delta.destination import TableDestination
from target_lakehouse_delta.delta.request import CommitRequest
from target_lakehouse_delta.public import Lakehouse, TargetSettings
from target_lakehouse_delta.storage.spool import Spool
from tests.support.programs import wait_for

AUDIT = "Tables/pipeline_audit_log"
ROW = AuditRow(pipeline_run_id="theirs", run_timestamp=datetime(2026, 1, 1, tzinfo=UTC), stream="items").ended(KILLED)
NO_SUCH_PID = 2**22 + 1


def open_run(lakehouse, minutes_ago, pending=None, **owner):
    """Leave the file of a run that last wrote it so long ago. By default the run is another machine's."""
    RunAuditor(lakehouse.store, AUDIT).save_progress([ROW], [pending] if pending else [])
    (file,) = lakehouse.path.glob(f"{open_runs.FOLDER}/*.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"host": "another-machine"} | owner))
    set_age(file, minutes_ago)
    return file


def set_age(file, minutes):
    os.utime(file, (time.time() - 60 * minutes,) * 2)


def audited(lakehouse):
    rows = lakehouse.audit() if lakehouse.has("pipeline_audit_log") else []
    return [(row["pipeline_run_id"], row["execution_status"], row["rows_inserted"]) for row in rows]


def are_alive(lakehouse):
    return [is_alive for _, is_alive in Lakehouse(TargetSettings(uri=lakehouse.uri)).open_runs()]


@pytest.mark.parametrize("pid", [os.getpid(), NO_SUCH_PID], ids=["its pid is in use here", "its pid is free here"])
def test_another_hosts_run_fails_only_after_fifteen_minutes_without_a_heartbeat(lakehouse, pid):
    file = open_run(lakehouse, minutes_ago=14, pid=pid)
    recover_dead_runs(lakehouse.store)
    assert (audited(lakehouse), are_alive(lakehouse)) == ([], [True])

    set_age(file, minutes=16)
    assert are_alive(lakehouse) == [False]
    RunAuditor(lakehouse.store, AUDIT)  # as each run begins
    assert (audited(lakehouse), file.exists()) == ([("theirs", "Failed", 0)], False)
    assert lakehouse.last_audit("error", "error_kind") == (KILLED, "interrupted")


def test_this_hosts_run_is_judged_by_its_process_and_not_by_its_heartbeat(lakehouse):
    file = open_run(lakehouse, minutes_ago=600, host=socket.gethostname())
    recover_dead_runs(lakehouse.store)
    assert audited(lakehouse) == []
    file.write_text(json.dumps(json.loads(file.read_text()) | {"pid": NO_SUCH_PID}))
    recover_dead_runs(lakehouse.store)
    assert audited(lakehouse) == [("theirs", "Failed", 0)]


@pytest.mark.parametrize(("was_made", "result"), [(True, ("Succeeded", 2)), (False, ("Failed", 0))])
def test_another_hosts_last_commit_counts_only_if_the_table_has_it(lakehouse, was_made, result):
    spool, batch = Spool(), pa.record_batch({"id": [1, 2]})
    request = CommitRequest(method="overwrite", blocks=[spool.put(batch)], declared=batch.schema)
    write, commit = TableDestination(lakehouse.store, "Tables/items", spool).prepare(request)
    open_run(lakehouse, minutes_ago=16, pending=PendingCommit(write, ROW.ended(None)))
    if was_made:
        commit()
    recover_dead_runs(lakehouse.store)
    assert audited(lakehouse) == [("theirs", *result)]


def test_run_that_two_hosts_recover_is_audited_once(lakehouse):
    file = open_run(lakehouse, minutes_ago=16)
    content = file.read_bytes()
    recover_dead_runs(lakehouse.store)
    file.write_bytes(content)  # as the second host read it
    set_age(file, minutes=16)
    recover_dead_runs(lakehouse.store)
    assert (audited(lakehouse), file.exists()) == ([("theirs", "Failed", 0)], False)


def test_heartbeat_that_comes_while_the_file_is_read_saves_the_run(lakehouse, monkeypatch):
    file, is_dead = open_run(lakehouse, minutes_ago=16), open_runs.OpenRun.is_dead

    def with_heartbeat(run, last_heartbeat):
        set_age(file, minutes=0)
        return is_dead(run, last_heartbeat)

    monkeypatch.setattr(open_runs.OpenRun, "is_dead", with_heartbeat)
    recover_dead_runs(lakehouse.store)
    assert (audited(lakehouse), file.exists()) == ([], True)


def test_idle_run_keeps_its_file_fresh(lakehouse, monkeypatch):
    monkeypatch.setattr(open_runs, "HEARTBEAT_SECONDS", 0.01)
    auditor = RunAuditor(lakehouse.store, AUDIT)
    auditor.save_progress([ROW])
    (file,) = lakehouse.path.glob(f"{open_runs.FOLDER}/*.json")
    set_age(file, minutes=16)
    wait_for(lambda: file.stat().st_mtime > time.time() - 60, "a heartbeat")
    auditor.finalize([ROW.ended(None)])
    assert (audited(lakehouse), file.exists()) == ([("theirs", "Succeeded", 0)], False)
