"""Makes one `meltano run`, and writes the audit rows that its target could not."""

import math
import os
import shutil
import signal
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path
from subprocess import TimeoutExpired
from typing import BinaryIO

from filelock import Timeout
from msgspec.structs import replace

from lakehouse_cli.jobs import process_group
from lakehouse_cli.jobs.meltano_process import Process, give_command
from lakehouse_cli.jobs.process_group import stop_group
from lakehouse_cli.jobs.recovery import entries_of, recover_killed_runs, release_state_ids
from lakehouse_cli.jobs.run_log import RunLog
from lakehouse_cli.jobs.run_store import JobRun, RunStore
from lakehouse_cli.project.context import CliContext
from lakehouse_cli.project.job_runs import STOPPED, ProcessId
from lakehouse_cli.project.log_parsing import ErrorFields, LogLine
from lakehouse_cli.project.meltano_project import Job
from lakehouse_cli.project.system_database import read_runs
from lakehouse_cli.tables.audit_entries import FAILED, RUNNING, SUCCEEDED, AuditEntry
from lakehouse_cli.tables.failed_runs import failed_unless_proven
from lakehouse_kit import ConnectorError, ErrorKind, describe
from target_lakehouse_delta.public import Lakehouse

_STOPS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_MAX_LOG_BYTES = 10 << 20
_REFUSED = (
    "Meltano is already running that extractor and loader, or their last run was killed less than five minutes ago. "
    "Try again later."
)


class Runner:
    """Runs a job in a Meltano process. `job_run` is its current state, which other processes read from the store."""

    def __init__(self, context: CliContext, job: Job, run_id: str, meltano: Process) -> None:
        self._context, self._project, self._job, self._meltano = context, context.project, job, meltano
        self._store, self._log = RunStore(context.project, job.name), RunLog()
        self._stop_error: str | None = None
        self.job_run = self._store.new(run_id, os.getpid())

    def run(self, options: list[str]) -> Iterator[LogLine | None]:
        """Run the job. For each line of Meltano's log, yield what to show, or None if there is nothing."""
        with ExitStack() as held:
            for signum in _STOPS:
                if signal.getsignal(signum) is not signal.SIG_IGN:  # as under nohup
                    held.callback(signal.signal, signum, signal.signal(signum, self._stop))
            if not self._claim(held):
                with self._meltano:
                    self._meltano.kill()  # it is still waiting for its command
                return
            code = yield from self._follow(options)
            run = self._outcome(code)
            self.job_run = replace(run, finished_at=datetime.now(UTC), fraction=None, message="Finished")
            self._store.save(self.job_run, is_latest=False)

    def _claim(self, held: ExitStack) -> bool:
        """Become the job's one run, or else end as `busy`."""
        store, run = self._store, self.job_run
        with store.lock("start"):
            if (saved := store.read(run.run_id)) and saved.process == run.process and saved.state == "running":
                run = replace(run, started_at=saved.started_at)  # `RunStore.start` made this process
            try:
                held.enter_context(store.lock("run").acquire(timeout=0))
                is_busy = any(other.meltano for other in store.running())  # it has outlived its `lakehouse run`
            except Timeout:
                is_busy = True
            if is_busy:
                error = f"Job {self._job.name!r} is already running. Wait until it has finished."
                self.job_run = replace(run, state="busy", error=error)
                if not saved or saved.process == run.process:  # the winner may have the same id
                    store.save(self.job_run, is_latest=False)
                return False
        recover_killed_runs(self._context, self._job.name)
        self.job_run = replace(run, meltano=ProcessId.of(self._meltano.pid))
        with store.lock("start"):
            store.save(self.job_run)
        return True

    def _follow(self, options: list[str]) -> Generator[LogLine | None, None, int]:
        """Have Meltano run the job, read its log as it grows, and return its exit code."""
        run, project, meltano = self.job_run, self._project, self._meltano
        command = ["--log-config", str(Path(__file__).with_name("logging.yaml"))]
        command += ["--environment", project.environment] if project.environment else []
        command += ["run", "--run-id", run.run_id, *options, "--", run.job]
        # Meltano tells a loader the run's id only if it is in the environment.
        env = os.environ | {"MELTANO_RUN_ID": run.run_id, "MELTANO_PROJECT_ROOT": str(project.root)}
        with Path(run.log).open("w+b") as written:
            give_command(meltano, command, project.root, env, run.log)
            if not self._learn_secrets():
                return 1
            self._store.prune()
            rest, kill_at = b"", math.inf
            while True:
                code = meltano.poll()
                *lines, rest = (rest + _read_on(written) + (b"" if code is None else b"\n")).split(b"\n")
                saved = self.job_run
                for shown in map(self._log.add, lines):
                    self.job_run = replace(self.job_run, message=self._log.message, fraction=self._log.fraction)
                    yield shown
                if not self._stop_error and self._store.is_stopping(run.run_id):
                    self._stop_error = STOPPED
                if code is not None:
                    if code:  # a tap that waits for its source would hold on to it for ever
                        stop_group(run, min(process_group.STOP_SECONDS, kill_at - time.monotonic()))
                    return code
                if self._stop_error and not self.job_run.was_stopped:
                    self.job_run = replace(self.job_run, was_stopped=True)
                    kill_at = time.monotonic() + process_group.STOP_SECONDS
                    meltano.terminate()
                if time.monotonic() > kill_at:
                    stop_group(run, 0)
                if self.job_run != saved:
                    self._store.save(self.job_run, is_latest=False)
                self._store.heartbeat(run.run_id)
                with suppress(TimeoutExpired):
                    meltano.wait(0.03)

    def _learn_secrets(self) -> bool:
        """Read the plugins' settings, so that the log can be redacted. That is slow, so Meltano starts meanwhile."""
        try:
            for load in self._job.loads:
                self._project.redact_secrets(load.extractor)
                self._project.redact_secrets(load.loader)
        except ConnectorError as error:
            stop_group(self.job_run, process_group.STOP_SECONDS)  # it would fail on the same settings
            self._meltano.wait()
            self._log.errors[describe(error)] = ErrorFields(cause=describe(error), kind=error.kind)
            return False
        return True

    def _stop(self, signum: int, _: object) -> None:
        self._stop_error = f"The run was stopped by {signal.Signals(signum).name}. Run it again."

    @property
    def _was_interrupted(self) -> bool:
        return self._stop_error is not None or self._log.timed_out

    def _was_refused(self) -> bool:
        """Whether Meltano refused a load because another run has its state id. It records all that it accepts."""
        if not (self._log.failed_to_start and self._project.environment):  # without an environment it records none
            return False
        with suppress(Exception):  # if the records cannot be read, the run fails with Meltano's own message
            run, records = self.job_run, read_runs(self._project.database_uri, self._project.root)
            accepted = [one for one in records if one.started_at >= run.started_at and one.run_id == run.run_id]
            return bool(records) and len(accepted) == self._log.loads_done
        return False

    def _outcome(self, code: int) -> JobRun:
        """Decide from Meltano's exit code and the audit log how the run ended."""
        run = replace(self.job_run, state="succeeded", was_stopped=self._stop_error is not None)
        if code and self._stop_error:
            run = replace(run, state="stopped", error=self._stop_error, error_kind=ErrorKind.INTERRUPTED)
        elif code and self._was_refused():
            run = replace(run, state="busy", error=_REFUSED)
        elif code:
            run = replace(run, state="failed", error=self._log.failure(code), error_kind=self._log.failure_kind(code))
            run = replace(run, errors=list(self._log.errors.values()))
        if code < 0:
            with suppress(Exception):  # Meltano then refuses the job until it has missed the heartbeat
                release_state_ids(self._project, replace(run, finished_at=datetime.now(UTC)))
        written: list[AuditEntry] = []
        try:
            for entries, has_failed in self._audit(run, has_failed=bool(code)):
                new = [entry for entry in entries if entry not in written]
                written += new
                shown = self._after_failure(new, str(run.error)) if has_failed else new
                run = replace(run, streams=run.streams + shown)
        except Exception as error:
            return replace(run, error=f"{run.error or ''} The audit log cannot be reached: {describe(error)}".strip())
        failures = [entry for entry in written if entry["execution_status"] == FAILED]
        if failures and not self._was_interrupted and code >= 0:  # the target would blame the tap for Meltano's death
            kind = failures[0]["error_kind"] or run.error_kind
            return replace(run, state="failed", error=failures[0]["error"], error_kind=kind)
        audited = {entry["extractor"] for entry in run.streams if entry["execution_status"] == SUCCEEDED}
        is_whole = self._job.only_loads and all(load.extractor in audited for load in self._job.loads)
        if self._was_interrupted and is_whole and not failures:  # only a signal ends a tap that follows its source
            return replace(run, state="succeeded", error=None, error_kind=None, errors=[])
        return run

    def _after_failure(self, entries: list[AuditEntry], error: str) -> list[AuditEntry]:
        """Return the entries of a load that Meltano did not finish, as `status` will show them."""
        return [
            entry if self._project.is_kit_tap(entry["extractor"]) else failed_unless_proven(entry, error)
            for entry in entries
        ]

    def _audit(self, run: JobRun, *, has_failed: bool) -> Iterator[tuple[list[AuditEntry], bool]]:
        """Give each unfinished load a Failed row, unless its target wrote one.

        Yield each load's rows, and whether it is unfinished.
        """
        loads_done = self._log.loads_done
        for number, load in enumerate(self._job.loads):
            if load.loader not in self._project.loaders or (run.state == "busy" and not loads_done):
                continue
            lakehouse = Lakehouse(self._context.target_settings(load.loader))
            if has_failed:
                lakehouse.recover_dead_runs()
            entries = entries_of(lakehouse, run, load.extractor)
            is_unfinished = has_failed and number >= loads_done
            statuses = {entry["execution_status"] for entry in entries}
            is_proven = self._after_failure(entries, "") == entries
            ended_well = self._was_interrupted and statuses == {SUCCEEDED} and is_proven
            # A target that has outlived Meltano and is still working will write its own rows.
            if is_unfinished and not statuses & {FAILED, RUNNING} and not ended_well:
                prefix = "Not started, because an earlier step failed: " if number > loads_done else ""
                lakehouse.audit_failure(
                    run.run_id, run.started_at, load.extractor, f"{prefix}{run.error}", run.error_kind
                )
                entries = entries_of(lakehouse, run, load.extractor)
            yield entries[::-1], is_unfinished


def _read_on(log: BinaryIO) -> bytes:
    """Return what is new in the log. A follower's log never ends, so one that is full moves to `<id>.log.1`."""
    if log.tell() < _MAX_LOG_BYTES:
        return log.read()
    shutil.copyfile(log.name, f"{log.name}.1")
    new = log.read()
    log.truncate(0)  # Meltano appends, so it goes on at the start
    log.seek(0)
    return new
