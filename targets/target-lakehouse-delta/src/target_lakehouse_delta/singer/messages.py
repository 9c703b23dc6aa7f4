"""Splits chunks into messages. RECORDs come out in blocks, with their JSON still unparsed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Raw

from lakehouse_kit import ConnectorError, ErrorKind
from target_lakehouse_delta.arrow import loose_json
from target_lakehouse_delta.arrow.blocks import Prepared, Records
from target_lakehouse_delta.arrow.values import MAX_NESTING


class Message(msgspec.Struct, gc=False):
    type: str
    stream: str | None = None
    record: Raw = Raw()
    version: int | None = None
    time_extracted: Raw = Raw(b"null")
    value: Raw = Raw()
    schema: Raw = Raw()
    key_properties: list[str] | str | None = None
    bookmark_properties: Any = None
    encoding: dict[str, Any] | None = None
    manifest: list[str] | None = None
    crc32: dict[str, int] | None = None  # of the manifest's files, by address


class RecordBlock(msgspec.Struct, frozen=True):
    stream: str
    version: int | None
    records: Records | Prepared


class TruncatedInputError(ConnectorError):
    """The input ends inside a message."""

    kind = ErrorKind.INTERRUPTED


_PIECE_BYTES = 192 << 10  # the objects made from this much stay in the processor's cache
_DECODER = msgspec.json.Decoder(Message)
_REQUIRED_FIELDS = {
    "RECORD": ("stream",),
    "SCHEMA": ("stream", "schema"),
    "STATE": ("value",),
    "ACTIVATE_VERSION": ("stream", "version"),
    "BATCH": ("stream", "encoding", "manifest"),
}


class MessageReader:
    def __init__(self, *, keep_times: bool) -> None:
        self._keep_times = keep_times
        self.lines = 0

    def _next_lines(self, count: int) -> range:
        self.lines += count
        return range(self.lines - count + 1, self.lines + 1)

    def read(self, chunk: bytes, numbers: Sequence[int] | None = None) -> Iterator[RecordBlock | Message]:
        """Yield the messages in order, except that RECORDs between two others are grouped by stream.

        Unless `numbers` gives the lines' own, they follow those of the last chunk.
        """
        start = done = 0
        while start < len(chunk):
            end = chunk.find(b"\n", start + _PIECE_BYTES) + 1 or len(chunk)
            count = count_lines(piece := chunk[start:end])
            yield from self._read_piece(piece, numbers[done : done + count] if numbers else self._next_lines(count))
            start, done = end, done + count

    def _read_piece(self, chunk: bytes, lines: Sequence[int]) -> Iterator[RecordBlock | Message]:
        try:
            messages = _DECODER.decode_lines(chunk)
        except (ValueError, RecursionError):
            messages = []
        yield from self._group(messages, lines) if len(messages) == len(lines) else self._read_each(chunk, lines)

    def _read_each(self, chunk: bytes, numbers: Sequence[int]) -> Iterator[RecordBlock | Message]:
        messages, lines = [], []
        try:
            for number, line in zip(numbers, chunk.split(b"\n"), strict=False):
                if line.strip():
                    messages.append(decode_line(line, number, whole=chunk.endswith(b"\n")))
                    lines.append(number)
        finally:  # the lines before a bad one still count
            yield from self._group(messages, lines)

    def _group(self, messages: list[Message], lines: Sequence[int]) -> Iterator[RecordBlock | Message]:
        # This loop is the hot spot of interleaved streams, so a group is one list: message, line, message, line.
        groups: dict[object, list[Any]] = defaultdict(list)
        for pair in zip(messages, lines, strict=True):
            message = pair[0]
            if message.type == "RECORD":
                groups[message.stream if message.version is None else (message.stream, message.version)] += pair
            else:
                yield from map(self._block, groups.values())
                groups.clear()
                yield _checked(*pair)
        yield from map(self._block, groups.values())

    def _block(self, group: list[Any]) -> RecordBlock:
        messages, lines = group[::2], group[1::2]
        first = _checked(messages[0], lines[0])
        times = [bytes(message.time_extracted) for message in messages] if self._keep_times else None
        records = Records(b"\n".join([message.record for message in messages]), lines, times)
        return RecordBlock(first.stream or "", first.version, records)


def count_lines(chunk: bytes) -> int:
    return chunk.count(b"\n") + (not chunk.endswith(b"\n"))


def _checked(message: Message, line: int) -> Message:
    if message.type not in _REQUIRED_FIELDS:
        raise ConnectorError(f"Line {line:,} is a message of the unknown type {message.type[:40]!r}.", "Check the tap.")
    for name in _REQUIRED_FIELDS[message.type]:
        if not (value := getattr(message, name)) and value not in (0, []):
            raise ConnectorError(f"Line {line:,} is a {message.type} message with no {name}.", "Check the tap.")
    return message


def decode_line(line: bytes, number: int, *, whole: bool) -> Message:
    # The line is never quoted: it may hold anything that the source does.
    try:
        try:
            return _DECODER.decode(line)
        except msgspec.ValidationError:
            raise
        except ValueError:
            fields = loose_json.members(line)
            record = Raw(fields.pop("record", b""))
            message = _DECODER.decode(msgspec.json.encode({name: Raw(text) for name, text in fields.items()}))
            return msgspec.structs.replace(message, record=record)
    except RecursionError:
        raise ConnectorError(
            f"Line {number:,} nests deeper than {MAX_NESTING} levels, which is the limit.",
            "Leave the field out at the tap.",
        ) from None
    except ValueError as error:
        if not whole:
            raise TruncatedInputError(
                f"The input ends in the middle of line {number:,}: the tap crashed.", "See its log."
            ) from None
        raise ConnectorError(
            f"Line {number:,} is not a Singer message ({error}).", "Check that the tap prints nothing else."
        ) from None
