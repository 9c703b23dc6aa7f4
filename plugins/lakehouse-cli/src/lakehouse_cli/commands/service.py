"""`lakehouse service` runs a project unattended."""

import os
import signal
import sys
import threading

import click

from lakehouse_cli.commands.options import context_options, listen_options
from lakehouse_cli.jobs.service_state import service_folder
from lakehouse_cli.output import echo
from lakehouse_cli.page.server import PageServer
from lakehouse_cli.project.context import CliContext
from lakehouse_cli.service.config import read_config
from lakehouse_cli.service.loop import Service, lock_project
from lakehouse_kit import ConnectorError


@click.command("service")
@listen_options
@context_options
def command(host: str, port: int) -> None:
    """Serve the page, and run the schedules, file triggers, followers and maintenance of meltano.yml.

    It retries failed runs, sends the alerts, and reloads meltano.yml and .env when they change.
    """
    config = read_config()
    if config.context.has_uri:
        raise ConnectorError("The service loads where meltano.yml says.", "Drop --uri.")
    signals: list[int] = []
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, lambda received, _: signals.append(received))
    lock = lock_project(config.context)
    server = PageServer(config.context.settings, host, port)
    service = Service(config, server.token)
    threading.Thread(target=server.serve, args=[service.page], daemon=True).start()
    _announce(server, config.context)
    service.run(lambda: bool(signals))
    lock.release()


def _announce(server: PageServer, context: CliContext) -> None:
    if server.has_own_token:
        echo(f"Open {server.url} and enter your token.")
    elif sys.stdout.isatty():
        echo(f"Open {server.link}")
        echo("The link holds until the service stops. Set LAKEHOUSE_TOKEN for one that lasts.")
    else:  # this output is a log, which must not hold the token
        path = service_folder(context.project) / "link.txt"
        with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            print(server.link, file=file)
        echo(f"The page is at {server.url} and its link is in {path}. Set LAKEHOUSE_TOKEN for one that lasts.")
