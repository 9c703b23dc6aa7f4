"""Splits chunks into messages. RECORDs come out in blocks, with their JSON still unparsed."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import Raw

from lakehouse_kit import ConnectorError
from target_lakehouse_delta.parsing import loose_json
from target_lakehouse_delta.parsing.blocks import Records
from target_lakehouse_delta.parsing.values import MAX_NESTING


class Message(msgspec.Struct, gc=False):
    type: str
    stream: str | None = None
    record: Raw = Raw()
    version: int | None = None
    time_extracted: Raw = Raw(b"null")
    value: Raw = Raw()
    schema: Raw = Raw()
    key_properties: list[str] | str | None = None
    encoding: dict[str, Any] | None = None
    manifest: list[str] | None = None


@dataclass(frozen=True)
class RecordBlock:
    stream: str
    version: int | None
    records: Records


@dataclass(frozen=True)
class Control:
    message: Message
    line: int


class CutLineError(ConnectorError):
    """The input ends inside a message."""


_DECODER = msgspec.json.Decoder(Message)
_NEEDS = {
    "RECORD": ("stream",),
    "SCHEMA": ("stream", "schema"),
    "STATE": ("value",),
    "ACTIVATE_VERSION": ("stream", "version"),
    "BATCH": ("stream", "encoding", "manifest"),
}
_type, _stream, _version, _record = map(attrgetter, ("type", "stream", "version", "record"))


class MessageReader:
    def __init__(self, *, keep_times: bool) -> None:
        self._keep_times = keep_times
        self.lines = 0

    def read(self, chunk: bytes) -> Iterator[RecordBlock | Control]:
        """The chunk's messages in order, except that RECORDs between two others are grouped by stream."""
        first, count = self.lines + 1, chunk.count(b"\n") + (not chunk.endswith(b"\n"))
        self.lines += count
        try:
            messages = _DECODER.decode_lines(chunk)
        except (ValueError, RecursionError):
            messages = []
        if len(messages) == count:
            yield from self._group(messages, range(first, first + count))
            return
        messages, lines = [], []
        try:
            for number, line in enumerate(chunk.split(b"\n"), first):
                if line.strip():
                    messages.append(_decode_line(line, number, whole=chunk.endswith(b"\n")))
                    lines.append(number)
        except ConnectorError:
            yield from self._group(messages, lines)
            raise
        yield from self._group(messages, lines)

    def _group(self, messages: list[Message], lines: Sequence[int]) -> Iterator[RecordBlock | Control]:
        types, start = list(map(_type, messages)), 0
        if types.count("RECORD") < len(types):
            for at in [at for at, kind in enumerate(types) if kind != "RECORD"]:
                yield from self._blocks(messages[start:at], lines[start:at])
                yield Control(_checked(messages[at], lines[at]), lines[at])
                start = at + 1
        yield from self._blocks(messages[start:], lines[start:])

    def _blocks(self, messages: list[Message], lines: Sequence[int]) -> Iterator[RecordBlock]:
        if not messages:
            return
        streams, versions = list(map(_stream, messages)), list(map(_version, messages))
        one_version = versions.count(versions[0]) == len(versions)
        if one_version and streams.count(streams[0]) == len(streams):
            yield self._block(messages, lines)
            return
        places: dict[object, list[int]] = defaultdict(list)
        for at, key in enumerate(streams if one_version else zip(streams, versions, strict=True)):
            places[key].append(at)
        for chosen in places.values():
            yield self._block([messages[at] for at in chosen], [lines[at] for at in chosen])

    def _block(self, messages: list[Message], lines: Sequence[int]) -> RecordBlock:
        first = _checked(messages[0], lines[0])
        times = [bytes(message.time_extracted) for message in messages] if self._keep_times else None
        return RecordBlock(first.stream or "", first.version, Records(b"\n".join(map(_record, messages)), lines, times))


def _checked(message: Message, line: int) -> Message:
    if message.type not in _NEEDS:
        raise ConnectorError(f"Line {line:,} is a message of the unknown type {message.type[:40]!r}. Check the tap.")
    for name in _NEEDS[message.type]:
        if not (value := getattr(message, name)) and value not in (0, []):
            raise ConnectorError(f"Line {line:,} is a {message.type} message with no {name}. Check the tap.")
    return message


def _decode_line(line: bytes, number: int, *, whole: bool) -> Message:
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
            f"Line {number:,} nests deeper than {MAX_NESTING} levels, which is the limit. "
            "Leave the field out at the tap."
        ) from None
    except ValueError as error:
        if not whole:
            raise CutLineError(
                f"The input ends in the middle of line {number:,}: the tap crashed. See its log."
            ) from None
        raise ConnectorError(
            f"Line {number:,} is not a Singer message ({error}). Check that the tap prints nothing else."
        ) from None
