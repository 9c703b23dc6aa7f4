"""`lakehouse status` shows the tables' health."""

import sys
from datetime import timedelta
from functools import partial

import click

from lakehouse_cli.commands.options import duration_option, report_options
from lakehouse_cli.output import ago, echo, print_json, print_table, span, state_cell
from lakehouse_cli.project.context import CliContext
from lakehouse_cli.project.meltano_runs import meltano_runs
from lakehouse_cli.project.settings import select_tables
from lakehouse_cli.tables.audit_entries import rows_written
from lakehouse_cli.tables.health import Health, is_well, table_health
from lakehouse_cli.tables.history import History
from lakehouse_cli.tables.lateness import Lateness
from lakehouse_cli.tables.plain_words import plain_effect


@click.command("status")
@click.argument("tables", nargs=-1)
@duration_option("--max-age", help="Exit with 1 if a table has failed, or was last loaded longer ago, such as 26h.")
@report_options
def command(tables: tuple[str, ...], max_age: timedelta | None, as_json: bool) -> None:
    """Show each table's last run, rows, freshness, owner and last error.

    TABLES are names or patterns, such as 'inventory_*'. Default: all.
    """
    context = CliContext()
    lakehouse = context.lakehouse()
    stale_after = context.settings.stale_after if max_age is None else max_age
    history = History(lakehouse, partial(meltano_runs, context))
    found = table_health(lakehouse, history, context.settings, stale_after)
    chosen = select_tables([health.table for health in found], tables)
    found = [health for health in found if not tables or health.table in chosen]
    is_ok = is_well(found, has_meltano_runs=not history.warning)
    if as_json:
        print_json({"uri": lakehouse.uri, "ok": is_ok, "warning": history.warning, "tables": found})
    else:
        _print(found)
        if not any(health.last_run for health in found):
            echo(f"No run is on record in {lakehouse.uri}.")
    if history.warning:
        echo(f"Warning: {history.warning}", err=True)
    if max_age is not None and not is_ok:
        sys.exit(1)


def _print(found: list[Health]) -> None:
    rows = [
        [
            health.table,
            state_cell(health.state),
            health.rows,
            health.last_run and ago(health.loaded_at) + (", loading" if health.is_loading else ""),
            health.last_run_started_at,
            health.last_run and rows_written(health.last_run),
            health.verified,
            health.proof,
            health.owner,
        ]
        for health in found
    ]
    if rows:
        headers = ["Table", "State", "Rows", "Loaded", "Last run", "Its rows", "Verified", "Proof", "Owner"]
        print_table(headers, rows, right=["Rows", "Its rows"])
    remarks = [f"{health.table}: {_events(health.lateness)}" for health in found if health.lateness]
    for health in found:
        if health.state == "missing":
            remarks.append(f"{health.table} is gone. Load it again, or list it under retired in meltano.yml.")
        if note := (health.last_run or {}).get("note"):
            remarks.append(f"{health.table}: {note}")
        if health.last_error:
            label = "failed" if health.state in ("failed", "unreadable") else "has recovered; it last failed"
            remarks.append(f"{health.table} {label} {ago(health.last_error_at)}: {health.last_error}")
        if health.state == "failed" and health.rows is not None:
            remarks.append(f"{health.table}: {plain_effect(health)}")
        if health.state == "failed" and health.rows is None and not health.loaded_at:
            remarks.append(f"{health.table} was never loaded. To hide it, list it under retired in meltano.yml.")
    for line in ["", *remarks] if remarks else []:
        echo(line)


def _events(lateness: Lateness) -> str:
    text = f"newest event {ago(lateness.newest_event)}"
    figures = {"median": lateness.median_seconds, "p95": lateness.p95_seconds, "at most": lateness.max_seconds}
    known = ", ".join(f"{span(seconds)} {name}" for name, seconds in figures.items() if seconds is not None)
    return f"{text}; lateness {known}" if known else text
