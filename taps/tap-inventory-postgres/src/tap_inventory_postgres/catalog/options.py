"""Resolves a stream's options. The settings come before the catalog's metadata, and that before its entry."""

from collections.abc import Collection, Sequence
from typing import Any, get_args

from msgspec.structs import replace

from lakehouse_kit import ConnectorError
from tap_inventory_postgres.settings import Method, StreamSettings, TapSettings


def resolve(stream: str, settings: TapSettings, entry: dict[str, Any]) -> StreamSettings:
    own, metadata = settings.streams.get(stream, StreamSettings()), stream_metadata(entry)
    key = own.replication_key or metadata.get("replication-key") or entry.get("replication_key")
    method = (
        own.replication_method
        or ("INCREMENTAL" if own.replication_key else None)
        or metadata.get("replication-method")
        or entry.get("replication_method")
        or metadata.get("forced-replication-method")
        or ("INCREMENTAL" if key else settings.default_replication_method)
    )
    if method not in get_args(Method):
        raise ConnectorError(f"its replication-method must be one of {get_args(Method)}.", stream=stream)
    key, cap = key if method == "INCREMENTAL" else None, own.max_record_count or settings.max_record_count
    return replace(own, replication_method=method, replication_key=key, max_record_count=cap)


def primary_key(
    options: StreamSettings, entry: dict[str, Any], discovered: Sequence[str], columns: Collection[str] = ()
) -> Sequence[str]:
    """A catalog states the key several times, and the one that differs from the database's is the user's."""
    if options.primary_keys is not None:
        return options.primary_keys
    names = ("key-properties", "view-key-properties", "table-key-properties")
    for stated in filter(None, [*map(stream_metadata(entry).get, names), entry.get("key_properties")]):
        key = [stated] if isinstance(stated, str) else list(stated)
        # An older catalog may name a key that has been renamed since.
        if key != list(discovered) and (not (discovered and columns) or set(key) <= set(columns)):
            return key
    return discovered


def stream_metadata(entry: dict[str, Any]) -> dict[str, Any]:
    return next((item["metadata"] for item in entry.get("metadata", ()) if not item["breadcrumb"]), {})
