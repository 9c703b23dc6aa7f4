"""The records of runs: what is kept, and which process they belong to."""

import os
import subprocess
import uuid
from pathlib import Path

import pytest
from msgspec.structs import replace

from lakehouse_cli.jobs import run_store, runner
from lakehouse_cli.jobs.process_group import stop_group
from lakehouse_cli.project.job_runs import ProcessId
from lakehouse_cli.project.meltano_project import Project


@pytest.fixture
def store(project):
    project.add_api("items", "http://127.0.0.1:1")
    return run_store.RunStore(Project(project.folder, None), "items")


def test_old_runs_are_deleted_and_failures_are_kept_longer(store, monkeypatch):
    monkeypatch.setattr(run_store, "KEPT_RUNS", 3)
    monkeypatch.setattr(run_store, "KEPT_FAILURES", 1)
    states = ["running", "failed", "failed", "succeeded", "busy", "succeeded", "succeeded", "succeeded"]
    for number, state in enumerate(states):
        run = store.new(str(number), os.getpid())
        store.save(replace(run, state=state, meltano=run.process))
        Path(run.log).touch()
        for path in Path(run.log).parent.glob(f"{number}.*"):
            os.utime(path, (number, number))
    store.prune()
    assert {path.stem for path in Path(run.log).parent.iterdir()} == {"0", "2", "5", "6", "7", "latest"}


def test_a_followers_log_is_rotated_and_no_line_is_missed(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "_MAX_LOG_BYTES", 20)
    path, lines, read = tmp_path / "run.log", [b"line %d\n" % number for number in range(30)], b""
    with path.open("w+b") as reader, path.open("ab", buffering=0) as writer:
        for line in lines:
            writer.write(line)
            read += runner._read_on(reader)
    assert read == b"".join(lines) and sum(one.stat().st_size for one in tmp_path.iterdir()) < 80


def test_after_a_reboot_another_program_with_the_runs_process_id_is_neither_the_run_nor_stopped(project, store):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as other:
        now = ProcessId.of(other.pid)
        before = ProcessId(other.pid, now.started - 5, now.since_boot - 5)
        store.save(replace(store.new(str(uuid.uuid4()), other.pid), process=before, meltano=before))
        assert not store.is_running and not store.stop()
        stop_group(store.read(), 0)
        assert other.poll() is None
        assert replace(now, started=now.started - 3600).is_alive  # the clock was set
    project.lakehouse.path.mkdir()
    assert project.status()["(tap-items)"]["last_error_kind"] == "interrupted"
