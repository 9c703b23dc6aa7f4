"""When the service starts a job, on a clock that the test moves."""

from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from lakehouse_cli.project.cron import Cron
from lakehouse_cli.service import scheduling
from lakehouse_cli.service.scheduling import JobRules, JobState, Schedule
from lakehouse_kit import ConnectorError

OSLO = ZoneInfo("Europe/Oslo")
MINUTE, DAY = timedelta(minutes=1), timedelta(days=1)
START = datetime(2026, 6, 1, 12, tzinfo=OSLO).astimezone(UTC)


def cron(interval, zone=OSLO):
    return Cron.parse(interval, zone, "The interval")


class Job:
    """Runs that take no time. The state passes through JSON at each step, as it would across a restart."""

    def __init__(self, *intervals, now=START, **rules):
        schedules = [Schedule(f"s{at}", cron(one)) for at, one in enumerate(intervals)]
        self.rules = JobRules(**{"schedules": schedules, "max_retries": 3, "retry_delay": MINUTE} | rules)
        self.now, self.state, self.starts = now, scheduling.with_schedules(JobState(), self.rules, now), []

    @property
    def next(self):
        return scheduling.next_start(self.state, self.rules, self.now)

    def run(self, result="succeeded", took=timedelta()):
        start = self.next
        self.now = max(self.now, start.at)
        self.starts.append((self.now, start.reason))
        state = scheduling.started(self.state, self.rules, start, f"run-{len(self.starts)}", self.now)
        self.now += took
        state = scheduling.ended(state, self.rules, result, took, self.now)
        self.state = msgspec.json.decode(msgspec.json.encode(state), type=JobState)
        return self

    @property
    def waits(self):
        return [(later - earlier) / MINUTE for (earlier, _), (later, _) in pairwise(self.starts)]


@pytest.mark.parametrize("first_day", [datetime(2026, 3, 27, tzinfo=UTC), datetime(2026, 10, 23, tzinfo=UTC)])
def test_a_nightly_job_runs_once_on_each_night_on_which_the_clocks_change(first_day):
    job = Job("30 2 * * *", now=first_day)
    for _ in range(5):
        job.run(took=45 * MINUTE)  # so that it ends in the repeated hour
    local = [at.astimezone(OSLO) for at, _ in job.starts]
    assert [at.day - first_day.day for at in local] == [0, 1, 2, 3, 4]
    assert {f"{at:%H:%M}" for at in local} <= {"02:30", "03:00"}


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.sampled_from(["*/5 * * * *", "30 2 * * *", "15 1,2,3 * * *", "@hourly", "0 0 L * ?", "0 6 * * MON-FRI"]),
    st.sampled_from(["Europe/Oslo", "America/New_York", "Australia/Lord_Howe", "UTC"]),
    st.sampled_from([(3, 8), (3, 29), (4, 4), (10, 3), (10, 25), (11, 1)]),
    st.integers(0, 86400),
)
def test_the_next_time_is_always_later_and_does_not_depend_on_when_it_is_asked(interval, zone, day, seconds):
    schedule, now = cron(interval, ZoneInfo(zone)), datetime(2026, *day, tzinfo=UTC) + timedelta(seconds=seconds)
    following = schedule.next_after(now)
    assert following > now and schedule.next_after(now + (following - now) / 2) == following


def test_intervals_are_meltanos():
    assert [cron(never) for never in ("@manual", "@once", "@none", None, "")] == [None] * 5
    assert cron(" @Daily ").next_after(START).astimezone(OSLO) == datetime(2026, 6, 2, tzinfo=OSLO)
    for wrong in ("daily", "61 * * * *", "0 0 31 2 *", "0 0 2 * * *", 5):
        with pytest.raises(ConnectorError, match="no cron expression"):
            cron(wrong)


def test_schedules_that_were_missed_run_once_and_a_new_one_waits_for_its_time():
    job = Job("0 * * * *", "30 2 * * *")
    assert job.next.at == START + 60 * MINUTE
    job.now += 9 * DAY + 5 * MINUTE
    assert job.run().starts == [(job.now, "schedule")] and job.next.at == job.now + 55 * MINUTE


def test_the_times_that_pass_during_a_run_cause_one_more():
    assert Job("*/5 * * * *").run(took=22 * MINUTE).run().run().waits == [22, 3]


def test_schedules_with_their_own_env_each_get_their_run_and_a_retry_keeps_it():
    schedules = [Schedule(name, cron("@daily"), {"REGION": name}) for name in ("north", "south")]
    job = Job(schedules=schedules).run().run("failed")
    assert job.waits == [0] and job.rules.env_of(job.next.schedule) == {"REGION": "south"}
    assert "REGION" not in msgspec.json.encode(job.state).decode()


def test_a_clock_that_was_far_ahead_does_not_stop_the_schedule():
    job = Job("@hourly", now=START + 400 * DAY)
    job.state = scheduling.with_schedules(job.state, job.rules, START)
    assert job.next.at == START + 60 * MINUTE


def test_a_failure_is_retried_with_backoff_in_silence_and_then_again_each_night():
    job = Job("@daily").run("failed").run("failed").run("failed")
    assert job.state.attempts == ["run-1", "run-2", "run-3"]
    assert job.run("failed").waits == [1, 2, 4] and not job.state.attempts and job.next.reason == "schedule"
    assert job.run("failed").next.reason == "retry" and not job.state.attempts
    assert job.run().state.failures == 0 and job.next.reason == "schedule"


@pytest.mark.parametrize("result", ["failed_permanently", "stopped"])
def test_a_wrong_password_or_a_stop_is_not_retried(result):
    job = Job("@daily").run(result)
    assert job.next.reason == "schedule" and not job.state.attempts


def test_a_run_that_the_service_stopped_or_that_gave_way_is_made_again_without_using_a_retry():
    job = Job("@daily", max_retries=0).run("interrupted").run("busy").run("failed")
    assert job.waits == [0, 1] and job.next.reason == "schedule"


def test_a_follower_that_always_fails_after_its_taps_own_retries_is_reported():
    job = Job(is_follower=True)
    for _ in range(4):
        job.run("failed", took=28 * MINUTE)
    assert not job.state.attempts
    running = scheduling.started(job.state, job.rules, job.next, "healthy", job.now)
    assert scheduling.running_for(running, job.rules, DAY).attempts == ["healthy"]


def test_a_follower_restarts_with_backoff_until_a_person_stops_it():
    job = Job(is_follower=True)
    for _ in range(9):
        job.run("failed")
    assert job.run("failed", took=DAY).run("stopped").waits == [1, 2, 4, 8, 16, 32, 60, 60, 60, 24 * 60 + 1]
    assert job.next is None


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from(["succeeded", "failed", "failed_permanently"]), st.booleans()), max_size=40),
    st.sampled_from(["* * * * *", "@daily"]),
    st.integers(0, 4),
)
def test_retries_and_silence_are_bounded_whatever_happens(steps, interval, max_retries):
    job, retries, failures = Job(interval, max_retries=max_retries), 0, 0
    for result, is_triggered in steps:
        if is_triggered:
            job.state = replace(job.state, triggered_at=job.now)
        retries = retries + 1 if job.next.reason == "retry" else 0
        failures = 0 if result == "succeeded" else failures + 1
        job.run(result)
        assert retries <= max_retries and job.state.triggered_at is None
        assert not job.state.attempts or (result == "failed" and failures <= max_retries)
