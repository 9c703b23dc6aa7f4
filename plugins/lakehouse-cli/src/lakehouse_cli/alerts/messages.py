"""Words the alerts. The tables that one run has failed, or that went stale together, share a message."""

import re
from collections import defaultdict
from typing import Literal
from zoneinfo import ZoneInfo

import msgspec

from lakehouse_cli.alerts.transitions import Condition, State, Subject
from lakehouse_kit import excerpt

_MAX_NAMES, _MAX_DETAILS = 20, 5

Level = Literal["info", "success", "warning", "failure"]

_HEADLINES: dict[State, tuple[str, Level]] = {
    "ok": ("Recovered", "success"),
    "failed": ("Failed", "failure"),
    "stale": ("Stale", "warning"),
    "missing": ("Missing", "failure"),
    "unreadable": ("Unreadable", "failure"),
    "lagging": ("Retains too much log", "warning"),
    "schema_changed": ("Schema changed", "info"),
}
_NOUNS: dict[Subject, str] = {
    "table": "Table",
    "job": "Job",
    "refresh": "Refresh of",
    "slot": "Replication slot",
    "lakehouse": "Lakehouse",
    "service": "Service task",
}


class Message(msgspec.Struct, frozen=True):
    title: str
    body: str
    level: Level


def messages_for(news: list[Condition], project: str, zone: ZoneInfo) -> list[Message]:
    groups: dict[object, list[Condition]] = defaultdict(list)
    for one in news:
        groups[one.subject, one.state, one.owner, one.run_id if one.subject == "table" else one.name].append(one)
    return [_message(group, project, zone) for group in groups.values()]


def _message(group: list[Condition], project: str, zone: ZoneInfo) -> Message:
    first, names = group[0], list(dict.fromkeys(one.name for one in group))
    noun, (headline, level) = _NOUNS[first.subject], _HEADLINES[first.state]
    is_change = first.state == "schema_changed"
    details = [f"{one.name}: {one.detail}" if is_change and len(names) > 1 else one.detail for one in group]
    # Some services cut a long message, so the details come last.
    fields = {
        noun + "s" * (len(names) > 1): _some(names, _MAX_NAMES, ", "),
        "Cause": _some([one.cause for one in group], _MAX_DETAILS, " "),
        "Effect": _some([one.effect for one in group], _MAX_DETAILS, " "),
        "Owner": first.owner or ("none is set" if first.subject in ("table", "job", "slot") else ""),
        "Run": first.run_id,
        "Time": f"{max(one.at for one in group).astimezone(zone):%Y-%m-%d %H:%M %Z}",
        "Project": project,
        "Details": _some(details, _MAX_NAMES if is_change else _MAX_DETAILS, "; "),
    }
    body = "\n".join(f"{label}: {excerpt(text, 3000)}" for label, text in fields.items() if text)
    what = f"{noun.lower()} {first.name}" if len(names) == 1 else f"{len(names):,} tables"
    what = re.sub(r"^table \((.*)\)$", r"extractor \1", what)  # it has no table yet
    # Apprise escapes a body for each service, but not every title.
    return Message(re.sub(r"[^\w .,:/()-]", " ", excerpt(f"{headline}: {what}")), body, level)


def _some(items: list[str], limit: int, separator: str) -> str:
    items = list(dict.fromkeys(filter(None, items)))
    return separator.join(items[:limit]) + (f", and {len(items) - limit:,} more" if len(items) > limit else "")
