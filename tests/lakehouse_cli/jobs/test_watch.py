"""`watch`: its decisions in this process, and two real runs."""

import json
from types import SimpleNamespace

import pytest

from lakehouse_cli.jobs import triggers
from lakehouse_sandbox.server import Reply
from target_lakehouse_delta.public import Lakehouse, TargetSettings
from tests.lakehouse_cli.fixtures import PATIENCE, Gate
from tests.support.programs import finish, wait_for

WATCH = ("watch", "--interval", "0.3", "--json")


class Watcher:
    """A real trigger folder and state file, with runs that end when and how the test says."""

    job = "items"

    def __init__(self, lakehouse):
        self.lakehouse, self.runs = lakehouse, {}
        self.restart()

    def restart(self):
        self.trigger = triggers.Trigger(self.lakehouse, self)

    def look(self):
        """The names of the triggers of each run that starts now."""
        started = [event for _ in range(3) for event in self.trigger.poll() if event.event == "started"]
        return [[path.rpartition("/")[2] for path in event.triggers] for event in started]

    def end(self, state):
        self.last.state = state

    @property
    def is_running(self):
        return any(run.state == "running" for run in self.runs.values())

    def read(self, run_id):
        return self.runs.get(run_id)

    def start(self, run_id):
        run = self.last = self.runs[run_id] = SimpleNamespace(state="running", error=None, was_stopped=False)
        return SimpleNamespace(poll=lambda: None if run.state == "running" else 0)


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "Files/triggers/items"
    path.mkdir(parents=True)
    return path


@pytest.fixture
def watcher(tmp_path, folder):
    return Watcher(Lakehouse(TargetSettings(uri=str(tmp_path))))


def test_a_trigger_runs_once_and_those_during_a_run_cause_one_more(watcher, folder):
    for name in ("go", ".DS_Store", "~$go"):
        (folder / name).touch()
    assert watcher.look() == [["go"]]
    (folder / "go").write_text("again, under the same name")
    (folder / "count #12").touch()
    watcher.restart()
    assert watcher.look() == []
    watcher.end("succeeded")
    assert watcher.look() == [["count #12", "go"]]
    watcher.end("failed")
    watcher.restart()
    assert watcher.look() == [] and not watcher.trigger.is_active


@pytest.mark.parametrize("state", ["stopped", "busy"])
def test_a_run_that_was_not_made_is_owed_though_its_trigger_is_deleted(watcher, folder, state):
    (folder / "go").touch()
    assert watcher.look() == [["go"]]
    (folder / "go").unlink()
    watcher.end(state)
    assert watcher.look() == []  # it pauses first
    watcher.restart()
    assert watcher.look() == [["go"]]
    watcher.end("succeeded")
    assert watcher.look() == []


def test_a_run_that_a_person_stopped_is_not_made_again(watcher, folder):
    (folder / "go").touch()
    assert watcher.look() == [["go"]]
    watcher.last.was_stopped = True
    watcher.end("stopped")
    assert watcher.look() == []
    watcher.restart()
    assert watcher.look() == []


def events(output):
    return [event["event"] for event in map(json.loads, output.splitlines())]


def test_on_onelake_a_stopped_watchers_run_is_made_again_and_a_killed_ones_goes_on(project, host, remote):
    lakehouse, gateway = remote("onelake")
    project.loader["config"] = {"uri": lakehouse.uri, "storage_options": lakehouse.storage_options}
    api = Gate()
    project.add_api("items", host(api))
    gateway.hook = lambda request, _: Reply(b"", 400) if request.method in ("POST", "DELETE") else None
    store = Lakehouse(TargetSettings(**project.loader["config"]))
    store.files.put("Files/triggers/items/go", b"")

    first = project.start(*WATCH)
    wait_for(lambda: api.runs == 1, "the first run", PATIENCE)
    wait_for(lambda: list(store.open_runs()), "its target")
    project.call(*WATCH, "--once").refused("Another")
    first.terminate()
    finish(first).ok()
    wait_for(lambda: not project.processes(), "the run's programs to end")
    assert not lakehouse.has()
    assert [row["execution_status"] for row in lakehouse.audit()] == ["Failed"]

    second = project.start(*WATCH)
    wait_for(lambda: api.runs == 2, "the second run", PATIENCE)
    second.kill()
    assert events(finish(second).out) == ["interrupted", "started"]
    api.opened.set()
    assert events(project.call(*WATCH, "--once").ok().out) == ["succeeded"]
    assert api.runs == 2 and len(lakehouse.ids()) == 15
