"""Cron expressions in a time zone."""

from datetime import UTC, datetime
from typing import Self
from zoneinfo import ZoneInfo

import msgspec
from cronsim import CronSim, CronSimError

from lakehouse_cli.project.meltano_project import cron_expression
from lakehouse_kit import ConnectorError


class Cron(msgspec.Struct, frozen=True):
    expression: str
    zone: ZoneInfo

    @classmethod
    def parse(cls, interval: object, zone: ZoneInfo, subject: str) -> Self | None:
        """Parse an interval as Meltano takes it. One that never fires, such as `@manual`, gives None."""
        if (expression := cron_expression(str(interval or "").strip().lower())) is None:
            return None
        cron = cls(expression.replace("?", "*"), zone)
        try:
            if len(expression.split()) != 5:  # the library would take a sixth for the seconds, and Meltano would not
                raise CronSimError("wrong number of fields")
            cron.next_after(datetime.now(UTC))
        except (CronSimError, StopIteration) as error:
            cause = f"{subject}, {interval!r}, is no cron expression ({str(error).lower() or 'it never fires'})."
            raise ConnectorError(
                cause, "Write five fields, such as '30 2 * * *', or an alias such as @daily."
            ) from None
        return cron

    def next_after(self, time: datetime) -> datetime:
        """Return the next time in UTC. A time of day fires once on the days on which the clocks change."""
        times = (found.astimezone(UTC) for found in CronSim(self.expression, time.astimezone(self.zone)))
        return next(found for found in times if found > time)  # in a repeated hour, the first may be past

    def __str__(self) -> str:
        return f"{self.expression} {self.zone.key}"
