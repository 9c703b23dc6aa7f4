"""Flattens blocks of records as the SDK does. The SDK is asked once for each field's name, and not for each value."""

import uuid
from collections.abc import Callable, Sequence
from datetime import date, datetime
from decimal import Decimal
from functools import lru_cache, reduce
from typing import Any

from singer_sdk.singerlib.json import serialize_json

from lakehouse_kit.fields.expressions import UnsupportedError
from lakehouse_kit.fields.selection import FieldPath
from lakehouse_kit.protocol.messages import Record
from lakehouse_kit.protocol.schema_inference import MAX_FIELDS

_SCALARS = frozenset({str, int, float, bool, type(None), Decimal, datetime, date})


class Flattener:
    """Raises `UnsupportedError` if two fields get the same name, or a value has an unusual class."""

    def __init__(self, flatten_record: Callable[[Record], Record]) -> None:
        self._flatten_record = flatten_record
        self.column_for = lru_cache(2 * MAX_FIELDS)(self._column_for)

    def _column_for(self, path: FieldPath) -> tuple[str, bool]:
        """Return the field's flattened name, and whether an object in it is flattened too or stays whole, as JSON."""

        def flattened(value: object) -> Record:
            return self._flatten_record(reduce(lambda inner, name: {name: inner}, path[-2::-1], {path[-1]: value}))

        (name,) = flattened(None)
        return name, not flattened({})

    def apply(self, records: Sequence[Record]) -> list[Record]:
        # For each object's path: the flattened name of each field, and the same two tables for the objects in it.
        names: dict[str, str] = {}
        inside: dict[str, Any] = {}
        whole: list[tuple[Record, str]] = []  # the objects and arrays that become JSON

        def add(flat: Record, fields: Record, path: FieldPath, names: dict[str, str], inside: dict[str, Any]) -> int:
            count = len(fields)
            for key, value in fields.items():
                if key not in names:
                    names[key], is_flattened = self.column_for((*path, key))
                    inside[key] = ((*path, key), {}, {}) if is_flattened else None
                if (kind := type(value)) in _SCALARS:
                    flat[names[key]] = value
                elif kind is dict and (tables := inside[key]):
                    count += add(flat, value, tables[0], tables[1], tables[2]) - 1
                elif kind is dict or kind is list:
                    flat[names[key]] = value
                    whole.append((flat, names[key]))
                else:
                    raise UnsupportedError
            return count

        results: list[Record] = []
        for record in records:
            flat: Record = {}
            results.append(flat)
            if add(flat, record, (), names, inside) != len(flat):
                raise UnsupportedError
        for (flat, name), text in zip(whole, json_texts([flat[name] for flat, name in whole]), strict=True):
            flat[name] = text
        return results


def json_texts(values: Sequence[object]) -> list[str]:
    """Return each value as the SDK's JSON. Its encoder is slow to start, so one call encodes them all."""
    divider = uuid.uuid4().hex
    items: list[object] = [divider] * (2 * len(values) - 1)
    items[::2] = values
    return serialize_json(items)[1:-1].split(f',"{divider}",') if values else []
