"""`lakehouse watch`."""

import signal
import sys
import time
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

import click
import msgspec
from filelock import Timeout

from lakehouse_cli import output
from lakehouse_cli.commands.options import context_options, json_option
from lakehouse_cli.jobs.run_store import RunStore
from lakehouse_cli.jobs.triggers import FOLDER, Event, Trigger
from lakehouse_cli.project.context import CliContext
from lakehouse_kit import ConnectorError
from lakehouse_kit.errors import describe


@click.command("watch")
@click.argument("jobs", nargs=-1)
@click.option(
    "--interval", type=click.FloatRange(0.05, 86400), default=5, show_default=True, help="Seconds between looks."
)
@click.option("--once", is_flag=True, help="Run what is waiting and exit, with 1 if a run did not succeed.")
@json_option
@context_options
def command(jobs: tuple[str, ...], interval: float, once: bool, as_json: bool) -> None:
    """Start a job when a file appears under Files/triggers/<job>/.

    It only polls the lakehouse, and listens on no port. JOBS default to all in meltano.yml.
    """
    context = CliContext.current()
    project, lakehouse = context.project, context.lakehouse(create=True)
    names = [context.job(name).name for name in dict.fromkeys(jobs)] or context.job_names()
    if not names:
        raise ConnectorError("meltano.yml has no job for this lakehouse.", "Add one with `meltano job add`.")
    told: dict[str, Event] = {}
    failures: set[str] = set()
    stops: list[int] = []

    def tell(event: Event) -> None:
        if event == told.get(event.job):  # an outage is told once
            return
        told[event.job] = event
        now = datetime.now(UTC)
        if as_json:
            click.echo(output.to_json({"at": now, **msgspec.structs.asdict(event)}))
        else:
            detail = event.error or (", ".join(event.triggers) if event.event == "started" else event.run_id)
            output.echo(f"{now:%Y-%m-%d %H:%M:%S}Z {event.job} {event.event}: {detail}")
        if event.event in ("failed", "postponed", "error"):
            failures.add(event.job)

    with ExitStack() as held:
        triggers = []
        for name in names:
            records = RunStore(project, name)
            try:
                held.enter_context(records.lock("watch").acquire(timeout=0))
            except Timeout:
                raise ConnectorError(f"Another `lakehouse watch` is watching {name!r}.", "Stop it first.") from None
            triggers.append(Trigger(lakehouse, records, tell))
            if "://" not in lakehouse.uri:
                Path(lakehouse.uri, FOLDER, name).mkdir(parents=True, exist_ok=True)
        for signum in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signum, lambda received, _: stops.append(received))
        output.echo(f"Watching {lakehouse.uri}/{FOLDER}/ for: {', '.join(names)}", err=True)
        while not stops:
            for trigger in triggers:
                try:
                    trigger.step()
                except Exception as error:  # the store may be back at the next look
                    trigger.is_active = False
                    tell(Event(job=trigger.job, event="error", error=describe(error)))
            if once and not any(trigger.is_active for trigger in triggers):
                break
            next_look = time.monotonic() + interval
            while not stops and time.monotonic() < next_look:
                time.sleep(0.05)
        for trigger in triggers:
            trigger.stop()
        for trigger in triggers:
            trigger.wait()
    if once and (failures or stops):
        sys.exit(1)
