"""Finds what would keep Fabric from finding or reading a table. Each line names the remedy."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from lakehouse_kit import excerpt
from target_lakehouse_delta.delta.table import Table
from target_lakehouse_delta.storage.locations import DEFAULT_SCHEMA, Locations

_MAX_COLUMNS = 1024
_MAX_FILES = 1000
_MOVE = "While no load runs, move"


def find_problems(locations: Locations, tables: Iterable[tuple[str, Table]]) -> Iterator[str]:
    address = locations.address
    if locations.is_nested and address.is_onelake:
        yield (
            f"The tables are in {address.inside}/Tables, where Fabric does not look. {_MOVE} their folders to "
            f"Tables (Tables/{DEFAULT_SCHEMA} if the lakehouse has schemas), and set uri to {address.root}."
        )
    for name, table in tables:
        if locations.has_schemas and "." not in name:
            yield (
                f"Table {name} is outside the lakehouse's schemas, where Fabric cannot query it. {_MOVE} its folder "
                f"to Tables/{DEFAULT_SCHEMA}/{name}. The next load goes on there, with the same state."
            )
        if len(table.schema) > _MAX_COLUMNS:
            yield (
                f"Table {name} has {len(table.schema):,} columns, and Fabric's SQL endpoint reads {_MAX_COLUMNS:,}. "
                "Deselect some, and load it into a new table."
            )
        if unread := [column.name for column in table.schema if _is_unreadable(column.type)]:
            yield (
                f"Table {name} has nested or timestamp_ntz columns, which Fabric's SQL endpoint and Direct Lake leave "
                f"out: {excerpt(', '.join(unread))}. Load it into a new table, which gets JSON text and UTC timestamps."
            )
        if address.is_onelake and table.delta and (files := len(table.add_actions)) > _MAX_FILES:
            yield (
                f"Table {name} has {files:,} files, and Direct Lake reads {_MAX_FILES:,} on small capacities. "
                "Run `lakehouse maintain`, or partition it more coarsely."
            )


def _is_unreadable(kind: pa.DataType) -> bool:
    return bool(pa.types.is_nested(kind) or (pa.types.is_timestamp(kind) and kind.tz is None))
