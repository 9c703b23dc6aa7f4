"""Starts a job when a file appears under `Files/triggers/<job>/`.

A trigger is never moved or deleted: OneLake may refuse that, and a file written again under the same name
could be lost to it. A state file in the lakehouse says which versions of which files have had their run.
"""

import re
import subprocess
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import msgspec
from filelock import BaseFileLock, Timeout

from lakehouse_cli.jobs.run_store import JobRun, RunStore
from lakehouse_kit import ConnectorError
from target_lakehouse_delta.public import Lakehouse

FOLDER = "Files/triggers"
STATE_FOLDER = "Files/_lakehouse/triggers"
RETRY_SECONDS = 30

#: A version of each file, by its path.
FileVersions = dict[str, str]


class Claim(msgspec.Struct, frozen=True):
    """The trigger files that one run was started for."""

    run_id: str
    triggers: FileVersions


class TriggerState(msgspec.Struct, frozen=True):
    done: FileVersions = {}
    claim: Claim | None = None  # written before the run starts, so that a restart can ask how it ended
    owed: FileVersions = {}  # their run was cut short, and is made again even if they have been deleted since

    def new(self, found: FileVersions) -> FileVersions:
        return {path: version for path, version in found.items() if self.done.get(path) != version}

    def done_of(self, found: FileVersions) -> FileVersions:
        return {path: version for path, version in self.done.items() if path in found}


class Event(msgspec.Struct, frozen=True):
    job: str
    event: str
    run_id: str | None = None
    triggers: list[str] = []
    error: str | None = None


def list_files(lakehouse: Lakehouse, folder: str = FOLDER) -> FileVersions:
    items, uri = lakehouse.files.list(folder).collect(), lakehouse.uri
    found = {item["path"]: f"{item['e_tag']} {item['last_modified'].isoformat()}" for item in items}
    if "://" not in uri:  # the store's listing hides a name such as `count #12`
        for path in filter(Path.is_file, Path(uri, folder).rglob("*#*[0-9]")):
            found.setdefault(path.relative_to(uri).as_posix(), str(path.stat().st_mtime_ns))
    leftovers = (".", "~$")  # of file managers and editors
    return {path: version for path, version in found.items() if not path.rpartition("/")[2].startswith(leftovers)}


def can_have_triggers(job: str) -> bool:
    """Whether the job's name can be that of a folder."""
    return not re.search(r"[/\\]|^\.*$", job)


def lock_triggers(runs: RunStore) -> BaseFileLock:
    """Acquire the lock that the one watcher of a job holds."""
    lock = runs.lock("watch")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        cause = f"Another `lakehouse watch` or `lakehouse service` is watching {runs.job!r}."
        raise ConnectorError(cause, "Stop it first.") from None
    return lock


class TriggerFolder:
    """One job's trigger files, and the state file that says which of them have had their run."""

    def __init__(self, lakehouse: Lakehouse, job: str) -> None:
        if not can_have_triggers(job):
            raise ConnectorError(f"Job {job!r} cannot be the name of a folder.", "Rename it, or name the others.")
        self._files, self.path, self._state_path = lakehouse.files, f"{FOLDER}/{job}", f"{STATE_FOLDER}/{job}.json"
        self._seen: FileVersions = {}
        if lakehouse.store.is_local:
            Path(lakehouse.uri, self.path).mkdir(parents=True, exist_ok=True)

    def ready(self, state: TriggerState, found: FileVersions) -> FileVersions:
        """Return the files that wait for a run. An upload changes its file more than once, so two polls must agree."""
        seen, self._seen = self._seen, found
        return state.owed | {path: version for path, version in state.new(found).items() if seen.get(path) == version}

    def read(self) -> TriggerState:
        try:
            return msgspec.json.decode(self._files.get(self._state_path).bytes(), type=TriggerState)
        except FileNotFoundError:
            return TriggerState()
        except msgspec.DecodeError:
            raise ConnectorError(f"{self._state_path} is damaged.", "Delete it; the job then runs once more.") from None

    def write(self, state: TriggerState) -> None:
        self._files.put(self._state_path, msgspec.json.encode(state))


class Trigger:
    """Runs one job for `lakehouse watch`. `poll` never waits for a run, so one job does not hold up another."""

    def __init__(self, lakehouse: Lakehouse, runs: RunStore) -> None:
        self._lakehouse, self._runs, self.job = lakehouse, runs, runs.job
        self._folder = TriggerFolder(lakehouse, runs.job)
        self.process: subprocess.Popen[bytes] | None = None
        self._not_before = 0.0
        #: There is a run under way, or a trigger that is about to start one.
        self.is_active = True

    def poll(self) -> Iterator[Event]:
        if self.process and self.process.poll() is None:
            return
        state = self._folder.read()
        if claim := state.claim:
            run = self._runs.read(claim.run_id)
            if run and run.state == "running":  # an earlier watcher started it
                return
            yield self._close(state, claim, run)
        state, found = self._folder.read(), list_files(self._lakehouse, self._folder.path)
        ready = self._folder.ready(state, found)
        self.is_active = bool(state.new(found) or ready) and time.monotonic() >= self._not_before
        if ready and self.is_active and not self._runs.is_running:
            claim = Claim(str(uuid.uuid4()), ready)
            self._folder.write(TriggerState(state.done_of(found), claim))
            self.process = self._runs.start(claim.run_id)
            yield Event(self.job, "started", claim.run_id, sorted(claim.triggers))

    def _close(self, state: TriggerState, claim: Claim, run: JobRun | None) -> Event:
        """Close the claim of a run that has ended. One that was cut short leaves its triggers for the next."""
        # A watcher that stops its own runs closes their claims only at its next start, when it has no process.
        if run and (run.state in ("succeeded", "failed") or (run.was_stopped and self.process)):
            self._folder.write(TriggerState(state.done | claim.triggers))
            event: str = run.state
        else:
            self._folder.write(TriggerState(state.done, owed=claim.triggers))
            event = "postponed" if self.process else "interrupted"
            if self.process:
                self._not_before = time.monotonic() + RETRY_SECONDS
        self.process = None
        return Event(self.job, event, claim.run_id, sorted(claim.triggers), run.error if run else None)
