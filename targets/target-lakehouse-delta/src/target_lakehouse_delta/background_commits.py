"""Commits different streams side by side, on a bounded number of threads and with a bounded size of waiting rows."""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import NamedTuple

from lakehouse_kit.runtime.threads import in_background
from target_lakehouse_delta.commit.actions import Action
from target_lakehouse_delta.stream_loader import StreamLoader

MAX_COMMITS = 16
#: While the running commits have more rows than this, no other starts. Twice as much still fits in the spool's memory.
MAX_BYTES = 32 << 20


class _Running(NamedTuple):
    result: Future[Exception | None]
    size: int


class BackgroundCommits:
    """Only the main thread calls this. It must leave a stream alone for as long as the stream is `in` here.

    `on_end` gets each stream whose commit has ended, with the error if it failed, and also runs on the main thread.
    """

    def __init__(self, on_end: Callable[[StreamLoader, Exception | None], None]) -> None:
        self._on_end = on_end
        self._running: dict[StreamLoader, _Running] = {}

    def __contains__(self, stream: StreamLoader) -> bool:
        return stream in self._running

    def __len__(self) -> int:
        return len(self._running)

    def make_room(self) -> None:
        """Wait until another commit may start."""
        self.collect()
        while len(self) >= MAX_COMMITS or sum(one.size for one in self._running.values()) > MAX_BYTES:
            self.wait_for_one()

    def try_start(self, stream: StreamLoader, actions: tuple[Action, ...]) -> bool:
        """Start a commit, unless it is large: the rows of several such streams would pile up in the spool."""
        if (size := stream.parse_checkpointed()) > MAX_BYTES:
            return False
        self._running[stream] = _Running(in_background(partial(_apply, stream, actions)), size)
        return True

    def collect(self) -> None:
        """Pass on the commits that have ended, without waiting."""
        for stream in [stream for stream, one in self._running.items() if one.result.done()]:
            self.wait_for(stream)

    def wait_for(self, stream: StreamLoader) -> None:
        if running := self._running.get(stream):
            error = running.result.result()
            del self._running[stream]
            self._on_end(stream, error)

    def wait_for_one(self) -> None:
        wait([one.result for one in self._running.values()], return_when=FIRST_COMPLETED)
        self.collect()

    def wait_for_all(self) -> None:
        while self._running:
            self.wait_for_one()


def _apply(stream: StreamLoader, actions: tuple[Action, ...]) -> Exception | None:
    """Return the error. That includes a panic of the Delta library, which would else leave the run waiting for ever."""
    try:
        stream.apply((stream.policy, actions))
    except BaseException as error:
        return error if isinstance(error, Exception) else RuntimeError(repr(error))
    return None
