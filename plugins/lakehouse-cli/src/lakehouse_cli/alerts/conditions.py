"""Observes the tables and the jobs. The tables' states are those that `lakehouse status` and the page show."""

from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial

from msgspec.structs import replace

from lakehouse_cli.alerts.transitions import Condition
from lakehouse_cli.jobs.run_store import JobRun, RunStore
from lakehouse_cli.jobs.service_state import JobPlan, job_plans
from lakehouse_cli.output import span
from lakehouse_cli.project.context import CliContext
from lakehouse_cli.project.meltano_runs import meltano_runs
from lakehouse_cli.project.settings import UtilitySettings, matches
from lakehouse_cli.tables.audit_entries import FAILED, is_restore, label_of, time_of
from lakehouse_cli.tables.health import Health, table_health
from lakehouse_cli.tables.history import History
from lakehouse_cli.tables.plain_words import plain_cause, plain_effect, plain_state
from lakehouse_kit import describe


def observe(context: CliContext) -> list[Condition]:
    settings, now = context.settings, datetime.now(UTC)
    store = Condition(subject="lakehouse", name=str(context.loader), state="ok", at=now)
    try:
        lakehouse = context.lakehouse()
        history = History(lakehouse, partial(meltano_runs, context))
        tables = table_health(lakehouse, history, settings, settings.stale_after)
    except Exception as error:
        cause = "The lakehouse cannot be read, so nothing is known of its tables."
        return [replace(store, state="unreadable", cause=cause, detail=describe(error))]
    if not (history.data_tables or any(health.loaded_at for health in tables)):
        store = _without_tables(store, context)
    found = [store, *_table_conditions(tables, settings, now), *_job_conditions(context, history)]
    # The service names a run before it starts it, so its plans are read last.
    plans = list((job_plans(context.project) or {}).values())
    return [_unless_retried(one, plans) for one in found] + list(_schema_changes(history, settings))


def _without_tables(store: Condition, context: CliContext) -> Condition:
    """A lakehouse that is gone, as with its volume, is made again by whatever writes to it. That is no recovery."""
    for name in context.job_names():
        run, loads = RunStore(context.project, name).read(), context.project.job(name).loads
        loaders = [load.loader for load in loads if load.loader in context.project.loaders]
        is_here = loaders and all(context.writes_here(loader, None) for loader in loaders)
        if is_here and run and run.state == "succeeded" and run.streams:
            return replace(store, state="missing", cause=f"It has no tables, although job {name} has loaded some.")
    return replace(store, state="pending")


def refresh_condition(context: CliContext, run: JobRun) -> Condition:
    """A refresh takes in all that earlier ones have missed, so any job's good one ends the failure."""
    refresh = Condition(subject="refresh", name="reports", state="pending", at=datetime.now(UTC), run_id=run.run_id)
    if run.refresh_errors:
        cause = "The SQL endpoint or a semantic model was not refreshed, so reports may show older data."
        return replace(refresh, state="failed", cause=cause, detail=" ".join(run.refresh_errors))
    has_refreshed = context.settings.refresh and run.streams and run.state == "succeeded" and not run.was_stopped
    return replace(refresh, state="ok") if has_refreshed else refresh


def _unless_retried(condition: Condition, plans: list[JobPlan]) -> Condition:
    is_retried = condition.state == "failed" and any(condition.run_id in plan.attempts for plan in plans)
    is_recovering = condition.state == "ok" and condition.run_id in {plan.recovering_run for plan in plans} - {None}
    return replace(condition, state="pending") if is_retried or is_recovering else condition


def _table_conditions(tables: list[Health], settings: UtilitySettings, now: datetime) -> list[Condition]:
    found = {health.table: _table_condition(health, settings, now) for health in tables}
    # An extractor that has failed before it had a table is listed under its own name, until it has one.
    for health in (health for health in tables if health.state == "ok" and health.extractor):
        name = f"({health.extractor})"
        found.setdefault(name, replace(found[health.table], name=name, owner=settings.owner_of(name, health.extractor)))
    return list(found.values())


def _table_condition(health: Health, settings: UtilitySettings, now: datetime) -> Condition:
    run = health.last_run or {}
    base = Condition(subject="table", name=health.table, state="pending", at=now, owner=health.owner)
    of_run = replace(base, run_id=run.get("pipeline_run_id"))
    match health.state:
        case "ok":
            return replace(of_run, state="ok", at=health.loaded_at or now, cause="It is loaded and up to date again.")
        case "failed":
            failed = replace(base, state="failed", at=health.last_error_at or now, run_id=health.last_error_run_id)
            return replace(
                failed, cause=plain_state(health), effect=plain_effect(health), detail=health.last_error or ""
            )
        case "stale":
            loaded = f"was last loaded {span(health.age_seconds)} ago" if health.age_seconds else "was never loaded"
            return replace(of_run, state="stale", cause=f"It {loaded}, and max_age is {settings.max_age}.")
        case "missing":
            return replace(of_run, state="missing", cause=plain_state(health))
        case "unreadable":
            return replace(of_run, state="unreadable", cause=plain_state(health), detail=health.last_error or "")
    return base


def _job_conditions(context: CliContext, history: History) -> Iterator[Condition]:
    """Yield what no table shows, such as the failure of a dbt step."""
    for name in context.job_names():
        if (run := RunStore(context.project, name).read()) is None or run.state in ("running", "busy"):
            continue
        owners = (context.settings.owner_of("", load.extractor) for load in context.project.job(name).loads)
        at, owner = run.finished_at or run.started_at, next(filter(None, owners), None)
        job = Condition(subject="job", name=name, state="ok", at=at, owner=owner, run_id=run.run_id)
        if run.state == "succeeded":
            yield job
        elif not history.entries(1, pipeline_run_id=run.run_id, execution_status=FAILED):
            yield replace(job, state="failed", cause=plain_cause(run.error_kind), detail=run.error or "")


def _schema_changes(history: History, settings: UtilitySettings) -> Iterator[Condition]:
    for entry in reversed(history.entries(schema_changes=history.values("schema_changes"))):
        table = label_of(entry)
        if is_restore(entry) or matches(table, *settings.retired):
            continue
        for change in entry["schema_changes"].split("; "):  # a follower's list grows with each of its rows
            yield Condition(
                subject="table",
                name=table,
                state="schema_changed",
                at=time_of(entry),
                cause="The source's columns have changed, and the table has followed. Check the reports that use it.",
                detail=change,
                owner=settings.owner_of(table, entry["extractor"]),
                run_id=entry["pipeline_run_id"],
            )
