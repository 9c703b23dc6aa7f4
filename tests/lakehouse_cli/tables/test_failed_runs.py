"""`status`, `runs` and the page take a run's result from Meltano's system database too."""

import sqlite3
import subprocess
import uuid
from contextlib import closing
from datetime import timedelta

import pytest
import sqlalchemy as sa
from hypothesis import given
from hypothesis import strategies as st
from meltano.core.job import Job, State
from msgspec.structs import asdict
from sqlalchemy.orm import Session

from lakehouse_cli.project.meltano_runs import MeltanoRuns, Pipeline
from lakehouse_cli.project.system_database import RunRecord, fail_killed_run, read_runs
from lakehouse_cli.tables.failed_runs import apply_failures, relevant_runs
from target_lakehouse_delta.public import AuditRow
from tests.lakehouse_cli.fixtures import ago, audit_row, board, write_audit, write_table
from tests.support.database import PASSWORD, closed_port
from tests.support.programs import BIN, PIPES, finish, wait_for
from tests.support.singer import as_bytes, records, schema

SHOP = "dev:tap-shop-to-target-lakehouse"
SECOND = timedelta(seconds=1)


@pytest.fixture
def shop(project):
    """A project with another project's tap, and a plugin that inherits from it."""
    project.extractors += [
        {"name": "tap-shop", "namespace": "tap_shop", "executable": "./tap", "capabilities": ["state"]},
        {"name": "tap-shop--eu", "inherit_from": "tap-shop"},
    ]
    project.save()
    return project


def record_run(project, state_id, at, state="SUCCESS", seconds=10, uri=None, **fields):
    """Store a run with Meltano's own model."""
    (project.folder / ".meltano").mkdir(exist_ok=True)
    engine = sa.create_engine(uri or f"sqlite:///{project.folder}/.meltano/meltano.db", poolclass=sa.NullPool)
    Job.__table__.create(engine, checkfirst=True)
    end = at + seconds * SECOND
    usual = {"last_heartbeat_at": end, "ended_at": None if state == "RUNNING" else end}
    usual["payload"] = {"error": "Extractor failed\nIts password is hunter2"} if state == "FAIL" else {}
    with Session(engine) as session:
        Job(job_name=state_id, state=State[state], started_at=at, **usual | fields).save(session)


def load(project, at, *tables, **fields):
    """Write what the target writes for a tap without receipts, in a run that began at `at`."""
    usual = {"extractor": "tap-shop", "verified": False, "proof": "none"}
    write_audit(project.lakehouse, *(audit_row(table, at + SECOND, **usual | fields) for table in tables))
    for table in tables:
        write_table(project.lakehouse, table, {"id": [1]})


def run(project, state_id, at, state, *tables, **fields):
    record_run(project, state_id, at, state)
    if tables:
        load(project, at, *tables, **fields)


def states(project, *args):
    return {name: table["state"] for name, table in project.status(*args).items()}


def test_real_meltano_runs_that_crash_or_are_killed_show_as_failed_until_a_good_one(shop):
    def meltano(ending, *args):
        (shop.folder / "tap").write_text(f"#!/bin/sh\ncat messages\n{ending}\n")
        (shop.folder / "tap").chmod(0o755)
        return finish(subprocess.Popen([BIN / "meltano", *args], **PIPES, cwd=shop.folder)).code

    (shop.folder / "messages").write_bytes(as_bytes([schema(keys=["id"]), records([1, 2])]))
    assert meltano("exit 3", "run", "tap-shop--eu", "target-lakehouse") == 1
    assert shop.lakehouse.last_audit("execution_status") == "Succeeded"
    failed = shop.call("status", "--max-age", "1h")
    assert failed.code == 1 and "Extractor failed" in failed.text
    assert [entry["stream"] for entry in shop.call("runs", "--failed", "--json").json] == ["items"]
    assert "1 table needs attention" in board(shop)

    assert meltano("exit 0", "el", "tap-shop--eu", "target-lakehouse") == 0
    assert "has recovered" in shop.call("status", "--max-age", "1h").ok().text

    until_loading = "until ls lakehouse/Files/_lakehouse/open_runs/*.json >/dev/null 2>&1; do echo; sleep 0.1; done"
    assert meltano(f"{until_loading}\nkill -9 $PPID", "el", "tap-shop", "target-lakehouse", "--state-id=mine") == -9
    wait_for(lambda: not shop.processes("target-lakehouse-delta"), "the target's end")
    wait_for(lambda: states(shop) == {"items": "failed"}, "the missed heartbeat")
    assert "Meltano was killed" in shop.status()["items"]["last_error"] and shop.lakehouse.ids() == [1, 2]


def test_a_crash_fails_the_streams_that_it_did_not_reach_but_not_those_of_another_state_id(shop):
    run(shop, SHOP, ago(minutes=50), "SUCCESS", "orders", "lines", "dropped")
    run(shop, SHOP, ago(minutes=40), "SUCCESS", "orders", "lines")
    run(shop, SHOP, ago(minutes=30), "FAIL", "orders")
    run(shop, f"{SHOP}:stock", ago(minutes=20), "SUCCESS", "stock")
    assert states(shop) == {"orders": "failed", "lines": "failed", "dropped": "ok", "stock": "ok"}
    assert "hunter2" not in shop.call("status", "--json").text
    run(shop, SHOP, ago(minutes=10), "SUCCESS", "orders")
    assert set(states(shop).values()) == {"ok"}


@pytest.mark.parametrize("state_id", [SHOP, "2027-01-02T030405--tap-shop--target-lakehouse", "my-own"])
def test_a_run_that_failed_before_the_target_started_counts_against_its_tables(shop, state_id):
    run(shop, state_id, ago(minutes=40), "SUCCESS", "orders")
    run(shop, "dev:tap-shop--eu-to-target-lakehouse", ago(minutes=30), "SUCCESS", "eu", extractor="tap-shop--eu")
    run(shop, state_id.replace("030405", "040405"), ago(minutes=20), "FAIL")
    assert states(shop) == {"orders": "failed", "eu": "ok"}


def test_a_failure_counts_only_in_the_lakehouse_that_its_environment_and_loader_write_to(shop):
    elsewhere = {"plugins": {"loaders": [{"name": "target-lakehouse", "config": {"uri": "./prod"}}]}}
    loaders = [shop.loader, {"name": "target-csv", "namespace": "csv"}]
    shop.more = {
        "environments": [{"name": "dev"}, {"name": "test"}, {"name": "prod", "config": elsewhere}],
        "plugins": {"extractors": shop.extractors, "loaders": loaders},
    }
    shop.save()
    (shop.folder / "prod").mkdir()
    run(shop, SHOP, at := ago(minutes=40), "SUCCESS", "orders")
    record_run(shop, "dev:tap-shop-to-target-csv", at, "FAIL", seconds=8)
    for environment in ("prod", "removed"):
        run(shop, SHOP.replace("dev", environment), ago(minutes=30), "FAIL")
    assert states(shop) == {"orders": "ok"}
    assert states(shop, "--environment", "prod") == states(shop, "--uri", "prod") == {"(tap-shop)": "failed"}
    run(shop, SHOP.replace("dev", "test"), ago(minutes=20), "FAIL")
    assert states(shop) == {"orders": "failed"}


def test_the_streams_that_a_receipt_closed_stay_ok_in_a_run_that_failed(shop):
    shop.add_api("api", "http://127.0.0.1:1")
    run(shop, "dev:tap-api-to-target-lakehouse", at := ago(minutes=30), "FAIL")
    load(shop, at, "counted", extractor="tap-api", verified=True, proof="source_count")
    load(shop, at, "one_page", extractor="tap-api")
    load(shop, at, "broken", extractor="tap-api", execution_status="Failed", error="404")
    run(shop, SHOP, ago(minutes=20), "FAIL", "wrapped", proof="exit_code")
    assert states(shop) == {"counted": "ok", "one_page": "ok", "broken": "failed", "wrapped": "ok"}
    assert shop.status()["broken"]["last_error"] == "404"


def test_a_run_that_meltano_left_running_has_failed_once_its_heartbeat_stops(shop):
    run(shop, SHOP, ago(minutes=50), "SUCCESS", "orders")
    record_run(shop, SHOP, ago(minutes=2), "RUNNING", seconds=120)
    assert states(shop) == {"orders": "ok"}
    record_run(shop, SHOP, ago(minutes=40), "RUNNING")
    assert states(shop) == {"orders": "failed"}
    # The next run of that state id marks it as failed, with its own time.
    record_run(shop, f"{SHOP}:other", ago(minutes=35), "FAIL", ended_at=ago(minutes=1))
    run(shop, "my-own", ago(minutes=30), "SUCCESS", "orders")
    assert states(shop) == {"orders": "ok"}


@pytest.mark.parametrize("is_open", [False, True])
def test_reading_changes_no_file_of_the_database_and_does_not_wait_for_a_writer(shop, is_open):
    path = shop.folder / "other place/50% #1.db"
    path.parent.mkdir()
    with closing(sqlite3.connect(path, isolation_level=None)) as writer:
        writer.execute("PRAGMA journal_mode=WAL")
        writer.execute("BEGIN").execute("CREATE TABLE other (a)").execute("COMMIT")
        record_run(shop, SHOP, at := ago(minutes=5), "FAIL", uri=sa.URL.create("sqlite", database=str(path)))
        load(shop, at, "orders")
        writer.execute("BEGIN IMMEDIATE") if is_open else writer.close()

        def files():
            return {one.name: one.name.endswith("-shm") or one.stat().st_mtime_ns for one in path.parent.iterdir()}

        before = files()
        (shop.folder / ".env").write_text("MELTANO_DATABASE_URI='sqlite:///other place/50% #1.db'\n")
        assert states(shop) == {"orders": "failed"} and files() == before
    assert not (shop.folder / ".meltano/meltano.db").exists()


def test_a_postgres_system_database_is_read_and_one_that_is_down_is_never_all_well(shop, database):
    server = database.server
    uri = f"postgresql+psycopg2://{server.user}:{server.password}@{server.host}:{server.port}/{database.name}"
    record_run(shop, SHOP, at := ago(minutes=5), "FAIL", uri=uri)
    load(shop, at, "orders")
    load(shop, ago(minutes=1), "proven", extractor="tap-other", verified=True)
    shop.more = {"database_uri": uri}
    shop.save()
    assert states(shop) == {"orders": "failed", "proven": "ok"}

    killed = uuid.uuid4()
    for run_id, seconds in ((killed, 90), (uuid.uuid4(), 80), (killed, 20)):  # the last is an orchestrator's retry
        record_run(shop, "my-own", ago(seconds=seconds), "RUNNING", uri=uri, run_id=run_id)
    fail_killed_run(uri, shop.folder, str(killed), ago(seconds=60))
    records = sorted(read_runs(uri, shop.folder), key=lambda record: record.started_at)
    assert [record.result for record in records] == ["failed", "killed", "running", "running"]

    shop.more = {"database_uri": uri.replace(f":{server.port}/", f":{closed_port()}/")}
    shop.save()
    down = shop.call("status", "--json", "--max-age", "1h")
    assert (down.code, down.json["ok"]) == (1, False) and "database_uri" in down.json["warning"]
    assert "Warning: Meltano's system database" in down.log and PASSWORD not in down.log
    assert shop.call("status", "proven", "--max-age", "1h").code == 0
    assert "All is well" not in board(shop)


def test_outside_a_project_the_audit_log_stands_alone(shop):
    run(shop, SHOP, ago(minutes=5), "FAIL", "orders")
    (shop.folder / "meltano.yml").unlink()
    report = shop.call("status", "--json", "--uri", "lakehouse").ok().json
    assert (report["ok"], report["warning"]) == (True, None)


SPANS = st.tuples(st.integers(0, 200), st.integers(0, 5), st.integers(1, 60), st.integers(0, 5))
RUNS = st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from(["succeeded", "failed"]), SPANS), max_size=7)


@given(RUNS, st.booleans())
def test_every_load_of_a_failed_run_fails_and_no_other_unless_the_runs_overlap(plans, shares_ids):
    zero, runs, entries, periods = ago(days=1), [], [], []
    for number, (extractor, result, (start, starting, loading, ending)) in enumerate(plans):
        began = start + starting
        times = [zero + second * SECOND for second in (start, began, began + loading, began + loading + ending)]
        record = RunRecord(uuid.UUID(int=number), f"{extractor}{number}", result, times[0], times[3])
        runs.append((Pipeline(record.state_id, extractor, "target"), record))
        run_id = record.run_id if shares_ids else f"own-{number}"
        row = AuditRow(pipeline_run_id=run_id, run_timestamp=times[1], finished_at=times[2], extractor=extractor)
        entries.append(asdict(row) | {"stream": "s", "target_table": "s", "execution_status": "Succeeded"})
        periods.append((extractor, result, times[0], times[3]))
    found = apply_failures(entries, MeltanoRuns(relevant_runs(runs)), ago(hours=1))
    for entry, (extractor, result, start, end) in zip(found, periods, strict=True):
        rivals = [one for one in periods if one[:2] == (extractor, "failed") and one[2] <= end and start <= one[3]]
        if result == "failed":
            assert entry["execution_status"] == "Failed"
        elif shares_ids or not rivals:
            assert entry["execution_status"] == "Succeeded"


def test_a_plain_meltano_runs_time_is_the_whole_runs(shop):
    run(shop, SHOP, ago(minutes=5), "SUCCESS", "orders")
    load(shop, ago(minutes=2), "orders")
    assert [entry["duration_seconds"] for entry in shop.call("runs", "--json").json] == [3, 10]


def test_a_failure_that_was_mended_does_not_come_back_when_the_lakehouse_is_emptied(shop):
    run(shop, SHOP, ago(minutes=9), "FAIL")
    run(shop, SHOP, ago(minutes=5), "SUCCESS")
    shop.lakehouse.path.mkdir()
    assert states(shop) == {}


def test_the_page_shows_a_plain_meltano_run_as_running_and_offers_no_button(shop):
    shop.jobs.append({"name": "shop", "tasks": ["tap-shop target-lakehouse"]})
    shop.save()
    record_run(shop, SHOP, ago(minutes=2), "RUNNING", seconds=600)
    markup = board(shop)
    assert "started elsewhere" in markup and "data-job" not in markup
