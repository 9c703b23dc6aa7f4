"""Converts PostgreSQL's array literals to JSON text. A whole column is rewritten at once, as one string of bytes."""

from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_kit import json_text

#: Rewrites literals as JSON, given the delimiter between their elements.
Element = Callable[[bytes, bytes], bytes]

# UTF-8 has none of these bytes, so they can stand in for other text.
_NEXT_ROW, _BACKSLASH, _QUOTE, _QUOTED_ELEMENT = b"\xfc", b"\xfd", b"\xfe", b"\xff"
_BRACKETS = bytes.maketrans(b"{}", b"[]")
_CONTROL_ESCAPES = [(bytes([code]), json_text(chr(code))[1:-1].encode()) for code in range(32)]


def as_string(literals: bytes, delimiter: bytes) -> bytes:
    """PostgreSQL quotes an element only if it has to, and then escapes a quote and a backslash as JSON does."""
    parts = _replaced(literals, (b"\\\\", _BACKSLASH), (b'\\"', _QUOTE)).split(b'"')
    structure = _replaced(
        _QUOTED_ELEMENT.join(parts[::2]),
        *((delimiter, b'","'), (b"{", b'{"'), (b"}", b'"}')),  # this quotes each element,
        *((b'"{', b"{"), (b'}"', b"}"), (b'{""}', b"{}"), (b'"NULL"', b"null")),  # and this unquotes what is none
    )
    parts[::2] = structure.translate(_BRACKETS).split(_QUOTED_ELEMENT)
    return _replaced(b"".join(parts), (_BACKSLASH, b"\\\\"), (_QUOTE, b'\\"'), *_CONTROL_ESCAPES)


def as_number(literals: bytes, _: bytes) -> bytes:
    """JSON has no NaN or infinity, so they become strings."""
    words = (b"NULL", b"null"), (b"NaN", b'"NaN"'), (b"Infinity", b'"Infinity"'), (b'-"', b'"-')
    return _replaced(literals.translate(_BRACKETS), *words)


def as_boolean(literals: bytes, _: bytes) -> bytes:
    return _replaced(literals.translate(_BRACKETS), (b"NULL", b"null"), (b"t", b"true"), (b"f", b"false"))


def to_json(element: Element, delimiter: str, column: pa.Array) -> pa.Array:
    # A literal that starts with its bounds stays as it is: JSON cannot say that its indices do not start at 1.
    is_plain = pc.fill_null(pc.starts_with(column, "{"), False)
    literals = column.filter(is_plain).cast(pa.binary())
    if not len(literals):
        return column
    joined = pc.binary_join(pa.ListArray.from_arrays([0, len(literals)], literals), _NEXT_ROW)[0].as_py()
    texts = pc.split_pattern(pa.array([element(joined, delimiter.encode())]), _NEXT_ROW).flatten().view(pa.string())
    return texts if len(texts) == len(column) else pc.replace_with_mask(column, is_plain, texts)


def _replaced(text: bytes, *replacements: tuple[bytes, bytes]) -> bytes:
    for old, new in replacements:
        if old[:1] in text:  # one byte is found many times as fast as several
            text = text.replace(old, new)
    return text
