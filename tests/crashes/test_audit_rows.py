"""Runs that end early are on record too."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from target_lakehouse_delta.settings import TargetSettings
from target_lakehouse_delta.sink.context import RunContext
from tests.support.programs import Lakehouse, finish, missing, wait_for
from tests.support.singer import records, schema, snapshot


def test_mistyped_setting(lakehouse):
    lakehouse.load(snapshot([1]), load_metod="upsert").failed("load_metod", "load_method")
    assert (lakehouse.last_audit("execution_status"), "load_metod" in lakehouse.last_audit("error")) == ("Failed", True)


def test_signal_during_the_imports(lakehouse):
    if not Path("/proc/self/status").exists():
        missing("Linux's /proc")
    target = lakehouse.start()

    def handles_sigterm():
        caught = Path(f"/proc/{target.pid}/status").read_text().partition("SigCgt:")[2].split()[0]
        return int(caught, 16) >> (signal.SIGTERM - 1) & 1

    wait_for(handles_sigterm, "the target's first lines")
    target.terminate()
    finish(target).failed("SIGTERM")
    assert "SIGTERM" in lakehouse.last_audit("error")


@pytest.fixture
def small_disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", folder], capture_output=True).returncode:
        missing("The right to mount a small disk")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_audit_row_is_written_though_a_failed_load_takes_the_freed_space(small_disk, tmp_path, monkeypatch):
    lakehouse = Lakehouse(tmp_path, str(small_disk))
    context = RunContext(TargetSettings(uri=lakehouse.uri))

    def fill_the_disk_once(_):
        monkeypatch.undo()
        with pytest.raises(OSError, match="No space left"):
            (small_disk / "late").write_bytes(bytes(2 << 20))

    monkeypatch.setattr(context.auditor, "save_progress", fill_the_disk_once)
    context.auditor.finalize([context.blank_row.ended("The disk is full.")])
    assert (small_disk / "late").stat().st_size
    assert [row["error"] for row in lakehouse.audit()] == ["The disk is full."]


def test_load_that_fills_the_disk(small_disk, tmp_path):
    lakehouse = Lakehouse(tmp_path, str(small_disk))
    settings = {"streams": {"items": {"partition_by": ["id"]}}}
    lakehouse.load(schema(), records([0], noise=""), **settings).ok()
    rows = [records([number], noise=os.urandom(2000).hex()) for number in range(1, 400)]
    lakehouse.load(schema(), rows, **settings).failed("No space left", "Free some space")
    assert (lakehouse.ids(), [row["execution_status"] for row in lakehouse.audit()]) == ([0], ["Succeeded", "Failed"])
