"""JSONPath (RFC 9535) as the settings use it."""

import functools
from contextlib import suppress
from itertools import takewhile
from typing import Any

import jsonpath_rfc9535

from lakehouse_kit import ConnectorError


@functools.cache
def compile_path(path: str) -> jsonpath_rfc9535.JSONPathQuery:
    try:
        return jsonpath_rfc9535.compile(path.strip())
    except jsonpath_rfc9535.JSONPathError as error:
        raise ConnectorError(
            f"{path!r} is not a JSONPath ({error}). Write it like $.results[*] or $['@odata.nextLink']."
        ) from None


def find_all(path: str, body: Any) -> list[Any]:
    return list(compile_path(path).find(body).values())


def find_one(path: str, body: Any) -> Any:
    """The last match, or None."""
    return next(reversed(find_all(path, body)), None)


def is_empty_at(path: str, body: Any) -> bool:
    """Whether `path` has no match because it leads through an empty array, and not because it is wrong."""
    for start in _starts(path)[1:]:
        if reached := find_all(start, body):
            is_filter = path.strip().removeprefix(start).startswith("[?")
            return is_filter or all(value == [] for value in reached)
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
