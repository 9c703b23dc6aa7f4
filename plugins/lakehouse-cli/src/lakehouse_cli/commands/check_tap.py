"""`lakehouse check-tap` runs the conformance suite."""

import sys
from typing import Any

import click
from msgspec.structs import astuple

from lakehouse_cli.commands.options import json_option
from lakehouse_cli.output import count, print_checks, print_json
from lakehouse_kit.conformance import CHECKS, Suite
from lakehouse_kit.runtime.command import read_json_object


@click.command("check-tap")
@click.argument("command", metavar="EXECUTABLE", nargs=-1, required=True)
@click.option(
    "--config", required=True, metavar="FILE", help="The tap's config, for a small source that does not change."
)
@click.option("--catalog", metavar="FILE", help="The streams to check. Default: all that the tap discovers.")
@click.option("--properties", is_flag=True, help="Pass the catalog as --properties, as the oldest taps want it.")
@click.option("--secret", "secrets", multiple=True, metavar="SETTING", help="One more setting that must not show.")
@click.option("--skip", multiple=True, type=click.Choice(CHECKS), help="A check to leave out.")
@click.option("--max-resumes", type=click.IntRange(1), default=20, help="STATEs to resume from.")
@click.option("--timeout", type=click.FloatRange(0.1, 86400), default=300, help="Seconds a run.")
@click.option("--allow-change-log", is_flag=True, help="Read LOG_BASED streams, which moves their replication slot.")
@json_option
def command(config: str, catalog: str | None, properties: bool, skip: list[str], as_json: bool, **options: Any) -> None:
    """Check that a Singer tap loses no rows and shows no secrets.

    It reads the source about ten times, once with wrong credentials, and loads nothing.
    A longer command goes after `--`: lakehouse check-tap --config tap.json -- python -m my_tap
    """
    options["catalog"] = None if catalog is None else read_json_object(catalog)
    options["catalog_option"] = "--properties" if properties else "--catalog"
    with Suite(config=read_json_object(config), **options) as suite:
        findings = [suite.check(name) for name in CHECKS if name not in skip]
    failed = sum(finding.result == "failed" for finding in findings)
    if as_json:
        print_json({"ok": not failed, "checks": findings})
    else:
        print_checks(map(astuple, findings), f"{count(failed, 'check')} failed." if failed else "No check failed.")
    if failed:
        sys.exit(1)
