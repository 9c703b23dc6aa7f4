"""A tap's standard output, which holds messages back while an inferred SCHEMA may still change."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, Any

from lakehouse_kit.protocol.column_types import without_hints
from lakehouse_kit.protocol.messages import message_line
from lakehouse_kit.protocol.state_throttle import StateThrottle

MEMORY_BYTES = 16 << 20
MAX_HELD_BYTES = 1 << 30
_COPY_BYTES = 1 << 20

_logger = logging.getLogger(__name__)


class Output:
    """Writes messages in their order, except that a held SCHEMA goes out once, in its last form, ahead of the others.

    Many targets split a column or lose rows when a stream's SCHEMA changes in the middle of a run.
    """

    def __init__(self, raise_if_stopped: Callable[[], None]) -> None:
        self._raise_if_stopped = raise_if_stopped
        self.throttle = StateThrottle()
        self._declared: dict[str, object] = {}  # each stream's latest SCHEMA, without its hints
        self._schemas: dict[str, bytes] = {}  # those that are held. While there is one, all messages are held
        self._streams = set[str]()  # the streams that have held messages
        self._lines: list[bytes | memoryview] = []  # the newest of those messages. The spool has the others
        self._spool: IO[bytes] | None = None
        self._in_memory = self._in_spool = 0

    def declare(self, stream: str, schema: dict[str, Any], keys: tuple[str, ...], *, hold: bool) -> None:
        """Send a SCHEMA, unless it repeats the last one. With `hold`, a wider one may replace it until `release`."""
        line = message_line("SCHEMA", stream=stream, schema=schema, key_properties=keys)
        previous, self._declared[stream] = self._declared.get(stream), (without_hints(schema), keys)
        is_new = previous != self._declared[stream]
        if stream in self._schemas or (is_new and hold):
            self._schemas[stream] = line
            self._streams.add(stream)
        elif is_new:
            self.write(stream, line)

    def write(self, stream: str, lines: bytes | memoryview) -> None:
        if not self._schemas:
            self.throttle.write(lines)
            return
        self._streams.add(stream)
        self._lines.append(lines)
        self._in_memory += len(lines)
        if self._in_memory + self._in_spool > MAX_HELD_BYTES:
            self.release(may_stop=True)
        elif self._in_memory > MEMORY_BYTES and not self._spill():
            _logger.warning("TMPDIR has no room for more rows, so a SCHEMA goes out before all rows have been read.")
            self.release(may_stop=True)

    def release(self, *, may_stop: bool = False) -> None:
        """Send everything that is held. With `may_stop`, a signal ends that after a whole line, and drops the rest."""
        try:
            for piece in self._held():
                self.throttle.write(piece)
                if may_stop and piece[-1:] == b"\n":
                    self._raise_if_stopped()
        finally:
            self._clear()

    def abandon(self, stream: str) -> None:
        """The stream has failed. Drop what is held, so that it reaches no table, unless another stream needs it."""
        self._streams.discard(stream)
        if not self._streams:
            self._clear()

    def _held(self) -> Iterator[bytes | memoryview]:
        yield from self._schemas.values()
        if self._spool:
            self._spool.seek(0)
            while chunk := self._spool.read(min(self._in_spool - self._spool.tell(), _COPY_BYTES)):
                end = chunk.rfind(b"\n") + 1
                yield from (memoryview(chunk)[:end], chunk[end:])
        yield from self._lines

    def _spill(self) -> bool:
        """Move the lines from memory into a file that has no name and that only this user can read."""
        with suppress(OSError):
            self._spool = self._spool or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            if self._spool.write(b"".join(self._lines)) == self._in_memory:
                self._lines, self._in_spool, self._in_memory = [], self._in_spool + self._in_memory, 0
        return not self._lines

    def _clear(self) -> None:
        if self._spool:
            self._spool.close()
        self._schemas, self._streams, self._lines, self._spool = {}, set(), [], None
        self._in_memory = self._in_spool = 0
