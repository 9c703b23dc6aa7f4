"""JSONPath (RFC 9535) as the settings use it."""

import functools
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
    query = compile_path(path)
    for length in reversed(range(len(query.segments))):
        start = jsonpath_rfc9535.JSONPathQuery(env=query.env, segments=query.segments[:length])
        if reached := start.find(body).values():
            filtered = str(query.segments[length]).startswith("[?")
            return filtered or all(value == [] for value in reached)
    return False


def leading_names(path: str) -> list[str]:
    """`a` and `b`, for `$.a.b[*]`."""
    names = (getattr(segment.selectors[0], "name", None) for segment in compile_path(path).segments)
    return [str(name) for name in takewhile(lambda name: name is not None, names)]


def path_to(*names: str) -> str:
    """The JSONPath of a member, for a message that tells the user what to set."""
    escaped = {name: name.replace("\\", "\\\\").replace("'", "\\'") for name in names}
    return "$" + "".join(f".{name}" if name.isidentifier() else f"['{escaped[name]}']" for name in names)
