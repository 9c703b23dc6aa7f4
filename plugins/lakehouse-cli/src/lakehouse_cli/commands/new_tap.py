"""`lakehouse new-tap` writes a new tap."""

import shlex
from pathlib import Path

import click

from lakehouse_cli.output import echo
from lakehouse_cli.scaffold import origin
from lakehouse_cli.scaffold.package import DEFINE, KINDS, Package, tap_name


@click.command("new-tap")
@click.argument("name")
@click.option("--kind", type=click.Choice(KINDS), default="rest", help="A stream file, or Python.")
@click.option("--directory", type=click.Path(path_type=Path), help="Where to write it. Default: ./tap-NAME.")
@click.option("--kit-url", metavar="URL", help="Git URL or clone of Lakehouse Connectors. Default: this command's own.")
def command(name: str, kind: str, directory: Path | None, kit_url: str | None) -> None:
    """Start a tap: a package with tests, a README, a CI workflow and a Meltano definition."""
    name = tap_name(name)
    source = origin.installed() if kit_url is None else origin.given(kit_url)
    package = Package(name, kind, (directory or Path(name)).expanduser(), source)
    package.write()
    steps = [f"cd {shlex.quote(str(package.folder))}", "python3 -m venv .venv", ".venv/bin/pip install -e '.[test]'"]
    steps += [] if package.define() else [f".venv/bin/python {DEFINE}"]
    echo(f"Made {name}. It takes the kit from {source.url}")
    if source.is_local:
        echo("Only this machine has that address. Before you publish, put a shared git URL in pyproject.toml.")
    echo("Run its tests, then see its README.md:")
    for step in (*steps, ".venv/bin/pytest"):
        echo(f"  {step}")
