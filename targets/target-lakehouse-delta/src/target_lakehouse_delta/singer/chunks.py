"""Reads the input as chunks of whole lines, with a time limit on each wait."""

import os
import queue
import signal
import threading
import time
from collections.abc import Iterator
from typing import IO

from lakehouse_kit.protocol.lines import whole_lines, widen_pipe
from lakehouse_kit.runtime.signals import GRACE_SECONDS

_TICK_SECONDS = 0.05


class ChunkReader:
    """A thread reads ahead, so that an idle or stopped pipe cannot keep the run waiting."""

    def __init__(self) -> None:
        self._queue: queue.Queue[bytes | Exception | None] = queue.Queue(maxsize=4)
        self._deadline = float("inf")
        #: The name of the signal that asked the run to stop.
        self.stopped_by: str | None = None

    def start(self, file: IO[str]) -> None:
        threading.Thread(target=self._read_into_queue, args=(file,), daemon=True).start()

    def stop(self, signum: int) -> None:
        """Read on for a few seconds, for the tap's closing receipts. Meltano sends no EOF."""
        self.stopped_by = signal.Signals(signum).name
        self._deadline = min(self._deadline, time.monotonic() + GRACE_SECONDS)

    def __iter__(self) -> Iterator[bytes]:
        """Yield each chunk, and an empty one whenever the pipe has been idle briefly."""
        for _ in self._waits_allowed():
            try:
                item = self._queue.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                item = b""
            if item is None:
                return
            if isinstance(item, Exception):
                raise item
            yield item

    def _waits_allowed(self) -> Iterator[object]:
        while time.monotonic() < self._deadline:
            yield None
        yield from range(self._queue.qsize())  # a slow commit may have used up the time, with the receipts waiting

    def _read_into_queue(self, file: IO[str]) -> None:
        try:
            descriptor = file.fileno()
            widen_pipe(descriptor)
            for chunk in whole_lines(lambda size: os.read(descriptor, size)):
                self._queue.put(chunk)
            self._queue.put(None)
        except Exception as error:
            self._queue.put(error)
