"""`run`, through the real Meltano."""

import json
import sqlite3
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from lakehouse_cli.jobs import process_group
from lakehouse_cli.jobs.run_store import RunStore
from lakehouse_cli.project.meltano_project import Project
from lakehouse_cli.project.system_database import read_runs
from tests.lakehouse_cli.fixtures import PATIENCE, Gate
from tests.support.programs import finish, wait_for
from tests.support.singer import record, schema


def outcomes(project):
    return [(row["extractor"], row["execution_status"]) for row in project.lakehouse.audit()]


def test_one_id_is_shared_and_a_failed_discovery_is_audited(project, host):
    project.add_api("good", host(Gate(is_open=True)))
    project.add_api("bad", "not a url", auth={"type": "bearer", "token": "hunter2-secret"})
    project.add_api("later", "http://127.0.0.1:1")
    project.jobs.append({"name": "all", "tasks": [f"tap-{name} target-lakehouse" for name in ("good", "bad", "later")]})
    project.save()
    (project.folder / "logging.yaml").write_text("version: 1\nroot: {level: CRITICAL}\n")
    result = project.run("run", "all", "--json")
    run = result.json
    assert (result.code, run["state"]) == (1, "failed") and "base_url" in run["error"]
    rows = {row["extractor"]: row for row in project.lakehouse.audit()}
    [error] = run["errors"]
    assert "base_url" in error["cause"]
    assert sorted(outcomes(project)) == [("tap-bad", "Failed"), ("tap-good", "Succeeded"), ("tap-later", "Failed")]
    assert "base_url" in rows["tap-bad"]["error"] and "Not started" in rows["tap-later"]["error"]
    assert {row["pipeline_run_id"] for row in rows.values()} == {run["run_id"]}
    with closing(sqlite3.connect(project.folder / ".meltano/meltano.db")) as database:
        assert {uuid.UUID(row[0]) for row in database.execute("SELECT run_id FROM runs")} == {uuid.UUID(run["run_id"])}
    kept = [path.read_text() for path in (project.folder / ".meltano/lakehouse").rglob("*.*")]
    assert not any("hunter2" in text for text in (*kept, result.text, result.log))
    assert project.status()["(tap-bad)"]["state"] == "failed"


def test_a_killed_target_gets_its_one_failed_row_and_a_second_start_is_refused(project, host):
    api = Gate()
    project.add_api("items", host(api))
    process = project.start("run", "items")
    project.wait_for_load()
    project.call("run", "items").refused("already running")
    project.processes("target-lakehouse-delta")[0].kill()
    api.opened.set()
    result = finish(process)
    assert result.code == 1 and "killed" in result.log
    assert outcomes(project) == [("tap-items", "Failed")]


def add_script(project, script):
    tap = project.folder / "tap"
    tap.write_text(f"#!/bin/sh\n{script}\n")
    tap.chmod(0o755)
    if not project.jobs:
        project.extractors.append({"name": "tap-other", "namespace": "tap_other", "executable": "./tap"})
        project.jobs.append({"name": "other", "tasks": ["tap-other target-lakehouse"]})
        project.save()
    return RunStore(Project(project.folder, None), "other")


ONE_ROW = "\n".join(f"echo '{json.dumps(message)}'" for message in (schema(), record({"id": 1})))
DEAF = "trap '' TERM\ntouch started\nexec sleep 600"


def test_a_killed_meltano_is_named_leaves_no_tap_waiting_for_its_source_and_holds_up_no_run(project):
    add_script(project, "kill -9 $PPID\nexec sleep 600")
    project.call("run", "other").refused("Meltano was killed")
    assert not project.processes() and outcomes(project) == [("tap-other", "Failed")]
    assert [record.result for record in read_runs("sqlite:///.meltano/meltano.db", project.folder)] == ["killed"]


def test_a_run_killed_with_its_meltano_has_failed_and_starts_again_at_once_but_never_beside_a_live_one(project):
    store = add_script(project, DEAF)
    first = project.start("run", "other")
    wait_for((project.folder / "started").exists, "the tap", PATIENCE)
    run = store.read()
    first.kill()
    first.wait()
    assert project.call("run", "other", "--json").json["state"] == "busy"
    assert (store.read().run_id, store.read().state) == (run.run_id, "running")

    for process in (psutil.Process(run.meltano.pid), *project.processes("target-lakehouse-delta")):
        process.kill()
    wait_for(lambda: not store.is_running, "Meltano's end")
    killed = store.read()
    assert (killed.state, killed.was_stopped, killed.error_kind) == ("stopped", False, "interrupted")
    project.lakehouse.path.mkdir(exist_ok=True)
    assert [(one["state"], one["last_error_kind"]) for one in project.status().values()] == [("failed", "interrupted")]
    assert project.processes("sleep 600")

    add_script(project, ONE_ROW)
    project.call("run", "other").ok()
    assert not project.processes() and project.lakehouse.ids() == [1]
    good, failed = project.call("runs", "--table", "items", "--json").json
    assert (failed["pipeline_run_id"], failed["execution_status"]) == (run.run_id, "Failed")
    assert failed["duration_seconds"] >= (killed.finished_at - run.started_at).total_seconds() > 0
    whole = store.read()
    assert good["duration_seconds"] == pytest.approx((whole.finished_at - whole.started_at).total_seconds())
    assert sorted(outcomes(project)) == [("tap-other", "Failed"), ("tap-other", "Succeeded")]


def test_stop_ends_a_tap_that_ignores_sigterm(project, monkeypatch):
    monkeypatch.setattr(process_group, "STOP_SECONDS", 1)
    store = add_script(project, DEAF)
    assert not store.stop()

    def stop():
        wait_for((project.folder / "started").exists, "the tap", PATIENCE)
        store.stop()

    threading.Thread(target=stop).start()
    run = project.call("run", "other", "--json").json
    assert (run["state"], run["was_stopped"], run["error_kind"]) == ("stopped", True, "interrupted")
    assert not project.processes() and outcomes(project) == [("tap-other", "Failed")]
    assert "running" not in {one.result for one in read_runs("sqlite:///.meltano/meltano.db", project.folder)}


def test_of_starts_at_the_same_time_one_runs_and_keeps_its_record(project):
    store = add_script(project, f"echo run >> started\nuntil [ -e go ]; do sleep 0.1; done\n{ONE_ROW}")
    ids = [str(uuid.uuid4()) for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        processes = list(pool.map(store.start, ids))
    try:
        wait_for(lambda: any(one.poll() for one in processes) and (project.folder / "started").exists(), "a loser")
        winner = store.read()
        assert project.call("run", "other", "--run-id", winner.run_id, "--json").json["state"] == "busy"
        assert store.read().state == "running"
    finally:
        (project.folder / "go").touch()
    assert sorted(one.wait(PATIENCE) for one in processes) == [0, 1]
    assert sorted(store.read(run_id).state for run_id in ids) == ["busy", "succeeded"]
    assert store.read().state == "succeeded" and (project.folder / "started").read_text() == "run\n"


def test_another_projects_tap_that_dies_between_two_lines_is_a_failure_in_its_own_words(project):
    lines = [json.dumps(message) for message in (schema(), record({"id": 1}))]
    tap = project.folder / "tap"
    tap.write_text(f"#!/bin/sh\necho '{lines[0]}'\necho '{lines[1]}'\necho 'lost the link: hunter2-key' >&2\nexit 3\n")
    tap.chmod(0o755)
    settings = {"settings": [{"name": "login", "sensitive": True}], "config": {"login": "hunter2-key"}}
    project.extractors.append({"name": "tap-other", "namespace": "tap_other", "executable": "./tap", **settings})
    project.jobs.append({"name": "other", "tasks": ["tap-other target-lakehouse"]})
    project.save()
    assert "Succeeded" not in project.call("run", "other").refused("exit code 3", "lost the link: ***").text
    assert {entry["execution_status"] for entry in project.call("runs", "--json").json} == {"Failed"}
    items = project.status()["items"]
    assert items["state"] == "failed" and items["last_error"].endswith("lost the link: ***")


def test_only_a_job_of_the_project_runs_and_only_into_its_own_lakehouse(project):
    project.add_api("items", "http://127.0.0.1:1")
    project.call("run", "itemz").refused("'itemz'", "'items'")
    project.call("run", "tap-items").refused("no job")
    project.call("run", "items", "--uri", "elsewhere").refused("does not load into", "elsewhere")


STOCK_TAP = """
from singer_sdk import Stream, Tap

class Items(Stream):
    name, schema = "items", {"properties": {"id": {"type": "integer"}}}

    def get_records(self, context):
        yield from ({"id": number} for number in range(1_200))
        raise RuntimeError("the shop is closed")

class Stock(Tap):
    name = "tap-stock"

    def discover_streams(self):
        return [Items(self)]

Stock.cli()
"""


def test_a_stock_sdk_taps_progress_and_error_show(project):
    tap = project.folder / "tap"
    tap.write_text(f"#!{sys.executable}{STOCK_TAP}")
    tap.chmod(0o755)
    plugin = {"name": "tap-stock", "namespace": "a", "executable": "./tap", "capabilities": ["structured-logging"]}
    project.extractors.append(plugin)
    project.jobs.append({"name": "stock", "tasks": ["tap-stock target-lakehouse"]})
    project.save()
    result = project.call("run", "stock").refused("the shop is closed")
    assert "Stream 'items': 1,200 rows read." in result.log and "METRIC" not in result.log
