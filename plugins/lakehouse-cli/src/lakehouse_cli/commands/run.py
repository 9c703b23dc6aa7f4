"""`lakehouse run` runs a job."""

import sys
import uuid

import click

from lakehouse_cli.commands.options import report_options
from lakehouse_cli.jobs import meltano_process


@click.command("run")
@click.argument("job")
@click.option("--run-id", type=click.UUID, envvar="MELTANO_RUN_ID", help="The run's id. Default: a new one.")
@click.option("--full-refresh", is_flag=True, help="Ignore the bookmarks of earlier runs.")
@click.option("--timeout", type=click.IntRange(1), help="Stop the run after this many seconds.")
@report_options
def command(job: str, run_id: uuid.UUID | None, full_refresh: bool, timeout: int | None, as_json: bool) -> None:
    """Run a job of meltano.yml, and make sure that the audit log records it.

    It then refreshes the reports and sends the alerts, if those are set up.
    """
    options = ["--full-refresh"] * full_refresh + ([f"--timeout={timeout}"] if timeout else [])
    meltano = meltano_process.start()
    # These are slow, so they are imported while Meltano starts.
    from lakehouse_cli.alerts.check import alert_after_run
    from lakehouse_cli.jobs.foreground import run_and_show
    from lakehouse_cli.output import echo
    from lakehouse_cli.project.context import CliContext

    context = CliContext()
    run = run_and_show(context, job, str(run_id or uuid.uuid4()), options, meltano, as_json=as_json)
    for warning in alert_after_run(context, run):
        echo(f"Warning: {warning}", err=True)
    if run.state != "succeeded" or run.refresh_errors:
        sys.exit(1)
