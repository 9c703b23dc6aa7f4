"""`lakehouse run` runs a job."""

import sys
import uuid

import click
import msgspec
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from lakehouse_cli import output
from lakehouse_cli.commands.options import report_options
from lakehouse_cli.jobs.run_store import JobRun
from lakehouse_cli.jobs.runner import Runner
from lakehouse_cli.output import echo
from lakehouse_cli.project.context import CliContext
from lakehouse_cli.tables.history import label_of


@click.command("run")
@click.argument("job")
@click.option("--run-id", type=click.UUID, envvar="MELTANO_RUN_ID", help="The run's id. Default: a new one.")
@click.option("--full-refresh", is_flag=True, help="Ignore the bookmarks of earlier runs.")
@click.option("--timeout", type=click.IntRange(1), help="Stop the run after this many seconds.")
@report_options
def command(job: str, run_id: uuid.UUID | None, full_refresh: bool, timeout: int | None, as_json: bool) -> None:
    """Run a job of meltano.yml, and make sure that the audit log records it."""
    context = CliContext.current()
    runner = Runner(context, context.job(job), str(run_id or uuid.uuid4()))
    options = ["--full-refresh"] * full_refresh + ([f"--timeout={timeout}"] if timeout else [])
    console = Console(stderr=True)
    columns = (SpinnerColumn(), BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=console, transient=True, disable=as_json or not console.is_terminal) as progress:
        task = progress.add_task("Starting", total=None)
        for line in runner.run(options):
            run, status = runner.job_run, runner.job_run.message
            if line and line.level == "info" and not progress.disable:  # on a terminal, only problems stay in view
                status = line.text
            elif line and not as_json:
                console.out(output.plain(line.text), highlight=False)
            total = None if run.fraction is None else 1.001  # a full bar would stop the clock before the commit
            progress.update(task, description=output.plain(status), total=total, completed=run.fraction or 0)
    run = runner.job_run
    if as_json:
        internal = ("pid", "process_started", "message", "fraction")
        output.print_json({key: value for key, value in msgspec.structs.asdict(run).items() if key not in internal})
    else:
        _print(run)
    if run.state != "succeeded":
        sys.exit(1)


def _print(run: JobRun) -> None:
    if run.streams:
        rows = [
            [
                label_of(entry),
                output.state(entry["execution_status"]),
                *(entry[name] for name in ("rows_transferred", "source_rows", "verified", "proof", "schema_changes")),
            ]
            for entry in run.streams
        ]
        headers = ["Table", "Status", "Rows", "At the source", "Verified", "Proof", "Schema changes"]
        output.print_table(headers, rows, right=headers[2:4])
    if run.finished_at and run.state != "busy":
        took = output.span((run.finished_at - run.started_at).total_seconds())
        echo(f"Job {run.job!r} {run.state} after {took}. Run id: {run.run_id}")
    if run.error:
        echo(f"Error: {run.error}", err=True)
        if run.finished_at:
            echo(f"The whole log is in {run.log}", err=True)
