"""AMQP's types as values that a row can hold, and decoders for the types that the client loses or fails on."""

import math
import struct
import uuid
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import lru_cache, partial
from typing import Any

from lakehouse_kit import EPOCH
from tap_eventhub.events import MAX_NESTING, field_name, json_safe

#: Gives the rest of the buffer, and the value.
Decoder = Callable[[memoryview], tuple[memoryview, Any]]

_DOTNET_EPOCH = datetime(1, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_MAX_EMPTY_ITEMS = 255
_unpack_long = struct.Struct(">q").unpack_from


class Timestamp(int):
    """Milliseconds since 1970. It stays a number, since the client computes with those in the hub's own replies."""

    __slots__ = ()


def from_amqp(value: Any, depth: int = 0, floats_as_decimal: bool = False) -> Any:
    """Convert a decoded value. Fractions in a body are Decimals, as they are in a JSON body."""
    kind = type(value)
    if kind is bytes:
        # Strings and symbols come as bytes too. Binary is often text: every Kafka header is sent so.
        try:
            return value.decode()
        except UnicodeDecodeError:
            return json_safe(value)
    if kind is int or kind is bool or value is None:
        return value
    if kind is dict or kind is list:
        if depth == MAX_NESTING:
            raise RecursionError
        if kind is list:
            return [from_amqp(item, depth + 1, floats_as_decimal) for item in value]
        return {_key(key): from_amqp(item, depth + 1, floats_as_decimal) for key, item in value.items()}
    if kind is Timestamp:
        return _since(EPOCH, 1000 * value) or int(value)
    if kind is float and floats_as_decimal and math.isfinite(value):
        return Decimal(repr(value))
    return str(value) if kind is uuid.UUID else json_safe(value)


@lru_cache(256, typed=True)  # most events repeat the same few keys
def _key(key: Any) -> str:
    return field_name(from_amqp(key))


def _since(epoch: datetime, microseconds: int) -> datetime | None:
    """None outside the years 1 to 9999."""
    try:
        return epoch + microseconds * _MICROSECOND
    except OverflowError:
        return None


def _timestamp(buffer: memoryview) -> tuple[memoryview, Timestamp]:
    return buffer[8:], Timestamp(_unpack_long(buffer)[0])


def _char(buffer: memoryview) -> tuple[memoryview, str]:
    return buffer[4:], bytes(buffer[:4]).decode("utf-32-be", "replace")


def _decimal(size: int, exponent_bits: int, bias: int, buffer: memoryview) -> tuple[memoryview, Decimal]:
    """IEEE 754, with the digits as a binary integer."""
    bits = f"{int.from_bytes(buffer[:size]):0{8 * size}b}"
    sign, bits = "-" if bits[0] == "1" else "", bits[1:]
    if bits.startswith("1111"):
        return buffer[size:], Decimal("NaN" if bits[4] == "1" else f"{sign}Infinity")
    implied, bits = ("100", bits[2:]) if bits.startswith("11") else ("", bits)
    exponent, digits = int(bits[:exponent_bits], 2) - bias, int(implied + bits[exponent_bits:], 2)
    return buffer[size:], Decimal(f"{sign}{digits}E{exponent}")


#: .NET's DateTimeOffset and TimeSpan, by their descriptors. Both count ticks of 100 nanoseconds.
_DOTNET_TYPES: dict[bytes, Callable[[int], Any]] = {
    b"com.microsoft:datetime-offset": lambda ticks: _since(_DOTNET_EPOCH, ticks // 10) or ticks,
    b"com.microsoft:timespan": lambda ticks: f"{'-' * (ticks < 0)}PT{Decimal(abs(ticks)) / 10**7:f}S",
}


def _described(decoders: list[Decoder], fallback: Decoder, buffer: memoryview) -> tuple[memoryview, Any]:
    rest, descriptor = decoders[buffer[0]](buffer[1:])
    if not isinstance(descriptor, bytes):  # the protocol's own types have numbers
        return fallback(buffer)
    rest, value = decoders[rest[0]](rest[1:])
    return rest, _with_descriptor(descriptor, value)


def _with_descriptor(descriptor: Any, value: Any) -> Any:
    return _DOTNET_TYPES[descriptor](value) if descriptor in _DOTNET_TYPES and type(value) is int else value


def _array(decoders: list[Decoder], width: int, buffer: memoryview) -> tuple[memoryview, list[Any]]:
    """The client misreads what comes after an empty array that names its items' type, and one of described items."""
    size, count = int.from_bytes(buffer[:width]), int.from_bytes(buffer[width : 2 * width])
    if count > max(size, _MAX_EMPTY_ITEMS):  # a few bytes can claim billions of nulls
        raise OverflowError
    content, descriptor, items = buffer[2 * width : width + size], None, []
    if count:
        if content[0] == 0:
            content, descriptor = decoders[content[1]](content[2:])
        decode, content = decoders[content[0]], content[1:]
        for _ in range(count):
            content, item = decode(content)
            items.append(_with_descriptor(descriptor, item))
    return buffer[width + size :], items


def extend_decoders(decoders: list[Decoder]) -> None:
    """Change the client's table of decoders, which is indexed by a type's format code."""
    decoders[0x00] = partial(_described, decoders, decoders[0x00])
    decoders[0x73] = _char
    decoders[0x74] = partial(_decimal, 4, 8, 101)
    decoders[0x83] = _timestamp
    decoders[0x84] = partial(_decimal, 8, 10, 398)
    decoders[0x94] = partial(_decimal, 16, 14, 6176)
    decoders[0xE0] = partial(_array, decoders, 1)
    decoders[0xF0] = partial(_array, decoders, 4)
