"""What the user has chosen for a stream, in the settings or in the catalog."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from lakehouse_kit import ConnectorError
from tap_inventory_postgres.settings import Method, StreamSettings, TapSettings


@dataclass(frozen=True)
class Choices:
    """The settings come before the catalog's metadata, and that before the catalog's entry."""

    own: StreamSettings
    method: str
    replication_key: str | None
    max_record_count: int | None
    catalog_keys: Sequence[Sequence[str]]

    @classmethod
    def of(cls, stream: str, settings: TapSettings, entry: dict[str, Any]) -> "Choices":
        own, marks = settings.streams.get(stream, StreamSettings()), metadata(entry)
        key = own.replication_key or marks.get("replication-key") or entry.get("replication_key")
        default = settings.default_replication_method
        method = (
            own.replication_method
            or ("INCREMENTAL" if own.replication_key else None)
            or marks.get("replication-method")
            or entry.get("replication_method")
            or marks.get("forced-replication-method")
            or ("INCREMENTAL" if key else default)
        )
        if method not in get_args(Method):
            raise ConnectorError(f"its replication-method must be one of {get_args(Method)}.", stream=stream)
        names = ("key-properties", "view-key-properties", "table-key-properties")
        keys = [*map(marks.get, names), entry.get("key_properties")]
        return cls(
            own,
            method,
            key if method == "INCREMENTAL" else None,
            own.max_record_count or settings.max_record_count,
            [[one] if isinstance(one, str) else one for one in keys if one],
        )

    def key(self, discovered: Sequence[str], columns: Collection[str]) -> Sequence[str]:
        """A catalog states the key in several places, and the one that differs is the user's."""
        if self.own.primary_keys is not None:
            return self.own.primary_keys
        # An older catalog may name a key that has been renamed since.
        keys = (key for key in self.catalog_keys if not (discovered and columns) or set(key) <= set(columns))
        return next((key for key in keys if list(key) != list(discovered)), discovered)


def metadata(entry: dict[str, Any]) -> dict[str, Any]:
    """The stream's own, in a catalog entry."""
    return next((item["metadata"] for item in entry.get("metadata", ()) if not item["breadcrumb"]), {})
