"""`lakehouse runs` lists past runs."""

from functools import partial

import click

from lakehouse_cli.commands.options import report_options
from lakehouse_cli.output import echo, print_json, print_table, span, state_cell
from lakehouse_cli.project.context import CliContext
from lakehouse_cli.project.meltano_runs import meltano_runs
from lakehouse_cli.project.settings import matches
from lakehouse_cli.tables.audit_entries import FAILED, AuditEntry
from lakehouse_cli.tables.history import History
from lakehouse_cli.tables.run_list import RunList
from lakehouse_kit import ConnectorError, excerpt

_ERROR_WIDTH = 80


@click.command("runs")
@click.argument("run_id", required=False)
@click.option("--table", help="Only runs into this table; a name or a pattern.")
@click.option("--failed", is_flag=True, help="Only failures.")
@click.option("--limit", type=click.IntRange(1, 10**9), default=20, help="The most lines.")
@report_options
def command(run_id: str | None, table: str | None, failed: bool, limit: int, as_json: bool) -> None:
    """Show the history of runs, newest first, or all about one.

    RUN_ID may be cut short.
    """
    context = CliContext()
    history = History(context.lakehouse(), partial(meltano_runs, context))
    if history.warning:
        echo(f"Warning: {history.warning}", err=True)
    runs, tables, status = RunList(history), None, FAILED if failed else None
    if table and not (tables := [name for name in (*runs.tables, *history.data_tables) if matches(name, table)]):
        raise ConnectorError(f"No run went into {table!r}.", "`lakehouse status` lists the tables.")
    if run_id:
        entries = [
            entry
            for entry in runs.run(history.whole_id(run_id))
            if status in (None, entry["execution_status"]) and (not tables or set(tables) & set(entry["tables"]))
        ]
    else:
        entries = runs.entries(limit, tables=tables, status=status)
    if as_json:
        print_json(entries)
    elif not entries:
        echo("No such run is on record.")
    elif run_id:
        for entry in entries:
            shown = entry | {"tables": ", ".join(entry["tables"])}
            details = [(name, value) for name, value in shown.items() if value is not None and name != "stream"]
            print_table([entry["stream"] or "(no stream)", ""], details)
            echo()
    else:
        headers = ["Run", "Started", "Took", "Table", "Status", "Rows", "Verified", "Proof", "Error"]
        print_table(headers, map(_line, entries), right=["Took", "Rows"])
        if any(len(entry["error"] or "") > _ERROR_WIDTH for entry in entries):
            echo("`lakehouse runs RUN_ID` shows an error in full.")


def _line(entry: AuditEntry) -> list[object]:
    return [
        entry["pipeline_run_id"][:13],
        entry["started_at"],
        None if entry["duration_seconds"] is None else span(entry["duration_seconds"]),
        excerpt(", ".join(entry["tables"]), _ERROR_WIDTH),
        state_cell(entry["execution_status"]),
        entry["rows_written"],
        entry["verified"],
        entry["proof"],
        entry["error"] and excerpt(entry["error"], _ERROR_WIDTH),
    ]
