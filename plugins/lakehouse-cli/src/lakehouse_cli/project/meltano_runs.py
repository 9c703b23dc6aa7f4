"""Says which extractor each of Meltano's runs used, and whether it loaded into the command's lakehouse."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Set
from datetime import UTC, datetime, timedelta
from functools import cache, cached_property
from operator import attrgetter

import msgspec
from msgspec.structs import replace

from lakehouse_cli.project.context import CliContext
from lakehouse_cli.project.job_runs import JobRun, RunRecords
from lakehouse_cli.project.meltano_project import Project
from lakehouse_cli.project.system_database import RunRecord, read_runs
from lakehouse_kit import describe

# The state id that `meltano run` gives a run, and the one that `meltano el` gives it if the user gives none.
_RUN_ID = re.compile(r"(?P<environment>[^:]*):(?P<plugins>[^:]+)(:.+)?")
_EL_ID = re.compile(r"\d{4}-\d\d-\d\dT\d{6}--(?P<plugins>.+)")
_UUID = re.compile(r"[0-9a-f-]{36}")
#: How many runs of one extractor, each with its own state id, are searched for the one that a load belongs to.
_OVERLAPPING_RUNS = 20
_RECENT_HEARTBEAT = timedelta(seconds=15)


class Pipeline(msgspec.Struct, frozen=True):
    """A series of runs that load the same streams. A state id of the user's own tells us only its `name`."""

    name: str
    extractor: str | None = None
    loader: str | None = None
    environment: str | None = None


class MeltanoRuns(msgspec.Struct, frozen=True, dict=True):
    runs: list[tuple[Pipeline, RunRecord]] = []
    #: Of the pipelines that have failed, those whose loader is set to write to this lakehouse.
    local: Set[Pipeline] = frozenset()
    #: The extractors whose loads end with a receipt even when they have no proof.
    kit_taps: Set[str] = frozenset()
    #: Why the runs could not be read.
    warning: str | None = None
    #: The records of `lakehouse run`, by the extractors of their jobs.
    jobs: dict[str, list[RunRecords]] = {}

    def period_of(self, run_id: str, extractor: str | None, at: datetime) -> tuple[datetime, datetime | None] | None:
        """Return the start and the end of the whole run in which a target began to load at this time."""
        for records in self.jobs.get(extractor or "", ()) if _UUID.fullmatch(run_id) else ():
            run = records.read(run_id)
            # A killed run ends when it was last seen, and its target may have begun after that.
            if run and run.started_at <= at and (run.state == "stopped" or at <= (run.finished_at or at)):
                return run.started_at, run.finished_at
        for known in (extractor, None) if extractor else ():
            own = self._by_extractor.get(known, [])
            started = bisect_right(own, at, key=attrgetter("started_at"))
            during = [one for one in own[max(0, started - _OVERLAPPING_RUNS) : started] if at <= one.last_seen_at]
            if record := next((one for one in during if one.run_id == run_id), during[-1] if during else None):
                return record.started_at, record.last_seen_at
        return None

    def running_since(self, extractor: str) -> datetime | None:
        """Return the start of a run of this extractor that has a recent heartbeat."""
        recent = datetime.now(UTC) - _RECENT_HEARTBEAT
        last = self._by_extractor.get(extractor, [])[-_OVERLAPPING_RUNS:]
        return next((one.started_at for one in last if one.result == "running" and one.last_seen_at > recent), None)

    @cached_property
    def _by_extractor(self) -> dict[str | None, list[RunRecord]]:
        found = defaultdict(list)
        for pipeline, record in self.runs:
            found[pipeline.extractor].append(record)
        return {extractor: sorted(own, key=attrgetter("started_at")) for extractor, own in found.items()}


def meltano_runs(context: CliContext) -> MeltanoRuns:
    """Return the project's runs, but for those into other kinds of target."""
    if not context.has_project:
        return MeltanoRuns()
    project, warning = context.project, None
    jobs, killed = defaultdict(list), []
    for name in project.job_names:
        killed += (job_records := RunRecords(project, name)).killed_runs()
        for load in project.job(name).loads:
            jobs[load.extractor].append(job_records)
    try:
        records = read_runs(project.database_uri, project.root)
    except Exception as error:
        cause, records = describe(getattr(error, "orig", None) or error).rstrip("."), []
        warning = (
            f"Meltano's system database cannot be read ({cause}), so a failed run may be missing here. "
            "Check database_uri, and your right to read it."
        )
    for run in killed:
        records = _with_killed_run(records, run, project)
    pipeline_of = pipeline_finder(project)
    loaders = {None, *project.loaders}
    runs = [(pipeline, one) for one in records if (pipeline := pipeline_of(one.state_id)).loader in loaders]
    failing = {pipeline for pipeline, record in runs if record.result != "succeeded"}
    local = {one for one in failing if one.loader and context.writes_here(one.loader, one.environment)}
    extractors = {one.extractor for one in failing}
    asked = [name for name in project.extractors if name in extractors or None in extractors]
    return MeltanoRuns(runs, local, set(filter(project.is_kit_tap, asked)), warning, dict(jobs))


def _with_killed_run(records: list[RunRecord], run: JobRun, project: Project) -> list[RunRecord]:
    """Mark each load that a killed `lakehouse run` had not finished. Meltano has it as running, or not at all."""
    started, ended, error = run.started_at, run.finished_at or run.started_at, run.error or ""
    own = [one for one in records if one.started_at >= started and one.run_id == run.run_id]
    dead = [one for one in own if one.result in ("running", "killed")]
    killed = [replace(one, result="killed", error=error) for one in dead]
    for extractor, loader in project.job(run.job).loads[len(own) :]:
        state_id = f"{project.environment or ''}:{extractor}-to-{loader}"
        killed.append(RunRecord(run.run_id, state_id, "killed", started, ended, error))
    return [one for one in records if one not in dead] + killed


def pipeline_finder(project: Project) -> Callable[[str], Pipeline]:
    """Return the function that tells a state id's pipeline."""
    pairs = {
        f"{extractor}{joint}{loader}": (extractor, loader)
        for extractor in project.extractors
        for loader in project.all_loaders
        for joint in ("-to-", "--")
    }

    @cache
    def pipeline_of(state_id: str) -> Pipeline:
        if (found := _RUN_ID.fullmatch(state_id)) and found["plugins"] in pairs:
            return Pipeline(state_id, *pairs[found["plugins"]], found["environment"])
        if (found := _EL_ID.fullmatch(state_id)) and found["plugins"] in pairs:
            return Pipeline(found["plugins"], *pairs[found["plugins"]])
        return Pipeline(state_id)

    return pipeline_of
