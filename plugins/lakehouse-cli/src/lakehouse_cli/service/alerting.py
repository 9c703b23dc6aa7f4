"""Has the alerts checked every few minutes, and sends those that only the service knows of."""

import math
import threading
import time
from datetime import UTC, datetime

from lakehouse_cli.alerts.delivery import Notifier
from lakehouse_cli.alerts.transitions import Condition, State
from lakehouse_cli.project.context import CliContext
from lakehouse_cli.service.log import ServiceLog
from lakehouse_cli.service.subcommands import Subcommand
from lakehouse_kit import describe

CHECK_SECONDS = 300
RESEND_SECONDS = 60
#: A check that takes longer hangs, and would hold up all later ones.
MAX_CHECK_SECONDS = 1800
_LAST_SEND_SECONDS = 5


class Alerting:
    """It sends the service's own alerts from this process, which still has the last settings that could be read."""

    _notifier: Notifier

    def __init__(self, log: ServiceLog) -> None:
        self._log, self._check = log, Subcommand("alerts", "check")
        self._check_at, self._kill_at, self._send_at = 0.0, math.inf, math.inf
        self._tasks: dict[str, Condition] = {}
        self._sender = threading.Thread()
        self._has_unsent = False

    def use(self, notifier: Notifier) -> None:
        self._notifier, self._check_at, self._send_at = notifier, 0.0, 0.0

    def check_soon(self) -> None:
        self._check_at = 0.0

    def report(self, task: str, error: str | None, cause: str = "") -> None:
        """Take in how one of the service's own tasks has ended. `cause` is what its failure means."""
        state: State = "failed" if error else "ok"
        if task not in self._tasks or self._tasks[task].state != state:
            now, cause = datetime.now(UTC), cause if error else ""
            found = Condition(subject="service", name=task, state=state, at=now, cause=cause, detail=error or "")
            self._tasks[task], self._send_at = found, 0.0

    def tick(self, context: CliContext) -> None:
        now = time.monotonic()
        self._send_if_due(now)
        if now >= self._kill_at:
            self._check.stop()
        if finished := self._check.result():
            self._log.problem("alerts", "" if finished.has_succeeded else finished.errors or "The check was killed.")
            killed = "It hung, or was killed." if finished.was_killed or now >= self._kill_at else None
            self.report("check alerts", killed, "Failed and stale tables may go unreported.")
            self._kill_at = math.inf
            if not finished.has_succeeded:
                self._check_at = min(self._check_at, now + RESEND_SECONDS)
        if context.settings.has_alerts and not self._check.is_running and now >= self._check_at:
            self._check_at = now + CHECK_SECONDS
            self._check.start(context.project)
            self._kill_at = now + MAX_CHECK_SECONDS

    def close(self) -> None:
        self._check.stop()
        self._send_if_due(time.monotonic())
        if self._sender.is_alive():
            self._sender.join(_LAST_SEND_SECONDS)  # what it has not sent waits in the outbox

    def _send_if_due(self, now: float) -> None:
        if self._sender.is_alive():
            return
        if self._has_unsent:
            self._has_unsent, self._send_at = False, min(self._send_at, now + RESEND_SECONDS)
        if now >= self._send_at:
            self._send_at = math.inf
            self._sender = threading.Thread(target=self._send, args=[list(self._tasks.values())], daemon=True)
            self._sender.start()

    def _send(self, tasks: list[Condition]) -> None:
        notifier = self._notifier
        try:
            with notifier.lock():
                errors = notifier.report(tasks)
        except Exception as error:
            errors = [describe(error)]
        self._has_unsent = bool(errors)
        self._log.problem("alerts", " ".join(errors))
