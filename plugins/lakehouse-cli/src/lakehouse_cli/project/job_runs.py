"""Reads the records that `lakehouse run` keeps of its runs, under `.meltano/lakehouse/jobs/`.

A job's folder has these files for each run. `latest.json` has the id of the run that started last.

    <id>.json   the `JobRun`
    <id>.log    Meltano's log
    <id>.err    what `lakehouse run` printed, if another program started it
    <id>.open   exists until the run's outcome is saved, and is touched while the run lasts
    <id>.stop   asks the run to stop
"""

import hashlib
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, Self

import msgspec
import psutil
from msgspec.structs import replace

from lakehouse_cli.project.log_parsing import ErrorFields
from lakehouse_cli.project.meltano_project import Project
from lakehouse_kit import ErrorKind, excerpt
from target_lakehouse_delta.public import table_name

#: `stopped`: it was asked to stop, or was killed. `busy`: it never began, because another run was under way.
State = Literal["running", "succeeded", "failed", "stopped", "busy"]

KILLED = "The run was killed, or its machine went down. Run it again."
STOPPED = "The run was stopped. Run it again."
_CLOCK_TICK = 0.01


class ProcessId(msgspec.Struct, frozen=True):
    """A process. A container that restarts uses the same ids again within seconds, so its start must match exactly."""

    pid: int
    started: float
    #: The same time, in a form that stays true when the system's clock is set.
    since_boot: float

    @classmethod
    def of(cls, pid: int) -> Self:
        started = psutil.Process(pid).create_time()
        return cls(pid, started, started - psutil.boot_time())

    @property
    def is_alive(self) -> bool:
        with suppress(psutil.Error):
            now = self.of(self.pid)
            is_same = min(abs(now.started - self.started), abs(now.since_boot - self.since_boot)) < _CLOCK_TICK / 2
            return is_same and psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE
        return False


class JobRun(msgspec.Struct, frozen=True, kw_only=True):
    job: str
    run_id: str
    state: State = "running"
    started_at: datetime
    finished_at: datetime | None = None
    message: str = "Starting"
    fraction: float | None = None
    error: str | None = None
    error_kind: str | None = None
    errors: list[ErrorFields] = []
    #: A signal or `RunStore.stop` asked it to stop. A follower that then ends cleanly has still succeeded.
    was_stopped: bool = False
    #: Why Fabric's SQL endpoint or a semantic model was not refreshed after the load.
    refresh_errors: list[str] = []
    #: Its audit rows.
    streams: list[dict[str, Any]] = []
    log: str
    process: ProcessId
    meltano: ProcessId | None = None

    @property
    def pid(self) -> int:
        return self.process.pid

    @property
    def was_killed(self) -> bool:
        """Whether `lakehouse run` and its Meltano have both ended without a saved outcome."""
        return self.state == "running" and not (self.process.is_alive or (self.meltano and self.meltano.is_alive))


class _Latest(msgspec.Struct):
    run_id: str


class RunRecords:
    """The records of one job in one environment. It writes nothing."""

    def __init__(self, project: Project, job: str) -> None:
        self.job = job
        digest = hashlib.sha256(repr((project.environment, job)).encode()).hexdigest()[:8]
        self._folder = project.folder / "jobs" / f"{table_name(job[:50])}-{digest}"

    def read(self, run_id: str = "latest") -> JobRun | None:
        """Return a run. One that was killed is `stopped`, with `was_stopped` false."""
        try:
            if run_id == "latest":
                run_id = msgspec.json.decode(self._path("latest", "json").read_bytes(), type=_Latest).run_id
            if (run := self._read(run_id)).was_killed:
                run = self._read(run_id)  # it may have ended in good order just now
        except (FileNotFoundError, msgspec.DecodeError):  # a power cut can leave a file empty
            return None
        return self._as_killed(run) if run.was_killed else run

    @property
    def is_running(self) -> bool:
        latest = self.read()
        return latest is not None and latest.state == "running"

    def is_stopping(self, run_id: str) -> bool:
        return self._path(run_id, "stop").exists()

    def running(self) -> list[JobRun]:
        """Return the runs that are under way or starting. Of several, all but one will end as `busy`."""
        runs = (self.read(path.stem) for path in self._folder.glob("*.open"))
        return [run for run in runs if run and run.state == "running"]

    def killed_runs(self) -> list[JobRun]:
        """Return the killed runs that no later run has recovered yet."""
        killed = []
        for path in self._folder.glob("*.open"):
            with suppress(FileNotFoundError, msgspec.DecodeError):
                if self._read(path.stem).was_killed and (run := self._read(path.stem)).was_killed:
                    killed.append(self._as_killed(run))
        return killed

    def _as_killed(self, run: JobRun) -> JobRun:
        last_seen = run.started_at
        for suffix in ("open", "log"):
            with suppress(FileNotFoundError):
                last_seen = max(last_seen, datetime.fromtimestamp(self._path(run.run_id, suffix).stat().st_mtime, UTC))
        run = replace(run, state="stopped", finished_at=last_seen, fraction=None)
        with suppress(FileNotFoundError):  # it may have exited with an error before it could save one
            _, found, error = self._path(run.run_id, "err").read_text(errors="replace").rpartition("Error: ")
            if found:
                return replace(run, error=excerpt(error, 1000))
        was_stopped = run.was_stopped or self.is_stopping(run.run_id)
        error = STOPPED if was_stopped else KILLED
        return replace(run, error=error, error_kind=ErrorKind.INTERRUPTED, was_stopped=was_stopped)

    def _read(self, run_id: str) -> JobRun:
        return msgspec.json.decode(self._path(run_id, "json").read_bytes(), type=JobRun)

    def _path(self, run_id: str, suffix: str) -> Path:
        return self._folder / f"{run_id}.{suffix}"
