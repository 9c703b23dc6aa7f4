"""Polls the trigger folders of all jobs with one listing. It has a thread of its own, since a store can hang."""

import threading
from collections.abc import Callable

from lakehouse_cli.jobs.triggers import TriggerFolder, TriggerState, list_files
from lakehouse_cli.service.log import ServiceLog
from lakehouse_kit import describe
from target_lakehouse_delta.public import Lakehouse

LOCAL_SECONDS, REMOTE_SECONDS = 1, 15  # OneLake charges for each listing


class TriggerPoller:
    """`request_run` stores that a job is to run. From then on its files count as done."""

    def __init__(
        self,
        open_lakehouse: Callable[[], Lakehouse],
        jobs: list[str],
        request_run: Callable[[str], None],
        log: ServiceLog,
    ) -> None:
        self._open, self._jobs, self._request_run, self._log = open_lakehouse, jobs, request_run, log
        self._lakehouse: Lakehouse | None = None
        self._folders: dict[str, tuple[TriggerFolder, TriggerState]] = {}
        self._closed = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _run(self) -> None:
        while not self._closed.is_set():
            self._log.problem("triggers", " ".join(self.poll()))
            self._closed.wait(LOCAL_SECONDS if self._lakehouse and self._lakehouse.store.is_local else REMOTE_SECONDS)

    def poll(self) -> list[str]:
        """Return what went wrong. The store may be back at the next poll."""
        try:
            self._lakehouse = lakehouse = self._lakehouse or self._open()
            files = list_files(lakehouse)
        except Exception as error:
            return [describe(error)]
        errors = []
        for job in self._jobs:
            try:
                self._poll_job(lakehouse, job, files)
            except Exception as error:
                errors.append(describe(error))
        return errors

    def _poll_job(self, lakehouse: Lakehouse, job: str, files: dict[str, str]) -> None:
        if job not in self._folders:  # no one else writes the state, so it is read once
            folder = TriggerFolder(lakehouse, job)
            self._folders[job] = folder, folder.read()
        folder, state = self._folders[job]
        found = {path: version for path, version in files.items() if path.startswith(f"{folder.path}/")}
        # `lakehouse watch` may have left a claim.
        ready = folder.ready(state, found) | (state.claim.triggers if state.claim else {})
        if ready and not self._closed.is_set():
            self._request_run(job)
            state = TriggerState(state.done_of(found) | ready)
            self._folders[job] = folder, state  # a store that refuses the write must not start a run at each poll
            folder.write(state)
