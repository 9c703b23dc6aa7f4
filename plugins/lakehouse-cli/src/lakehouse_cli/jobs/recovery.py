"""Closes the runs that were killed, so that they are in the audit log and do not hold up the next run."""

from contextlib import suppress

from filelock import Timeout
from msgspec.structs import replace

from lakehouse_cli.jobs.process_group import stop_group
from lakehouse_cli.jobs.run_store import JobRun, RunStore
from lakehouse_cli.project.context import CliContext
from lakehouse_cli.project.meltano_project import Project
from lakehouse_cli.project.system_database import fail_killed_run, read_runs
from lakehouse_cli.tables.audit_entries import FAILED, AuditEntry
from lakehouse_cli.tables.history import History
from target_lakehouse_delta.public import AuditRow, Lakehouse

_ORPHAN_SECONDS = 3


def recover_killed_runs(context: CliContext, job: str) -> None:
    """Recover the runs of this job, whose `run` lock the caller holds, and of those that share a load with it."""
    project = context.project
    loads = set(project.job(job).loads)
    for name in project.job_names:
        if name == job:
            _recover(context, RunStore(project, name))
        elif loads.intersection(project.job(name).loads) and (store := RunStore(project, name)).killed_runs():
            with suppress(Timeout), store.lock("run").acquire(timeout=0):
                _recover(context, store)


def release_state_ids(project: Project, run: JobRun) -> None:
    """Tell Meltano that a run is dead. It would refuse that run's extractor and loader for five minutes."""
    assert run.finished_at
    fail_killed_run(project.database_uri, project.root, run.run_id, run.finished_at)


def entries_of(lakehouse: Lakehouse, run: JobRun, extractor: str) -> list[AuditEntry]:
    entries = History(lakehouse).entries(pipeline_run_id=run.run_id, extractor=extractor)
    # An orchestrator's retry may come with the same id.
    return [entry for entry in entries if entry["run_timestamp"] >= run.started_at]


def _recover(context: CliContext, store: RunStore) -> None:
    for run in store.killed_runs():
        stop_group(run, _ORPHAN_SECONDS)
        # If the database or the lakehouse is down, the new run says so, and a later one tries this again.
        with suppress(Exception):
            release_state_ids(context.project, run)
            _audit(context, run)
            store.save(run, is_latest=False)


def _audit(context: CliContext, run: JobRun) -> None:
    """Give each load that Meltano did not finish a Failed row, unless its target wrote one."""
    project, started = context.project, run.started_at
    records = read_runs(project.database_uri, project.root)
    own = (record for record in records if record.started_at >= started and record.run_id == run.run_id)
    loads_done = sum(record.result == "succeeded" for record in own)
    for load in project.job(run.job).loads[loads_done:]:
        if load.loader in project.loaders:
            lakehouse = Lakehouse(context.target_settings(load.loader))
            lakehouse.recover_dead_runs()
            if not any(entry["execution_status"] == FAILED for entry in entries_of(lakehouse, run, load.extractor)):
                # It keeps the time at which it ended, or it would hide the runs that have succeeded since.
                row = AuditRow(pipeline_run_id=run.run_id, run_timestamp=started, finished_at=run.finished_at)
                row = replace(row, extractor=load.extractor, error=run.error, error_kind=run.error_kind)
                lakehouse.auditor().finalize([row])
