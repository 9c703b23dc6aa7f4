"""Plans a history table's columns, and decides which differences between two rows are a change."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from lakehouse_kit import DELETED_AT, ConnectorError, ErrorKind, assume_utc
from lakehouse_kit.protocol.receipts import METADATA_PREFIX
from target_lakehouse_delta.arrow.column_types import folded
from target_lakehouse_delta.arrow.timestamps import TIMESTAMP
from target_lakehouse_delta.delta.metadata import (
    HISTORY_COLUMNS,
    RUN_COLUMNS,
    VALID_TO,
    ColumnMark,
    Origin,
    Txn,
    field_name,
    is_undeclared,
)
from target_lakehouse_delta.delta.request import Load
from target_lakehouse_delta.delta.schema_evolution import SchemaPlan
from target_lakehouse_delta.delta.table import Table
from target_lakehouse_delta.delta.writers.commits import plan_columns

_ADDED = pa.schema(zip(HISTORY_COLUMNS, (TIMESTAMP, TIMESTAMP, pa.bool_()), strict=True))
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]{1,3})?")


class Comparison(NamedTuple):
    """What a load does with each column. One that is in neither list keeps the value that its version opened with."""

    tracked: Sequence[str]  # a difference opens a version
    overwritten: Sequence[str] = ()  # the current version takes the latest value
    #: The tracked columns that are new, each with the time before which a version's null only means "not read".
    added_at: dict[str, int] = {}
    widened: Sequence[str] = ()  # the tracked text columns in which one number or time may have two spellings


def plan(load: Load, now: int) -> SchemaPlan:
    """Plan the columns with the three of a history table, and mark those that this load adds, clears or widens."""
    table = load.table
    _refuse_reserved_names(load)
    if not table.is_history_table:
        _refuse_unfit_table(table)
    # The types of a table that an empty extract made are only guesses.
    keep_stored = bool(table.rows or not load.rows)
    declared = load.declared if load.rows or table.delta is None else ()  # a column is added with its first rows
    planned = plan_columns(replace(load, declared=pa.schema([*declared, *_ADDED])), keep_stored=keep_stored)
    stored = {column.name: column.type for column in table.schema}

    def marked(column: pa.Field) -> pa.Field:
        if column.name in HISTORY_COLUMNS:
            # A writer that knows nothing of versions leaves these null, and so Delta refuses its commit.
            return ColumnMark.HISTORY.put(column.with_nullable(column.name == VALID_TO))
        is_first_read = column.name not in stored and not _comes_with_its_values(load, column)
        if table.rows and (is_first_read or column.name in load.newly_hidden):
            return ColumnMark.ADDED_AT.put(column, now)
        is_widened = table.rows and stored.get(column.name, column.type) != column.type == pa.string()
        return ColumnMark.WIDENED.put(column) if is_widened else column

    columns = list(map(marked, planned.schema))
    if not table.is_history_table:
        columns.sort(key=lambda column: column.name in HISTORY_COLUMNS)
    cleared = [f"cleared {name} (newly hidden)" for name in load.newly_hidden]
    return replace(planned, schema=pa.schema(columns), changes=[*planned.changes, *cleared])


def _comes_with_its_values(load: Load, column: pa.Field) -> bool:
    """Whether only the records tell of the column. A row that lacks its field has a null, so a value is a change."""
    origin = Origin.of(column)
    return load.inferred or is_undeclared(column) or bool(origin and origin.is_data and len(origin.path) > 1)


def _refuse_reserved_names(load: Load) -> None:
    sent = {*load.declared.names, *(name for block in load.blocks for name in block.schema.names)}
    for name in sorted(name for name in sent if name.casefold() in HISTORY_COLUMNS):
        raise ConnectorError(
            f"its field {name!r} has the name of a column that load_method: history adds.",
            f'Rename it with a stream map, such as {{"source{name}": "{name}", "{name}": null}}.',
            kind=ErrorKind.CONFIGURATION,
        )


def _refuse_unfit_table(table: Table) -> None:
    """Raise if a plain table cannot become a history table."""
    remedy = "Give the stream another table under streams."
    if table.has_column_mapping:
        raise ConnectorError(
            f"{table.path} uses column mapping, so it cannot get the columns of a history.",
            remedy,
            kind=ErrorKind.CONFIGURATION,
        )
    for name in (name for name in table.schema.names if name.casefold() in HISTORY_COLUMNS):
        raise ConnectorError(
            f"{table.path} has a column {name!r} of its own, which load_method: history adds.",
            remedy,
            kind=ErrorKind.CONFIGURATION,
        )


def comparison(load: Load, planned: SchemaPlan) -> Comparison:
    sent = {*load.declared.names, *(name for block in load.blocks for name in block.schema.names)}
    excepted = set(map(folded, load.settings.track_history_except or ()))
    tracked, overwritten = list[pa.Field](), list[pa.Field]()
    for column in planned.schema:
        field = field_name(column)
        is_read = field in sent or (_comes_with_its_values(load, column) and not pa.types.is_nested(column.type))
        if not is_read or field in (*HISTORY_COLUMNS, *RUN_COLUMNS):
            continue
        is_metadata = field.startswith(METADATA_PREFIX) and field != DELETED_AT
        (overwritten if is_metadata or folded(field) in excepted else tracked).append(column)
    # A column stays new until a run has ended, since a run may bring its values in several commits.
    completed = load.table.metadata.get(Txn.HISTORY_COMPLETED) or 0
    added_at = {column.name: at for column in tracked if (at := ColumnMark.ADDED_AT.of(column)) > completed}
    widened = [column.name for column in tracked if ColumnMark.WIDENED.of(column)]
    names = [column.name for column in overwritten]
    return Comparison([column.name for column in tracked], [*names, *added_at, *widened], added_at, widened)


def differ(before: pa.Array, after: pa.Array) -> pa.Array:
    """Return which pairs differ. Null equals null, and NaN equals NaN."""
    unequal = pc.not_equal(before, after)
    if pa.types.is_floating(before.type):
        unequal = pc.and_not(unequal, pc.and_(pc.is_nan(before), pc.is_nan(after)))
    return pc.coalesce(unequal, pc.xor(pc.is_null(before), pc.is_null(after))) if unequal.null_count else unequal


def differ_in_value(before: pa.Array, after: pa.Array, unequal: pa.Array) -> pa.Array:
    """Return which of the `unequal` pairs of text are more than two spellings of one number or time."""
    pairs = zip(before.filter(unequal).to_pylist(), after.filter(unequal).to_pylist(), strict=True)
    return pc.replace_with_mask(unequal, unequal, pa.array([_value(a) != _value(b) for a, b in pairs], pa.bool_()))


def _value(text: str | None) -> object:
    if text and _JSON_NUMBER.fullmatch(text):
        return Decimal(text)
    with suppress(ValueError, TypeError):
        return assume_utc(datetime.fromisoformat(text))  # type: ignore[arg-type]
    return text
