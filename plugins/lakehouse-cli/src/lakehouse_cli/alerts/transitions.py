"""Decides what is news to one recipient, from what it was last told. All of it is pure."""

from datetime import datetime, timedelta
from typing import Literal

import msgspec

Subject = Literal["table", "job", "refresh", "slot", "lakehouse", "service"]
#: `pending`: its result is not known yet, as while a failed run waits for its retry.
State = Literal["ok", "pending", "failed", "stale", "missing", "unreadable", "lagging", "schema_changed"]

#: A run writes its audit rows when it ends, so a schema change can turn up this long after its time.
LATE_ROWS = timedelta(days=1)


class Condition(msgspec.Struct, frozen=True, kw_only=True):
    """The state of one thing, or one change to a table's schema."""

    subject: Subject
    name: str
    state: State
    at: datetime
    #: What is wrong, in plain words.
    cause: str = ""
    #: What the table holds after a failure.
    effect: str = ""
    #: The error, or the schema change.
    detail: str = ""
    owner: str | None = None
    run_id: str | None = None

    @property
    def key(self) -> str:
        if self.state == "schema_changed":
            return f"{self.run_id} {self.name} {self.detail}"
        return f"{self.subject} {self.name}"


class Reported(msgspec.Struct, frozen=True):
    """What a recipient has been told."""

    problems: dict[str, State] = {}
    #: The schema changes from `changes_since` on. Older ones are no news.
    schema_changes: dict[str, datetime] = {}
    changes_since: datetime | None = None


def changes(
    reported: Reported, observed: list[Condition], now: datetime, *, has_all_tables: bool
) -> tuple[list[Condition], Reported]:
    """Return the news, and what the recipient knows with it.

    What was not observed keeps its state. But a table that is no longer among all the tables is forgotten.
    """
    since = reported.changes_since or now - LATE_ROWS
    keys = {one.key for one in observed}
    forgotten = {key for key in reported.problems if has_all_tables and key.startswith("table ") and key not in keys}
    problems = {key: state for key, state in reported.problems.items() if key not in forgotten}
    schema_changes, news = dict(reported.schema_changes), []
    for one in (one for one in observed if one.state != "pending"):
        if one.state == "schema_changed":
            is_news = one.at >= since and one.key not in schema_changes
            schema_changes[one.key] = one.at
        else:
            is_news = one.state != problems.pop(one.key, "ok")
            if one.state != "ok":
                problems[one.key] = one.state
        if is_news:
            news.append(one)
    since = max([since, *(min(at, now) - LATE_ROWS for at in schema_changes.values())])
    recent = {key: at for key, at in schema_changes.items() if at >= since}
    return news, Reported(problems, recent, since)
