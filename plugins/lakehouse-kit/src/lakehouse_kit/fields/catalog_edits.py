"""Tells what the user has changed in a catalog from what discovery wrote, which may be out of date.

Discovery puts a copy of each entry into the entry's metadata, as JSON text. Whatever differs from that copy is an
edit. Meltano's `schema:` comes from the environment instead, since Meltano skips fields that discovery missed.
"""

import copy
from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from msgspec import Struct, field

from lakehouse_kit.config.meltano import metadata_streams
from lakehouse_kit.config.settings import JsonSchema, nearest
from lakehouse_kit.fields.override_schemas import KEYWORDS, applies_to, declared_types, field_named, is_pattern
from lakehouse_kit.fields.overrides import SchemaOverrides, paths_of
from lakehouse_kit.fields.selection import FieldPath
from lakehouse_kit.protocol.messages import json_text
from lakehouse_kit.protocol.schema_inference import decode_json

Entry = dict[str, Any]
#: Meltano's `schema:`. It has the overrides by the pattern of a stream's name, and then by that of a field's.
SchemaRules = Mapping[str, Mapping[str, Any]]

_DISCOVERED = "as-discovered"
# For each key of an entry, the names that its metadata has for the same thing, in the order of precedence.
_METADATA_NAMES = {
    "replication_method": ("replication-method", "forced-replication-method"),
    "replication_key": ("replication-key",),
    "key_properties": ("key-properties", "view-key-properties", "table-key-properties"),
}
_MEANT = {name: name for names in _METADATA_NAMES.values() for name in names} | {"primary-keys": "key-properties"}


class CatalogEdits(Struct, frozen=True):
    """What the user has set for one stream. None means that it is as discovery wrote it."""

    replication_method: str | None = None
    replication_key: str | None = None
    key_properties: list[str] | None = None
    schema: SchemaOverrides = field(default_factory=SchemaOverrides)
    #: The fields that discovery listed, and that the catalog's schema no longer has.
    removed_fields: list[str] = []
    #: Each edit that can have no effect, as a sentence.
    warnings: list[str] = []


def record_discovery(entry: Entry) -> None:
    metadata = _root_metadata(entry)
    metadata[_DISCOVERED] = json_text({"schema": entry.get("schema", {})} | _replication_settings(entry, metadata))


def read_entry(entry: Entry, rules: SchemaRules) -> tuple[Entry, CatalogEdits]:
    """Return the user's edits, and the entry with its keys and its replication method where the SDK looks for them."""
    entry, stream = copy.deepcopy(entry), entry["tap_stream_id"]
    metadata = _root_metadata(entry)
    discovered = _as_discovered(entry, metadata)
    stated = _replication_settings(entry, metadata)
    chosen: dict[str, Any] = {}
    for key, names in _METADATA_NAMES.items():
        edited = (stated[name] for name in (*names, key) if stated.get(name) not in (None, discovered.get(name)))
        if (value := next(edited, None)) is not None:
            chosen[key] = entry[key] = [value] if key == "key_properties" and isinstance(value, str) else value
    if "key_properties" in chosen:
        metadata["table-key-properties"] = chosen["key_properties"]
    schema, before = entry.setdefault("schema", {}), discovered["schema"]
    named: dict[str, Any] = {}
    for fields in (rules[pattern] for pattern in rules if _matches(stream, pattern)):
        named = {name: one for name, one in named.items() if name not in fields} | dict(fields)  # the last one counts
    _undo_meltano(schema, before, named)
    by_hand = _changed_fields(schema, before)
    given = by_hand | named
    expected = [name for name in (*by_hand, *rules.get(stream, ())) if not is_pattern(name)]
    paths = (path for name, override in given.items() for path in paths_of(name, override))
    overrides = SchemaOverrides(given, expected, {path for path in paths if not _lists(before, path)})
    warnings = [
        f"its metadata's {name!r} has no effect. Write {_MEANT[spelled]!r}."
        for name in metadata
        if _MEANT.get(spelled := name.lower().replace("_", "-"), name) != name
    ]
    if schema.get("required") != before.get("required") and schema.get("required"):
        warnings.append("the catalog's required has no effect, since only the schemas of fields can be overridden.")
    removed = [name for name in before.get("properties", ()) if name not in schema.get("properties", [name])]
    return entry, CatalogEdits(**chosen, schema=overrides, removed_fields=removed, warnings=warnings)


def unused_overrides(edits: Mapping[str, CatalogEdits], rules: SchemaRules, read: Collection[str]) -> Iterator[str]:
    """A sentence for each override that names no stream, or no field of the streams that were `read`."""
    for extra, patterns in (("schema", rules), ("metadata", metadata_streams())):
        for pattern in patterns:
            if edits and not any(_matches(stream, pattern) for stream in edits):
                yield f"{extra} has {pattern!r}, which names no stream. Did you mean {nearest(pattern, edits)!r}?"
    streams_by_path: dict[FieldPath, list[str]] = {}
    for stream, one in edits.items():
        for path in one.schema.unseen:
            streams_by_path.setdefault(path, []).append(stream)
    for path, streams in sorted(streams_by_path.items()):
        # An override for many streams is of use if any one of them has the field.
        is_used = any(path[0] in one.schema.given and path not in one.schema.unseen for one in edits.values())
        for stream in (
            one for one in streams if one in read and (path[0] in edits[one].schema.expected or not is_used)
        ):
            name = ".".join(path)
            yield f"Stream {stream!r}: its schema overrides {name!r}, but no row had such a field. Check the name."


def is_unrecorded(entry: Entry) -> bool:
    """Whether a discovery wrote the entry and it has no copy: an older one wrote none, or a script replaced it."""
    metadata = _root_metadata(entry)
    is_discovered = "inclusion" in metadata or entry.keys() >= {"stream", "key_properties", "replication_method"}
    return is_discovered and _DISCOVERED not in metadata


def _as_discovered(entry: Entry, metadata: Entry) -> Entry:
    if _DISCOVERED in metadata:
        return dict(decode_json(metadata[_DISCOVERED]))
    if is_unrecorded(entry):  # no edit can be told from an old type
        return {"schema": copy.deepcopy(entry.get("schema", {}))} | _replication_settings(entry, metadata)
    return {"schema": {}} | _replication_settings(entry, {})  # the user wrote all of it


def _replication_settings(entry: Entry, metadata: Entry) -> Entry:
    names = (name for names in _METADATA_NAMES.values() for name in names)
    return {key: entry[key] for key in _METADATA_NAMES if key in entry} | {
        name: metadata[name] for name in names if name in metadata
    }


def _root_metadata(entry: Entry) -> Entry:
    return next((item["metadata"] for item in entry.get("metadata", ()) if not item["breadcrumb"]), {})


def _undo_meltano(schema: JsonSchema, before: JsonSchema, named: Mapping[str, Any]) -> None:
    """Meltano replaces a field's whole schema with its override, and takes some patterns for new fields' names."""
    fields, known = schema.get("properties", {}), before.get("properties", {})
    for name in [name for name in fields if field_named(dict.fromkeys(named, True), name)]:
        if is_pattern(name) and name in named:
            del fields[name]
        else:
            fields[name] = copy.deepcopy(known.get(name, {}))


def _changed_fields(schema: JsonSchema, before: JsonSchema) -> dict[str, Any]:
    fields, known = schema.get("properties"), before.get("properties", {})
    changes = {name: _changes(one, known.get(name, {})) for name, one in fields.items()} if fields else {}
    return {name: change for name, change in changes.items() if change != {}}


def _changes(edited: Any, before: JsonSchema) -> Any:
    """A rule that was only added leaves the type to the stream, so it does not pin what discovery inferred."""
    if edited == before:
        return {}
    if not isinstance(edited, dict) or not isinstance(edited.get("properties", {}), dict):
        return edited
    changed = {key: value for key, value in edited.items() if key != "properties" and before.get(key) != value}
    is_retyped = "type" in changed or "anyOf" in changed or before.keys() - edited.keys() - {"properties"}
    if is_retyped and isinstance(edited.get("type", []), str | list) and declared_types(edited):
        changed |= {key: edited[key] for key in edited.keys() & KEYWORDS - {"properties"} if applies_to(key, edited)}
    if changed.keys() & {"precision", "scale"}:
        changed |= {key: edited[key] for key in ("precision", "scale") if key in edited}
    nested = _changed_fields(edited, before)
    # Without `properties`, an object's override would let in the nested fields that an SDK stream's schema lacks.
    has_fields = nested or ("properties" in edited and "object" in str(changed.get("type")))
    return dict(sorted(changed.items())) | ({"properties": nested} if has_fields else {})


def _lists(schema: JsonSchema, path: FieldPath) -> bool:
    fields = schema.get("properties", {}).items()
    return not path or any(_lists(one, path[1:]) for name, one in fields if _matches(name, path[0]))


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)
