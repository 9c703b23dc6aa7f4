"""Splits a tap's output into messages. A run of one stream's RECORD lines stays in one piece."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct

from lakehouse_kit.errors import ConnectorError

_T = TypeVar("_T")


class NotSingerError(ConnectorError):
    """A line of the tap's output is not a message."""


class _Header(Struct, frozen=True, gc=False):
    type: str
    stream: str | None = None


class _Body(Struct):
    value: Raw = Raw(b"null")
    schema: Any = None
    key_properties: Any = None
    bookmark_properties: list[str] | str | None = None


class Lines(Struct, frozen=True, gc=False):
    """One message, or several RECORDs of one stream, as the tap wrote them."""

    type: str
    stream: str | None
    count: int
    text: bytes

    def body(self) -> _Body:
        return _decode(self.text, _Body)


_HEADERS = msgspec.json.Decoder(_Header)


def split_messages(chunk: bytes) -> Iterator[Lines]:
    """Yield the messages of a chunk of lines. Raise at the first line that is not one, since it may be a lost row."""
    try:
        headers = _HEADERS.decode_lines(chunk)
    except (ValueError, RecursionError):
        headers = []
    if len(headers) != chunk.count(b"\n") or not chunk.endswith(b"\n"):
        yield from map(_one_line, filter(bytes.strip, chunk.removesuffix(b"\n").split(b"\n")))
        return
    first, lines = 0, None
    for header, run in groupby(headers):
        count = len(list(run))
        if header.type == "RECORD" and count == len(headers):
            yield Lines(header.type, header.stream, count, chunk)
            return
        lines, step = lines or chunk.split(b"\n"), count if header.type == "RECORD" else 1
        for start in range(first, first + count, step):
            yield Lines(header.type, header.stream, step, b"\n".join([*lines[start : start + step], b""]))
        first += count


def _one_line(line: bytes) -> Lines:
    line = line.removeprefix(b"\xef\xbb\xbf")
    header = _decode(line, _Header)
    return Lines(header.type, header.stream, 1, line + b"\n")


def _decode(line: bytes, kind: type[_T]) -> _T:
    try:
        try:
            return msgspec.json.decode(line, type=kind)
        except ValueError:  # Python's JSON allows more, such as NaN
            fields = json.loads(line.decode(errors="replace"))
            if isinstance(fields, dict) and "value" in fields:
                fields["value"] = Raw(json.dumps(fields["value"]).encode())
            return msgspec.convert(fields, kind)
    except (ValueError, RecursionError):
        # The line is never quoted: it may hold anything that the source does.
        cause = "The tap printed a line that is not a Singer message."
        raise NotSingerError(cause, "Check that it prints nothing else to standard output.") from None
