"""The options that commands share."""

import re
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_PLACE = {
    "--uri": "The lakehouse's folder or address. Default: the loader's uri in meltano.yml.",
    "--project": "The folder of meltano.yml. Default: this one, or the nearest above.",
    "--environment": "The Meltano environment. Default: the project's own.",
}

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
timeout_option = click.option(
    "--timeout", type=click.FloatRange(0.1, 86400), default=60, show_default=True, help="Seconds to wait for a source."
)


def context_options(command: F) -> F:
    """They may stand before or after the command's name. `CliContext.current` reads them."""

    def keep(context: click.Context, option: click.Parameter, value: str | None) -> None:
        if value is not None:
            if not value.strip():  # a script's unset variable must not lead to the project's real lakehouse
                raise click.BadParameter("it is empty.")
            context.meta[f"lakehouse.{option.name}"] = value.strip()

    for name, text in reversed(_PLACE.items()):
        command = click.option(name, help=text, expose_value=False, callback=keep)(command)
    return command


def parse_duration(text: str) -> timedelta:
    """`90m`, `26h`, `1.5 days` or `1d 2h`."""
    part = r"(\d{1,6}(?:\.\d+)?) *(s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?|w|weeks?) *"
    spelled = text.strip().lower()
    if not re.fullmatch(f"(?:{part}){{1,5}}", spelled):
        raise ValueError(f"{text!r} is not a length of time. Give a number and a unit, such as 90m, 26h or 7d.")
    lengths = (timedelta(**{_UNITS[unit[0]]: float(number)}) for number, unit in re.findall(part, spelled))
    return sum(lengths, timedelta())


def duration_option(name: str, **settings: Any) -> Callable[[F], F]:
    return click.option(name, type=parse_duration, metavar="TIME", **settings)
