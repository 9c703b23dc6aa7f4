"""While one stream has the pipe to itself, its chunks are parsed whole and side by side, ahead of their turn."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from target_lakehouse_delta.arrow.blocks import BlockParser, Parsed, Records
from target_lakehouse_delta.arrow.flat import Columns, FlatReader
from target_lakehouse_delta.singer.messages import Control, MessageReader, RecordBlock, count_lines, decode_line

_WORKERS = min(4, os.cpu_count() or 1)
_SMALLEST_CHUNK = 32 << 10  # smaller ones are cheaper to collect than to parse at once


@dataclass(frozen=True)
class _Guess:
    stream: str
    reader: FlatReader
    count: int
    result: Future[tuple[Columns, int | None] | None]


@dataclass(frozen=True)
class _ParsedChunk:
    columns: Columns
    chunk: bytes
    lines: range

    def __len__(self) -> int:
        return len(self.lines)

    def parse(self, parser: BlockParser) -> Parsed:
        return Parsed(self.columns, {})

    def as_records(self) -> Records:
        lines = zip(self.chunk.split(b"\n"), self.lines, strict=False)
        return Records(b"\n".join([decode_line(*line, whole=True).record for line in lines]), self.lines)


class StreakReader:
    """Gives the same messages as `MessageReader`, a few chunks later. An empty chunk brings it up to date."""

    def __init__(self, messages: MessageReader, flat_reader_of: Callable[[str], FlatReader | None]) -> None:
        self._messages = messages
        self._flat_reader_of = flat_reader_of
        self._pool = ThreadPoolExecutor(_WORKERS)
        self._ahead: deque[tuple[bytes, _Guess | None]] = deque()
        self._stream: str | None = None
        self._sends_states = False

    def read(self, chunk: bytes) -> Iterator[RecordBlock | Control]:
        for piece in self._pieces(chunk) if chunk else ():
            self._ahead.append((piece, self._guess(piece)))
        while self._ahead and (not chunk or not self._ahead[0][1] or len(self._ahead) > 3 * _WORKERS):
            yield from self._take(*self._ahead.popleft())

    def _pieces(self, chunk: bytes) -> Iterator[bytes]:
        """The chunk, with each STATE on its own if the tap sends a few among its records."""
        start = 0
        while self._sends_states and (found := chunk.find(b'"STATE"', start)) >= 0:
            line_start = chunk.rfind(b"\n", start, found) + 1 or start
            line_end = chunk.find(b"\n", found) + 1 or len(chunk)
            if start and line_start - start < _SMALLEST_CHUNK:  # too many to be worth it
                break
            yield from filter(None, (chunk[start:line_start], chunk[line_start:line_end]))
            start = line_end
        if start < len(chunk):
            yield chunk[start:]

    def _guess(self, chunk: bytes) -> _Guess | None:
        if self._stream is None or len(chunk) < _SMALLEST_CHUNK or not (reader := self._flat_reader_of(self._stream)):
            return None
        count = count_lines(chunk)
        return _Guess(self._stream, reader, count, self._pool.submit(reader.messages, chunk, count, self._stream))

    def _take(self, chunk: bytes, guess: _Guess | None) -> Iterator[RecordBlock | Control]:
        # A SCHEMA in an earlier chunk may have replaced the reader since the guess.
        if guess and guess.reader is self._flat_reader_of(guess.stream) and (parsed := guess.result.result()):
            self._stream = guess.stream
            yield RecordBlock(
                guess.stream, parsed[1], _ParsedChunk(parsed[0], chunk, self._messages.number(guess.count))
            )
            return
        streams: set[str] = set()
        for item in self._messages.read(chunk):
            if isinstance(item, RecordBlock):
                streams.add(item.stream)
            elif item.message.type == "STATE" and (streams or self._stream):
                self._sends_states = True
            yield item
        if streams:
            self._stream = streams.pop() if len(streams) == 1 else None
