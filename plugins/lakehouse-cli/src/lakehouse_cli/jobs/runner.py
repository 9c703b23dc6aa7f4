"""One `meltano run`, from its start to the audit rows that it owes."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import psutil
from filelock import Timeout

from lakehouse_cli.jobs.run_log import Log
from lakehouse_cli.jobs.run_store import JobRun, RunStore
from lakehouse_cli.project.context import CliContext
from lakehouse_cli.project.meltano_project import Job
from lakehouse_cli.tables.history import FAILED, RUNNING, SUCCEEDED, AuditEntry, History
from lakehouse_kit.errors import describe
from target_lakehouse_delta.public import Lakehouse

_STOPS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_ORPHAN_SECONDS = 30

#: Is told of each change, with the line of the log that a person would want, if there is one.
Watcher = Callable[[JobRun, str | None], None]


class Runner:
    def __init__(self, context: CliContext, job: Job, run_id: str) -> None:
        self._context, self._project, self._job = context, context.project, job
        self._records = RunStore(context.project, job.name)
        self._log = Log()
        self._stopped_by: str | None = None
        self._run = self._records.new(run_id, os.getpid())

    def run(self, options: list[str], watcher: Watcher) -> JobRun:
        run, lock = self._run, self._records.lock("run")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            run.state, run.error = "busy", f"Job {run.job!r} is already running. Wait until it has finished."
            self._records.save(run, is_latest=False)
            return run
        try:
            for load in self._job.loads:  # so that their secrets are masked in what is kept of the log
                self._project.config(load.extractor)
                self._project.config(load.loader)
            self._records.save(run)
            self._conclude(self._follow(options, watcher))
            run.finished_at, run.fraction, run.message = datetime.now(UTC), None, "Finished"
            self._records.save(run)
        finally:
            lock.release()
        return run

    def _follow(self, options: list[str], watcher: Watcher) -> int:
        run, project = self._run, self._project
        command = [sys.executable, "-P", "-c", "from meltano.cli import main; main()"]
        command += ["--log-config", str(Path(__file__).with_name("logging.yaml"))]
        command += ["--environment", project.environment] if project.environment else []
        command += ["run", "--run-id", run.run_id, *options, "--", run.job]
        # Meltano tells a loader the run's id only if it is in the environment.
        env = os.environ | {"MELTANO_RUN_ID": run.run_id, "MELTANO_PROJECT_ROOT": str(project.root)}
        for signum in _STOPS:
            if signal.getsignal(signum) is not signal.SIG_IGN:  # as under nohup
                signal.signal(signum, self._stop)
        # A file, not a pipe: the load must not depend on this process to take its output.
        with Path(run.log).open("wb") as out, Path(run.log).open("rb") as written:
            meltano = subprocess.Popen(
                command,
                cwd=project.root,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=out,
                start_new_session=True,
            )
            rest, is_told = b"", False
            while True:
                code = meltano.poll()
                *lines, rest = (rest + written.read() + (b"" if code is None else b"\n")).split(b"\n")
                for line in lines:
                    shown = self._log.take(line)
                    run.message, run.fraction = self._log.message, self._log.fraction
                    watcher(run, shown)
                if code is not None:
                    if code < 0:
                        _stop_group(meltano.pid)
                    return code
                if lines:
                    self._records.save(run)
                if self._stopped_by and not is_told:
                    is_told = True
                    meltano.terminate()
                time.sleep(0.1)

    def _stop(self, signum: int, _: object) -> None:
        self._stopped_by = signal.Signals(signum).name

    @property
    def _was_cut(self) -> bool:
        return self._stopped_by is not None or self._log.timed_out

    def _conclude(self, code: int) -> None:
        run = self._run
        if code:
            run.state = "stopped" if self._stopped_by else "busy" if self._log.is_busy else "failed"
            stopped = f"The run was stopped by {self._stopped_by}. Run it again."
            run.error = stopped if self._stopped_by else self._log.error(code)
        else:
            run.state = "succeeded"
        try:
            self._audit(code)
        except Exception as error:
            problem = f"The audit log cannot be reached: {describe(error)}"
            run.error = f"{run.error} {problem}" if run.error else problem
            return
        failures = [entry["error"] for entry in run.streams if entry["execution_status"] == FAILED]
        if failures and not self._was_cut and code >= 0:  # the target would blame the tap for Meltano's death
            run.state, run.error = "failed", failures[0]
        audited = {entry["extractor"] for entry in run.streams if entry["execution_status"] == SUCCEEDED}
        is_whole = self._job.only_loads and all(load.extractor in audited for load in self._job.loads)
        if self._was_cut and is_whole and not failures:  # a signal is how a follower ends
            run.state, run.error = "succeeded", None

    def _audit(self, code: int) -> None:
        """Give each load that Meltano did not finish a Failed row, unless its target has written one."""
        run, seen = self._run, list[AuditEntry]()
        never_began = run.state == "busy" and not self._log.loads_done
        for number, load in enumerate(self._job.loads):
            if load.loader not in self._project.loaders or never_began:
                continue
            lakehouse = Lakehouse(self._context.target_settings(load.loader))
            if code:
                lakehouse.recover_dead_runs()
            entries = self._entries(lakehouse, load.extractor)
            statuses = {entry["execution_status"] for entry in entries}
            ended_well = self._was_cut and statuses == {SUCCEEDED}
            # A target that has outlived Meltano and is at work still will write its own rows.
            if code and number >= self._log.loads_done and not statuses & {FAILED, RUNNING} and not ended_well:
                reason = f"Not started, because an earlier step failed: {run.error}"
                reason = reason if number > self._log.loads_done else str(run.error)
                lakehouse.audit_failure(run.run_id, run.started_at, load.extractor, reason)
                entries = self._entries(lakehouse, load.extractor)
            seen += [entry for entry in reversed(entries) if entry not in seen]
            run.streams = seen

    def _entries(self, lakehouse: Lakehouse, extractor: str) -> list[AuditEntry]:
        entries = History(lakehouse).entries(pipeline_run_id=self._run.run_id, extractor=extractor)
        # An orchestrator's retry may come with the same id.
        return [entry for entry in entries if entry["run_timestamp"] >= self._run.started_at]


def _stop_group(group: int) -> None:
    """Stop the plugins of a killed Meltano. A tap that waits for its source would hold on to it for ever."""

    def is_at_work(pid: int) -> bool:
        with suppress(OSError, psutil.Error):
            return os.getpgid(pid) == group and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        return False

    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGTERM)
    deadline = time.monotonic() + _ORPHAN_SECONDS
    while any(map(is_at_work, psutil.pids())) and time.monotonic() < deadline:
        time.sleep(0.1)
