"""Infers a JSON Schema for records that come without one. The schema only widens, and no value is changed."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import date, datetime
from decimal import Decimal

import msgspec

from lakehouse_kit.config.settings import JsonSchema
from lakehouse_kit.errors import ConnectorError
from lakehouse_kit.protocol.messages import Record

MAX_FIELDS = 2000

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

# Fractions become Decimals, so that numbers keep their digits.
decode_json = msgspec.json.Decoder(float_hook=Decimal).decode


class Inference:
    """The fields seen so far. They stay in the order of first sight, which CSV targets rely on."""

    def __init__(self) -> None:
        self._types: dict[str, set[str]] = {}

    def add(self, records: Iterable[Record]) -> None:
        # Most records of a block share one shape, so each value is looked at in C only.
        shapes = dict.fromkeys((tuple(record), tuple(map(type, record.values()))) for record in records)
        for names, types in shapes:
            for name, kind in zip(names, types, strict=True):
                self._types.setdefault(name, {"null"}).add(_JSON_TYPES.get(kind, "string"))
        if len(self._types) > MAX_FIELDS:
            raise ConnectorError(
                f"the records have more than {MAX_FIELDS:,} different fields, which is the limit.",
                "Check that they are rows, and not objects keyed by id.",
            )

    @property
    def filled(self) -> set[str]:
        """The fields that have had a value."""
        return {name for name, kinds in self._types.items() if len(kinds) > 1}

    def schema(self, keys: Sequence[str] = ()) -> JsonSchema:
        """The schema of all records so far. It names `keys` even when there were none."""
        types = self._types | {key: {"null"} for key in keys if key not in self._types}
        properties = {name: _field_schema(kinds) for name, kinds in types.items()}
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


def _field_schema(kinds: set[str]) -> JsonSchema:
    if formats := kinds & _FORMATS:
        is_plain = len(kinds - {"null"}) == 1
        return _field_schema(kinds - formats | {"string"}) | ({"format": min(formats)} if is_plain else {})
    named = kinds - {"null", "integer"} if "number" in kinds else kinds - {"null"}
    field: JsonSchema = {"type": [*(sorted(named) or ["string"]), "null"]}
    if "array" in named:
        field["items"] = {}
    return field
