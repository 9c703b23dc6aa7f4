"""`lakehouse init` makes a Meltano project."""

import shlex
import warnings
from contextlib import suppress
from pathlib import Path

import click
from tzlocal import get_localzone_name

from lakehouse_cli.new_project import connectors, skeleton
from lakehouse_cli.output import echo
from lakehouse_cli.project.settings import UtilitySettings
from lakehouse_kit import ConnectorError


@click.command("init")
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False))
@click.option("--time-zone", metavar="ZONE", help="Of the schedules, such as Europe/London. Default: this machine's.")
def command(folder: str, time_zone: str | None) -> None:
    """Make a Meltano project that uses the installed connectors.

    It overwrites nothing. In an existing project, such as a fresh clone, it writes only what is missing.
    """
    if not folder.strip():
        raise click.BadParameter("it is empty. For this folder, give a dot.", param_hint="DIR")
    root = Path(folder).expanduser()
    zone = _machines_zone() if time_zone is None else UtilitySettings(time_zone=time_zone).zone.key
    executables = skeleton.installed()
    try:
        changed = skeleton.write(root, executables, zone)
    except OSError as error:
        remedy = "Choose a folder that you can write to."
        raise ConnectorError(f"Cannot write {error.filename}: {error.strerror}.", remedy) from None
    if root / "meltano.yml" not in changed:
        written = ", ".join(str(path.relative_to(root)) for path in changed)
        outcome = f"Added what it lacked: {written}." if changed else "Nothing was changed."
        echo(f"{root.absolute()} is a project already, and meltano.yml stays as it is. {outcome}")
        return
    echo(f"Made a project in {root.absolute()}, with {', '.join(executables)}. Its time zone is {zone}.")
    if missing := [tap for tap in connectors.TAPS if tap not in executables]:
        echo(f"Not installed: {', '.join(missing)}. You can install them later.")
    echo("Add a database, an API or an event hub:")
    if not root.samefile("."):
        echo(f"  cd {shlex.quote(str(root))}")
    echo(f"  {connectors.own_command()} add-source postgresql://USER@HOST/DATABASE --ask password")


def _machines_zone() -> str:
    with suppress(LookupError, ValueError, ConnectorError), warnings.catch_warnings(action="ignore"):
        return UtilitySettings(time_zone=get_localzone_name() or "UTC").zone.key
    return "UTC"
