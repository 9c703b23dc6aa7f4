"""Decides what a job's card says. Its result is that of its tables, however the job was started."""

from datetime import datetime
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from lakehouse_cli.jobs.run_store import JobRun, RunStore
from lakehouse_cli.page.board import Board
from lakehouse_cli.project.meltano_project import Job
from lakehouse_cli.project.settings import UtilitySettings
from lakehouse_cli.tables.audit_entries import AuditEntry, time_of
from lakehouse_cli.tables.health import Health
from lakehouse_cli.tables.plain_words import plain_cause, plain_changes, plain_effect, plain_state
from lakehouse_kit import ErrorKind

_WORST_FIRST = ("failed", "unreadable", "missing", "restored", "stale")


class Card(Struct, frozen=True, kw_only=True):
    job: str
    #: `new`, `unknown`, `stopped`, `finished`, or the state of its worst table.
    state: str = "new"
    at: datetime | None = None
    sentences: list[str] = []
    #: The engineer's text.
    error: str | None = None
    #: Whom to tell, or None if there is nothing to tell.
    owners: list[str] | None = None
    #: It has failed in a way that none of its tables shows.
    has_own_failure: bool = False
    offers_reload: bool = False
    refresh_errors: list[str] = []
    #: Why the last start was refused.
    refusal: str | None = None
    #: `elsewhere`: in a Meltano that `lakehouse run` did not start. `finishing`: its result is being read.
    activity: Literal["running", "stopping", "finishing", "elsewhere"] | None = None
    active_since: datetime | None = None
    active_run: JobRun | None = None


def card_of(job: Job, store: RunStore, board: Board, settings: UtilitySettings) -> Card:
    extractors, seen = {load.extractor for load in job.loads}, board.job_runs.get(job.name)
    names = {table for extractor in extractors for table in board.runs.tables_of(extractor)} if board.runs else set()
    tables = [health for health in board.tables if health.table in names and health.last_run]
    card = _from_tables(Card(job=job.name, state="unknown" if board.error else "new"), tables)
    if seen and seen.state != "running":
        card = _with_job_run(card, seen, job, tables, settings)
    if (live := store.read()) and live.state == "running":
        card = replace(card, active_since=live.started_at, active_run=live)
        return replace(card, activity="stopping" if live.was_stopped or store.is_stopping(live.run_id) else "running")
    if live and (not seen or (seen.run_id, seen.state) != (live.run_id, live.state)):
        return replace(card, activity="finishing", active_since=live.started_at)
    if starts := [board.running[extractor] for extractor in extractors & board.running.keys()]:
        return replace(card, activity="elsewhere", active_since=min(starts))
    return card


def _from_tables(card: Card, tables: list[Health]) -> Card:
    troubled = next(filter(None, ([one for one in tables if one.state == state] for state in _WORST_FIRST)), [])
    if not troubled:
        if not (entries := _last_loads(tables)):
            return card
        is_counted = all(entry["verified"] and entry["source_rows"] is not None for entry in entries)
        sentence = f"{plain_changes(entries)}{', checked against the source' * is_counted}."
        return replace(card, state="ok", at=max(map(time_of, entries)), sentences=[sentence])
    first = max(troubled, key=lambda one: one.last_error_at.timestamp() if one.last_error_at else 0)
    has_failed = first.state == "failed"
    sentences = [plain_state(first), plain_effect(first)] if has_failed else [plain_state(first)]
    if len(tables) > 1:
        others = f" and {len(troubled) - 1:,} more" * (len(troubled) > 1)
        sentences = [f"{first.table}{others}:", *sentences]
    needs_reload = any(one.state == "failed" and one.last_error_kind == ErrorKind.RELOAD_REQUIRED for one in tables)
    return replace(
        card,
        state=first.state,
        at=first.last_error_at if has_failed else None,
        sentences=sentences,
        error=first.last_error if has_failed or first.state == "unreadable" else None,
        owners=sorted({one.owner for one in troubled if one.owner}),
        offers_reload=needs_reload or any(one.state == "missing" for one in tables),
    )


def _last_loads(tables: list[Health]) -> list[AuditEntry]:
    """Return the entries of each extractor's last run."""
    entries = [health.last_run for health in tables if health.last_run and health.last_run["finished_at"]]
    starts = {one["extractor"]: one["run_timestamp"] for one in sorted(entries, key=time_of)}
    return [entry for entry in entries if entry["run_timestamp"] == starts[entry["extractor"]]]


def _with_job_run(card: Card, run: JobRun, job: Job, tables: list[Health], settings: UtilitySettings) -> Card:
    """Add what only `lakehouse run` knows, unless one of the job's tables has had a run since."""
    entries = [health.last_run for health in tables if health.last_run]
    own = [entry for entry in entries if entry["pipeline_run_id"] == run.run_id]
    if any(entry not in own and time_of(entry) > run.started_at for entry in entries):
        return card
    if run.state == "busy":
        return replace(card, refusal=run.error)
    if run.state == "succeeded":
        stopped = ["Then it was stopped."] if run.was_stopped and card.state == "ok" else []  # a follower
        card = replace(card, refresh_errors=run.refresh_errors, sentences=card.sentences + stopped)
        # A job that loads no table of this lakehouse has no other record.
        has_no_table = card.state == "new" and not run.streams
        return replace(card, state="finished", at=run.finished_at, error=run.error) if has_no_table else card
    state = "stopped" if run.was_stopped else "failed"
    if card.state == "failed":
        return replace(card, state=state) if own else card
    if own and job.only_loads:  # only `lakehouse run` was killed, and its Meltano finished
        return card
    loads_succeeded = bool(own) and not run.error_kind
    owners = {health.owner for health in tables} | {settings.owner_of("", load.extractor) for load in job.loads}
    return Card(
        job=card.job,
        state=state,
        at=run.finished_at,
        sentences=[
            "The rows were loaded, but another step failed." if loads_succeeded else plain_cause(run.error_kind)
        ],
        error=run.error,
        owners=sorted(filter(None, owners)),
        has_own_failure=True,
    )
