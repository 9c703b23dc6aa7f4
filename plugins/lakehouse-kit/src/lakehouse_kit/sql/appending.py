"""The rules for an INCREMENTAL stream that has no key. It does no I/O.

The target lets each stored row cancel one equal row of a run. That is right only if a row always lands in the same
form, and if a run sends all rows that share a value of the replication key, or none of them.
"""

from typing import Any

from lakehouse_kit.errors import ConnectorError, ErrorKind
from lakehouse_kit.sql.columns import ChosenColumns, shape
from lakehouse_kit.sql.stream import DatabaseStream


def row_format(stream: DatabaseStream, chosen: ChosenColumns[Any]) -> str | None:
    """Return the next `DatabaseState.row_format`. Raise if the target could not tell the rows that it already has."""
    if chosen.key:
        return None
    key = stream.replication_key or ""
    if any(rule.get(key, rule.get("__else__", key)) not in (key, "self") for rule in stream.fields.map_rules):
        raise ConnectorError(
            f"it has no primary key, and stream_maps changes or removes its replication key {key!r}, by which the "
            "target finds the rows that it already has.",
            "Leave that column as it is, or name a key in primary_keys, under streams.",
            kind=ErrorKind.CONFIGURATION,
        )
    facts = (stream.options.query, sorted((column.name, column.type.family) for column in chosen.columns))
    found = shape(stream, chosen.columns, facts, stream.tap.settings.source_timezone)
    if stream.saved_state.row_format not in (None, found) and not stream.is_resync:
        raise ConnectorError(
            "it has no primary key, and its columns, query, stream maps, schema overrides or source_timezone have "
            "changed, so rows that the table already has would be appended again.",
            "Undo the change, as by deselecting a new column. Or run it once as FULL_TABLE, which replaces all rows "
            "of the table with those that the source has now.",
            kind=ErrorKind.CONFIGURATION,
        )
    return found
