"""Applies a stream's schema overrides to its schema and to its rows."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from lakehouse_kit.config.settings import JsonSchema
from lakehouse_kit.errors import ConnectorError
from lakehouse_kit.fields.conversions import Converter, convert_column, convert_fields, converter
from lakehouse_kit.fields.override_schemas import checked, field_named, is_pattern, merged, types_of
from lakehouse_kit.fields.selection import FieldPath
from lakehouse_kit.fields.stream_maps import MappedStream, field_rules
from lakehouse_kit.protocol.blocks import Block, as_records
from lakehouse_kit.protocol.messages import Record
from lakehouse_kit.protocol.receipts import DELETED_AT


@dataclass(frozen=True)
class SchemaOverrides:
    """One stream's overrides, by the name or the pattern of a top-level field."""

    given: Mapping[str, Any] = field(default_factory=dict)
    #: The fields that are named for this stream alone. Each gets a column, even if no row has it.
    expected: Sequence[str] = ()
    #: The overridden paths that neither discovery nor a row has shown so far. `apply` removes those that it sees.
    unseen: set[FieldPath] = field(default_factory=set)
    #: The columns that the target needs as they are.
    kept_columns: Collection[str] = ()
    #: What joins flattened names, if flattening is on.
    separator: str | None = None

    def check(self) -> None:
        for name, override in self.given.items():
            if name in self.kept_columns and name in self.expected:
                raise ConnectorError(f"the schema overrides {name!r}, which the target needs as it is.", "Remove that.")
            checked(override, name)

    def of(self, name: str) -> JsonSchema | None:
        """The override of a top-level field, if it has one."""
        return None if name in self.kept_columns else field_named(self.valid, name)

    @cached_property
    def valid(self) -> dict[str, JsonSchema]:
        """Empty if `check` raises. The stream then still opens its extract, so that its failure is audited."""
        try:
            return {name: checked(override, name) for name, override in self.given.items()}
        except ConnectorError:
            return {}

    # Schemas

    def apply_to_schema(self, schema: JsonSchema, added: Iterable[str], assigned: Collection[str]) -> JsonSchema:
        """Override a schema before the stream maps. It gains the `added` fields. A map types the `assigned` ones."""
        own, fields = schema["properties"], {}
        for name in (*own, *added):
            override = {} if name in assigned else self.of(name) or {}
            if self.separator and _is_nested(override):  # flattening must find the same columns as without it
                nested = own.get(name, {}).get("properties", {})
                by_name = {key: one for key in nested if (one := field_named(override.get("properties", {}), key))}
                override = {"properties": by_name} if by_name else {}
            if override or name in own:
                fields[name] = merged(own.get(name, {}), override, admits_null=DELETED_AT in self.kept_columns)
        return schema | {"properties": fields}

    def apply_to_inferred(self, mapped: MappedStream, schema: JsonSchema) -> JsonSchema:
        """Override the columns of a schema that was inferred from the rows as they left the stream map."""
        sources = {name: text for name, text in field_rules([mapped.rule]) if isinstance(text, str) and text != "self"}
        computed = {name for name, text in sources.items() if not text.isidentifier()}
        fields = dict(schema["properties"])
        for name in (one for one in self.expected if one in mapped.schema["properties"] and one not in sources):
            fields.setdefault(name, {})
        for name in fields.keys() - computed:
            if override := self._of_column(sources.get(name, name)):
                fields[name] = merged(fields[name], override)
        return schema | {"properties": fields}

    def _of_column(self, name: str) -> JsonSchema | None:
        override = self.of(name)
        if not self.separator:
            return override
        first, *rest = name.split(self.separator)
        nested = self.of(first) if rest else None
        for key in rest:
            nested = field_named((nested or {}).get("properties", {}), key)
        override = nested or (override if not rest or name in self.valid else None)
        return None if not override or _is_nested(override) else override  # flattening makes JSON text of those

    # Rows

    def apply(self, block: Block) -> Block:
        names = set[str]().union(*block) if isinstance(block, list) else set(block.schema.names)
        if self.unseen:
            self.note_fields(names, block if isinstance(block, list) else None)
        converters = {name: one for name in names if (one := self._converter_of(name))}
        if not isinstance(block, list):
            batch = block
            for name in converters:
                if batch is not None:
                    batch = convert_column(batch, name, self.of(name) or {})
            if batch is not None:
                return batch
        return [convert_fields(record, converters) for record in as_records(block)]

    def _converter_of(self, name: str) -> Converter | None:
        if name not in self._converters:
            self._converters[name] = converter(override) if (override := self.of(name)) else None
        return self._converters[name]

    @cached_property
    def _converters(self) -> dict[str, Converter | None]:
        return {}

    def note_fields(self, names: Collection[str], records: list[Record] | None = None) -> None:
        """Take the paths that these columns have out of `unseen`."""
        for path in list(self.unseen):
            found = [name for name in names if name == path[0] or fnmatchcase(name, path[0])]
            # A column of JSON text shows no nested fields before it is converted, so it counts as having them.
            values = (record.get(name) for name in found for record in records) if records else found
            if any(_has_path(value, path[1:]) for value in values):
                self.unseen.discard(path)


def paths_of(name: str, override: Any) -> list[FieldPath]:
    """The paths of the innermost fields that an override names."""
    nested = override.get("properties") if isinstance(override, dict) and not is_pattern(name) else None
    if not (nested and isinstance(nested, dict)):
        return [(name,)]
    return [(name, *path) for key, one in nested.items() for path in paths_of(key, one)]


def _has_path(value: Any, path: FieldPath) -> bool:
    if not path or isinstance(value, str):
        return True
    fields = value.items() if isinstance(value, dict) else ()
    return any(_has_path(one, path[1:]) for name, one in fields if name == path[0] or fnmatchcase(name, path[0]))


def _is_nested(override: JsonSchema) -> bool:
    return not {"object", "array"}.isdisjoint(types_of(override))
