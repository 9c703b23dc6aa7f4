"""Starts and stops a job's runs, and saves their records, so that any process can follow them."""

import os
import threading
import uuid
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from subprocess import DEVNULL, Popen

import msgspec
from filelock import BaseFileLock, FileLock

from lakehouse_cli.jobs.process_group import STOP_SECONDS, stop_group
from lakehouse_cli.project.job_runs import JobRun, ProcessId, RunRecords
from lakehouse_cli.project.meltano_project import Project

__all__ = ["JobRun", "RunStore"]

KEPT_RUNS = 200
#: Of the runs before those, so that a night's failure is still there in the morning.
KEPT_FAILURES = 50


class RunStore(RunRecords):
    """The runs of one job in one environment. Of those that start together, the one that gets the `run` lock runs."""

    def __init__(self, project: Project, job: str) -> None:
        super().__init__(project, job)
        self._project = project
        self._folder.mkdir(parents=True, exist_ok=True)

    def lock(self, purpose: str) -> BaseFileLock:
        """Return a lock that the system frees when its holder dies."""
        return FileLock(self._folder / f"{purpose}.lock")

    def new(self, run_id: str, pid: int) -> JobRun:
        log = str(self._path(run_id, "log"))
        return JobRun(job=self.job, run_id=run_id, started_at=datetime.now(UTC), log=log, process=ProcessId.of(pid))

    def save(self, run: JobRun, *, is_latest: bool = True) -> None:
        if run.state == "running":
            self.heartbeat(run.run_id)
        self._write(run.run_id, run)
        if is_latest:
            self._write("latest", {"run_id": run.run_id})
        if run.state != "running":
            for suffix in ("open", "stop"):
                self._path(run.run_id, suffix).unlink(missing_ok=True)

    def heartbeat(self, run_id: str) -> None:
        self._path(run_id, "open").touch()

    def start(self, run_id: str, *, env: Mapping[str, str] | None = None, full_refresh: bool = False) -> Popen[bytes]:
        """Start `lakehouse run` in a process that outlives this one, with `env` added to its environment.

        If the job is already running, the new run ends as `busy`.
        """
        command = [*self._project.command, "run", "--json", "--run-id", run_id]
        # The run waits for this lock before it saves a record of its own, which takes it a second.
        with self.lock("start"), self._path(run_id, "err").open("wb") as err:
            process = Popen(
                [*command, *["--full-refresh"] * full_refresh, "--", self.job],
                stdin=DEVNULL,
                stdout=DEVNULL,
                stderr=err,
                env={**os.environ, **(env or {})},
                start_new_session=True,
            )
            self.save(self.new(run_id, process.pid), is_latest=not self.is_running)
        self.prune()
        return process

    def stop(self, run_id: str | None = None) -> bool:
        """Ask the job's run to stop, or only the run with this id, and return at once whether there was one.

        Its programs get SIGTERM, and those that still run after `STOP_SECONDS` get SIGKILL.
        """
        runs = [run for run in self.running() if run_id in (None, run.run_id)]
        for run in runs:
            self._path(run.run_id, "stop").touch()
            if not run.process.is_alive:  # only its Meltano is left, which does not look for that file
                threading.Thread(target=stop_group, args=(run, STOP_SECONDS)).start()
        return bool(runs)

    def prune(self) -> None:
        """Delete the files of old runs. Those of a run that is open stay."""
        files: dict[str, list[Path]] = defaultdict(list)
        saved_at: dict[str, float] = {}
        for path in self._folder.iterdir():
            with suppress(FileNotFoundError):
                if path.suffix != ".lock" and (run_id := path.name.partition(".")[0]) != "latest":
                    saved_at[run_id] = max(saved_at.get(run_id, 0), path.stat().st_mtime)
                    files[run_id].append(path)
        failures = 0
        for run_id in sorted(saved_at, key=saved_at.__getitem__, reverse=True)[KEPT_RUNS:]:
            run = self.read(run_id)
            has_failed = run is not None and run.state in ("failed", "stopped")
            failures += has_failed
            is_open = run is not None and run.meltano is not None and self._path(run_id, "open").exists()
            if not is_open and not (has_failed and failures <= KEPT_FAILURES):
                for path in files[run_id]:
                    path.unlink(missing_ok=True)

    def _write(self, name: str, content: object) -> None:
        draft = self._folder / f"{uuid.uuid4().hex}.draft"
        with draft.open("wb") as file:
            file.write(msgspec.json.encode(content))
            file.flush()
            os.fsync(file.fileno())  # after a power cut, the record tells the next run what to recover
        draft.replace(self._path(name, "json"))
