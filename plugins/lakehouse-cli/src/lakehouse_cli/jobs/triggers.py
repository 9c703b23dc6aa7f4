"""Files under `Files/triggers/<job>/`, and the runs that they start.

A trigger is never moved or deleted: OneLake may refuse that, and a file written again under the same name
could be lost to it. A ledger in the lakehouse says which versions of which files have had their run.
"""

import re
import subprocess
import time
import uuid
from collections.abc import Callable
from pathlib import Path

import msgspec

from lakehouse_cli.jobs.run_store import RunStore
from lakehouse_kit import ConnectorError
from target_lakehouse_delta.public import Lakehouse

FOLDER = "Files/triggers"
LEDGERS = "Files/_lakehouse/triggers"
RETRY_SECONDS = 30

#: A version of each file, by its path.
Stamps = dict[str, str]


class Claim(msgspec.Struct, frozen=True):
    run_id: str
    triggers: Stamps


class Ledger(msgspec.Struct, frozen=True):
    done: Stamps = {}
    claim: Claim | None = None  # written before the run starts, so that a restart can ask how it ended
    owed: Stamps = {}  # their run was cut short, and is made again even if they have been deleted since


class Event(msgspec.Struct, frozen=True, kw_only=True):
    job: str
    event: str
    run_id: str | None = None
    triggers: list[str] = []
    error: str | None = None


class Trigger:
    """One job's folder. `step` never waits for a run, so one job does not hold up another."""

    def __init__(self, lakehouse: Lakehouse, records: RunStore, tell: Callable[[Event], None]) -> None:
        self._files, self._records, self._tell = lakehouse.files, records, tell
        self.job, self._uri = records.job, lakehouse.uri
        if re.search(r"[/\\]|^\.*$", self.job):
            raise ConnectorError(f"Job {self.job!r} cannot be the name of a folder.", "Rename it, or name the others.")
        self._path = f"{LEDGERS}/{self.job}.json"
        self._seen: Stamps = {}
        self._process: subprocess.Popen[bytes] | None = None
        self._not_before = 0.0
        #: There is a run under way, or a trigger that is about to start one.
        self.is_active = True

    def step(self) -> None:
        if self._process and self._process.poll() is None:
            return
        ledger = self._read()
        if ledger.claim and not self._settle(ledger, ledger.claim):
            return
        ledger, found = self._read(), self._list()
        new = {path: stamp for path, stamp in found.items() if ledger.done.get(path) != stamp}
        # An upload changes its file more than once, so a file counts when two looks agree.
        ready = ledger.owed | {path: stamp for path, stamp in new.items() if self._seen.get(path) == stamp}
        self._seen, self.is_active = found, bool(new or ready) and time.monotonic() >= self._not_before
        if ready and self.is_active and not self._records.is_running:
            claim = Claim(str(uuid.uuid4()), ready)
            self._write(Ledger({path: stamp for path, stamp in ledger.done.items() if path in found}, claim))
            self._process = self._records.start(claim.run_id)
            self._tell(Event(job=self.job, event="started", run_id=claim.run_id, triggers=sorted(claim.triggers)))

    def stop(self) -> None:
        if self._process:
            self._process.terminate()

    def wait(self) -> None:
        if self._process:
            self._process.wait()

    def _settle(self, ledger: Ledger, claim: Claim) -> bool:
        """Close the claim if its run has ended. A run that was cut short leaves its triggers for the next."""
        run = self._records.read(claim.run_id)
        if run and run.state == "running":  # an earlier watcher started it
            return False
        state, error = (run.state, run.error) if run else ("stopped", None)
        has_run = state in ("succeeded", "failed")
        self._write(Ledger(ledger.done | claim.triggers) if has_run else Ledger(ledger.done, owed=claim.triggers))
        if self._process and not has_run:
            self._not_before = time.monotonic() + RETRY_SECONDS
        event = state if has_run else "postponed" if self._process else "interrupted"
        self._process = None
        self._tell(Event(job=self.job, event=event, run_id=claim.run_id, triggers=sorted(claim.triggers), error=error))
        return True

    def _list(self) -> Stamps:
        folder = f"{FOLDER}/{self.job}"
        items = self._files.list(folder).collect()
        found = {item["path"]: f"{item['e_tag']} {item['last_modified'].isoformat()}" for item in items}
        if "://" not in self._uri:  # the store's listing hides a name such as `count #12`
            for path in filter(Path.is_file, Path(self._uri, folder).rglob("*#*[0-9]")):
                found.setdefault(path.relative_to(self._uri).as_posix(), str(path.stat().st_mtime_ns))
        leftovers = (".", "~$")  # of file managers and editors
        return {path: stamp for path, stamp in found.items() if not path.rpartition("/")[2].startswith(leftovers)}

    def _read(self) -> Ledger:
        try:
            return msgspec.json.decode(self._files.get(self._path).bytes(), type=Ledger)
        except FileNotFoundError:
            return Ledger()
        except msgspec.DecodeError:
            raise ConnectorError(f"{self._path} is damaged.", "Delete it; the job then runs once more.") from None

    def _write(self, ledger: Ledger) -> None:
        self._files.put(self._path, msgspec.json.encode(ledger))
