"""Runs `lakehouse maintain` on its schedule."""

from collections.abc import Callable
from datetime import datetime

import msgspec

from lakehouse_cli.project.meltano_project import Project
from lakehouse_cli.service.log import ServiceLog
from lakehouse_cli.service.scheduling import Schedule
from lakehouse_cli.service.subcommands import Finished, Subcommand


class _Table(msgspec.Struct):
    table: str
    error: str | None


class _Report(msgspec.Struct):
    tables: list[_Table]


class Maintenance:
    """`done_until` moves when a pass ends, so one that the service's end has cut short is made again."""

    def __init__(self, done_until: dict[str, datetime], log: ServiceLog, report: Callable[[str | None], None]) -> None:
        self.done_until, self._log, self._report = done_until, log, report
        self.command = Subcommand("maintain", "--json")

    def tick(self, project: Project, schedule: Schedule | None, now: datetime) -> None:
        """Start a pass if one is due. Report the error, or None, of one that has just ended."""
        finished = self.command.result()
        if schedule:
            last = now if finished else min(self.done_until.get(schedule.key, now), now)
            self.done_until = {schedule.key: last}
            if not self.command.is_running and schedule.cron.next_after(last) <= now:
                self._log.write("maintain", "started.")
                self.command.start(project)
        if finished:
            errors = None if finished.has_succeeded else _errors(finished)
            self._log.write("maintain", f"failed. {errors}" if errors else "succeeded.")
            self._report(errors)


def _errors(finished: Finished) -> str:
    try:
        tables = msgspec.json.decode(finished.output, type=_Report).tables
    except msgspec.DecodeError:
        return finished.errors or "It was killed."
    return " ".join(f"{one.table}: {one.error}" for one in tables if one.error) or "It was killed."
