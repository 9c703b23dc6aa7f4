"""Keeps a job's runs in files under `.meltano/lakehouse/`, so that any process can follow them."""

import hashlib
import os
import socket
import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from subprocess import DEVNULL, Popen
from typing import Literal

import msgspec
from filelock import BaseFileLock, FileLock
from msgspec.structs import replace

from lakehouse_cli.project.log_parsing import ErrorFields
from lakehouse_cli.project.meltano_project import Project
from lakehouse_cli.tables.audit_entries import AuditEntry
from lakehouse_kit.config.private_files import Owner
from target_lakehouse_delta.public import table_name

#: `busy`: it never began, because another run of the job was under way.
State = Literal["running", "succeeded", "failed", "stopped", "busy"]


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
    #: A signal asked it to stop. A follower that then ends cleanly has still succeeded.
    was_stopped: bool = False
    #: Why Fabric's SQL endpoint or a semantic model was not refreshed after the load.
    refresh_errors: list[str] = []
    streams: list[AuditEntry] = []
    log: str
    pid: int
    process_started: float

    @property
    def was_killed(self) -> bool:
        """Whether its process has ended without saving an outcome."""
        owner = Owner(host=socket.gethostname(), pid=self.pid, process_started=self.process_started)
        return self.state == "running" and owner.has_ended


class RunStore:
    """The runs of one job in one environment."""

    def __init__(self, project: Project, job: str) -> None:
        self._project = project
        self.job = job
        digest = hashlib.sha256(repr((project.environment, job)).encode()).hexdigest()[:8]
        self._folder = project.folder / "jobs" / f"{table_name(job[:50])}-{digest}"
        self._folder.mkdir(parents=True, exist_ok=True)

    def lock(self, purpose: str) -> BaseFileLock:
        """Return a lock that the system frees when its holder dies."""
        return FileLock(self._folder / f"{purpose}.lock")

    def save(self, run: JobRun, *, is_latest: bool = True) -> None:
        for name in (run.run_id, "latest") if is_latest else (run.run_id,):
            draft = self._folder / f"{run.run_id}.{os.getpid()}.draft"
            draft.write_bytes(msgspec.json.encode(run))
            draft.replace(self._folder / f"{name}.json")

    def new(self, run_id: str, pid: int) -> JobRun:
        return JobRun(
            job=self.job,
            run_id=run_id,
            started_at=datetime.now(UTC),
            log=str(self._folder / f"{run_id}.log"),
            pid=pid,
            process_started=Owner.of(pid).process_started,
        )

    def read(self, run_id: str = "latest") -> JobRun | None:
        run = self._read(run_id)
        if run and run.was_killed:
            run = self._read(run_id)  # it may have ended in good order just now
            if run and run.was_killed:
                return replace(run, state="stopped", error=self._exit_error(run.run_id))
        return run

    @property
    def is_running(self) -> bool:
        latest = self.read()
        return latest is not None and latest.state == "running"

    def start(self, run_id: str, *, env: Mapping[str, str] | None = None) -> Popen[bytes]:
        """Start `lakehouse run` in a process that outlives this one, with `env` added to its environment."""
        options = [f"--project={self._project.root}"]
        options += [f"--environment={self._project.environment}"] if self._project.environment else []
        # -P keeps the modules of the current folder out of it.
        command = [sys.executable, "-P", "-m", "lakehouse_cli", *options, "run", "--json", "--run-id", run_id, "--"]
        with (self._folder / f"{run_id}.err").open("wb") as err:
            process = Popen(
                [*command, self.job],
                stdin=DEVNULL,
                stdout=DEVNULL,
                stderr=err,
                env={**os.environ, **(env or {})},
                start_new_session=True,
            )
        self.save(self.new(run_id, process.pid))  # it takes a second to write its own
        return process

    def _exit_error(self, run_id: str) -> str:
        """Return the error with which the process exited before it could save one."""
        path = self._folder / f"{run_id}.err"
        _, found, error = (path.read_text(errors="replace") if path.exists() else "").rpartition("Error: ")
        return error.strip() if found else "The run was killed. Run it again."

    def _read(self, name: str) -> JobRun | None:
        try:
            return msgspec.json.decode((self._folder / f"{name}.json").read_bytes(), type=JobRun)
        except (FileNotFoundError, msgspec.DecodeError):  # a power cut can leave it empty
            return None
