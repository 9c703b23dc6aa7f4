"""`lakehouse add-receipts` makes Meltano run an extractor under `with-receipts`."""

import os

import click

from lakehouse_cli.commands.options import context_options
from lakehouse_cli.output import echo
from lakehouse_cli.project.context import CliContext
from lakehouse_cli.project.meltano_project import Project, known
from lakehouse_cli.receipts import launcher
from lakehouse_kit import ConnectorError


@click.command("add-receipts")
@click.argument("extractors", nargs=-1, required=True)
@click.option("--remove", is_flag=True, help="Run the tap on its own again.")
@context_options
def command(extractors: tuple[str, ...], remove: bool) -> None:
    """Run another project's tap under with-receipts, so that a crash fails its load.

    A full-table stream then replaces its table in one commit. The command sets the extractor's `executable` to a
    script that it writes under plugins/with-receipts/. Its name, settings, selection and state stay as they are.
    """
    if os.name == "nt" and not remove:
        raise ConnectorError("The script that starts with-receipts needs a POSIX shell.", "Use Meltano under WSL.")
    project = CliContext().project
    for name in [known(name, project.extractors, "extractor") for name in extractors]:
        (_remove if remove else _add)(CliContext().project, name)  # read again, as an earlier one may be its parent


def _add(project: Project, name: str) -> None:
    if project.is_kit_tap(name):
        echo(f"{name} sends its own receipts, so nothing was changed.")
    elif changed := launcher.add(project, name):
        echo(f"with-receipts is on for {_with_heirs(project, name)}.")
        echo(f"Commit {' and '.join(os.path.relpath(path, project.root) for path in changed)}.")
        folder = project.bin_folder(name)
        if folder and not folder.is_relative_to(project.root):
            warning = "Meltano's plugins are installed outside the project, so `executable` fits only this layout."
            echo(f"Warning: {warning} Run the command again wherever the folders differ.", err=True)
    else:
        echo(f"with-receipts is already on for {name}.")


def _remove(project: Project, name: str) -> None:
    heirs = _with_heirs(project, name)
    echo(f"with-receipts is off for {heirs}." if launcher.remove(project, name) else f"{name} has no with-receipts.")


def _with_heirs(project: Project, name: str) -> str:
    return ", ".join(other for other in project.extractors if name in project.executable_sources(other))
