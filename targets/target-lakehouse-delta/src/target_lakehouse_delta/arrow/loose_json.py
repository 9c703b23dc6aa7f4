"""Reads and writes JSON as Python taps do, with NaN and half surrogate pairs. msgspec refuses both."""

import base64
from datetime import date, time
from decimal import Decimal
from typing import Any

import simplejson

from lakehouse_kit import decode_json, json_encoder


def loads(text: bytes) -> Any:
    try:
        return decode_json(text)
    except ValueError:
        # Bytes that are not UTF-8 become half pairs, which are later refused by column.
        source = text.decode("utf-8-sig", errors="surrogateescape")
        return simplejson.loads(source, parse_float=Decimal, parse_constant=Decimal)


def dumps(value: Any, *, has_floats: bool = False) -> bytes:
    if not has_floats:  # msgspec would write a float NaN as null
        try:
            return json_encoder.encode(value)
        except ValueError:
            pass
    return simplejson.dumps(value, separators=(",", ":"), allow_nan=True, default=_text, encoding=None).encode()


def dumps_lines(values: list[Any]) -> bytes:
    """One value a line, with no line break after the last."""
    try:
        return json_encoder.encode_lines(values)[:-1]
    except ValueError:
        return b"\n".join(map(dumps, values))


def members(text: bytes) -> dict[str, bytes]:
    """The JSON text of each member of an object."""
    value = loads(text)
    if not isinstance(value, dict):
        raise ValueError("it is not a JSON object")
    return {name: dumps(item) for name, item in value.items()}


def is_unicode(value: Any) -> bool:
    """Whether all text in `value` has a UTF-8 form."""
    try:
        simplejson.dumps(value, ensure_ascii=False, allow_nan=True).encode()
    except UnicodeEncodeError:
        return False
    return True


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, date | time) else str(value)
