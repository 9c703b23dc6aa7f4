"""Converts PostgreSQL's array literals to JSON text."""

import re
from collections.abc import Callable

import pyarrow as pa

from lakehouse_kit import json_text

Element = Callable[[str], str]

_ESCAPED = re.compile(r"\\(.)", re.DOTALL)


def as_string(text: str) -> str:
    return json_text(text)


def as_number(text: str) -> str:
    return text if text[-1].isdigit() else as_string(text)  # JSON has no NaN or Infinity


def as_boolean(text: str) -> str:
    return "true" if text == "t" else "false"


def json_converter(element: Element, delimiter: str) -> Callable[[pa.Array], pa.Array]:
    """Return a function that converts a column of array literals."""
    symbols, escaped = {"{": "[", "}": "]", delimiter: ",", "NULL": "null"}, "{}" + re.escape(delimiter)
    tokens = re.compile(rf'[{escaped}]|"(?:[^"\\]++|\\.)*+"|[^{escaped}]+', re.DOTALL)

    def convert_token(match: re.Match[str]) -> str:
        token = match[0]
        return symbols.get(token) or element(_ESCAPED.sub(r"\1", token[1:-1]) if token[0] == '"' else token)

    def convert(column: pa.Array) -> pa.Array:
        # A literal that starts with its bounds stays as it is: JSON cannot say that its indices do not start at 1.
        values = (tokens.sub(convert_token, one) if one and one[0] != "[" else one for one in column.to_pylist())
        return pa.array(values, pa.string())

    return convert
