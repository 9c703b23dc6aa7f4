"""The options that commands share."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import click

from lakehouse_kit import parse_duration

F = TypeVar("F", bound=Callable[..., Any])

_CONTEXT_OPTIONS = {
    "--uri": "The lakehouse's folder or address. Default: the loader's uri in meltano.yml.",
    "--project": "The folder of meltano.yml. Default: this one, or the nearest above.",
    "--environment": "The Meltano environment. Default: the project's own.",
}

duration_option = partial(click.option, type=parse_duration, metavar="TIME")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
timeout_option = click.option(
    "--timeout", type=click.FloatRange(0.1, 86400), default=60, help="Seconds to wait for a source."
)


def context_options(command: F) -> F:
    """Add the options that `CliContext` reads. They may stand before or after the command's name."""

    def remember(context: click.Context, option: click.Parameter, value: str | None) -> None:
        if value is not None:
            if not value.strip():  # a script's unset variable must not lead to the project's real lakehouse
                raise click.BadParameter("it is empty.")
            context.meta[f"lakehouse.{option.name}"] = value.strip()

    for name, text in reversed(_CONTEXT_OPTIONS.items()):
        command = click.option(name, help=text, expose_value=False, callback=remember)(command)
    return command


def report_options(command: F) -> F:
    """Add --json and the context's options."""
    return json_option(context_options(command))


def listen_options(command: F) -> F:
    """Add the page's --host and --port."""
    command = click.option("--port", type=click.IntRange(0, 65535), default=8750, help="0 takes a free one.")(command)
    return click.option("--host", default="127.0.0.1", help="The address to listen on.")(command)
