"""Fabric's column mappings: each column is a path into the record, or from the root of its response."""

from collections.abc import Callable, Container
from typing import Any

from lakehouse_kit import ConnectorError, Record, excerpt, rejoin_dotted
from lakehouse_kit.jsonpath import ABSENT, getter, is_empty_at, path_to
from tap_rest_paginated.fabric.column_types import ColumnType, type_of
from tap_rest_paginated.fabric.rules import refuse_expression

Mappings = list[dict[str, Any]] | dict[str, Any]


class Columns:
    """Maps records to rows, and tracks the paths that match no record, since each is probably a typo."""

    def __init__(self, mappings: Mappings, declared: Container[str]) -> None:
        """A column that the user has `declared` in a schema takes no type from its mapping, and may match nothing."""
        refuse_expression(mappings, "column_mappings")
        pairs = list(rejoin_dotted(mappings).items()) if isinstance(mappings, dict) else list(map(_pair, mappings))
        self._columns: dict[str, tuple[bool, Callable[[Any], Any]]] = {}
        self._unmatched: dict[str, str] = {}  # the paths that no record has had yet, by column
        self._missed: set[str] = set()
        for name, path in pairs:
            refuse_expression(path, "column_mappings")
            refuse_expression(name, "column_mappings")
            if not (isinstance(path, str) and path.strip()) or name in self._columns:
                raise ConnectorError(f"column_mappings must give {name!r} exactly one path.", "Correct it.")
            self._columns[name] = (path.strip().startswith("$"), getter(_absolute(path.strip())))
            if name not in declared:
                self._unmatched[name] = path.strip()
        self._types: dict[str, ColumnType] = {}
        for mapping in mappings if isinstance(mappings, list) else ():
            if (name := mapping["sink"]["name"]) not in declared and (kind := type_of(mapping)):
                self._types[name] = kind
        self.names = list(self._columns)
        self.schemas = {name: kind.schema for name, kind in self._types.items()}
        self.all_start_at_root = all(is_rooted for is_rooted, _ in self._columns.values())

    @property
    def unmatched(self) -> dict[str, str]:
        """The paths that records have lacked and none has had, by column."""
        return {name: path for name, path in self._unmatched.copy().items() if name in self._missed}

    def apply(self, records: list[Record], root: Any) -> list[Record]:
        has_root = not isinstance(root, list)  # in a bare array, Fabric takes each element for a root
        for name, path in self._unmatched.copy().items() if records else ():  # children are read on several threads
            self._match(name, _absolute(path), [root] if path[0] == "$" and has_root else records)
        columns = {
            name: [read(root)] * len(records) if is_rooted and has_root else list(map(read, records))
            for name, (is_rooted, read) in self._columns.items()
        }
        columns |= {name: kind.convert(name, columns[name]) for name, kind in self._types.items()}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def _match(self, name: str, path: str, nodes: list[Any]) -> None:
        """A null is a match. A path that leads through a null or an empty array is neither a match nor a miss."""
        read = getter(path, ABSENT)
        if any(read(node) is not ABSENT for node in nodes):
            self._unmatched.pop(name, None)
        elif name not in self._missed and not all(is_empty_at(path, node, ([], None)) for node in nodes):
            self._missed.add(name)


def _pair(mapping: dict[str, Any]) -> tuple[str, Any]:
    source, sink = mapping.get("source"), mapping.get("sink")
    if not (isinstance(source, dict) and isinstance(sink, dict) and isinstance(sink.get("name"), str)):
        raise ConnectorError(
            f"column_mappings has {excerpt(str(mapping), 80)}.", "Write {source: {path: …}, sink: {name: …}}."
        )
    by_name = path_to(source["name"]).removeprefix("$") if isinstance(source.get("name"), str) else None
    return sink["name"], source.get("path") or by_name


def _absolute(path: str) -> str:
    if path.startswith("$"):
        return path
    if path.startswith(("[", ".")):
        return f"${path}"
    return f"$.{path}" if "." in path or "[" in path else path_to(path)
