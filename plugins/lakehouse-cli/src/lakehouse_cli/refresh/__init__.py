"""Refreshes Fabric's SQL analytics endpoint, and then Power BI's semantic models, after a load.

`changes` knows which tables each of them has yet to see, and `run` decides what to refresh. `sql_endpoint` and
`semantic_models` follow the two APIs, through `api`. A project without `refresh` imports none of them.
"""

from lakehouse_cli.project.context import CliContext
from lakehouse_cli.tables.audit_entries import FAILED, AuditEntry
from lakehouse_kit import describe


def refresh_after_load(context: CliContext, entries: list[AuditEntry]) -> list[str]:
    """Refresh whatever is behind the lakehouse, given a run's audit rows. Return a redacted line for each failure.

    After a run with a failed stream the models wait for one that succeeds, so that a report does not show half a job.
    """
    try:
        if not (context.settings.refresh and entries):
            return []
        from lakehouse_cli.refresh.run import refresh

        has_failed = any(entry["execution_status"] == FAILED for entry in entries)
        run_ids = {entry["pipeline_run_id"] for entry in entries}
        results = refresh(context, only_changed=True, after_runs=run_ids, with_models=not has_failed)
        return [str(result.detail) for result in results if result.state == "failed"]
    except Exception as error:
        return [f"Nothing was refreshed: {describe(error)}"]
