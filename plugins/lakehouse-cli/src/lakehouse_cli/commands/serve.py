"""`lakehouse serve` serves the page."""

import ipaddress
import logging
import re
import secrets
import socket

import click
import waitress

from lakehouse_cli.commands.options import context_options
from lakehouse_cli.output import echo
from lakehouse_cli.page.app import create_app
from lakehouse_cli.project.context import CliContext
from lakehouse_kit import ConnectorError


@click.command("serve")
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8750, help="0 takes a free one.")
@context_options
def command(host: str, port: int) -> None:
    """Serve a page with the tables' freshness, the history, and a Run now button per job.

    The token is the utility's `token` setting (LAKEHOUSE_TOKEN), or else a new one at each start.
    """
    context = CliContext()
    token = (context.settings.token or "").strip() or secrets.token_urlsafe(24)
    if not re.fullmatch(r"[!-~]{16,200}", token):
        raise ConnectorError("The token must be 16 to 200 ASCII characters with no space.", "Change LAKEHOUSE_TOKEN.")
    app = create_app(context, token)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ConnectorError(f"Cannot listen on {host}:{port} ({error.strerror}).", "Try --port or --host.") from None
    bound, port = listener.getsockname()[:2]
    address = ipaddress.ip_address(bound)
    shown = socket.gethostname() if address.is_unspecified else f"[{host}]" if ":" in host else host
    if not address.is_loopback:
        echo("Other machines can reach this page, and HTTP sends its token in clear. Put TLS in front of it.", err=True)
    if context.settings.token:
        echo(f"Open http://{shown}:{port}/ and enter your token. Ctrl-C stops the page.")
    else:  # a browser keeps what follows the # to itself, so the token is in no request line and no proxy's log
        echo(f"Open http://{shown}:{port}/#token={token}")
        echo("The link holds until Ctrl-C stops the page. Set LAKEHOUSE_TOKEN for one that lasts.")
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    waitress.serve(app, sockets=[listener], threads=8, max_request_body_size=1024, ident="lakehouse", _quiet=True)
