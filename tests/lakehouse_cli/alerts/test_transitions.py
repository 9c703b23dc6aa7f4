"""What is news to a recipient, and how it is worded."""

from datetime import UTC, datetime, timedelta
from itertools import groupby
from zoneinfo import ZoneInfo

from hypothesis import given, settings
from hypothesis import strategies as st

from lakehouse_cli.alerts.messages import messages_for
from lakehouse_cli.alerts.transitions import Condition, Reported, changes

NOW = datetime(2026, 6, 1, 10, tzinfo=UTC)


def table(name, state, at=NOW, **fields):
    return Condition(subject="table", name=name, state=state, at=at, **fields)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["ok", "failed", "stale", "pending", None]), max_size=30))
def test_each_change_of_state_is_news_once_however_often_it_is_observed(states):
    reported, told = Reported(), []
    for state in states:
        news, reported = changes(reported, [table("a", state)] if state else [], NOW, has_all_tables=bool(state))
        told += [one.state for one in news]
    known = [state for state in ["ok", *states] if state not in ("pending", None)]
    assert told == [state for state, _ in groupby(known)][1:]


def test_a_table_that_is_retired_while_it_fails_is_forgotten_and_has_not_recovered():
    _, reported = changes(Reported(), [table("a", "failed")], NOW, has_all_tables=True)
    news, reported = changes(reported, [], NOW, has_all_tables=True)
    assert not news and changes(reported, [table("a", "failed")], NOW, has_all_tables=True)[0]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 200), st.integers(0, 23)), max_size=20))
def test_each_schema_change_is_news_once_though_checks_are_rare_and_rows_come_late(steps):
    now, log = NOW, [table("a", "schema_changed", NOW - timedelta(days=30), run_id="before alerts were on")]
    told, reported = changes(Reported(), log, now, has_all_tables=True)
    for number, (hours, late) in enumerate(steps):
        log.append(table("a", "schema_changed", now - timedelta(hours=late), run_id=str(number)))
        now += timedelta(hours=hours)
        news, reported = changes(reported, log, now, has_all_tables=True)
        told += news
    assert told == log[1:]


def test_the_tables_that_one_run_has_failed_share_a_message_for_each_owner():
    failed = {"cause": "The source is down.", "run_id": "r1"}
    news = [table(f"t{number}", "failed", owner="Ops", detail=f"e{number}", **failed) for number in range(300)]
    many, one = messages_for([*news, table("[x](y)", "failed", **failed)], "shop", ZoneInfo("Europe/Oslo"))
    assert many.title == "Failed: 300 tables" and len(many.body) < 1000
    assert "t19, and 280 more" in many.body and many.body.endswith("e4, and 295 more")
    assert "[" not in one.title and one.body.splitlines() == [
        "Table: [x](y)",
        "Cause: The source is down.",
        "Owner: none is set",
        "Run: r1",
        "Time: 2026-06-01 12:00 CEST",
        "Project: shop",
    ]
