"""Keeps a table that `unnest` has loaded in step with its child tables, whichever stream or run writes to one."""

from lakehouse_kit import ConnectorError, ErrorKind, excerpt
from target_lakehouse_delta.delta.child_tables import SEPARATOR, find_child_tables
from target_lakehouse_delta.delta.guards.refusals import replaces_all_rows
from target_lakehouse_delta.delta.metadata import Origin, Txn
from target_lakehouse_delta.delta.request import Load


def check(load: Load) -> Load:
    table, stored = load.table, load.table.metadata
    if any((stored.get(key) or 0) != value for key, value in load.expects.items()):
        raise ConnectorError(
            f"another run loaded {table.path} at the same time, and with unnest only one can.",
            "Run again when it has finished.",
            kind=ErrorKind.STORAGE_UNAVAILABLE,
        )
    if SEPARATOR in table.path and not load.is_child and stored.get(Txn.PARENT):
        raise ConnectorError(
            f"{table.path} is a child table, which unnest has made of another stream's arrays.",
            "Give this stream another table under streams.",
            kind=ErrorKind.CONFIGURATION,
        )
    if load.settings.unnest or load.is_child or not stored.get(Txn.UNNEST_DEPTH):
        return load
    _refuse_turning_off(load)
    return load.with_updates({Txn.UNNEST_DEPTH: 0, Txn.UNNEST_CHILDREN: 0})


def _refuse_turning_off(load: Load) -> None:
    table = load.table
    children = [child.path for child in find_child_tables(table.store, table.path) if child.rows]
    is_unnested = children or any(map(Origin.of, table.schema)) or table.metadata.get(Txn.UNNEST_CHILDREN)
    if is_unnested and table.rows and not replaces_all_rows(table, load):
        raise ConnectorError(
            f"{table.path} was loaded with unnest, so without it the new rows would have other columns than the old.",
            "Set unnest: true for the stream again, or load into a new table without the tap's state.",
            kind=ErrorKind.CONFIGURATION,
        )
    if children:
        raise ConnectorError(
            f"without unnest, the child tables of {table.path} would go stale: {excerpt(', '.join(children), 600)}.",
            "Set unnest: true for the stream again, or delete those tables.",
            kind=ErrorKind.CONFIGURATION,
        )
