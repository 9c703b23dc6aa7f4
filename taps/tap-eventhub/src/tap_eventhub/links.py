"""The threads that talk to the hub. Any call of the client can hang for ever, so nothing waits for one to end."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import suppress
from datetime import datetime
from typing import TypeVar

from lakehouse_kit import in_background
from tap_eventhub.client import Client
from tap_eventhub.errors import TransientError
from tap_eventhub.events import Event

TICK_SECONDS = 0.1
_BLOCK_EVENTS = 1000
_BLOCK_BYTES = 1 << 20
_CALLS_AT_ONCE = 16
_STALL_SECONDS = 0.01

T = TypeVar("T")
Inbox = queue.Queue[tuple["Link", list[Event] | Exception]]


class StoppedError(Exception):
    """A follower was told to stop."""


class Turns:
    """Busy links read one at a time. Side by side they would trade the GIL at each frame, at a third of the speed."""

    def __init__(self) -> None:
        self._door = threading.Lock()
        self._holder: object = None
        self._moved = 0.0

    def take(self, link: object) -> None:
        """Call it before each read. A holder that is waiting for the network loses its turn."""
        if self._holder is not link:
            with self._door:
                while self._holder is not None and time.monotonic() < self._moved + _STALL_SECONDS:
                    time.sleep(_STALL_SECONDS / 5)
                self._holder, self._moved = link, time.monotonic()
        self._moved = time.monotonic()

    def leave(self, link: object) -> None:
        if self._holder is link:
            self._holder = None


_TURNS = Turns()  # there is one GIL


class Link:
    """One connection to one partition. It reads no more while the inbox is full, which bounds the memory."""

    def __init__(self, client: Client, partition: str, position: int | datetime | None, inbox: Inbox) -> None:
        self.partition = partition
        self.is_attached = False
        self._reached = position if isinstance(position, int) else -1
        self._inbox = inbox
        self._heard = time.monotonic()
        self._is_held_up = False
        self._closed = threading.Event()
        threading.Thread(target=self._run, args=(client, position), daemon=True).start()

    def has_reached(self, last: int) -> bool:
        return self.is_attached and self._reached >= last

    def silence(self, last: int) -> float:
        """For how many seconds it has brought nothing, though the partition goes on to `last`."""
        if self._is_held_up or self.has_reached(last):
            self._heard = time.monotonic()
        return time.monotonic() - self._heard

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
                    self._heard, self._reached = now, events[-1].sequence
                if block and (len(block) >= _BLOCK_EVENTS or size >= _BLOCK_BYTES or now >= due or not events):
                    self._hand_over(block)
                    block, size = [], 0
                if events:
                    _TURNS.take(self)
        except Exception as error:
            if block:
                self._hand_over(block)
            self._hand_over(error)

    def _hand_over(self, item: list[Event] | Exception) -> None:
        _TURNS.leave(self)
        self._is_held_up = True
        while not self._closed.is_set():
            with suppress(queue.Full):
                self._inbox.put((self, item), timeout=TICK_SECONDS)
                break
        self._heard, self._is_held_up = time.monotonic(), False


def side_by_side(calls: Sequence[Callable[[], T]], timeout: float, stopping: Callable[[], bool]) -> list[T]:
    """The calls' results. Each takes half a second, nearly all of it in waiting.

    A call that fails is made again while others succeed. A service that refuses one call in ten would otherwise
    hardly ever answer for all of 32 partitions.
    """
    results: dict[int, T] = {}
    while pending := [index for index in range(len(calls)) if index not in results][:_CALLS_AT_ONCE]:
        futures = {index: in_background(calls[index]) for index in pending}
        deadline = time.monotonic() + timeout
        while wait(futures.values(), TICK_SECONDS).not_done:
            if stopping():
                raise StoppedError
            if time.monotonic() > deadline:
                raise TransientError(f"no answer in {timeout:g} seconds")
        answered = {index: one for index, one in futures.items() if not isinstance(one.exception(), TransientError)}
        results |= {index: future.result() for index, future in (answered or futures).items()}
    return [results[index] for index in range(len(calls))]
