"""Looks for changes of state, and sends their alerts."""

from lakehouse_cli.alerts import slots
from lakehouse_cli.alerts.conditions import observe, refresh_condition
from lakehouse_cli.alerts.delivery import Notifier
from lakehouse_cli.alerts.transitions import Condition
from lakehouse_cli.jobs.run_store import JobRun
from lakehouse_cli.project.context import CliContext
from lakehouse_kit import describe


def alert_after_run(context: CliContext, run: JobRun) -> list[str]:
    if run.state == "busy" or not context.settings.has_alerts:
        return []
    return check_and_alert(context, refresh_condition(context, run))


def check_and_alert(context: CliContext, *known: Condition) -> list[str]:
    """Return a line for each alert that could not be sent. It raises nothing, since an alert must fail no load."""
    try:
        notifier = Notifier(context)
        with notifier.lock():
            errors = notifier.report([*observe(context), *known])
            are_slots_due = slots.is_due(notifier.folder)
        if are_slots_due and (measured := list(slots.slot_conditions(context))):
            with notifier.lock():
                errors = notifier.report(measured)
        return errors
    except Exception as error:
        return [f"The alerts could not be checked: {describe(error)}"]
