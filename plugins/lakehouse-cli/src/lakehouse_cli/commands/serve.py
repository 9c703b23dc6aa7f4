"""`lakehouse serve` serves the page."""

import click

from lakehouse_cli.commands.options import context_options, listen_options
from lakehouse_cli.output import echo
from lakehouse_cli.page.app import create_app
from lakehouse_cli.page.server import PageServer
from lakehouse_cli.project.context import CliContext


@click.command("serve")
@listen_options
@context_options
def command(host: str, port: int) -> None:
    """Serve the status page alone, with none of the service's schedules.

    The token is the utility's `token` setting (LAKEHOUSE_TOKEN), or else a new one at each start.
    """
    context = CliContext()
    context.lakehouse(create=True)  # refuses one that cannot be reached
    server = PageServer(context.settings, host, port)
    app = create_app(context, server.token)
    if server.has_own_token:
        echo(f"Open {server.url} and enter your token. Ctrl-C stops the page.")
    else:
        echo(f"Open {server.link}")
        echo("The link holds until Ctrl-C stops the page. Set LAKEHOUSE_TOKEN for one that lasts.")
    server.serve(app)
