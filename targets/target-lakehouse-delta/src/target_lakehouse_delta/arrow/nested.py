"""Flattens records while it parses them, if their SCHEMA declares every field, so that no record becomes a dict."""

from contextlib import suppress
from decimal import Decimal
from operator import attrgetter
from typing import Any

import msgspec
import pyarrow as pa

from lakehouse_kit import JsonSchema
from lakehouse_kit.fields.expressions import UnsupportedError
from lakehouse_kit.fields.flattening import Flattener, json_texts
from lakehouse_kit.fields.selection import FieldPath
from target_lakehouse_delta.arrow.blocks import BlockParser, Parsed, Records, row_column, type_and_default


class FlatteningParser:
    """Each object becomes a struct with the fields f0, f1 and so on. `parser` has the flattened columns."""

    def __init__(self, schema: JsonSchema, flattener: Flattener, parser: BlockParser) -> None:
        """Raise `UnsupportedError` if the SCHEMA leaves a column's type open."""
        self._flattener, self._columns = flattener, parser.columns
        self._names: dict[FieldPath, str] = {}  # of the columns, and of the objects that are flattened
        self._objects: dict[FieldPath, tuple[Any, list[str]]] = {}  # each one's empty struct, and its fields
        self._as_json = set[FieldPath]()
        self._decoder = msgspec.json.Decoder(self._struct(schema, ()), float_hook=Decimal)
        names = [name for path, name in self._names.items() if path not in self._objects]
        if names != list(self._columns) or len(set(self._names.values())) < len(self._names):
            raise UnsupportedError

    def parse(self, records: Records) -> Parsed | None:
        """Return None unless the records are as their SCHEMA says."""
        parsed, null_objects = Parsed(), list[str]()
        with suppress(ValueError, OverflowError, RecursionError):
            if len(rows := self._decoder.decode_lines(records.data)) == len(records):
                self._add(parsed, null_objects, (), rows)
                # The SDK gives an object that is null a column of its own.
                return Parsed(parsed.columns | dict.fromkeys(null_objects, pa.nulls(len(rows))), parsed.invalid)
        return None

    def _add(self, parsed: Parsed, null_objects: list[str], path: FieldPath, items: list[Any]) -> None:
        if path in self._objects:
            empty, fields = self._objects[path]
            if not all(items):
                null_objects.append(self._names[path])
                items = [item or empty for item in items]
            for number, field in enumerate(fields):
                self._add(parsed, null_objects, (*path, field), list(map(attrgetter(f"f{number}"), items)))
            return
        if path in self._as_json:
            texts = iter(json_texts([item for item in items if isinstance(item, dict | list)]))
            items = [item if item is None or type(item) is str else next(texts) for item in items]
        parsed.add(self._names[path], row_column(self._columns[self._names[path]], items))

    def _struct(self, schema: JsonSchema, path: FieldPath) -> Any:
        names = {f"f{number}": name for number, name in enumerate(schema["properties"])}
        fields = [(field, *self._field(schema["properties"][name], (*path, name))) for field, name in names.items()]
        struct = msgspec.defstruct(
            "Row", fields, rename=names, frozen=True, kw_only=True, forbid_unknown_fields=True, gc=False
        )
        self._objects[path] = (struct() if path else None, list(names.values()))
        return struct

    def _field(self, schema: JsonSchema, path: FieldPath) -> tuple[Any, Any]:
        """Return the type and the default of a struct's field."""
        name, is_flattened = self._flattener.column_for(path)
        self._names[path] = name
        if is_flattened:
            return self._struct(schema, path) | None, self._objects[path][0]
        column = self._columns[name]
        if not column.only_type or column.only_type in ("object", "array"):
            raise UnsupportedError
        kind, default = type_and_default(column)
        if column.only_type == "string" and "string" not in schema.get("type", ()):
            self._as_json.add(path)
            return kind | list[Any] | dict[str, Any], default
        return kind, default
