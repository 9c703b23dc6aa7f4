"""Describes a table, a view or a query as the database has it now."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, Protocol, TypeVar

from lakehouse_kit.config.settings import JsonSchema, nearest
from lakehouse_kit.errors import ConnectorError, ErrorKind
from lakehouse_kit.sql.settings import DatabaseSettings


class ColumnType(Protocol):
    @property
    def schema(self) -> JsonSchema: ...


class Column(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def type(self) -> ColumnType: ...
    @property
    def sql_type(self) -> str: ...


C = TypeVar("C", bound=Column)
R = TypeVar("R", bound="BaseRelation[Any]")


@dataclass(frozen=True)
class BaseRelation(Generic[C]):
    """A table, a view, or a query that the user has named."""

    stream: str
    sql: str  # what follows FROM
    columns: tuple[C, ...]  # those that the role may read
    forbidden: tuple[str, ...] = ()  # the others
    unique_keys: tuple[tuple[str, ...], ...] = ()  # of columns that are never null. The primary key is first
    schema: str = ""
    table: str = ""
    _: KW_ONLY
    has_primary_key: bool = False
    is_view: bool = False

    def __post_init__(self) -> None:
        for name, count in Counter(column.name for column in self.columns).items():
            if count > 1:
                raise ConnectorError(
                    f"its query has {count} columns named {name!r}.",
                    "Rename them with AS.",
                    kind=ErrorKind.CONFIGURATION,
                )

    @property
    def column_names(self) -> list[str]:
        return [*(column.name for column in self.columns), *self.forbidden]

    @property
    def is_hidden(self) -> bool:
        """Whether the role may read none of it."""
        return bool(self.forbidden) and not self.columns

    @property
    def key(self) -> tuple[str, ...]:
        is_readable = self.has_primary_key and not set(self.unique_keys[0]) & set(self.forbidden)
        return self.unique_keys[0] if is_readable else ()

    def column(self, name: str, setting: str) -> C:
        known = {column.name: column for column in self.columns}
        if name not in known:
            raise ConnectorError(
                f"{setting} names no column: {name!r}.",
                f"Did you mean {nearest(name, known)!r}?",
                kind=ErrorKind.CONFIGURATION,
            )
        return known[name]

    def unique_key_among(self, names: Collection[str]) -> tuple[str, ...]:
        return next((key for key in self.unique_keys if set(key) <= set(names) - set(self.forbidden)), ())

    def proves_unique(self, key: Collection[str]) -> bool:
        return any(set(unique) <= set(key) for unique in self.unique_keys)


def refuse_unless_one(stream: str, found: Sequence[str], known: Callable[[], list[str]]) -> None:
    """`found` has the SQL name of each relation that is called `stream`. `known` is only called if there is none."""
    if len(found) > 1:
        raise ConnectorError(
            f"it names both {found[0]} and {found[1]}.", "Read each with a named query.", kind=ErrorKind.CONFIGURATION
        )
    if not found:
        names = known()
        remedy = f"Did you mean {nearest(stream, names)!r}?" if names else "Check database."
        raise ConnectorError("the database has no such table or view.", remedy, kind=ErrorKind.CONFIGURATION)


def unknown_schemas(wanted: Iterable[str], known: Collection[str]) -> list[ConnectorError]:
    return [
        ConnectorError(
            f"filter_schemas names no schema: {schema!r}.",
            f"Did you mean {nearest(schema, known)!r}?" if known else "Check the role's grants.",
            kind=ErrorKind.CONFIGURATION,
        )
        for schema in wanted
        if schema not in known
    ]


def warn_of_unreadable(relations: Sequence[BaseRelation[Any]], logger: logging.Logger) -> None:
    for one in (one for one in relations if one.forbidden and not one.is_hidden):
        logger.warning("Stream %r: the role may not read %s.", one.stream, list(one.forbidden))
    if hidden := [one.stream for one in relations if one.is_hidden]:
        logger.warning("The role may not read %s of the tables, such as %s.", len(hidden), hidden[0])


def grants_to_ask_for(
    relations: Sequence[R], settings: DatabaseSettings, grant: Callable[[R], str]
) -> list[ConnectorError]:
    """Return an error with a GRANT for each unreadable table, if `filter_schemas` is set or none is readable."""
    if not (settings.filter_schemas or all(one.is_hidden for one in relations)):
        return []  # a role is rarely meant to read everything
    return [
        ConnectorError(
            f"Grants: the role may not read {one.sql}.",
            "Ask the administrator for:",
            sql=grant(one),
            kind=ErrorKind.ACCESS_DENIED,
        )
        for one in relations
        if one.is_hidden and one.stream not in settings.named_streams
    ]
