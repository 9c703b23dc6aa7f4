"""`lakehouse service`, through the executable and the real Meltano."""

import os
import re
import signal
import threading
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec
import pytest
import requests

from lakehouse_cli.jobs.run_store import RunStore
from lakehouse_cli.project.meltano_project import Project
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


def go_back(project, time):
    """As if the service had been down for that long."""
    (path,) = project.folder.glob(".meltano/lakehouse/service/*/state.json")
    saved = msgspec.json.decode(path.read_bytes(), type=SavedState)
    for times in (saved.maintained_until, *(job.scheduled_until for job in saved.jobs.values())):
        times.update({key: at - time for key, at in times.items()})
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
