"""Runs a job in the foreground, and shows its progress and its result."""

from operator import itemgetter

import msgspec
from msgspec.structs import replace
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from lakehouse_cli.jobs.meltano_process import Process
from lakehouse_cli.jobs.run_store import JobRun, RunStore
from lakehouse_cli.jobs.runner import Runner
from lakehouse_cli.output import echo, plain, print_json, print_table, span, state_cell
from lakehouse_cli.project.context import CliContext
from lakehouse_cli.refresh import refresh_after_load
from lakehouse_cli.tables.audit_entries import is_empty_dead_letter, label_of, rows_written


def run_and_show(
    context: CliContext, job: str, run_id: str, options: list[str], meltano: Process, *, as_json: bool
) -> JobRun:
    runner = Runner(context, context.job(job), run_id, meltano)
    console = Console(stderr=True)
    columns = (SpinnerColumn(), BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=console, transient=True, disable=as_json or not console.is_terminal) as progress:
        task = progress.add_task("Starting", total=None)
        for line in runner.run(options):
            status, fraction = runner.job_run.message, runner.job_run.fraction
            if line and line.level == "info" and not progress.disable:  # on a terminal, only problems stay in view
                status = line.text
            elif line and not as_json:
                console.out(plain(line.text), highlight=False)
            total = None if fraction is None else 1.001  # a full bar would stop the clock before the commit
            progress.update(task, description=plain(status), total=total, completed=fraction or 0)
    run = _refreshed(context, runner.job_run)
    if as_json:
        internal = ("process", "meltano", "message", "fraction")
        print_json({key: value for key, value in msgspec.structs.asdict(run).items() if key not in internal})
    else:
        _print(run)
    return run


def _refreshed(context: CliContext, run: JobRun) -> JobRun:
    """A semantic model can take long, so the job may already run again meanwhile."""
    if errors := [] if run.was_stopped else refresh_after_load(context, run.streams):
        run = replace(run, refresh_errors=errors)
        RunStore(context.project, run.job).save(run, is_latest=False)
    return run


def _print(run: JobRun) -> None:
    if entries := [entry for entry in run.streams if not is_empty_dead_letter(entry)]:
        figures = itemgetter("rows_transferred", "source_rows", "verified", "proof", "schema_changes")
        rows = [
            [label_of(one), state_cell(one["execution_status"]), rows_written(one), *figures(one)] for one in entries
        ]
        headers = [
            "Table",
            "Status",
            "Rows written",
            "Received",
            "At the source",
            "Verified",
            "Proof",
            "Schema changes",
        ]
        print_table(headers, rows, right=headers[2:5])
    if run.finished_at and run.state != "busy":
        took = span((run.finished_at - run.started_at).total_seconds())
        echo(f"Job {run.job!r} {run.state} after {took}. Run id: {run.run_id}")
    if run.error:
        echo(f"Error: {run.error}", err=True)
        if run.finished_at:
            echo(f"The whole log is in {run.log}", err=True)
    for error in run.refresh_errors:
        echo(f"Error: {error}", err=True)
