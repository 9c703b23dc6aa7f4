"""Sends fewer STATE messages when the state is large.

Each STATE is the whole state, so one for each of many streams would add up to the square of their number.
"""

import os
import sys
import threading
from collections.abc import Callable
from typing import NamedTuple

from lakehouse_kit.protocol.messages import write_lines

SMALL_STATE_BYTES = 8 << 10
STATE_SHARE = 0.25  # of the size of the other lines
STATE_BYTES_PER_SECOND = 50_000


class StateMessage(NamedTuple):
    """A STATE, with what decides whether a later one can stand in for it."""

    render: Callable[[], bytes]
    is_checkpoint: bool = False  # it covers all rows so far, so it does what any STATE that waits would have done
    is_final: bool = False  # the receipts that it changes will not change again


class StateThrottle:
    """Writes to standard output. A large STATE waits, with the lines after it, and is dropped if a later one covers it.

    It waits for an amount of other lines, or of time, in proportion to the size of the last STATE. A STATE is never
    moved past a row, so each one that goes out is just as it would be without the throttle.
    """

    def __init__(self) -> None:
        self._waiting: StateMessage | None = None
        self._lines: list[bytes | memoryview] = []  # those that follow it
        self._state_bytes = self._other_bytes = 0  # of the last STATE, and of the lines since
        self._timer: threading.Timer | None = None
        self._error: Exception | None = None  # of a write by the timer
        self._lock = threading.RLock()
        self._guards_forks = sys.platform == "win32"

    def write(self, lines: bytes | memoryview) -> None:
        with self._lock:
            self._other_bytes += len(lines)
            self._lines.append(lines)
            if not self._waiting or self._is_due:
                self.flush()

    def write_state(self, state: StateMessage) -> None:
        with self._lock:
            if self._waiting and (state.is_checkpoint or (self._waiting.is_final and not self._lines)):
                self._waiting = None
            self.flush()
            self._waiting = state
            if self._is_due or not (state.is_checkpoint or state.is_final):
                self.flush()
            elif not self._timer:
                self._start_timer()

    def flush(self) -> None:
        """Send everything that waits."""
        with self._lock:
            if self._error:  # lines are missing, so no later STATE may go out
                raise self._error
            state, lines, self._waiting, self._lines = self._waiting, self._lines, None, []
            if state:
                lines.insert(0, state.render())
                self._state_bytes, self._other_bytes = len(lines[0]), 0
                if self._timer:
                    self._timer.cancel()
                    self._timer = None
            for one in lines:
                write_lines(one)

    @property
    def _is_due(self) -> bool:
        return self._state_bytes <= max(SMALL_STATE_BYTES, self._other_bytes * STATE_SHARE)

    def _start_timer(self) -> None:
        """The next stream may wait long for its source, and that must not keep the target from committing."""

        def flush() -> None:
            with self._lock:
                try:
                    self.flush()
                except Exception as error:  # the tap's next write raises it
                    self._error = error

        if not self._guards_forks:  # a worker that is forked in the middle of a write would repeat a part of it
            lock, self._guards_forks = self._lock, True
            os.register_at_fork(before=lock.acquire, after_in_parent=lock.release)
        self._timer = threading.Timer(self._state_bytes / STATE_BYTES_PER_SECOND, flush)
        self._timer.daemon = True
        self._timer.start()
