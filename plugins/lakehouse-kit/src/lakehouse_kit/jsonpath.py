"""JSONPath (RFC 9535), as settings use it. Paths of only names and indexes skip the library, which is far slower.

It uses only the public names of jsonpath-rfc9535, whose internals differ between the versions that Python allows.
"""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise, takewhile
from typing import TYPE_CHECKING, Any

from lakehouse_kit.errors import ConnectorError

if TYPE_CHECKING:
    from jsonpath_rfc9535 import JSONPathQuery

#: A default for a path with no match, where null is a value.
ABSENT: Any = object()

_STEP = re.compile(r"""\.([\w@$#:-]+)|\['([^'\\]*)'\]|\["([^"\\]*)"\]|\[(-?\d+)\]""")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_SEVERAL = re.compile(r"[*?:,]|\.\.")
_FILTER = re.compile(r"\[\s*\?")
_WILDCARD = re.compile(r"\[\s*\*|\.\*")


@functools.cache
def compile_path(path: str) -> "JSONPathQuery":
    import jsonpath_rfc9535  # slow to import, and simple paths do without it

    try:
        return jsonpath_rfc9535.compile(path.strip())
    except jsonpath_rfc9535.JSONPathError as error:
        raise ConnectorError(
            f"{path!r} is not a JSONPath ({error.args[0]}).", "Write it like $.results[*] or $['@odata.nextLink']."
        ) from None


@functools.cache
def finder(path: str) -> Callable[[Any], list[Any]]:
    """Return a function that lists the path's matches in a document."""
    if (steps := _steps(path)) is not None:
        return lambda document: [] if (value := _descend(document, steps, ABSENT)) is ABSENT else [value]
    query = compile_path(path)
    return lambda document: list(query.find(document).values())


def getter(path: str, default: Any = None) -> Callable[[Any], Any]:
    """Return a function that reads the path from a record. A path that can match several values gives an array."""
    if (steps := _steps(path)) is not None:
        return lambda record: _descend(record, steps, default)
    find = finder(path)
    if is_singular(path):
        return lambda record: next(iter(find(record)), default)
    return lambda record: find(record) or default


def field_getter(field: str, default: Any = None) -> Callable[[Any], Any]:
    """Return a function that reads a field by its name, or a nested one by its JSONPath."""
    return getter(field, default) if field.startswith(("$.", "$[")) else lambda record: record.get(field, default)


def find_keyed(path: str, document: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each match, after the object keys that the path's wildcards and filters matched on the way to it."""
    query = compile_path(path)
    steps = [longer.removeprefix(prefix) for prefix, longer in pairwise(reversed(_prefixes(path)))]
    is_descent = ".." in _QUOTED.sub("", path)  # the steps of a match then do not line up with those of the path
    wildcards = [] if is_descent else [at for at, step in enumerate(steps) if not is_singular(f"${step}")]
    return (
        (tuple(key for at in wildcards if isinstance(key := node.location[at], str)), node.value)
        for node in query.finditer(document)
    )


@functools.cache
def is_singular(path: str) -> bool:
    """Whether the path can match at most one value."""
    return not _SEVERAL.search(_QUOTED.sub("", path))


def is_empty_at(path: str, document: Any, empty: tuple[Any, ...] = ([],)) -> bool:
    """Whether a path has no match because of a filter or an `empty` value on its way, and not because it is wrong."""
    for prefix in _prefixes(path)[1:]:
        if reached := finder(prefix)(document):
            rest = path.strip().removeprefix(prefix)
            lacks_member = {} in reached and not _WILDCARD.match(rest)
            return bool(_FILTER.match(rest)) or (not lacks_member and all(value in empty for value in reached))
    return False


def leading_names(path: str, document: Any) -> list[str]:
    """The members of the document that the path leads through: `a` and `b`, for `$.a.b[*]`."""
    for prefix in _prefixes(path):
        if node := next(iter(compile_path(prefix).finditer(document)), None):
            return [str(name) for name in takewhile(lambda step: isinstance(step, str), node.location)]
    return []


def path_to(*names: str) -> str:
    """The JSONPath of a nested member, for a message that tells the user what to set."""
    escaped = {name: name.replace("\\", "\\\\").replace("'", "\\'") for name in names}
    return "$" + "".join(f".{name}" if name.isidentifier() else f"['{escaped[name]}']" for name in names)


def _steps(path: str) -> tuple[str | int, ...] | None:
    """The names and indexes of a path that has nothing else."""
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


@functools.cache
def _prefixes(path: str) -> list[str]:
    """The path, and then each shorter path that it starts with."""
    path, prefixes = path.strip(), []
    for end in range(len(path), 0, -1):
        if end == len(path) or path[end] in ".[":
            with suppress(ConnectorError):
                compile_path(path[:end])
                prefixes.append(path[:end])
    return prefixes
