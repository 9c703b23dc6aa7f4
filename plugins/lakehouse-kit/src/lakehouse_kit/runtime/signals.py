"""Turns SIGTERM and Ctrl-C into an exception, but never in the middle of a line."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from lakehouse_kit.errors import ConnectorError, ErrorKind

GRACE_SECONDS = 5.0


class Interrupted(BaseException):
    """The tap was told to stop. It is no `Exception`, so that no retry loop swallows it."""

    def __init__(self, signum: int) -> None:
        super().__init__(f"The tap was stopped by {signal.Signals(signum).name} before the end. Run it again.")
        self.exit_code = 128 + signum

    def as_error(self) -> ConnectorError:
        return ConnectorError(self, kind=ErrorKind.INTERRUPTED)


class Interrupts:
    """Raises `Interrupted` for a signal, at once or when the code that must not be cut short has ended."""

    def __init__(self) -> None:
        self._held = False
        self._polled = False
        self.stopping = False
        self._waiting: Interrupted | None = None

    def receive(self, signum: int) -> None:
        """The signal handler."""
        if self.stopping:
            return
        self.stopping = True
        stop = Interrupted(signum)
        # A target that has stopped reading would block the failure receipts for ever.
        timer = threading.Timer(GRACE_SECONDS, os._exit, [stop.exit_code])
        timer.daemon = True
        timer.start()
        if self._polled:
            return
        if not self._held:
            raise stop
        self._waiting = stop

    @contextmanager
    def held(self) -> Iterator[None]:
        """Put off an interrupt until the block is done."""
        outer, self._held = self._held, True
        try:
            yield
        finally:
            self._held = outer
        if not outer:
            self.raise_waiting()

    def raise_waiting(self) -> None:
        """Raise an interrupt that was put off. Code that holds them for long calls this where it may be cut short."""
        if stop := self._waiting:
            self._waiting = None
            raise stop

    @contextmanager
    def polled(self, *, when: bool) -> Iterator[None]:
        """Let an interrupt only set `stopping`, for a reader that then ends by itself."""
        self._polled = when
        try:
            yield
        finally:
            self._polled = False
