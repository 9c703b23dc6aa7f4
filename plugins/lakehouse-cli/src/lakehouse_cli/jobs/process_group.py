"""Ends the processes of a run. Meltano leads a process group, which its plugins stay in when it dies."""

import os
import signal
import time
from contextlib import suppress

import psutil

from lakehouse_cli.project.job_runs import JobRun

#: How long a run's programs have after SIGTERM, in which a follower's target makes its last commit.
STOP_SECONDS: float = 30
_KILL_SECONDS = 10


def stop_group(run: JobRun, seconds: float) -> None:
    """Send SIGTERM to what is left of the run, and SIGKILL after `seconds`. Return when it has ended."""
    if run.meltano is None or not hasattr(os, "killpg"):
        return
    group = run.meltano.pid
    # Once a group is empty, and after a reboot, its id may be that of other programs.
    if not (run.meltano.is_alive or any(_run_id_of(member) == run.run_id for member in _members(group))):
        return
    for signum, patience in ((signal.SIGTERM, seconds), (signal.SIGKILL, _KILL_SECONDS)):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signum)
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline:
            if not _members(group):
                return
            time.sleep(0.05)


def _members(group: int) -> list[psutil.Process]:
    found = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getpgid(pid) == group and (process := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def _run_id_of(process: psutil.Process) -> str | None:
    with suppress(psutil.Error):
        return process.environ().get("MELTANO_RUN_ID")
    return None
