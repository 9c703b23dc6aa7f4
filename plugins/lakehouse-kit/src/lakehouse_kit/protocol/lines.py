"""Reads a pipe or a file in chunks of whole lines."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress

from lakehouse_kit.errors import ConnectorError

MAX_LINE_BYTES = 64 << 20
_CHUNK_BYTES = 2 << 20
_PIPE_BYTES = 1 << 20


def whole_lines(read: Callable[[int], bytes]) -> Iterator[bytes]:
    """Yield chunks that end in a newline. Only the last may not."""
    start = bytearray()  # of a line whose end has not come yet
    while piece := read(_CHUNK_BYTES):
        first_end = piece.find(b"\n")
        if len(start) + (len(piece) if first_end < 0 else first_end) > MAX_LINE_BYTES:
            raise ConnectorError(
                f"A line is longer than {MAX_LINE_BYTES >> 20} MiB, which is the limit.",
                "Leave the large field out at the tap.",
            )
        end = piece.rfind(b"\n") + 1
        if end:
            yield b"".join((start, memoryview(piece)[:end]))
            start.clear()
        start += piece[end:]
    if start:
        yield bytes(start)


def widen_pipe(descriptor: int) -> None:
    """Ask for a wider pipe, which gives fewer and larger chunks."""
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
