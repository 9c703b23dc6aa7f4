"""Decides each table's state from its runs, its age and its files."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from fnmatch import fnmatchcase
from typing import Literal

import msgspec
from msgspec.structs import replace

from lakehouse_cli.project.settings import UtilitySettings, matches
from lakehouse_cli.tables.audit_entries import (
    FAILED,
    RESTORED,
    RUNNING,
    AuditEntry,
    has_proof,
    has_table,
    is_empty_dead_letter,
    is_restore,
    label_of,
    time_of,
)
from lakehouse_cli.tables.history import History
from lakehouse_cli.tables.lateness import Lateness, lateness_of
from lakehouse_kit import describe
from target_lakehouse_delta.public import Lakehouse, find_damage

State = Literal["ok", "stale", "failed", "restored", "missing", "unreadable", "loading", "unaudited"]
#: An extractor with one of its streams, or with None for all of them.
Source = tuple[str | None, str | None]


class Health(msgspec.Struct, frozen=True):
    table: str
    state: State
    rows: int | None = None
    loaded_at: datetime | None = None
    age_seconds: float | None = None
    verified: bool | None = None
    proof: str | None = None
    is_loading: bool = False
    owner: str | None = None
    extractor: str | None = None
    last_run: AuditEntry | None = None
    #: When the whole of that run started, which is before its target did.
    last_run_started_at: datetime | None = None
    last_error: str | None = None
    last_error_kind: str | None = None
    last_error_run_id: str | None = None
    last_error_at: datetime | None = None
    #: A failed load that has changed the table since its last good one, as one does that has passed a checkpoint.
    partial_load: AuditEntry | None = None
    lateness: Lateness | None = None

    @property
    def needs_attention(self) -> bool:
        return self.state in ("stale", "failed", "restored", "missing", "unreadable")


def table_health(
    lakehouse: Lakehouse, history: History, settings: UtilitySettings, max_age: timedelta | None
) -> list[Health]:
    now, by_table = datetime.now(UTC), entries_by_table(history.latest_by_outcome())
    loading = {(entry["pipeline_run_id"], entry["stream"]) for entry in history.loading}
    partial_loads = history.partial_loads()

    def examine(name: str) -> Health:
        entries = by_table.get(name, [])
        health = assess(name, entries, now, max_age)
        is_loading = any((entry["pipeline_run_id"], entry["stream"]) in loading for entry in entries)
        health = replace(health, owner=settings.owner_of(name, health.extractor), is_loading=is_loading)
        if health.last_run:
            health = replace(health, last_run_started_at=history.whole_period(health.last_run)[0])
        if (partial := partial_loads.get(name)) and (not health.loaded_at or time_of(partial) > health.loaded_at):
            health = replace(health, partial_load=partial)
        try:
            if name in history.tables and (table := lakehouse.read(name)).delta:
                if damage := find_damage(table):
                    raise damage
                return replace(health, rows=table.rows, lateness=lateness_of(table))
        except Exception as error:
            return replace(
                health, state="unreadable", last_error=describe(error), last_error_kind=None, last_error_at=now
            )
        if any(entry["table_version"] is not None for entry in entries):
            return replace(health, state="missing")
        return health

    names = {*by_table, *history.data_tables}
    shown = sorted((name for name in names if not matches(name, *settings.retired)), key=str.casefold)
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(examine, shown))
    reported = {_failure_of(health) for health in found if health.state == "failed" and health.rows is not None}
    return [
        health
        for health in found
        if not _awaits_first_row(health) or (health.state == "failed" and _failure_of(health) not in reported)
    ]


def is_well(tables: Sequence[Health], *, has_meltano_runs: bool) -> bool:
    """Whether a monitor may report that all is well.

    It may not for a lakehouse with no runs, which may be the wrong one. And while Meltano's runs cannot be read,
    nothing says that a load without a proof was whole.
    """
    last_runs = [health.last_run for health in tables if health.last_run]
    is_known = has_meltano_runs or all(has_proof(run) or run["execution_status"] == RUNNING for run in last_runs)
    return bool(last_runs) and is_known and not any(health.needs_attention for health in tables)


def _awaits_first_row(health: Health) -> bool:
    """A stream such as `sales_undecodable` gets its table with its first row. Until then only its own failures show."""
    is_new = health.rows is None and health.state in ("loading", "failed")
    if is_new and health.last_run and is_empty_dead_letter(health.last_run):
        return True
    has_none = health.rows is None and health.state in ("ok", "stale", "failed")
    return bool(has_none and health.loaded_at and not health.table.startswith("Files/"))


def _failure_of(health: Health) -> tuple[str | None, str | None]:
    return health.last_run["pipeline_run_id"] if health.last_run else None, health.last_error


def entries_by_table(entries: Sequence[AuditEntry]) -> dict[str, list[AuditEntry]]:
    """Group the entries by table. They come newest first, and keep that order.

    A stream that has failed and has no table yet is listed until that stream runs again. A run can also fail before
    it knows its streams. That counts against what its extractor has loaded, until that extractor runs again.
    """
    files: dict[Source, str] = {}
    named: dict[str | None, list[AuditEntry]] = defaultdict(list)
    last_runs: dict[Source, str] = {}
    for entry in entries:
        if entry["execution_status"] != RUNNING or entry["finished_at"]:
            last_runs.setdefault(_source_of(entry), entry["pipeline_run_id"])
            last_runs.setdefault((entry["extractor"], None), entry["pipeline_run_id"])
        name = entry["target_table"]
        if name and name.startswith("Files/"):  # a path with a date or a run id in it is still one destination
            name = files.setdefault((entry["extractor"], entry["stream"]), name)
        named[name].append(entry)
    loaded = {name: own for name, own in named.items() if name and not all(map(_wrote_nothing, own))}
    tables = dict(loaded)
    for name, own in named.items():
        if name in loaded:
            continue
        for entry in own:
            if entry["execution_status"] == FAILED and entry["pipeline_run_id"] == last_runs[_source_of(entry)]:
                affected = [table for table in loaded if _would_have_loaded(entry, loaded[table])]
                for table in affected or [name if name and has_table(entry) else label_of(entry)]:
                    tables[table] = sorted([*tables.get(table, ()), entry], key=time_of, reverse=True)
    return tables


def _source_of(entry: AuditEntry) -> Source:
    """A pipe outside Meltano names no extractor, and one such pipe says nothing of another."""
    return entry["extractor"], entry["stream"] if has_table(entry) or not entry["extractor"] else None


def _wrote_nothing(entry: AuditEntry) -> bool:
    return bool(entry["execution_status"] == FAILED and entry["table_version"] is None)


def _would_have_loaded(failure: AuditEntry, entries: list[AuditEntry]) -> bool:
    """Whether a run that failed before it knew its streams would have loaded the table that has these entries."""
    own = [entry for entry in entries if entry["extractor"] == failure["extractor"]]
    same_run = (entry for entry in own if entry["pipeline_run_id"] == failure["pipeline_run_id"])
    if has_table(failure) or any(has_proof(one) and time_of(one) >= failure["run_timestamp"] for one in same_run):
        return False
    return any(fnmatchcase(entry["stream"] or "", failure["stream"] or "*") for entry in own)


def assess(table: str, entries: Sequence[AuditEntry], now: datetime, max_age: timedelta | None) -> Health:
    if not entries:
        return Health(table, "unaudited")
    # A Running row with a finish time is from a run that follows its source, and counts as a success.
    finished = [entry for entry in entries if entry["execution_status"] != RUNNING or entry["finished_at"]]
    success = next((entry for entry in finished if entry["execution_status"] != FAILED), None)
    failure = next((entry for entry in finished if entry["execution_status"] == FAILED), None)
    age = now - time_of(success or entries[-1])
    state: State = "ok" if finished else "loading"
    if failure and failure is finished[0]:
        state = "failed"
    elif success and success["execution_status"] == RESTORED:
        state = "restored"
    elif max_age is not None and age > max_age:
        state = "stale"
    extractor = next((entry["extractor"] for entry in entries if not is_restore(entry)), None)
    health = Health(table, state, extractor=extractor, last_run=entries[0])
    if success:
        health = replace(health, loaded_at=time_of(success), age_seconds=round(age.total_seconds(), 3))
        health = replace(health, verified=success["verified"], proof=success["proof"])
    if failure:
        health = replace(health, last_error=failure["error"], last_error_at=time_of(failure))
        health = replace(health, last_error_kind=failure["error_kind"], last_error_run_id=failure["pipeline_run_id"])
    return health
