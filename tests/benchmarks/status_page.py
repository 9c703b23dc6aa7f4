"""The status page over a month of runs at one a minute: 100,000 audit rows, 20 tables, and 1% failures."""

import random
import re
import statistics
import time
import uuid
from datetime import timedelta

import psutil
import requests
import sqlalchemy as sa
from meltano.core.job import Job

from tests.benchmarks.measure import Cost
from tests.lakehouse_cli.conftest import Project
from tests.lakehouse_cli.fixtures import ago, audit_row, write_audit, write_table

ROWS = 100_000
TABLES = {"sales": ["sales", "sales_undecodable"], "stock": [f"stock_{number}" for number in range(19)]}
REQUESTS = {
    "the page, read anew": "",
    "a poll for progress": "?max_age=600",
    "the 20th page of failures": "?max_age=600&result=Failed&page=19",
}


def write_history(project):
    chance, rows, runs = random.Random(1), [], []
    while len(rows) < ROWS:
        job = "sales" if len(runs) % 60 else "stock"
        at, run_id, has_failed = ago(minutes=len(runs) + 1), uuid.uuid4(), chance.random() < 0.01
        shared = {"extractor": f"tap-{job}", "pipeline_run_id": str(run_id)}
        for table in [None] if has_failed else TABLES[job]:
            empty = {"rows": 0, "table_version": None} if table in (None, "sales_undecodable") else {"rows": 60}
            rows.append(audit_row(table, at, "Failed" if has_failed else "Succeeded", **shared, **empty))
        end = at + timedelta(seconds=5)
        run = {"job_name": f"dev:tap-{job}-to-target-lakehouse", "run_id": run_id, "payload": {}}
        run |= {"state": "FAIL" if has_failed else "SUCCESS"}
        runs.append(run | {"started_at": at, "last_heartbeat_at": end, "ended_at": end})
    write_audit(project.lakehouse, *rows)
    (project.folder / ".meltano").mkdir()
    with sa.create_engine(f"sqlite:///{project.folder}/.meltano/meltano.db").begin() as connection:
        Job.__table__.create(connection)
        connection.execute(Job.__table__.insert(), runs)


def project_with_history(folder):
    project = Project(folder)
    for job in TABLES:
        project.add_api(job, "http://127.0.0.1:1")
    for table in ("sales", *TABLES["stock"]):
        write_table(project.lakehouse, table, {"id": [1]})
    write_history(project)
    return project


def run(folder, report):
    project = project_with_history(folder)
    server = project.start("serve", "--port", "0")
    try:
        url, token = re.search(r"(http://\S+)#token=(\S+)", server.stdout.readline().decode()).groups()
        for name, query in REQUESTS.items():
            times = []
            for _ in range(5):
                started = time.perf_counter()
                markup = requests.get(url + query, headers={"Authorization": f"Bearer {token}"}).text
                times.append(time.perf_counter() - started)
                assert markup.count("<tbody data-run") == 15
            report.cost(name, Cost(statistics.median(times), psutil.Process(server.pid).memory_info().rss / 1e6))
    finally:
        project.stop_all()
