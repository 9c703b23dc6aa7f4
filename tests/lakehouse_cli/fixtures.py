"""Sources and histories for the command's tests."""

import threading
from contextlib import chdir
from datetime import UTC, datetime, timedelta

import click
import pyarrow as pa
from deltalake import write_deltalake

from lakehouse_cli.page.app import create_app
from lakehouse_cli.project.context import CliContext
from target_lakehouse_delta.public import AUDIT_SCHEMA
from tests.support.apis import Api, items

#: Seconds for a whole run, which starts five programs, on a busy machine.
PATIENCE = 300


class Gate(Api):
    """An API whose second page waits until it is let through. Discovery never asks for that page."""

    def __init__(self, is_open=False):
        super().__init__("next_url", items(15), before=Gate._wait)
        self.opened, self.runs = threading.Event(), 0
        if is_open:
            self.opened.set()

    def _wait(self, request):
        if "offset" in request.params:
            self.runs += 1
            self.opened.wait(PATIENCE)


def page_app(project, token="token"):
    with chdir(project.folder), click.Context(click.Command("serve")):
        return create_app(CliContext(), token)


def board(project):
    """The page's markup."""
    return page_app(project).test_client().get("/", headers={"Authorization": "Bearer token"}).text


def ago(**length):
    return datetime.now(UTC) - timedelta(**length)


def audit_row(table, at, status="Succeeded", rows=0, **fields):
    return {
        "pipeline_run_id": f"run-{at.timestamp()}",
        "run_timestamp": at,
        "finished_at": at + timedelta(seconds=3),
        "execution_status": status,
        "extractor": f"tap-{table}",
        "stream": table,
        "target_table": table,
        "rows_transferred": rows,
        "rows_inserted": rows,
        "verified": status == "Succeeded",
        "table_version": 0 if table and status != "Failed" else None,
    } | fields


def write_audit(lakehouse, *rows):
    write_table(lakehouse, "pipeline_audit_log", pa.Table.from_pylist(list(rows), AUDIT_SCHEMA))


def write_table(lakehouse, name, data, mode="append", **options):
    write_deltalake(lakehouse.path / "Tables" / name, pa.table(data), mode=mode, **options)


def write_events(lakehouse, name, seconds, at=None):
    enqueued = pa.array([at or ago(minutes=3)] * len(seconds), pa.timestamp("us", "UTC"))
    write_table(
        lakehouse, name, {"_eh_enqueued_time": enqueued, "_eh_lateness_seconds": pa.array(seconds, pa.float64())}
    )
