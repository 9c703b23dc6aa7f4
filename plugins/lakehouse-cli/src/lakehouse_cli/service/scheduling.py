"""Decides when a job runs next: on a schedule, after a trigger, as a retry, or as a follower. All of it is pure."""

from datetime import datetime, timedelta
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from lakehouse_cli.jobs.service_state import Reason
from lakehouse_cli.project.cron import Cron

MAX_RETRY_DELAY = timedelta(hours=1)
#: A follower that has run this long was healthy, so its backoff starts again. A tap's own retries last up to
#: half an hour, and one that fails at the end of those each time must not pass for healthy.
HEALTHY_AFTER = timedelta(hours=1)

Env = dict[str, str]
#: `interrupted`: the service stopped it. `stopped`: a person did. `busy`: it never began.
Result = Literal["succeeded", "failed", "failed_permanently", "interrupted", "stopped", "busy"]


class Schedule(msgspec.Struct, frozen=True):
    name: str
    cron: Cron
    env: Env = {}

    @property
    def key(self) -> str:
        """With another expression or zone it is a new schedule, which has missed no run."""
        return f"{self.name} {self.cron}"


class JobRules(msgspec.Struct, frozen=True, kw_only=True):
    schedules: list[Schedule] = []
    is_follower: bool = False
    max_retries: int
    retry_delay: timedelta

    def env_of(self, schedule: str | None) -> Env:
        return next((one.env for one in self.schedules if one.name == schedule), {})


class Start(NamedTuple):
    at: datetime
    reason: Reason
    #: The schedule whose `env` it gets.
    schedule: str | None = None


class JobState(msgspec.Struct, frozen=True, kw_only=True):
    """What the service remembers of a job, also across its own restarts."""

    #: For each schedule, the time up to which it has had its runs.
    scheduled_until: dict[str, datetime] = {}
    triggered_at: datetime | None = None
    #: The run that the service has started, until it has seen its result.
    run_id: str | None = None
    #: The service itself has asked that run to stop.
    is_stopping: bool = False
    #: The schedule of its last run, whose `env` a retry gets too.
    schedule: str | None = None
    retry_at: datetime | None = None
    #: Failed runs since the last success. A permanent failure counts for the retries that it does not get.
    failures: int = 0
    #: The runs whose failure is not yet worth an alert, since a retry may succeed.
    attempts: list[str] = []
    #: A person has stopped this follower.
    is_paused: bool = False


def with_schedules(state: JobState, rules: JobRules, now: datetime) -> JobState:
    """Start new schedules from now. So too one that lies ahead of a clock that has been set back."""
    until = {one.key: min(state.scheduled_until.get(one.key, now), now) for one in rules.schedules}
    return state if until == state.scheduled_until else replace(state, scheduled_until=until)


def next_start(state: JobState, rules: JobRules, now: datetime) -> Start | None:
    """Return the job's next run. It is due if its time has passed, however often it has passed."""
    if rules.is_follower:
        return None if state.is_paused else Start(state.retry_at or now, "restart")
    starts = [Start(_due_at(state, one), "schedule", one.name) for one in rules.schedules]
    starts += [Start(state.triggered_at, "trigger")] if state.triggered_at else []
    starts += [Start(state.retry_at, "retry", state.schedule)] if state.retry_at else []
    return min(starts, key=lambda start: start.at, default=None)


def started(state: JobState, rules: JobRules, start: Start, run_id: str, now: datetime) -> JobState:
    """One run serves all that is due and has the same environment."""
    env = rules.env_of(start.schedule)
    served = {one.key: now for one in rules.schedules if one.env == env and _due_at(state, one) <= now}
    return replace(
        state,
        scheduled_until=state.scheduled_until | served,
        triggered_at=state.triggered_at if env else None,
        run_id=run_id,
        is_stopping=False,
        schedule=start.schedule,
        retry_at=None,
        attempts=[*state.attempts, run_id][-100:] if state.failures <= rules.max_retries else [],
    )


def running_for(state: JobState, rules: JobRules, duration: timedelta) -> JobState:
    """A follower that has become healthy gets its retries anew."""
    if rules.is_follower and state.run_id and duration >= HEALTHY_AFTER:
        return replace(state, failures=0, attempts=[state.run_id])
    return state


def ended(state: JobState, rules: JobRules, result: Result, duration: timedelta, now: datetime) -> JobState:
    state = replace(running_for(state, rules, duration), run_id=None, is_stopping=False)
    if result in ("interrupted", "busy"):
        return replace(state, retry_at=now if result == "interrupted" else now + rules.retry_delay)
    if result == "stopped":
        return replace(state, is_paused=rules.is_follower, attempts=[])
    if result == "succeeded":
        return replace(recovered(state), retry_at=now + rules.retry_delay if rules.is_follower else None)
    failures, tries = state.failures + 1, rules.max_retries + 1
    if result == "failed_permanently":
        failures += -failures % tries
    # A follower is always started again. Any other job gets its retries anew with each scheduled run.
    number = failures if rules.is_follower else failures % tries
    delay = min(rules.retry_delay * 2 ** min(number - 1, 20), max(MAX_RETRY_DELAY, rules.retry_delay))
    attempts = state.attempts if failures < tries else []
    return replace(state, failures=failures, attempts=attempts, retry_at=now + delay if number else None)


def recovered(state: JobState) -> JobState:
    """The job has succeeded, whoever started it."""
    return replace(state, failures=0, attempts=[], retry_at=None)


def _due_at(state: JobState, schedule: Schedule) -> datetime:
    return schedule.cron.next_after(state.scheduled_until[schedule.key])
