"""`lakehouse watch` polls for trigger files."""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import UTC, datetime

import click
import msgspec

from lakehouse_cli.commands.options import report_options
from lakehouse_cli.jobs.run_store import RunStore
from lakehouse_cli.jobs.triggers import FOLDER, Event, Trigger, lock_triggers
from lakehouse_cli.output import echo, to_json
from lakehouse_cli.project.context import CliContext
from lakehouse_kit import ConnectorError, describe


@click.command("watch")
@click.argument("jobs", nargs=-1)
@click.option("--interval", type=click.FloatRange(0.05, 86400), default=5, help="Seconds between polls.")
@click.option("--once", is_flag=True, help="Run what is waiting and exit, with 1 if a run did not succeed.")
@report_options
def command(jobs: tuple[str, ...], interval: float, once: bool, as_json: bool) -> None:
    """Start a job when a file appears under Files/triggers/<job>/.

    It only polls the lakehouse, and listens on no port. JOBS default to all in meltano.yml.
    """
    context = CliContext()
    project, lakehouse = context.project, context.lakehouse(create=True)
    names = [context.job(name).name for name in dict.fromkeys(jobs)] or context.job_names()
    if not names:
        raise ConnectorError("meltano.yml has no job for this lakehouse.", "Add one with `meltano job add`.")
    last_events: dict[str, Event] = {}
    has_failed, signals = False, list[int]()
    with ExitStack() as locks:
        triggers = []
        for name in names:
            runs = RunStore(project, name)
            locks.callback(lock_triggers(runs).release)
            triggers.append(Trigger(lakehouse, runs))
        for signum in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signum, lambda received, _: signals.append(received))
        echo(f"Watching {lakehouse.uri}/{FOLDER}/ for: {', '.join(names)}", err=True)
        while not signals:
            events = [event for trigger in triggers for event in _poll(trigger)]
            for event in events:
                if event != last_events.get(event.job):  # an outage is reported once
                    _print(event, as_json)
                last_events[event.job] = event
                has_failed |= event.event in ("failed", "postponed", "error")
            unreachable = {event.job for event in events if event.event == "error"}
            if once and not any(trigger.is_active and trigger.job not in unreachable for trigger in triggers):
                break
            next_poll = time.monotonic() + interval
            while not signals and time.monotonic() < next_poll:
                time.sleep(0.05)
        running = [trigger.process for trigger in triggers if trigger.process]
        for process in running:
            process.terminate()
        for process in running:
            process.wait()
    if once and (has_failed or signals):
        sys.exit(1)


def _poll(trigger: Trigger) -> Iterator[Event]:
    try:
        yield from trigger.poll()
    except Exception as error:  # the store may be back at the next poll
        yield Event(trigger.job, "error", error=describe(error))


def _print(event: Event, as_json: bool) -> None:
    now = datetime.now(UTC)
    if as_json:
        click.echo(to_json({"at": now, **msgspec.structs.asdict(event)}))
    else:
        detail = event.error or (", ".join(event.triggers) if event.event == "started" else event.run_id)
        echo(f"{now:%Y-%m-%d %H:%M:%S}Z {event.job} {event.event}: {detail}")
