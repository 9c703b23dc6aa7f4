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


class Event(msgspec.Struct, frozen=True):
    job: str
    event: str
    run_id: str | None = None
    triggers: list[str] = []
    error: str | None = None


class Trigger:
    """Watches one job's folder. `poll` never waits for a run, so one job does not hold up another."""

    def __init__(self, lakehouse: Lakehouse, runs: RunStore) -> None:
        self._files, self._uri, self._runs, self.job = lakehouse.files, lakehouse.uri, runs, runs.job
        if re.search(r"[/\\]|^\.*$", self.job):
            raise ConnectorError(f"Job {self.job!r} cannot be the name of a folder.", "Rename it, or name the others.")
        self._path = f"{STATE_FOLDER}/{self.job}.json"
        self._seen: FileVersions = {}
        self.process: subprocess.Popen[bytes] | None = None
        self._not_before = 0.0
        #: There is a run under way, or a trigger that is about to start one.
        self.is_active = True

    def poll(self) -> Iterator[Event]:
        if self.process and self.process.poll() is None:
            return
        state = self._read()
        if claim := state.claim:
            run = self._runs.read(claim.run_id)
            if run and run.state == "running":  # an earlier watcher started it
                return
            yield self._close(state, claim, run)
        state, found = self._read(), self._list()
        new = {path: version for path, version in found.items() if state.done.get(path) != version}
        # An upload changes its file more than once, so a file counts when two polls agree.
        ready = state.owed | {path: version for path, version in new.items() if self._seen.get(path) == version}
        self._seen, self.is_active = found, bool(new or ready) and time.monotonic() >= self._not_before
        if ready and self.is_active and not self._runs.is_running:
            claim = Claim(str(uuid.uuid4()), ready)
            self._write(TriggerState({path: version for path, version in state.done.items() if path in found}, claim))
            self.process = self._runs.start(claim.run_id)
            yield Event(self.job, "started", claim.run_id, sorted(claim.triggers))

    def _close(self, state: TriggerState, claim: Claim, run: JobRun | None) -> Event:
        """Close the claim of a run that has ended. One that was cut short leaves its triggers for the next."""
        if run and run.state in ("succeeded", "failed"):
            self._write(TriggerState(state.done | claim.triggers))
            event: str = run.state
        else:
            self._write(TriggerState(state.done, owed=claim.triggers))
            event = "postponed" if self.process else "interrupted"
            if self.process:
                self._not_before = time.monotonic() + RETRY_SECONDS
        self.process = None
        return Event(self.job, event, claim.run_id, sorted(claim.triggers), run.error if run else None)

    def _list(self) -> FileVersions:
        folder = f"{FOLDER}/{self.job}"
        items = self._files.list(folder).collect()
        found = {item["path"]: f"{item['e_tag']} {item['last_modified'].isoformat()}" for item in items}
        if "://" not in self._uri:  # the store's listing hides a name such as `count #12`
            for path in filter(Path.is_file, Path(self._uri, folder).rglob("*#*[0-9]")):
                found.setdefault(path.relative_to(self._uri).as_posix(), str(path.stat().st_mtime_ns))
        leftovers = (".", "~$")  # of file managers and editors
        return {path: version for path, version in found.items() if not path.rpartition("/")[2].startswith(leftovers)}

    def _read(self) -> TriggerState:
        try:
            return msgspec.json.decode(self._files.get(self._path).bytes(), type=TriggerState)
        except FileNotFoundError:
            return TriggerState()
        except msgspec.DecodeError:
            raise ConnectorError(f"{self._path} is damaged.", "Delete it; the job then runs once more.") from None

    def _write(self, state: TriggerState) -> None:
        self._files.put(self._path, msgspec.json.encode(state))
