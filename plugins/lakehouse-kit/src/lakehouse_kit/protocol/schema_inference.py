"""Infers a JSON Schema for records that come without one. The schema only widens, and no value is changed."""

from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from itertools import repeat
from types import GenericAlias
from typing import Annotated, Any, Union

import msgspec

from lakehouse_kit.config.settings import JsonSchema
from lakehouse_kit.errors import ConnectorError
from lakehouse_kit.protocol.messages import Record

MAX_FIELDS = 2000
BIG_INTEGER = "big-integer"  # among a field's types if a double could not hold one of its integers

_JSON_TYPES: dict[type, str] = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    Decimal: "number",
    dict: "object",
    list: "array",
    tuple: "array",
    datetime: "date-time",
    date: "date",
}
_FORMATS = {"date-time", "date"}
_EXACT_IN_A_DOUBLE = 2**53
_PYTHON_TYPES: dict[str, Any] = {name: kind for kind, name in reversed(_JSON_TYPES.items())} | {
    "string": str,
    "integer": Annotated[int, msgspec.Meta(ge=-_EXACT_IN_A_DOUBLE, le=_EXACT_IN_A_DOUBLE)],
    "number": int | float | Decimal,
    BIG_INTEGER: int,
}

# Fractions become Decimals, so that numbers keep their digits.
decode_json = msgspec.json.Decoder(float_hook=Decimal).decode


class Inference:
    """The fields seen so far. They stay in the order of first sight, which CSV targets rely on."""

    def __init__(self) -> None:
        self._types: dict[str, set[str]] = {}
        self._known_rows: Any = None  # a type for msgspec, of the records that would bring nothing new

    def add(self, records: Sequence[Record]) -> bool:
        """Return whether the records have brought a new field or type."""
        with suppress(msgspec.ValidationError):
            if self._known_rows:  # four times as fast as the rest
                msgspec.convert(records, self._known_rows, builtin_types=(Decimal, datetime, date))
                return False
        before = sum(map(len, self._types.values()))
        # Most records of a block share one shape, so each value is looked at in C only.
        shapes = dict.fromkeys((tuple(record), tuple(map(type, record.values()))) for record in records)
        for names, types in shapes:
            for name, kind in zip(names, types, strict=True):
                self._types.setdefault(name, {"null"}).add(_JSON_TYPES.get(kind, "string"))
        for name in (name for name, kinds in self._types.items() if kinds == {"null", "integer"}):
            if max(map(abs, filter(None, map(dict.get, records, repeat(name)))), default=0) > _EXACT_IN_A_DOUBLE:
                self._types[name].add(BIG_INTEGER)
        if len(self._types) > MAX_FIELDS:
            raise ConnectorError(
                f"the records have more than {MAX_FIELDS:,} different fields, which is the limit.",
                "Check that they are rows, and not objects keyed by id.",
            )
        has_widened = sum(map(len, self._types.values())) > before
        self._known_rows = None if has_widened else self._known_rows or self._rows_type()
        return has_widened

    def _rows_type(self) -> Any:
        """msgspec cannot check some mixes of types, or a name with a quote. There is then no such type."""
        fields = []
        for number, kinds in enumerate(self._types.values()):
            covered = {"integer", BIG_INTEGER} if "number" in kinds else {"integer"} if BIG_INTEGER in kinds else set()
            fields.append((f"f{number}", Union[tuple(_PYTHON_TYPES[kind] for kind in kinds - covered)], None))  # noqa: UP007
        names = {f"f{number}": name for number, name in enumerate(self._types)}
        with suppress(TypeError, ValueError):
            row = msgspec.defstruct("Row", fields, rename=names, forbid_unknown_fields=True, gc=False)
            rows = GenericAlias(list, row)
            msgspec.convert([], rows)
            return rows
        return None

    def merge(self, types: Mapping[str, Set[str]]) -> bool:
        """Add the `types` that another inference has found, and return whether any is new."""
        before = self.types()
        for name, kinds in types.items():
            self._types.setdefault(name, {"null"}).update(kinds)
        return self.types() != before

    def types(self, expected: Iterable[str] = ()) -> dict[str, set[str]]:
        """The types of each field's values, null aside. It names the `expected` fields even if no record had them."""
        types = {name: kinds - {"null"} for name, kinds in self._types.items()}
        return types | {name: set() for name in expected if name not in types}

    def schema(self, keys: Sequence[str] = ()) -> JsonSchema:
        """The schema of all records so far. It names `keys` even when there were none."""
        properties = {name: field_schema(kinds) for name, kinds in self.types(keys).items()}
        return {"type": "object", "properties": properties, "additionalProperties": True}


def with_fields(schema: JsonSchema, fields: Mapping[str, JsonSchema]) -> JsonSchema:
    """`schema` with these fields first, and as they are given."""
    return schema | {"properties": {**fields, **schema["properties"], **fields}}


def nested_schema(records: Sequence[Record], keys: Sequence[str] = (), depth: int = 3) -> JsonSchema:
    """A sample's schema with the fields inside its objects, so that a catalog can deselect those too."""
    inference = Inference()
    inference.add(records)
    schema = inference.schema(keys)
    for name, field in schema["properties"].items():
        if depth and "object" in field["type"]:
            inner = [record[name] for record in records if isinstance(record.get(name), dict)]
            if len(set().union(*inner)) <= MAX_FIELDS:
                field["properties"] = nested_schema(inner, depth=depth - 1)["properties"]
    return schema


def field_schema(kinds: Set[str]) -> JsonSchema:
    """The narrowest schema for values of these types, and null. With none, it is text."""
    if formats := kinds & _FORMATS:
        is_plain = len(kinds) == 1
        return field_schema(kinds - formats | {"string"}) | ({"format": min(formats)} if is_plain else {})
    named = kinds - {BIG_INTEGER, "integer"} if "number" in kinds else kinds - {BIG_INTEGER}
    field: JsonSchema = {"type": [*(sorted(named) or ["string"]), "null"]}
    if "array" in named:
        field["items"] = {}
    return field
