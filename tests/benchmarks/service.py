"""The service with 20 jobs: how soon it starts a run, and what it and the alerts cost."""

import statistics
import time
from contextlib import ExitStack
from datetime import UTC, datetime

import psutil

from lakehouse_sandbox.server import serve
from tests.benchmarks.measure import Cost, in_turn, measure
from tests.benchmarks.status_page import project_with_history
from tests.lakehouse_cli.conftest import Project
from tests.lakehouse_cli.webhook import Webhook
from tests.support.apis import Api, items
from tests.support.programs import BIN

JOBS, IDLE_SECONDS = 20, 30


def wait_for_line(process, words):
    next(line for line in process.stdout if words in line)


def time_service(project, report):
    started = time.perf_counter()
    service = project.start("service", "--port", "0")
    wait_for_line(service, b"has no schedule")
    startup, process = time.perf_counter() - started, psutil.Process(service.pid)
    before = sum(process.cpu_times()[:2])
    time.sleep(IDLE_SECONDS)
    report.cost("start-up", Cost(startup, process.memory_info().rss / 1e6))
    report.goal("idle, of one core", 100 * (sum(process.cpu_times()[:2]) - before) / IDLE_SECONDS, "%", at_most=2)
    delays = []
    for number in range(5):
        started = time.perf_counter()
        (project.lakehouse.path / f"Files/triggers/job{number}/go").touch()
        wait_for_line(service, b"started by a trigger")
        delays.append(time.perf_counter() - started)
        wait_for_line(service, b"succeeded")
    report.goal("from a trigger to its run", statistics.median(delays), " s", at_most=3)
    project.more["schedules"] = [{"name": "often", "job": "job0", "interval": "* * * * *"}]
    project.save()
    wait_for_line(service, b"started on schedule")
    now = datetime.now(UTC)
    report.goal("from a scheduled time to its run", now.second + now.microsecond / 1e6, " s", at_most=1)
    service.terminate()
    service.wait()


def time_alerts(project, url, report):
    def command(*arguments, alerts=url):
        return lambda: measure(["env", f"LAKEHOUSE_ALERTS={alerts}", BIN / "lakehouse", *arguments])

    run = ("--project", project.folder, "run", "job0")
    in_turn(report, 5, {"lakehouse run": command(*run, alerts=""), "lakehouse run, with alerts": command(*run)})
    (folder := project.folder / "long").mkdir()
    project_with_history(folder)
    in_turn(report, 5, {"alerts check, 100,000 audit rows": command("--project", folder, "alerts", "check")})


def run(folder, report):
    project = Project(folder)
    with ExitStack() as stack:
        stack.callback(project.stop_all)
        api = stack.enter_context(serve(Api("next_url", items(15))))
        for number in range(JOBS):
            project.add_api(f"job{number}", api)
        time_service(project, report)
        time_alerts(project, Webhook(lambda app: stack.enter_context(serve(app))).url, report)
