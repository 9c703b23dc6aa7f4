"""Threads that work ahead of the stream, which takes their results in order."""

import functools
import sys
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextvars import ContextVar
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from tap_rest_paginated.http.memory import Reservation

T = TypeVar("T")

_M_ARENA_MAX = -8


class Task(Future[T]):
    """A future that knows whether anyone is waiting for it yet."""

    def __init__(self, call: Callable[[], T], replace_thread: Callable[[], None]) -> None:
        super().__init__()
        #: The memory of the responses that it has read. Their rows are in its result, and so live as long as it does.
        self.reservations: list[Reservation] = []
        self._call = call
        self._replace_thread = replace_thread
        self._turn = threading.Event()
        self._has_paused = self._is_abandoned = False

    def result(self, timeout: float | None = None) -> T:
        self._turn.set()
        return super().result(timeout)

    def cancel(self) -> bool:
        self._is_abandoned = True
        self._turn.set()
        return super().cancel()

    @property
    def is_ahead(self) -> bool:
        return self._is_abandoned or not self._turn.is_set()

    def wait_for_turn(self) -> None:
        """Pause until the result is asked for. Another thread takes over the queue, which may hold earlier turns."""
        self._has_paused = True
        self._replace_thread()
        self._turn.wait()
        if self._is_abandoned:
            raise CancelledError

    def run(self) -> bool:
        """Return whether the thread still belongs to the pool."""
        if self.set_running_or_notify_cancel():
            token = current_task.set(self)
            try:
                self.set_result(self._call())
            except Exception as error:
                self.set_exception(error)
            current_task.reset(token)
        return not self._has_paused


current_task: ContextVar[Task[Any] | None] = ContextVar("current_task", default=None)


class Workers:
    """Unlike the standard executor's, these threads do not keep a failed run waiting for a silent API."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._started = 0
        self._tasks: SimpleQueue[Task[Any]] = SimpleQueue()

    def submit(self, call: Callable[[], T]) -> Future[T]:
        task = Task(call, self._start_thread)
        self._tasks.put(task)
        if self._started < self.count:
            self._started += 1
            self._start_thread()
        return task

    def _start_thread(self) -> None:
        _share_one_heap()
        threading.Thread(target=self._work, daemon=True).start()

    def _work(self) -> None:
        while self._tasks.get().run():
            pass


@functools.cache
def _share_one_heap() -> None:
    """glibc gives each thread a heap of its own, and each would stay as large as the largest page that it has held."""
    if sys.platform == "linux":
        import ctypes

        if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
            mallopt(_M_ARENA_MAX, 1)
