"""What `lakehouse service` is about to do. It keeps that in a file, for its next start, the page and the alerts."""

import hashlib
from datetime import datetime
from pathlib import Path
from typing import Literal

import msgspec

from lakehouse_cli.project.json_files import read_json
from lakehouse_cli.project.meltano_project import Project
from lakehouse_kit.config.private_files import Owner

STATUS_FILE = "status.json"

Reason = Literal["schedule", "trigger", "retry", "restart"]


class NextRun(msgspec.Struct, frozen=True):
    at: datetime
    #: `restart` is that of a follower.
    reason: Reason


class JobPlan(msgspec.Struct, frozen=True):
    next_run: NextRun | None = None
    #: The runs, past or under way, that the service would still retry. Their failure is not yet worth an alert.
    attempts: list[str] = []
    #: The run of a follower that was restarted after a failure. It counts as recovered only after `HEALTHY_AFTER`.
    recovering_run: str | None = None


class ServiceStatus(msgspec.Struct, frozen=True):
    process: Owner
    jobs: dict[str, JobPlan] = {}


def service_folder(project: Project) -> Path:
    """Return the folder for the files of the service and the alerts in the project's environment."""
    folder = project.folder / "service" / hashlib.sha256(repr(project.environment).encode()).hexdigest()[:8]
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def job_plans(project: Project) -> dict[str, JobPlan] | None:
    """Return the running service's plan for each job, or None if no service is running."""
    status = read_json(service_folder(project) / STATUS_FILE, ServiceStatus)
    return status.jobs if status and not status.process.has_ended else None
