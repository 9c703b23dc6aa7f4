"""The service's loop. Twice a second it takes in what has ended, starts what is due, and stores its state."""

import os
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from wsgiref.types import StartResponse, WSGIEnvironment

import msgspec
from filelock import BaseFileLock, FileLock, Timeout

from lakehouse_cli.alerts.delivery import Notifier
from lakehouse_cli.jobs.process_group import STOP_SECONDS
from lakehouse_cli.jobs.run_store import RunStore
from lakehouse_cli.jobs.service_state import STATUS_FILE, ServiceStatus, service_folder
from lakehouse_cli.jobs.triggers import can_have_triggers, lock_triggers
from lakehouse_cli.page.app import create_app
from lakehouse_cli.project.context import CliContext
from lakehouse_cli.project.files import DOTENV
from lakehouse_cli.project.json_files import read_json, save_json
from lakehouse_cli.service.alerting import Alerting
from lakehouse_cli.service.config import ServiceConfig, read_config
from lakehouse_cli.service.log import ServiceLog
from lakehouse_cli.service.maintenance import Maintenance
from lakehouse_cli.service.scheduling import JobState
from lakehouse_cli.service.supervisor import Supervisor
from lakehouse_cli.service.trigger_polling import TriggerPoller
from lakehouse_kit import ConnectorError, describe
from lakehouse_kit.config.private_files import Owner

TICK_SECONDS = 0.5
#: How often to look for new files that match `include_paths`. A pattern with ** walks the whole project.
LIST_FILES_SECONDS = 60
#: A run kills its programs after `STOP_SECONDS`, and then writes its audit rows to a store that may hang.
SHUTDOWN_SECONDS = STOP_SECONDS + 30
_STATE_FILE = "state.json"


class SavedState(msgspec.Struct, frozen=True):
    """A stored format, so its fields and those of `JobState` keep their names."""

    jobs: dict[str, JobState] = {}
    maintained_until: dict[str, datetime] = {}


def lock_project(context: CliContext) -> BaseFileLock:
    """Return the lock that the one service of a project and environment holds."""
    lock = FileLock(service_folder(context.project) / "service.lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise ConnectorError("Another `lakehouse service` is running this project.", "Stop it first.") from None
    return lock


class Service:
    def __init__(self, config: ServiceConfig, token: str) -> None:
        self._token, self._process = token, Owner.of(os.getpid())
        self._folder = service_folder(config.context.project)
        self._saved = read_json(self._folder / _STATE_FILE, SavedState) or SavedState()
        self._written: dict[str, object] = {}
        self._log = ServiceLog(config.context.settings.zone)
        self._alerting = Alerting(self._log)
        cause = "Small or old files may be left. No rows are affected."
        report = partial(self._alerting.report, "maintain", cause=cause)
        self._maintenance = Maintenance(self._saved.maintained_until, self._log, report)
        self._supervisors: dict[str, Supervisor] = {}
        self._watch_locks: dict[str, BaseFileLock] = {}
        self._poller: TriggerPoller | None = None
        self._mutex = threading.RLock()  # the trigger poller's thread changes the state too
        self._config = config
        self._list_files()
        self._file_versions = _versions(self._files)
        self._apply(config)

    def page(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        """The page of the settings that are now in force."""
        return self._app(environ, start_response)

    def run(self, should_stop: Callable[[], bool]) -> None:
        self._describe()
        self._report_settings(None)
        while not should_stop():
            with self._mutex:
                self._reload_if_changed()
                self._tick(datetime.now(UTC))
            time.sleep(TICK_SECONDS)
        self._shut_down()

    def _tick(self, now: datetime) -> None:
        context = self._config.context
        for name, supervisor in self._supervisors.items():
            with self._log.catching(name):
                if supervisor.follow(now):
                    self._alerting.check_soon()
                supervisor.start_if_due(now, self._save)
        with self._log.catching("maintain"):
            self._maintenance.tick(context.project, self._config.maintenance, now)
        self._save()  # before the check, which reads it
        cause = "The service cannot write to its disk, so its runs fail too."
        self._alerting.report("save state", self._log.problem_of("state"), cause)
        with self._log.catching("alert checks"):
            self._alerting.tick(context)

    def _shut_down(self) -> None:
        self._log.write("service", "stopping.")
        if self._poller:
            self._poller.close()
        with self._mutex:
            for name, supervisor in self._supervisors.items():
                with self._log.catching(name):
                    supervisor.interrupt(self._save)
            deadline = time.monotonic() + SHUTDOWN_SECONDS
            self._maintenance.command.stop()
            self._alerting.close()
            while time.monotonic() < deadline and any(one.is_busy for one in self._supervisors.values()):
                time.sleep(0.1)
                for supervisor in self._supervisors.values():
                    supervisor.follow_own_run(datetime.now(UTC))
            self._save()
            for supervisor in self._supervisors.values():
                supervisor.close()

    def _list_files(self) -> None:
        project = self._config.context.project
        self._files = [project.root / "meltano.yml", project.root / DOTENV]
        self._list_at = time.monotonic() + LIST_FILES_SECONDS
        with suppress(Exception):  # the reload says what is wrong with meltano.yml
            self._files += project.files

    def _reload_if_changed(self) -> None:
        if time.monotonic() < self._list_at and _versions(self._files) == self._file_versions:
            return
        self._list_files()
        versions = _versions(self._files)
        if versions == self._file_versions:
            return
        time.sleep(TICK_SECONDS)
        if versions != _versions(self._files):  # it is still being written
            return
        self._file_versions = versions
        try:
            self._apply(read_config())
        except Exception as error:
            self._log.write("service", f"cannot take the changed settings. {describe(error)}")
            self._report_settings(describe(error))
        else:
            self._log.write("service", "has taken the changed settings.")
            self._describe()
            self._report_settings(None)

    def _apply(self, config: ServiceConfig) -> None:
        """Put the settings in force. All that can refuse them comes first."""
        context, old = config.context, self._config
        app, notifier = create_app(CliContext(), self._token), Notifier(context)
        stores = {name: RunStore(context.project, name) for name in config.jobs}
        triggered = [name for name, rules in config.jobs.items() if can_have_triggers(name) and not rules.is_follower]
        for name in triggered:
            self._watch_locks[name] = self._watch_locks.get(name) or lock_triggers(stores[name])
        for name in self._watch_locks.keys() - triggered:
            self._watch_locks.pop(name).release()
        poller = TriggerPoller(partial(context.lakehouse, create=True), triggered, self._trigger, self._log)
        for name, supervisor in self._supervisors.items():
            if supervisor.rules.is_follower and old.follower_settings[name] != config.follower_settings.get(name):
                supervisor.interrupt(self._save)
        kept = self._supervisors
        self._supervisors = {
            name: kept.get(name) or Supervisor(store, self._saved.jobs.pop(name, JobState()), self._log)
            for name, store in stores.items()
        }
        for name, supervisor in self._supervisors.items():
            supervisor.take_rules(config.jobs[name])
        if self._poller:
            self._poller.close()
        self._config, self._app, self._poller = config, app, poller
        self._alerting.use(notifier)
        self._log.zone = context.settings.zone
        poller.start()

    def _trigger(self, job: str) -> None:
        with self._mutex:
            self._supervisors[job].trigger(datetime.now(UTC))
            self._save()

    def _save(self) -> None:
        """Write the files whose content has changed. With a full disk the service goes on from memory."""
        now, supervisors = datetime.now(UTC), self._supervisors.items()
        files = {
            _STATE_FILE: SavedState({name: one.state for name, one in supervisors}, self._maintenance.done_until),
            STATUS_FILE: ServiceStatus(self._process, {name: one.plan(now) for name, one in supervisors}),
        }
        with self._log.catching("state"):
            for name, content in files.items():
                if content != self._written.get(name):
                    save_json(self._folder / name, content)
                    self._written[name] = content

    def _describe(self) -> None:
        now, zone = datetime.now(UTC), self._log.zone.key
        for name, supervisor in self._supervisors.items():
            schedules = " and ".join(repr(one.cron.expression) for one in supervisor.rules.schedules)
            if supervisor.rules.is_follower:
                self._log.write(name, "is kept running, since its extractor follows its source.")
            elif schedules and (next_run := supervisor.plan(now).next_run):
                when = self._log.time(next_run.at) if next_run.at > now else "now, since one was missed"
                self._log.write(name, f"runs at {schedules} in {zone}. The next run is {when}.")
            else:
                self._log.write(name, "has no schedule. It runs from the page, or by a trigger.")
        if not self._config.context.settings.has_alerts:
            self._log.write("alerts", "are off, so nobody is told of a failure. Set LAKEHOUSE_ALERTS in .env.")

    def _report_settings(self, error: str | None) -> None:
        cause = "The service keeps its last schedules, but their runs may fail until this is corrected."
        self._alerting.report("read settings", error, cause)


def _versions(files: list[Path]) -> dict[Path, int]:
    versions = {}
    for path in files:
        with suppress(OSError):
            versions[path] = path.stat().st_mtime_ns
    return versions
