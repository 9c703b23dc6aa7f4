"""Calls the hub from background threads. Any call of the client can hang for ever, so nothing joins them."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import suppress
from datetime import datetime
from typing import TypeVar

from lakehouse_kit import in_background
from tap_eventhub.events import Event
from tap_eventhub.hub.client import Client
from tap_eventhub.hub.errors import TransientError

TICK_SECONDS = 0.1
_BLOCK_EVENTS = 1000
_BLOCK_BYTES = 1 << 20
_CALLS_AT_ONCE = 16
_STALL_SECONDS = 0.01

T = TypeVar("T")
Inbox = queue.Queue[tuple["Link", list[Event] | Exception]]


class StoppedError(Exception):
    """A follower was told to stop."""


class ReadLock:
    """Busy links read one at a time. In parallel they would trade the GIL at each frame, at a third of the speed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder: object = None
        self._last_read_at = 0.0

    def acquire(self, link: object) -> None:
        """Call it before each read. A holder that is waiting for the network loses the lock."""
        if self._holder is not link:
            with self._lock:
                while self._holder is not None and time.monotonic() < self._last_read_at + _STALL_SECONDS:
                    time.sleep(_STALL_SECONDS / 5)
                self._holder, self._last_read_at = link, time.monotonic()
        self._last_read_at = time.monotonic()

    def release(self, link: object) -> None:
        if self._holder is link:
            self._holder = None


_READ_LOCK = ReadLock()  # there is one GIL


class Link:
    """One connection to one partition. It pauses while the inbox is full, which bounds the memory."""

    def __init__(self, client: Client, partition: str, position: int | datetime | None, inbox: Inbox) -> None:
        self.partition = partition
        self.is_attached = False
        self._reached = position if isinstance(position, int) else -1
        self._inbox = inbox
        self._last_event_at = time.monotonic()
        self._is_blocked = False
        self._closed = threading.Event()
        in_background(lambda: self._run(client, position))

    def has_reached(self, last: int) -> bool:
        return self.is_attached and self._reached >= last

    def stalled_seconds(self, last: int) -> float:
        """For how many seconds it has brought nothing, though the partition goes on to `last`."""
        if self._is_blocked or self.has_reached(last):
            self._last_event_at = time.monotonic()
        return time.monotonic() - self._last_event_at

    def close(self) -> None:
        self._closed.set()

    def _run(self, client: Client, position: int | datetime | None) -> None:
        block, size, due = list[Event](), 0, 0.0
        try:
            for events in client.read(self.partition, position, self._closed):
                self.is_attached, now = True, time.monotonic()
                if events:
                    due = due if block else now + 2 * TICK_SECONDS
                    block += events
                    size += sum(len(event.body) for event in events)
                    self._last_event_at, self._reached = now, events[-1].sequence
                if block and (len(block) >= _BLOCK_EVENTS or size >= _BLOCK_BYTES or now >= due or not events):
                    self._enqueue(block)
                    block, size = [], 0
                if events:
                    _READ_LOCK.acquire(self)
        except Exception as error:
            if block:
                self._enqueue(block)
            self._enqueue(error)

    def _enqueue(self, item: list[Event] | Exception) -> None:
        _READ_LOCK.release(self)
        self._is_blocked = True
        while not self._closed.is_set():
            with suppress(queue.Full):
                self._inbox.put((self, item), timeout=TICK_SECONDS)
                break
        self._last_event_at, self._is_blocked = time.monotonic(), False


def call_concurrently(calls: Sequence[Callable[[], T]], timeout: float, stopping: Callable[[], bool]) -> list[T]:
    """The calls' results. Each call takes half a second, nearly all of it in waiting.

    A call that fails is made again while others succeed. A service that refuses one call in ten would otherwise
    hardly ever respond for all of 32 partitions.
    """
    results: dict[int, T] = {}
    while pending := [index for index in range(len(calls)) if index not in results][:_CALLS_AT_ONCE]:
        futures = {index: in_background(calls[index]) for index in pending}
        deadline = time.monotonic() + timeout
        while wait(futures.values(), TICK_SECONDS).not_done:
            if stopping():
                raise StoppedError
            if time.monotonic() > deadline:
                raise TransientError(f"no response in {timeout:g} seconds")
        answered = {index: one for index, one in futures.items() if not isinstance(one.exception(), TransientError)}
        results |= {index: future.result() for index, future in (answered or futures).items()}
    return [results[index] for index in range(len(calls))]
