"""Encodes and decodes AMQP 1.0's values and frames."""

import struct
import uuid
from dataclasses import dataclass
from enum import IntEnum
from typing import Any


class Code(IntEnum):
    """What a described value is."""

    OPEN, BEGIN, ATTACH, FLOW, TRANSFER, DISPOSITION, DETACH, END, CLOSE = range(0x10, 0x19)
    ERROR, ACCEPTED = 0x1D, 0x24
    SOURCE, TARGET = 0x28, 0x29
    SASL_MECHANISMS, SASL_INIT, SASL_OUTCOME = 0x40, 0x41, 0x44
    ANNOTATIONS, PROPERTIES, APPLICATION_PROPERTIES, DATA, SEQUENCE, VALUE = range(0x72, 0x78)


@dataclass(frozen=True)
class Described:
    code: Any
    value: Any


class Symbol(str):
    pass


class Long(int):
    """A signed 64-bit number. A plain `int` goes out as an unsigned 32-bit one, as most fields of a frame are."""


class Timestamp(int):
    """Milliseconds since 1970."""


class Short(int):
    pass


class Byte(int):
    pass


class Encoded(bytes):
    """A value that is passed on as it came, so that it keeps its type."""


_CONSTANTS: dict[int, Any] = {0x40: None, 0x41: True, 0x42: False, 0x43: 0, 0x44: 0, 0x45: ()}
_NUMBERS = {0x50: ">B", 0x51: ">b", 0x52: ">B", 0x53: ">B", 0x54: ">b", 0x55: ">b", 0x56: ">?", 0x60: ">H", 0x61: ">h"}
_NUMBERS |= {0x70: ">I", 0x71: ">i", 0x72: ">f", 0x80: ">Q", 0x81: ">q", 0x82: ">d", 0x83: ">q"}
_NUMBER_KINDS = {int: 0x70, Long: 0x81, Timestamp: 0x83, Short: 0x60, Byte: 0x50, float: 0x82}
_UUID = 0x98
_OPAQUE_SIZES = {0x73: 4, 0x74: 4, 0x84: 8, 0x94: 16}  # char and the decimals


def encode(value: Any) -> bytes:
    match value:
        case None | True | False:
            return b"\x40" if value is None else b"\x41" if value else b"\x42"
        case int() | float():
            kind = _NUMBER_KINDS[type(value)]
            return bytes([kind]) + struct.pack(_NUMBERS[kind], value)
        case uuid.UUID():
            return bytes([_UUID]) + value.bytes
        case Encoded():
            return value
        case bytes():
            return _sized(0xA0, value)
        case str():
            return _sized(0xA3 if isinstance(value, Symbol) else 0xA1, value.encode())
        case list() | tuple():
            return compound(0xD0, len(value), b"".join(map(encode, value)))
        case dict():
            return compound(0xD1, 2 * len(value), pairs(value))
        case Described():
            code = encode(Symbol(value.code)) if isinstance(value.code, str) else bytes([0x53, value.code])
            return b"\0" + code + encode(value.value)
    raise TypeError(f"AMQP has no {type(value).__name__}")


def pairs(mapping: dict[Any, Any]) -> bytes:
    return b"".join(encode(key) + encode(item) for key, item in mapping.items())


def compound(kind: int, count: int, content: bytes) -> bytes:
    return struct.pack(">BII", kind, len(content) + 4, count) + content


def _sized(kind: int, content: bytes) -> bytes:
    size = len(content)
    return (bytes([kind, size]) if size < 256 else struct.pack(">BI", kind + 0x10, size)) + content


def decode(data: bytes, at: int = 0) -> tuple[Any, int]:
    """The value that starts at `at`, and where it ends."""
    if data[at]:
        return _decode_as(data[at], data, at + 1)
    code, at = decode(data, at + 1)
    value, at = decode(data, at)
    return Described(code, value), at


def _decode_as(kind: int, data: bytes, at: int) -> tuple[Any, int]:
    if kind in _CONSTANTS:
        return _CONSTANTS[kind], at
    if layout := _NUMBERS.get(kind):
        return struct.unpack_from(layout, data, at)[0], at + struct.calcsize(layout)
    if kind == _UUID:
        return uuid.UUID(bytes=data[at : at + 16]), at + 16
    if size := _OPAQUE_SIZES.get(kind):
        return Encoded(bytes([kind]) + data[at : at + size]), at + size
    # The rest have a size first, of one byte or of four.
    width, kind = 4 if kind & 0x10 else 1, kind & ~0x10
    start = at + width
    end = start + int.from_bytes(data[at:start])
    if kind < 0xC0:
        return data[start:end] if kind == 0xA0 else data[start:end].decode(), end
    is_array, items = kind == 0xE0, []
    at = start + width + is_array
    for _ in range(int.from_bytes(data[start : start + width])):
        item, at = _decode_as(data[start + width], data, at) if is_array else decode(data, at)
        items.append(item)
    return dict(zip(items[::2], items[1::2], strict=True)) if kind == 0xC1 else items, end


def sections(message: bytes) -> list[tuple[Described, bytes]]:
    """Each section of a message, with its own bytes."""
    found, at = [], 0
    while at < len(message):
        section, end = decode(message, at)
        found.append((section, message[at:end]))
        at = end
    return found


def encoded_values(section: bytes) -> dict[Any, Any]:
    """The map that a section holds, with its values left encoded."""
    _, at = decode(section, 1)
    found, at = {}, at + (9 if section[at] == 0xD1 else 3)
    while at < len(section):
        key, start = decode(section, at)
        _, at = decode(section, start)
        found[key] = Encoded(section[start:at])
    return found


def frame(channel: int, body: bytes, *, is_sasl: bool = False) -> bytes:
    return struct.pack(">IBBH", len(body) + 8, 2, is_sasl, channel) + body
