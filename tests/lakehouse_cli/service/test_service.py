"""`lakehouse service`, through the executable and the real Meltano."""

import os
import re
import signal
import threading
import time
from contextlib import chdir
from datetime import UTC, datetime, timedelta
from pathlib import Path

import click
import msgspec
import pytest
import requests

from lakehouse_cli.jobs.run_store import RunStore
from lakehouse_cli.project.meltano_project import Project
from lakehouse_cli.service import alerting, loop
from lakehouse_cli.service.config import read_config
from lakehouse_cli.service.log import ServiceLog
from lakehouse_cli.service.loop import SavedState
from lakehouse_sandbox.hub import Hub, serve_hub
from lakehouse_sandbox.server import Reply
from tests.lakehouse_cli.fixtures import PATIENCE, Gate
from tests.lakehouse_cli.webhook import Webhook
from tests.support.apis import Api, items
from tests.support.programs import wait_for
from tests.tap_eventhub.pipeline import numbered


class Service:
    def __init__(self, project):
        self.process, self.lines, self._read = project.start("service", "--port", "0"), [], 0
        self._reader = threading.Thread(target=lambda: self.lines.extend(map(bytes.decode, self.process.stdout)))
        self._reader.start()

    def logs(self, pattern):
        """Wait for the next line that matches."""

        def found():
            assert self.process.poll() is None, (self.lines, self.process.stderr.read())
            new = enumerate(self.lines[self._read :], self._read + 1)
            return next(((after, match) for after, line in new if (match := re.search(pattern, line))), None)

        self._read, match = wait_for(found, f"{pattern!r} in the log", PATIENCE)
        return match

    def stop(self, signum=signal.SIGTERM):
        self.process.send_signal(signum)
        code = self.process.wait(PATIENCE)
        self._reader.join()
        return code


@pytest.fixture
def hook(project, host):
    hook = Webhook(host)
    project.utility["config"] = {"alerts": [hook.url], "retry_delay": "0.1s", "max_retries": 1}
    return hook


def go_back(project, length):
    """As if the service had been down for that long."""
    (path,) = project.folder.glob(".meltano/lakehouse/service/*/state.json")
    saved = msgspec.json.decode(path.read_bytes(), type=SavedState)
    for times in (saved.maintained_until, *(job.scheduled_until for job in saved.jobs.values())):
        times.update({key: at - length for key, at in times.items()})
    path.write_bytes(msgspec.json.encode(saved))


def statuses(project):
    return [row["execution_status"] for row in project.lakehouse.audit()]


def test_missed_schedules_run_once_and_a_failure_is_retried_before_anyone_is_told(project, host, hook):
    is_down = True
    project.add_api("items", host(Api("next_url", items(5), before=lambda *_: Reply(b"", 503) if is_down else None)))
    hour = (datetime.now(UTC).hour + 21) % 24  # twelve hours from now in Tokyo
    project.utility["config"] |= {"time_zone": "Asia/Tokyo", "maintain_interval": f"0 {hour} * * *"}
    env = {"TARGET_LAKEHOUSE_DEFAULT_TARGET_SCHEMA": "nightly"}
    project.more["schedules"] = [{"name": "nightly", "job": "items", "interval": f"0 {hour} * * *", "env": env}]
    project.save()

    service = Service(project)
    link = Path(service.logs(r"its link is in (\S+)\.")[1])
    service.logs(rf"items: runs at .* in Asia/Tokyo. The next run is \S+ {hour:02}:00:00 JST")
    url, _, token = link.read_text().strip().partition("#token=")
    assert "items" in requests.get(url, headers={"Authorization": f"Bearer {token}"}).text
    assert link.stat().st_mode & 0o077 == 0
    project.call("service", "--port", "0").refused("Another `lakehouse service`")
    project.call("watch", "--once").refused("is watching 'items'")
    assert service.stop() == 0 and token not in "".join(service.lines) and not project.lakehouse.has()

    go_back(project, timedelta(days=9))
    service = Service(project)
    service.logs("items: run .* started on schedule")
    last = service.logs(r"items: run (\S+) started again")[1]
    service.logs("items: run .* failed after .*503")
    wait_for(lambda: hook.messages, "the alert", PATIENCE)
    assert hook.news() == ["Failed: table nightly.items"] and hook.last["Run"] == last
    assert len(project.lakehouse.audit("nightly/pipeline_audit_log")) == 2

    (project.folder / "meltano.yml").write_text("plugins: [")
    service.logs("cannot take the changed settings.*not valid YAML")
    wait_for(lambda: hook.titles[-1] == "Failed: service task read settings", "the alert", PATIENCE)
    is_down, project.loader["config"]["default_target_schema"] = False, "nightly"
    project.save()
    service.logs("has taken the changed settings")
    (project.lakehouse.path / "Files/triggers/items/go").touch()
    service.logs("items: run .* started by a trigger")
    wait_for(lambda: "Recovered: table nightly.items" in hook.titles, "the recovery", PATIENCE)
    assert service.stop() == 0 and project.lakehouse.ids("nightly/items") == [1, 2, 3, 4, 5]
    assert "Recovered: service task read settings" in hook.titles
    log = "".join(service.lines)
    assert log.count("items: run ") == 6 and log.count("maintain: succeeded") == 1


def test_a_stopped_services_run_is_made_again_and_a_killed_ones_is_taken_over(project, host, hook):
    api = Gate()
    project.add_api("items", host(api))
    (trigger := project.lakehouse.path / "Files/triggers/items/go").parent.mkdir(parents=True)
    trigger.touch()
    service = Service(project)
    wait_for(lambda: api.runs == 1, "the first run", PATIENCE)
    assert service.stop() == 0 and not project.processes("lakehouse_cli") and not hook.messages
    trigger.unlink()

    service = Service(project)
    wait_for(lambda: api.runs == 2, "the second run", PATIENCE)
    service.stop(signal.SIGKILL)
    service = Service(project)
    service.logs("items: has no schedule")
    api.opened.set()
    service.logs("items: run .* succeeded")
    assert service.stop() == 0 and api.runs == 2 and len(project.lakehouse.ids()) == 15
    assert statuses(project) == ["Failed", "Succeeded"]


def test_a_follower_is_restarted_after_a_kill_and_not_after_a_stop(project, hook):
    with serve_hub(Hub(partitions=1)) as hub:
        project.loader["config"]["max_commit_interval"] = 0.2
        config = {"connection_string": hub.connection_string, "stream_name": "items", "follow": True}
        project.add("events", "tap-eventhub", config)
        runs = RunStore(Project(project.folder, None), "events")
        hub.add(0, numbered(range(3)))
        service = Service(project)
        wait_for(lambda: project.lakehouse.has() and len(project.lakehouse.ids()) == 3, "the events", PATIENCE)

        run = runs.read()
        os.kill(run.process.pid, signal.SIGKILL)
        os.killpg(run.meltano.pid, signal.SIGKILL)
        hub.add(0, numbered([3]))
        service.logs("events: run .* failed .*killed.* starts again")
        wait_for(lambda: project.lakehouse.ids() == [0, 1, 2, 3], "the next event", PATIENCE)

        runs.stop()
        assert "again" not in service.logs("events: run .* stopped by hand.*")[0]
        assert service.stop() == 0 and "".join(service.lines).count("started as a follower") == 2
    assert not hook.messages and project.status()["items"]["state"] == "ok"


def serve_in_process(project, story):
    """Run the service's loop until the generator ends. It is resumed when the condition that it yields holds."""
    deadline, waiting = time.monotonic() + PATIENCE, [lambda: True]

    def should_stop():
        assert time.monotonic() < deadline, f"Stuck at line {story.gi_frame.f_lineno}."
        if waiting[0]():
            waiting[0] = next(story, None)
        return waiting[0] is None

    with chdir(project.folder), click.Context(click.Command("service")):
        loop.Service(read_config(), "a token of the page").run(should_stop)


def test_the_service_starts_and_alerts_while_the_lakehouse_is_down(project, host, hook):
    keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test", "aws_region": "us-east-1"}
    options = keys | {"aws_endpoint": host(lambda _: Reply(b"", 403)), "allow_http": "true"}
    project.loader["config"] = {"uri": "s3://bucket/lake", "storage_options": options}
    project.save()
    service = Service(project)
    assert requests.get(service.logs(r"page is at (\S+)")[1]).status_code == 401
    wait_for(lambda: hook.titles == ["Unreadable: lakehouse target-lakehouse"], "the alert", PATIENCE)
    assert service.stop() == 0


def test_an_outage_is_logged_once(capsys):
    log = ServiceLog(UTC)
    for text in ("403 in 1.48ms", "403 in 973.2µs", "503 in 2.1s"):
        log.problem("triggers", text)
    assert re.findall(r"triggers: (\d+)", capsys.readouterr().out) == ["403", "503"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="It needs /dev/full.")
def test_a_full_disk_is_reported_and_costs_neither_the_service_nor_the_retries(project, hook, monkeypatch):
    starts = []

    def fail(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(alerting.Subcommand, "start", fail)
    monkeypatch.setattr("lakehouse_cli.service.log.echo", fail)
    monkeypatch.setattr(alerting, "RESEND_SECONDS", 0)
    monkeypatch.setattr(RunStore, "start", lambda *_, **__: fail(starts.append(1)))
    project.add_api("items", "http://127.0.0.1:1")
    runs = RunStore(Project(project.folder, None), "items")
    runs.save(msgspec.structs.replace(runs.new("earlier", os.getpid()), state="succeeded"))

    def story():
        yield lambda: any(project.folder.glob(".meltano/lakehouse/service/*/state.json"))
        (state,) = project.folder.glob(".meltano/lakehouse/service/*/state.json")
        state.with_suffix(".draft").symlink_to("/dev/full")
        hook.status = 500
        (project.lakehouse.path / "Files/triggers/items").mkdir(parents=True, exist_ok=True)
        (project.lakehouse.path / "Files/triggers/items/go").touch()
        yield lambda: len(starts) == 2
        hook.status = 200
        yield lambda: hook.titles == ["Failed: service task save state"]
        state.with_suffix(".draft").unlink()
        yield lambda: hook.titles[1:] == ["Recovered: service task save state"]

    serve_in_process(project, story())


def test_a_new_included_file_is_read_and_a_run_that_hangs_is_killed_at_the_end(project, host, monkeypatch):
    monkeypatch.setattr(loop, "LIST_FILES_SECONDS", 0)
    monkeypatch.setattr(loop, "SHUTDOWN_SECONDS", 0)
    project.more["include_paths"] = ["*.jobs.yml"]
    project.add_api("items", host(api := Gate()))
    (trigger := project.lakehouse.path / "Files/triggers/more/go").parent.mkdir(parents=True)
    trigger.touch()

    def story():
        (project.folder / "new.jobs.yml").write_text("jobs: [{name: more, tasks: [tap-items target-lakehouse]}]")
        yield lambda: api.runs
        os.kill(RunStore(Project(project.folder, None), "more").read().pid, signal.SIGSTOP)

    serve_in_process(project, story())
    assert not project.processes("lakehouse_cli")


@pytest.mark.parametrize(
    ("schedule", "settings", "words"),
    [
        ({"job": "itemz"}, {}, ["'itemz'", "'items'"]),
        ({"job": "items", "interval": "25:00"}, {}, ["'nightly'", "no cron expression"]),
        ({"extractor": "tap-items", "loader": "target-lakehouse", "transform": "skip"}, {}, ["only jobs"]),
        ({"job": "items"}, {"time_zone": "Oslo"}, ["no time zone", "Europe/London"]),
        ({"job": "items"}, {"maintain_interval": "weekly"}, ["maintain_interval", "@daily"]),
        ({"job": "items"}, {"retry_delay": "soon"}, ["'soon'", "90m"]),
    ],
)
def test_settings_that_it_could_not_follow_are_refused_at_the_start(project, schedule, settings, words):
    project.utility["config"] = settings
    project.more["schedules"] = [{"name": "nightly", "interval": "@daily"} | schedule]
    project.add_api("items", "http://127.0.0.1:1")
    project.call("service", "--port", "0").refused(*words)
