"""Starts, follows and stops the runs of one job."""

import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from subprocess import Popen

import psutil
from msgspec.structs import replace

from lakehouse_cli.jobs.process_group import stop_group
from lakehouse_cli.jobs.run_store import JobRun, RunStore
from lakehouse_cli.jobs.service_state import JobPlan, NextRun
from lakehouse_cli.output import span
from lakehouse_cli.service import scheduling
from lakehouse_cli.service.log import ServiceLog
from lakehouse_cli.service.scheduling import JobRules, JobState, Result, Start
from lakehouse_cli.service.subcommands import end_process
from lakehouse_kit import ErrorKind

_PERMANENT = {kind.value for kind in ErrorKind if not kind.is_transient}
_REASONS = {"schedule": "on schedule", "trigger": "by a trigger", "retry": "again", "restart": "as a follower"}
_RESULTS: dict[Result, str] = {
    "succeeded": "succeeded",
    "failed": "failed",
    "failed_permanently": "failed with a permanent error",
    "interrupted": "was stopped by the service, which will repeat it,",
    "stopped": "was stopped by hand",
    "busy": "was refused, since the job was already running,",
}


class Supervisor:
    """Each run is a `lakehouse run` of its own, which outlives a killed service. The next service takes it over."""

    rules: JobRules

    def __init__(self, runs: RunStore, state: JobState, log: ServiceLog) -> None:
        self.runs, self._log = runs, log
        self.state = replace(state, is_paused=False)
        self._processes: list[Popen[bytes]] = []
        self._started_at = datetime.min.replace(tzinfo=UTC)

    def take_rules(self, rules: JobRules) -> None:
        """New settings may have mended a follower, so it does not wait out its backoff."""
        self.rules = rules
        if rules.is_follower:
            self.state = replace(self.state, retry_at=None)

    def follow(self, now: datetime) -> bool:
        """Take in how the job's runs have ended. Return whether that calls for an alert."""
        self.state = scheduling.with_schedules(self.state, self.rules, now)
        if self.state.run_id is None:
            self._follow_others(self.runs.read())
        return self.follow_own_run(now)

    def follow_own_run(self, now: datetime) -> bool:
        self._processes = [process for process in self._processes if process.poll() is None]
        state = self.state
        run = self.runs.read(state.run_id) if state.run_id else None
        if state.run_id is None:
            return False
        if run and run.state == "running":
            self.state = scheduling.running_for(state, self.rules, now - run.started_at)
            return False
        result = _result(run, is_stopping=state.is_stopping)
        took = (run.finished_at or now) - run.started_at if run else timedelta()
        self.state = scheduling.ended(state, self.rules, result, took, now)
        parts = [f"run {state.run_id} {_RESULTS[result]} after {span(took.total_seconds())}."]
        if result != "interrupted":
            parts += [run.error or "", *run.refresh_errors] if run else []
            parts += [f"It starts again at {self._log.time(self.state.retry_at)}."] if self.state.retry_at else []
        self._log.write(self.runs.job, " ".join(parts))
        return result != "succeeded" and not self.state.attempts

    def _follow_others(self, latest: JobRun | None) -> None:
        """Take in a run that the page or a person has started."""
        if latest and latest.state == "running" and self.rules.is_follower:
            self.state = replace(self.state, run_id=latest.run_id, is_paused=False, retry_at=None)
        elif latest and latest.state == "succeeded" and self.state.failures and not latest.was_stopped:
            is_newer = latest.started_at > self._started_at  # on a full disk, the failed run has left no record
            self.state = scheduling.recovered(self.state) if is_newer else self.state

    def start_if_due(self, now: datetime, save: Callable[[], None]) -> None:
        """`save` stores the state, so that a service which is killed now knows of the run."""
        start = self._next_start(now)
        if self.state.run_id or start is None or start.at > now or self.runs.is_running:
            return
        run_id, self._started_at = str(uuid.uuid4()), now
        self.state = scheduling.started(self.state, self.rules, start, run_id, now)
        save()
        self._log.write(self.runs.job, f"run {run_id} started {_REASONS[start.reason]}.")
        self._processes.append(self.runs.start(run_id, env=self.rules.env_of(start.schedule)))

    def trigger(self, now: datetime) -> None:
        self.state = replace(self.state, triggered_at=self.state.triggered_at or now)

    def interrupt(self, save: Callable[[], None]) -> None:
        """Stop the service's own run, which is then made again, and any that its page has started."""
        for run in self._own_runs():
            if run.run_id == self.state.run_id:
                self.state = replace(self.state, is_stopping=True)
                save()
            self.runs.stop(run.run_id)

    @property
    def is_busy(self) -> bool:
        return bool(self.state.run_id or self._own_runs())

    def close(self) -> None:
        """Kill the runs that hang. End what follows the others: a refresh, or a check that would alert for them."""
        for run in self._own_runs():
            if run.process.is_alive:
                with suppress(psutil.Error):
                    psutil.Process(run.pid).kill()
            stop_group(run, 0)
        for process in self._processes:
            end_process(process)

    def _own_runs(self) -> list[JobRun]:
        return [run for run in self.runs.running() if run.run_id == self.state.run_id or _is_child(run.process.pid)]

    def plan(self, now: datetime) -> JobPlan:
        start = None if self.state.run_id and self.rules.is_follower else self._next_start(now)
        recovering = self.state.run_id if self.rules.is_follower and self.state.failures else None
        return JobPlan(start and NextRun(start.at, start.reason), self.state.attempts, recovering)

    def _next_start(self, now: datetime) -> Start | None:
        return scheduling.next_start(scheduling.with_schedules(self.state, self.rules, now), self.rules, now)


def _result(run: JobRun | None, *, is_stopping: bool) -> Result:
    if run is None:  # its process could not be started
        return "failed"
    if run.state == "busy":
        return "busy"
    if run.state == "succeeded" and not run.was_stopped:
        return "succeeded"
    if is_stopping:
        return "interrupted"
    if run.was_stopped:
        return "stopped"
    return "failed_permanently" if run.error_kind in _PERMANENT else "failed"


def _is_child(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).ppid() == psutil.Process().pid
    return False
