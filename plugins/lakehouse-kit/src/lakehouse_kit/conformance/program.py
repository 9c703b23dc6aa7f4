"""Runs the tap under test. Its output goes to files, so memory does not grow with it."""

import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL, Popen
from typing import IO

from msgspec import Struct

from lakehouse_kit.errors import ConnectorError
from lakehouse_kit.protocol.messages import json_encoder

MAX_OUTPUT_BYTES = 1 << 30
GRACE_SECONDS = 10
_POLL_SECONDS = 0.01
_SIGNAL_SECONDS = 0.2

Documents = Mapping[str, object]


class Run(Struct, frozen=True):
    """A run of the tap that has ended."""

    label: str  # as a finding names it
    folder: Path
    code: int
    seconds: float
    #: Why the suite had to kill the tap, if it did.
    killed: str | None

    @property
    def output(self) -> Path:
        return self.folder / "output"

    @property
    def log(self) -> Path:
        return self.folder / "log"

    @property
    def failure(self) -> str | None:
        if self.killed or not self.code:
            return self.killed and f"In {self.label}, the tap {self.killed}"
        lines = self.log.read_text(encoding="utf-8", errors="replace").strip().splitlines()
        errors = [line for line in lines if "ERROR" in line or "CRITICAL" in line] or lines or ["It logged nothing."]
        return f"In {self.label}, the tap exited with {self.code}: {errors[-1]}"


class Program(Struct, frozen=True):
    """The tap's command. Each run gets its own folder under `scratch`."""

    command: Sequence[str]
    scratch: Path
    timeout: float

    def run(self, label: str, documents: Documents, *options: str, **env: str) -> Run:
        """`documents` are JSON files by their option, such as `--config`."""
        folder, started = Path(tempfile.mkdtemp(dir=self.scratch)), time.monotonic()
        with (folder / "output").open("wb") as output, self._start(folder, documents, options, env, output) as tap:
            _wait(lambda: tap.poll() is not None or _is_too_large(folder), self.timeout)
            killed = None
            if _is_too_large(folder):
                killed = f"wrote more than {MAX_OUTPUT_BYTES >> 20:,} MiB, which is the limit. Use a smaller source."
            elif tap.poll() is None:
                killed = f"did not end in {self.timeout:g} s. Use a small source that ends, or raise the timeout."
        return Run(label, folder, tap.returncode, time.monotonic() - started, killed)

    def terminate(self, label: str, documents: Documents, like: Run) -> Run:
        """Send SIGTERM in the middle of a run such as `like`.

        Even a tap with three rows is caught there: its pipe is so full that half of its output has no room.
        """
        folder, started = Path(tempfile.mkdtemp(dir=self.scratch)), time.monotonic()
        capacity = _pipe_capacity()
        filler = max(0, capacity - like.output.stat().st_size // 2)
        reading, writing = os.pipe()
        with (
            os.fdopen(reading, "rb", 0) as pipe,
            os.fdopen(writing, "wb", 0) as write_end,
            (folder / "output").open("wb+") as output,
        ):
            write_end.write(bytes(filler))
            os.set_blocking(reading, False)
            with self._start(folder, documents, (), {}, write_end) as tap:
                # A first write that is larger than the room never shows, so the wait has an end.
                _wait(lambda: _waiting_bytes(reading) > filler or tap.poll() is not None, 3 * like.seconds + 10)
                time.sleep(_SIGNAL_SECONDS)
                tap.terminate()
                time.sleep(_SIGNAL_SECONDS)
                pipe.read(filler)

                def is_drained() -> bool:
                    has_ended = tap.poll() is not None
                    while not _is_too_large(folder) and (data := pipe.read(capacity)):
                        output.write(data)
                    return has_ended

                has_ended = _wait(is_drained, GRACE_SECONDS)
        killed = None if has_ended else f"was still running {GRACE_SECONDS} s later. It must stop, and exit non-zero."
        return Run(label, folder, tap.returncode, time.monotonic() - started, killed)

    @contextmanager
    def _start(
        self, folder: Path, documents: Documents, options: Sequence[str], env: Mapping[str, str], output: IO[bytes]
    ) -> Iterator[Popen[bytes]]:
        command = [*self.command, *options]
        for option, document in documents.items():
            (path := folder / f"{option.lstrip('-')}.json").write_bytes(json_encoder.encode(document))
            command += [option, str(path)]
        # Meltano's variables would narrow the selection. With TMPDIR, BATCH files go when the scratch folder does.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("MELTANO_")}
        env = {**inherited, "TMPDIR": str(folder), **env}
        try:
            with (folder / "log").open("wb") as log:
                tap = Popen(command, stdin=DEVNULL, stdout=output, stderr=log, env=env, start_new_session=True)
        except OSError as error:
            raise ConnectorError(f"Cannot start {command[0]}: {error.strerror}.", "Give an executable.") from None
        try:
            yield tap
        finally:
            if os.name == "posix":  # a wrapper script's children too
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(tap.pid, signal.SIGKILL)
            tap.kill()
            tap.wait()


def _wait(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (is_met := condition()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return is_met


def _is_too_large(folder: Path) -> bool:
    return sum((folder / name).stat().st_size for name in ("output", "log")) > MAX_OUTPUT_BYTES


def _pipe_capacity() -> int:
    reading, writing = os.pipe()
    try:
        os.set_blocking(writing, False)
        return os.write(writing, bytes(4 << 20))
    finally:
        os.close(reading)
        os.close(writing)


def _waiting_bytes(pipe: int) -> int:
    import fcntl  # not on Windows
    import termios

    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)
