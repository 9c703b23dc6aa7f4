"""Has the alerts checked every few minutes, and sends those that only the service knows of."""

import time
from concurrent.futures import ThreadPoolExecutor

from lakehouse_cli.alerts.delivery import Notifier
from lakehouse_cli.alerts.transitions import Condition
from lakehouse_cli.project.context import CliContext
from lakehouse_cli.service.log import ServiceLog
from lakehouse_cli.service.subcommands import Subcommand
from lakehouse_kit import describe

CHECK_SECONDS = 300
RESEND_SECONDS = 60


class Alerting:
    def __init__(self, log: ServiceLog) -> None:
        self._log, self._due, self._sender = log, 0.0, ThreadPoolExecutor(1)
        self.command = Subcommand("alerts", "check")

    def check_soon(self) -> None:
        self._due = 0.0

    def tick(self, context: CliContext) -> None:
        if finished := self.command.result():
            self._log.problem("alerts", "" if finished.has_succeeded else finished.errors or "The check was killed.")
            if not finished.has_succeeded:
                self._due = min(self._due, time.monotonic() + RESEND_SECONDS)
        if context.settings.has_alerts and not self.command.is_running and time.monotonic() >= self._due:
            self._due = time.monotonic() + CHECK_SECONDS
            self.command.start(context.project)

    def report(self, notifier: Notifier, condition: Condition) -> None:
        """Send it from this process, which still has the last settings that could be read."""

        def send() -> None:
            try:
                with notifier.lock():
                    errors = notifier.report([condition])
            except Exception as error:
                errors = [describe(error)]
            self._log.problem("alerts", " ".join(errors))

        self._sender.submit(send)
