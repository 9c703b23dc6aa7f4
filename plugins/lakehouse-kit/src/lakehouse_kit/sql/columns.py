"""Chooses the columns that a stream reads, and notices when they or its settings change."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Generic

from lakehouse_kit.errors import ConnectorError, ErrorKind, classified_as
from lakehouse_kit.fields.selection import withhold_renamed
from lakehouse_kit.protocol.receipts import COMMIT_COLUMNS, DELETED_AT
from lakehouse_kit.sql.relation import BaseRelation, C, Column
from lakehouse_kit.sql.stream import DatabaseStream


@dataclass(frozen=True)
class ChosenColumns(Generic[C]):
    columns: Sequence[C]
    key: Sequence[str]
    key_columns: Sequence[C]
    is_upserted: bool  # the target matches its rows by their key
    withheld: dict[str, str]  # the next `DatabaseState.withheld`
    limit: int | None  # the most rows to read


@classified_as(ErrorKind.CONFIGURATION)
def choose_columns(
    stream: DatabaseStream, relation: BaseRelation[C], ids: Mapping[str, str], grant: str, *, is_upserted: bool
) -> ChosenColumns[C]:
    """`ids` has the columns' names by an id that outlasts a rename, if any. `grant` is SQL that lets the role read."""
    stream.match_case(relation.column_names)  # the catalog may be older
    selected, withheld = _select(stream, relation, ids, grant)
    key = stream.key_of(relation) or (relation.unique_key_among(selected) if is_upserted else ())
    columns = [one for one in relation.columns if one.name in (*selected, *key, stream.replication_key)]
    if not columns:
        raise ConnectorError("none of its columns is selected.", "Select one, or deselect the stream.")
    if is_upserted and any(column.name == DELETED_AT for column in columns):
        raise ConnectorError(f"its own column {DELETED_AT} would delete rows.", "Deselect it, or use FULL_TABLE.")
    for name in (column.name for column in columns if is_upserted and column.name in COMMIT_COLUMNS):
        raise ConnectorError(f"its own column {name} would not be stored.", "Deselect it, or use FULL_TABLE.")
    key_columns = [relation.column(name, "its key") for name in key]
    limit = stream.limit or stream.options.max_record_count
    return ChosenColumns(columns, key, key_columns, is_upserted, withheld, limit)


def shape(stream: DatabaseStream, columns: Sequence[Column], facts: object, zone: str, *more: object) -> str:
    """Return a hash that changes whenever the rows loaded so far may not be those that a full read would give."""
    overrides = stream.fields.overrides
    more += tuple((one.name, override) for one in columns if (override := overrides.of(one.name)))
    return hashlib.sha256(repr((facts, zone, stream.fields.map_rules, more)).encode()).hexdigest()[:16]


def _select(
    stream: DatabaseStream, relation: BaseRelation[C], names: Mapping[str, str], grant: str
) -> tuple[list[str], dict[str, str]]:
    """Return the columns that the field policy selects apart from any key, and the next `DatabaseState.withheld`."""
    policy = replace(stream.fields, primary_keys=(), replication_key=None, kept_columns=())
    if relation.is_hidden:
        raise ConnectorError(
            "the role may not read it.", "Ask the administrator for:", sql=grant, kind=ErrorKind.ACCESS_DENIED
        )
    for name in relation.forbidden:
        if policy.catalog.get((name,)):  # it was readable when the catalog was made
            raise ConnectorError(
                f"the role may not read {name!r}.", "Deselect it, or ask for:", sql=grant, kind=ErrorKind.ACCESS_DENIED
            )
    selected = policy.select(relation.column_names)
    _refuse_nested_exclusions(policy.rules.excluded, relation.column_names, selected)
    withheld = withhold_renamed(selected, names, stream.saved_state.withheld or {})
    for number, old_name in withheld.items():
        if names[number] in selected:
            selected.remove(names[number])
            stream.warn(f"{names[number]!r} is withheld until the state is cleared: it was {old_name!r}.")
    return selected, withheld


def _refuse_nested_exclusions(patterns: Sequence[str], columns: Sequence[str], selected: Sequence[str]) -> None:
    """A column is read whole, so a field that `select` excludes from its JSON would land all the same."""
    for pattern in patterns:
        column, dot, _ = pattern.partition(".")
        if dot and column in selected and not any(fnmatchcase(name, pattern) for name in columns):
            raise ConnectorError(
                f"select excludes {pattern!r}, but the column {column!r} can only be read whole.",
                "Deselect the column, or read the stream with a query that leaves the field out.",
            )
