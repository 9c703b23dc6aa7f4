"""Validates a catalog, and makes the selections that the checks need."""

import copy
from collections.abc import Collection
from typing import Any, cast

from msgspec import Struct, convert

Catalog = dict[str, Any]
Entry = dict[str, Any]

_METHODS = ("replication-method", "forced-replication-method", "replication_method")


class _Metadata(Struct):
    breadcrumb: list[str]
    metadata: dict[str, Any]


class _Schema(Struct):
    properties: dict[str, Any] = {}


class _Entry(Struct):
    tap_stream_id: str
    schema: _Schema
    stream: str | None = None
    key_properties: list[str] | None = None
    metadata: list[_Metadata] = []


class _Catalog(Struct):
    streams: list[_Entry]


def checked(value: Any) -> Catalog:
    """Return a copy, or raise a ValueError that says where `value` is not a catalog."""
    convert(value, _Catalog)
    return copy.deepcopy(dict(value))


def select_all(catalog: Catalog, *, needs_method: bool) -> None:
    for entry in catalog["streams"]:
        root = _metadata(entry)
        root["selected"] = entry["schema"]["selected"] = True  # the oldest taps look in the schema
        if needs_method and not any((entry | root).get(name) for name in _METHODS):
            root["replication-method"] = "INCREMENTAL" if _replication_key(entry) else "FULL_TABLE"
        for item in entry["metadata"]:
            if item["breadcrumb"] and item["metadata"].get("inclusion") != "unsupported":
                item["metadata"]["selected"] = True


def reads_change_log(catalog: Catalog) -> bool:
    roots = (entry | _metadata(entry) for entry in catalog["streams"])
    return any(root.get("selected", True) and "LOG_BASED" in map(root.get, _METHODS) for root in roots)


def without_stream(catalog: Catalog, stream: str) -> Catalog:
    narrowed = copy.deepcopy(catalog)
    entry = entries(narrowed, [stream])[stream]
    _metadata(entry)["selected"] = False
    entry["schema"].pop("selected", None)
    return narrowed


def without_fields(catalog: Catalog, streams: Collection[str]) -> tuple[Catalog, dict[str, set[str]]]:
    """Return the catalog with each field deselected that may be, and those fields by stream."""
    narrowed, dropped = copy.deepcopy(catalog), {}
    for stream, entry in entries(narrowed, streams).items():
        needed = {*(entry.get("key_properties") or ()), *(_metadata(entry).get("table-key-properties") or ())}
        fields = {name: _metadata(entry, "properties", name) for name in entry["schema"].get("properties", {})}
        needed |= {name for name, field in fields.items() if field.get("inclusion") == "automatic"}
        needed = (needed | {_replication_key(entry)}) & fields.keys() or set(list(fields)[:1])
        if optional := fields.keys() - needed:
            dropped[stream] = optional
        for name in optional:
            fields[name]["selected"] = False
    return narrowed, dropped


def entries(catalog: Catalog, streams: Collection[str]) -> dict[str, Entry]:
    """By the name that messages use, which is the id for some taps and `stream` for others."""
    named = {entry.get(key): entry for key in ("stream", "tap_stream_id") for entry in catalog["streams"]}
    return {stream: named[stream] for stream in streams if stream in named}


def _replication_key(entry: Entry) -> object:
    return _metadata(entry).get("replication-key") or entry.get("replication_key")


def _metadata(entry: Entry, *breadcrumb: str) -> dict[str, Any]:
    """Return the metadata at `breadcrumb`, and add it if the entry has none."""
    items = entry.setdefault("metadata", [])
    item: Entry = next((item for item in items if tuple(item["breadcrumb"]) == breadcrumb), {})
    if not item:
        items.append(item := {"breadcrumb": list(breadcrumb), "metadata": {}})
    return cast("dict[str, Any]", item["metadata"])
