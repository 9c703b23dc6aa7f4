"""JSONPath (RFC 9535), for `records_path` and `event_time_path`."""

import re
from collections.abc import Callable
from typing import Any

from lakehouse_kit import ConnectorError

_NAMES_ONLY = re.compile(r"\$(\.[A-Za-z_]\w*)+")

Finder = Callable[[Any], list[Any]]


def finder(path: str, setting: str) -> Finder:
    """What gives the path's matches in a value."""
    path = path.strip()
    path = path if path.startswith("$") else f"$.{path}"
    if _NAMES_ONLY.fullmatch(path):  # the library takes longer over these than all else over an event
        names = path.split(".")[1:]
        return lambda value: _member(value, names)
    import jsonpath_rfc9535

    try:
        query = jsonpath_rfc9535.compile(path)
    except jsonpath_rfc9535.JSONPathError as error:
        problem = f"Setting {setting!r} is not a JSONPath ({error.args[0]})"
        raise ConnectorError(f"{problem}.", "Write it like $.a.b[*].") from None
    return lambda value: list(query.find(value).values())


def _member(value: Any, names: list[str]) -> list[Any]:
    for name in names:
        if not isinstance(value, dict) or name not in value:
            return []
        value = value[name]
    return [value]


class RowsPath:
    def __init__(self, path: str) -> None:
        self._find = finder(path, "records_path")
        # What comes before the first wildcard or filter is there even when the array is empty.
        start = re.split(r"\[\s*[*?]|\.\*", path)[0]
        self._find_start = self._find if start.endswith(".") else finder(start, "records_path")
        self._takes_all = "?" not in path

    def find(self, document: Any) -> list[Any] | None:
        """The matches, or None if the document is not of the shape that the path expects."""
        if matches := self._find(document):
            return matches
        starts = self._find_start(document)
        return [] if starts and (not self._takes_all or starts in ([[]], [{}])) else None
