"""Runs another `lakehouse` command in the background, so that its memory and its faults stay out of the service."""

import tempfile
from subprocess import DEVNULL, Popen, TimeoutExpired
from typing import IO, NamedTuple

from lakehouse_cli.project.meltano_project import Project

_EXIT_SECONDS = 3


class Finished(NamedTuple):
    has_succeeded: bool
    was_killed: bool
    output: bytes
    errors: str


class Subcommand:
    """One run of it at a time."""

    def __init__(self, *arguments: str) -> None:
        self._arguments = arguments
        self._running: tuple[Popen[bytes], IO[bytes], IO[bytes]] | None = None

    @property
    def is_running(self) -> bool:
        return self._running is not None

    def start(self, project: Project) -> None:
        out, err = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115 - `result` closes them
        command = [*project.command, *self._arguments]
        self._running = Popen(command, stdin=DEVNULL, stdout=out, stderr=err, start_new_session=True), out, err

    def result(self) -> Finished | None:
        """Return how it ended, once."""
        if self._running is None or self._running[0].poll() is None:
            return None
        (process, out, err), self._running = self._running, None
        with out, err:
            out.seek(0)
            err.seek(0)
            errors = err.read().decode(errors="replace").replace("Error: ", "")
            return Finished(process.returncode == 0, process.returncode < 0, out.read(), errors)

    def stop(self) -> None:
        if self._running:
            end_process(self._running[0])


def end_process(process: Popen[bytes]) -> None:
    """A process that waits for a store in native code does not act on SIGTERM."""
    process.terminate()
    try:
        process.wait(_EXIT_SECONDS)
    except TimeoutExpired:
        process.kill()
