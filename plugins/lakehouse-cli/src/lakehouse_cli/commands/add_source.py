"""`lakehouse add-source` adds a source from its URL."""

import json
import os
import re
import sys
from typing import Any
from zoneinfo import ZoneInfo

import click
import yaml

from lakehouse_cli.commands.options import context_options, timeout_option
from lakehouse_cli.new_project import connectors, urls
from lakehouse_cli.new_project.entries import Connector, NewEntries
from lakehouse_cli.new_project.probe import Stream, probe
from lakehouse_cli.new_project.source import Source
from lakehouse_cli.output import count, echo, print_table
from lakehouse_cli.project.context import CliContext
from lakehouse_cli.project.cron import Cron
from lakehouse_cli.project.files import DOTENV
from lakehouse_cli.project.variables import slug
from lakehouse_kit import ConnectorError
from target_lakehouse_delta.public import table_name

MAX_SHOWN = 30
_EVENTS_INTERVAL = "*/5 * * * *"  # a hub may keep its events for as little as an hour


@click.command("add-source")
@click.argument("words", metavar="[URL]", nargs=-1)
@click.option("--name", help="Of its job and its schema in the lakehouse. Default: from the URL.")
@click.option("--schedule", help="Cron, @hourly, @weekly or none. Default: @daily, and 5 minutes for an event hub.")
@click.option("--select", "patterns", multiple=True, metavar="STREAM", help="Load only these, as in 'sales-*'.")
@click.option("--set", "settings", multiple=True, metavar="SETTING=VALUE", help="A setting of the tap.")
@click.option("--ask", "secrets", multiple=True, metavar="SETTING", help="Prompt for a secret, such as password.")
@timeout_option
@context_options
def command(
    words: tuple[str, ...],
    name: str | None,
    schedule: str | None,
    patterns: tuple[str, ...],
    settings: tuple[str, ...],
    secrets: tuple[str, ...],
    timeout: float,
) -> None:
    """Test a database, an API or an event hub, and add it with a job and a schedule.

    URL is postgresql://user@host/database, mysql://…, mssql://…, sqlite:///file.db, another SQLAlchemy URL, an API's
    https://… endpoint, or an event hub's connection string. Its secrets go to .env. To keep them out of the shell's
    history, leave out the URL and paste it at the prompt, or use --ask.
    """
    if len(words) > 1:  # click's own error would quote the others, which may be parts of a password
        raise ConnectorError("There is more than one URL.", "If it has spaces, put it in single quotes.")
    context = CliContext()
    if not context.has_project:
        raise ConnectorError("There is no meltano.yml in or above this folder.", "Make one with `lakehouse init DIR`.")
    has_auth = any(re.match(r"auth\b", setting) for setting in (*settings, *secrets))
    source = urls.parse(words[0] if words else _ask("URL"), context.project.root, has_auth=has_auth)
    connector = Connector(context.project, source.taps)
    for setting in settings:
        source.set(*_setting(setting, connector), connector.definition)
    for setting in secrets:
        if not re.fullmatch(r"[\w.-]+", setting):
            raise ConnectorError("--ask takes only a setting's name.", "Write it as --ask password.")
        source.set(setting, _ask(setting), connector.definition, is_secret=True)
    interval = _interval(schedule, source)
    entries = NewEntries(context, _name(name, source), source, connector)
    streams, warnings = probe(entries.launch, patterns, timeout)
    entries.save(patterns, interval)
    _report(context, entries, streams, warnings)
    own = connectors.own_command()
    if source.config.get("follow"):
        echo(f"To follow it, keep this running: {own} service")
        return
    echo(f"To load it now, run: {own} run {entries.name}")
    if interval:
        echo(f"To load it on its schedule ({interval}, {context.settings.time_zone}), keep this running: {own} service")


def _ask(what: str) -> str:
    """Prompt without echo, or take a line of a pipe."""
    answer = click.prompt(what, hide_input=True, err=True) if sys.stdin.isatty() else sys.stdin.readline()
    if not (answer := answer.rstrip("\r\n")):
        raise ConnectorError(f"No {what} was given.", "Run this in a terminal, or pipe it in as one line.")
    return str(answer)


def _setting(text: str, connector: Connector) -> tuple[str, Any]:
    """The value is YAML, unless the setting takes text."""
    name, equals, value = text.partition("=")
    if not (equals and re.fullmatch(r"[\w.$-]+", name)):
        raise ConnectorError("--set takes SETTING=VALUE.", "Write it as --set ssl_mode=require.")
    kinds = {one["name"]: one["kind"] for one in connector.definition["settings"]}
    if kinds.get(name) in ("string", "date_iso8601") or not re.match(r"[\[{]|(true|false|0|-?[1-9]\d*)$", value):
        return name, value
    try:
        return name, json.loads(json.dumps(yaml.safe_load(value), default=str))
    except (yaml.YAMLError, TypeError, ValueError):
        raise ConnectorError(f"The value of {name} is not valid YAML.", "Write a list as '[a, b]'.") from None


def _name(given: str | None, source: Source) -> str:
    if given is None:
        name = slug(source.config.get("eventhub_name") or source.name, "source")
        return name if name[:1].isalpha() else f"source-{name}"
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", given) or len(given) > 60:
        remedy = "Use up to 60 small letters, digits and hyphens, and start with a letter, as in shop-eu."
        raise ConnectorError("--name cannot name a job and a schema.", remedy)
    return given


def _interval(schedule: str | None, source: Source) -> str | None:
    if source.config.get("follow"):
        if schedule not in (None, "none"):
            raise ConnectorError("A source that is followed has no schedule.", "Drop --schedule, or follow.")
        return None
    if schedule is None:
        return _EVENTS_INTERVAL if connectors.EVENTHUB in source.taps else "@daily"
    words = schedule.lower().split()
    interval = "@" + words[0].removeprefix("@") if len(words) == 1 else " ".join(words)
    return interval if Cron.parse(interval, ZoneInfo("UTC"), "--schedule") else None


def _report(context: CliContext, entries: NewEntries, streams: list[Stream], warnings: list[str]) -> None:
    echo(f"The source answers, and has {count(len(streams), 'stream')}.")
    echo()
    rows = [[one.name, f"{entries.schema}.{table_name(one.name)}", one.columns, ", ".join(one.key)] for one in streams]
    print_table(["Stream", "Table", "Columns", "Key"], rows[:MAX_SHOWN], right=["Columns"])
    if len(rows) > MAX_SHOWN:
        echo(f"and {len(rows) - MAX_SHOWN:,} more")
    for warning in warnings[:MAX_SHOWN]:
        echo(f"Warning: {warning}", err=True)
    if len(warnings) > MAX_SHOWN:
        echo(f"and {count(len(warnings) - MAX_SHOWN, 'more warning')}", err=True)
    echo()
    echo(f"Added {entries.extractor}, {entries.loader} and the job {entries.name} to meltano.yml.")
    if entries.variables:
        echo(f"Saved {', '.join(entries.variables)} in {DOTENV}.")
        if os.name != "nt" and (context.project.root / DOTENV).stat().st_mode & 0o004:
            echo(f"Warning: Every user of this machine can read {DOTENV}. Run: chmod 600 {DOTENV}", err=True)
