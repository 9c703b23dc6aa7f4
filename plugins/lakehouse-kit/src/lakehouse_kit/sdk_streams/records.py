"""Makes an SDK stream's records fit its schema as the SDK does, but for two changes that the SDK gets wrong.

The SDK turns the text "false" into true, and an infinity or a number too large for a double into null.
"""

from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

import msgspec
from singer_sdk.helpers.conform import TypeConformanceLevel

from lakehouse_kit.config.settings import JsonSchema
from lakehouse_kit.fields.override_schemas import declared_types, field_named, is_pattern
from lakehouse_kit.protocol.messages import Record
from lakehouse_kit.timestamps import EPOCH, assume_utc

_BOOLEAN_TEXTS = {"true": True, "false": False, "1": True, "0": False}
_UNCHANGED = (str, int, bool, type(None))


def copied(value: Any) -> Any:
    """A deep copy made of JSON's types. A stream may change an object after it has yielded it."""
    return msgspec.to_builtins(value, builtin_types=(Decimal,), str_keys=True, enc_hook=str)


def _types(schema: Any) -> list[str]:
    declared = schema.get("type", []) if isinstance(schema, dict) else []
    return [declared] if isinstance(declared, str) else list(declared)


def with_overrides(schema: Any, override: JsonSchema) -> JsonSchema:
    """Return the schema to conform by, so that the values which the user overrides reach the conversion unchanged."""
    nested, items = override.get("properties"), override.get("items")
    if (types := declared_types(override)) and nested is None and items is None:
        return {"type": [*types, "string"]}  # with a second type, no number is forced to be a boolean
    schema = schema if isinstance(schema, dict) else {}
    schema = schema | {key: override[key] for key in override.keys() & {"additionalProperties"}}
    if nested and "properties" in schema:
        fields = {name: {} for name in nested if not is_pattern(name)} | schema["properties"]
        schema["properties"] = {key: with_overrides(one, field_named(nested, key) or {}) for key, one in fields.items()}
    if isinstance(items, dict) and isinstance(schema.get("items"), dict):
        schema["items"] = with_overrides(schema["items"], items)
    return dict(schema)


class Conformer:
    """Conforms the values of one field, or whole records. `dropped` collects the fields that the schema lacks."""

    def __init__(self, schema: Any, level: TypeConformanceLevel, dropped: set[str], path: str = "") -> None:
        schema = schema if isinstance(schema, dict) else {}  # `true` is a schema too
        names = {name for one in schema.get("anyOf", [schema]) for name in _types(one)}
        self._takes_boolean, self._is_boolean = "boolean" in names, names - {"null"} == {"boolean"}
        self._takes_other_fields = bool(schema.get("additionalProperties"))
        self._dropped, self._path = dropped, path
        self._fields: dict[str, Conformer] | None = None
        self._items: Conformer | None = None
        if level is TypeConformanceLevel.NONE or (path and level is TypeConformanceLevel.ROOT_ONLY):
            return
        # The SDK drops no field of an object that lacks `type: object`, nor any inside an array of arrays.
        if "properties" in schema and (not path or ("object" in _types(schema) and "anyOf" not in schema)):
            fields = schema["properties"].items()
            self._fields = {name: Conformer(one, level, dropped, f"{path}{name}.") for name, one in fields}
        if "items" in schema and "prefixItems" not in schema and "array" not in _types(schema["items"]):
            self._items = Conformer(schema["items"], level, dropped, path)

    def conform(self, value: Any) -> Any:
        if isinstance(value, dict) and self._fields is not None:
            return self._object(value, self._fields)
        if isinstance(value, list) and self._items:
            return list(map(self._items.conform, value))
        if isinstance(value, float | Decimal):
            return value if value == value else None  # data frames write a missing value as NaN
        if isinstance(value, bytes):
            return value != b"\x00" if self._takes_boolean else value.hex()
        if self._is_boolean and isinstance(value, int | str):
            return _BOOLEAN_TEXTS.get(value.lower(), value) if isinstance(value, str) else bool(value)
        if isinstance(value, datetime):
            return assume_utc(value).isoformat(timespec="microseconds")
        if isinstance(value, timedelta):
            return (EPOCH + value).isoformat()
        return value.isoformat() if isinstance(value, date | time) else copied(value)

    def _object(self, given: Record, fields: "dict[str, Conformer]") -> Record:
        record = {}
        for name, value in given.items():
            if field := fields.get(name):
                record[name] = value if type(value) in _UNCHANGED and not field._is_boolean else field.conform(value)
            elif self._takes_other_fields:
                record[name] = copied(value)
            else:
                self._dropped.add(f"{self._path}{name}")
        return record
