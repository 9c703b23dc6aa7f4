"""JSONPath (RFC 9535) as the settings use it, and selectors, which may name a header instead."""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise, takewhile
from typing import Any

import jsonpath_rfc9535

from lakehouse_kit import ConnectorError
from tap_rest_paginated.http.calls import Response

#: What a path gives that leads nowhere, where null is a value.
ABSENT: Any = object()

_HEADER = re.compile(r"""headers(?:\.([\w.-]+)|\[['"]([\w.-]+)['"]\])""", re.IGNORECASE)
_STEP = re.compile(r"""\.([\w@$#:-]+)|\['([^'\\]*)'\]|\["([^"\\]*)"\]|\[(-?\d+)\]""")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_SEVERAL = re.compile(r"[*?:,]|\.\.")


@functools.cache
def compile_path(path: str) -> jsonpath_rfc9535.JSONPathQuery:
    try:
        return jsonpath_rfc9535.compile(path.strip())
    except jsonpath_rfc9535.JSONPathError as error:
        raise ConnectorError(
            f"{path!r} is not a JSONPath ({error.args[0]}).", "Write it like $.results[*] or $['@odata.nextLink']."
        ) from None


def find_all(path: str, body: Any) -> list[Any]:
    return list(compile_path(path).find(body).values())


def find_keyed(path: str, body: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each match, with the keys of the objects' members that the path's wildcards and filters stood for."""
    query = compile_path(path)
    steps = [longer.removeprefix(start) for start, longer in pairwise(reversed(_starts(path)))]
    is_descent = ".." in _QUOTED.sub("", path)  # its steps cannot be matched with the path's
    wildcards = [] if is_descent else [at for at, step in enumerate(steps) if not is_singular(f"${step}")]
    return (
        (tuple(key for at in wildcards if isinstance(key := node.location[at], str)), node.value)
        for node in query.finditer(body)
    )


@functools.cache
def is_singular(path: str) -> bool:
    """Whether `path` can match one value at most."""
    return not _SEVERAL.search(_QUOTED.sub("", path))


def check_selector(selector: str) -> None:
    if not _HEADER.fullmatch(selector.strip()) and _steps(selector) is None:
        compile_path(selector)


def select(selector: str, response: Response, default: Any = None) -> Any:
    """The header that `Headers.name` names, or the last match of a JSONPath in the body."""
    if header := _HEADER.fullmatch(selector.strip()):
        return response.headers.get(header[1] or header[2], default)
    if (steps := _steps(selector)) is not None:
        return _descend(response.body, steps, default)
    return next(reversed(find_all(selector, response.body)), default)


def getter(path: str, default: Any = None) -> Callable[[Any], Any]:
    """Reads `path` from a record. A path that can match several values gives them as an array."""
    if (steps := _steps(path)) is not None:
        return lambda record: _descend(record, steps, default)
    query = compile_path(path)
    if is_singular(path):
        return lambda record: next(iter(query.find(record).values()), default)
    return lambda record: list(query.find(record).values()) or default


def field_getter(field: str, default: Any = None) -> Callable[[Any], Any]:
    """Reads a field by its name, or a nested one by its JSONPath."""
    return getter(field, default) if field.startswith(("$.", "$[")) else lambda record: record.get(field, default)


@functools.cache
def _steps(path: str) -> tuple[str | int, ...] | None:
    """The names and indexes of a path that has nothing else. Following them is far faster than a query."""
    path = path.strip()
    if _STEP.sub("", path) != "$" or not path.startswith("$"):
        return None
    return tuple(int(step[4]) if step[4] else step[step.lastindex or 0] for step in _STEP.finditer(path))


def _descend(node: Any, steps: tuple[str | int, ...], default: Any) -> Any:
    try:
        for step in steps:
            if isinstance(node, str):
                return default
            node = node[step]
    except (LookupError, TypeError):
        return default
    return node


def is_empty_at(path: str, body: Any, empty: tuple[Any, ...] = ([],)) -> bool:
    """Whether `path` has no match because it leads through an `empty` value, and not because it is wrong."""
    for start in _starts(path)[1:]:
        if reached := find_all(start, body):
            is_filter = path.strip().removeprefix(start).startswith("[?")
            return is_filter or all(value in empty for value in reached)
    return False


def leading_names(path: str, body: Any) -> list[str]:
    """The members of `body` that `path` leads through: `a` and `b`, for `$.a.b[*]`."""
    for start in _starts(path):
        if node := next(iter(compile_path(start).finditer(body)), None):
            return [str(name) for name in takewhile(lambda step: isinstance(step, str), node.location)]
    return []


@functools.cache
def _starts(path: str) -> list[str]:
    """`path`, and then each shorter path that it starts with."""
    path, starts = path.strip(), []
    for end in range(len(path), 0, -1):
        if end == len(path) or path[end] in ".[":
            with suppress(ConnectorError):
                compile_path(path[:end])
                starts.append(path[:end])
    return starts


def path_to(*names: str) -> str:
    """The JSONPath of a member, for a message that tells the user what to set."""
    escaped = {name: name.replace("\\", "\\\\").replace("'", "\\'") for name in names}
    return "$" + "".join(f".{name}" if name.isidentifier() else f"['{escaped[name]}']" for name in names)
