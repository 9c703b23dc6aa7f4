"""JSON has no NaN or infinity, and the encoder writes null for them. This module finds them at any depth."""

import re

import msgspec

_SPELLINGS = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
# In MessagePack, a float is the byte CB and then its IEEE 754 bytes. A non-finite one has all exponent bits set.
_PACKED = re.compile(rb"\xcb[\x7f\xff][\xf0-\xff]")


def may_hold_non_finite(value: object) -> bool:
    """A quick test that looks at no value in Python. It is wrong only in saying yes, and seldom."""
    try:
        return _PACKED.search(msgspec.msgpack.encode(value)) is not None
    except OverflowError:  # an integer of over 64 bits
        return True


def spell_non_finite(value: object) -> object:
    """`value` with the strings NaN, Infinity and -Infinity in place of those floats."""
    if isinstance(value, float):
        return _SPELLINGS.get(str(value), value)
    if isinstance(value, dict):
        return {name: spell_non_finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(spell_non_finite, value))
    return value
