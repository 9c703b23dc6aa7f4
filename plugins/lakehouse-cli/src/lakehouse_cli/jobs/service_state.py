"""What `lakehouse service` is about to do. It keeps that in a file, for its next start, the page and the alerts."""

import hashlib
from datetime import datetime
from pathlib import Path
from typing import Literal

import msgspec

from lakehouse_cli.project.meltano_project import Project
from lakehouse_kit.config.private_files import Owner

Reason = Literal["schedule", "retry", "restart"]


class NextRun(msgspec.Struct, frozen=True):
    at: datetime
    #: `restart` is that of a follower.
    reason: Reason


class JobPlan(msgspec.Struct, frozen=True):
    next_run: NextRun | None = None
    #: If the job's run fails, or has failed, the service may still retry it.
    may_retry: bool = False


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
    try:
        status = msgspec.json.decode((service_folder(project) / "status.json").read_bytes(), type=ServiceStatus)
    except (FileNotFoundError, msgspec.DecodeError):
        return None
    return None if status.process.has_ended else status.jobs
