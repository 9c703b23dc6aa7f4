"""The `lakehouse` command."""

import atexit
import gc
import os
import signal
import sys
import traceback
from importlib import import_module

import click

from lakehouse_cli.commands.options import context_options
from lakehouse_kit import describe
from lakehouse_kit.secrets import redact, redact_logs

#: Each is a module under `commands`, imported when it is used.
COMMANDS = (
    "init",
    "add-source",
    "status",
    "runs",
    "query",
    "reconcile",
    "restore",
    "preview",
    "doctor",
    "run",
    "service",
    "alerts",
    "refresh",
    "watch",
    "serve",
    "maintain",
    "add-receipts",
    "import-fabric",
    "new-tap",
    "check-tap",
)
_HELP = {"help_option_names": ["-h", "--help"], "max_content_width": 120, "show_default": True}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"lakehouse_cli.commands.{cmd_name.replace('-', '_')}").command
        return command


@click.group(cls=Commands, context_settings=_HELP)
@click.version_option(package_name="lakehouse-cli")
@context_options
def lakehouse() -> None:
    """See whether the loads were right, and start them on demand."""


def main() -> None:
    # Most objects come from imports and live to the end, so looking for garbage often, or at exit, is lost time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    redact_logs()
    # Exit by an exception, so that taps are stopped and temporary files removed.
    signal.signal(signal.SIGTERM, lambda signum, _: sys.exit(128 + signum))
    try:
        lakehouse()
    except Exception as error:
        if os.environ.get("LAKEHOUSE_LOGLEVEL", "").lower() == "debug":
            click.echo(redact("".join(traceback.format_exception(error))), err=True)
        click.echo(f"Error: {describe(error)}", err=True)
        sys.exit(1)
