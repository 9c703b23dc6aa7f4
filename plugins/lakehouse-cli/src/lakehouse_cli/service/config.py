"""Reads from the project what the service is to run."""

from typing import Any

import msgspec

from lakehouse_cli.alerts.delivery import refuse_unknown_owners
from lakehouse_cli.project.context import CliContext
from lakehouse_cli.project.cron import Cron
from lakehouse_cli.project.meltano_project import known
from lakehouse_cli.service.scheduling import JobRules, Schedule
from lakehouse_kit import ConnectorError, parse_duration


class ServiceConfig(msgspec.Struct, frozen=True):
    context: CliContext
    jobs: dict[str, JobRules]
    #: The settings of each follower's plugins. It must restart to take new ones.
    follower_settings: dict[str, list[dict[str, Any]]]
    maintenance: Schedule | None


def read_config() -> ServiceConfig:
    context = CliContext()
    project, settings = context.project, context.settings
    refuse_unknown_owners(settings)
    schedules: dict[str, list[Schedule]] = {name: [] for name in project.job_names}
    for entry in project.schedules:
        if cron := Cron.parse(entry.interval, settings.zone, f"The interval of schedule {entry.name!r}"):
            if entry.job is None:
                raise ConnectorError(
                    f"Schedule {entry.name!r} names an extractor and a loader, and the service runs only jobs.",
                    "Add a job with those two, and name it under the schedule's `job`.",
                )
            schedules[known(entry.job, project.job_names, "job")].append(Schedule(entry.name, cron, entry.env))
    jobs, follower_settings = {}, {}
    for name in context.job_names():
        loads = project.job(name).loads
        extractors = [project.config(load.extractor) for load in loads if project.is_kit_tap(load.extractor)]
        if is_follower := any(config.get("follow") is True for config in extractors):
            follower_settings[name] = extractors + [project.config(load.loader) for load in loads]
        jobs[name] = JobRules(
            schedules=[] if is_follower else schedules[name],
            is_follower=is_follower,
            max_retries=settings.max_retries,
            retry_delay=parse_duration(settings.retry_delay),
        )
    cron = Cron.parse(settings.maintain_interval, settings.zone, "Setting 'maintain_interval'")
    maintenance = Schedule("maintain", cron) if cron else None
    return ServiceConfig(context, jobs, follower_settings, maintenance)
