"""Flattens blocks of records as the SDK does. The SDK is asked once for each field's name, and not for each value."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from functools import lru_cache, reduce

from singer_sdk.singerlib.json import serialize_json

from lakehouse_kit.fields.expressions import UnsupportedError
from lakehouse_kit.fields.selection import FieldPath
from lakehouse_kit.protocol.messages import Record
from lakehouse_kit.protocol.schema_inference import MAX_FIELDS

_SCALARS = frozenset({str, int, float, bool, type(None), Decimal, datetime, date})


@dataclass(slots=True)
class _Level:
    """What a block has shown of the objects at one path."""

    path: FieldPath
    names: dict[str, str]  # each field's flattened name
    inner: dict[str, "_Level | None"]  # for each field, the level of an object in it, if that is flattened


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
        results: list[Record] = []
        top, whole = _Level((), {}, {}), list[tuple[Record, str]]()
        for record in records:
            flat: Record = {}
            results.append(flat)
            if self._add(flat, record, top, whole) != len(flat):
                raise UnsupportedError
        for (flat, name), text in zip(whole, json_texts([flat[name] for flat, name in whole]), strict=True):
            flat[name] = text
        return results

    def _add(self, flat: Record, fields: Record, level: _Level, whole: list[tuple[Record, str]]) -> int:
        """Put an object's fields into `flat`, and return their number. `whole` lists those that are to become JSON."""
        count, names = len(fields), level.names
        for key, value in fields.items():
            try:
                name = names[key]
            except KeyError:
                name, is_flattened = self.column_for(path := (*level.path, key))
                names[key], level.inner[key] = name, _Level(path, {}, {}) if is_flattened else None
            if (kind := type(value)) is str or kind in _SCALARS:
                flat[name] = value
            elif kind is dict and (inner := level.inner[key]):
                count += self._add(flat, value, inner, whole) - 1
            elif kind is dict or kind is list:
                flat[name] = value
                whole.append((flat, name))
            else:
                raise UnsupportedError
        return count


def json_texts(values: Sequence[object]) -> list[str]:
    """Return each value as the SDK's JSON. Its encoder is slow to start, so one call encodes them all."""
    divider = secrets.token_urlsafe(12)
    items: list[object] = [divider] * (2 * len(values) - 1)
    items[::2] = values
    return serialize_json(items, check_circular=False)[1:-1].split(f',"{divider}",') if values else []
