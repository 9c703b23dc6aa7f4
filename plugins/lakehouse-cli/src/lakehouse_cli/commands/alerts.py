"""`lakehouse alerts` sends a test, or the alerts that are due."""

import sys
from datetime import UTC, datetime

import click

from lakehouse_cli.alerts.check import check_and_alert
from lakehouse_cli.alerts.delivery import Notifier, refuse_unknown_owners
from lakehouse_cli.alerts.messages import Message
from lakehouse_cli.commands.options import context_options, report_options
from lakehouse_cli.output import echo, print_checks, print_json
from lakehouse_cli.project.context import CliContext
from lakehouse_kit import ConnectorError, describe


@click.group("alerts")
def command() -> None:
    """Send a test alert, or check for the alerts that are due."""


@command.command("test")
@report_options
def test(as_json: bool) -> None:
    """Send a test message to every address, and say which took it."""
    context = _context_with_alerts()
    refuse_unknown_owners(context.settings)
    notifier, errors = Notifier(context), dict[str, str | None]()
    now = datetime.now(UTC).astimezone(context.settings.zone)
    body = f"Alerts reach this address.\nTime: {now:%Y-%m-%d %H:%M %Z}\nProject: {notifier.project}"
    for recipient in notifier.recipients:
        try:
            recipient.send(Message("Test alert", body, "info"))
            errors[recipient.label] = None
        except Exception as error:
            errors[recipient.label] = describe(error)
    failed = len(list(filter(None, errors.values())))
    if as_json:
        print_json({"ok": not failed, "addresses": [{"address": name, "error": why} for name, why in errors.items()]})
    else:
        results = [(name, "failed" if why else "ok", [why or "sent"]) for name, why in errors.items()]
        print_checks(results, f"Sent to {len(errors) - failed} of {len(errors)}.")
    if failed:
        sys.exit(1)


@command.command("check")
@context_options
def check() -> None:
    """Send an alert for each change of state since the last check. The service and `run` do this by themselves."""
    errors = check_and_alert(_context_with_alerts())
    for error in errors:
        echo(f"Error: {error}", err=True)
    if errors:
        sys.exit(1)


def _context_with_alerts() -> CliContext:
    context = CliContext()
    if not context.project.has_utility:
        raise ConnectorError("meltano.yml has no `lakehouse` utility, whose settings the alerts are.", "Add it.")
    if not context.settings.has_alerts:
        raise ConnectorError("No address for alerts is set.", "Put an Apprise URL in .env, as LAKEHOUSE_ALERTS.")
    return context
