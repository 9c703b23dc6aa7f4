"""Converts PostgreSQL's array literals to JSON text."""

import functools
import re
from collections.abc import Callable

from lakehouse_kit import json_encoder

Element = Callable[[str], str]

_ESCAPED = re.compile(r"\\(.)", re.DOTALL)


def as_string(text: str) -> str:
    return json_encoder.encode(text).decode()


def as_number(text: str) -> str:
    return text if text[-1].isdigit() else as_string(text)  # JSON has no NaN or Infinity


def as_boolean(text: str) -> str:
    return "true" if text == "t" else "false"


def to_json(array: str, element: Element, delimiter: str = ",") -> str:
    if array.startswith("["):  # its indices do not start at 1, which JSON cannot say
        return array
    symbols = {"{": "[", "}": "]", delimiter: ",", "NULL": "null"}

    def convert(match: re.Match[str]) -> str:
        token = match[0]
        return symbols.get(token) or element(_ESCAPED.sub(r"\1", token[1:-1]) if token[0] == '"' else token)

    return _tokens(delimiter).sub(convert, array)


@functools.cache
def _tokens(delimiter: str) -> re.Pattern[str]:
    symbols = "{}" + re.escape(delimiter)
    return re.compile(rf'[{symbols}]|"(?:[^"\\]++|\\.)*+"|[^{symbols}]+', re.DOTALL)
