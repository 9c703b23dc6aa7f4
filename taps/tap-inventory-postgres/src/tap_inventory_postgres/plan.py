"""What to read of one relation, and the SQL for it."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lakehouse_kit import ConnectorError, nearest
from tap_inventory_postgres.catalog import Relation
from tap_inventory_postgres.columns import Column
from tap_inventory_postgres.connection import name


@dataclass(frozen=True, kw_only=True)
class Plan:
    relation: Relation
    columns: Sequence[Column]
    method: str
    key: Sequence[str]
    is_key_declared: bool  # by the user, and not found in the database
    where: Sequence[str]
    zone: str
    encoding: str | None  # of the text in a SQL_ASCII database, unless it is UTF-8
    maps: list[dict[str, Any]]  # what the stream maps do to its rows

    @property
    def key_columns(self) -> list[Column]:
        return [self.column(column, "its key") for column in self.key]

    def column(self, wanted: str, setting: str) -> Column:
        for column in self.columns:
            if column.name == wanted:
                return column
        known = [column.name for column in self.relation.columns]
        raise ConnectorError(f"{setting} names no column: {wanted!r}.", f"Did you mean {nearest(wanted, known)!r}?")

    def select(self, what: str | None = None, *conditions: str | None) -> str:
        """Only the selected columns are ever named, so no other leaves the database."""
        # The line break ends a comment in the user's filter.
        tests = " AND ".join(f"({test}\n)" for test in (*self.where, *conditions) if test)
        return f"SELECT {what or self._names} FROM {self.relation.sql}" + (f" WHERE {tests}" if tests else "")

    def to_copy(self, condition: str | None = None, limit: int | None = None) -> str:
        """What follows COPY. The server copies a plain table faster than a query."""
        is_plain = self.relation.kind == "r" and not self.relation.has_heirs
        if is_plain and not (self.where or condition or limit or any(one.is_generated for one in self.columns)):
            return f"{self.relation.sql} ({self._names})"
        return f"({self.select(None, condition)}" + (f" LIMIT {limit})" if limit else ")")

    @property
    def _names(self) -> str:
        return ", ".join(name(column.name) for column in self.columns)

    def shape(self, *more: object) -> str:
        """Changes whenever the rows that were loaded under it may no longer be the ones that it would give."""
        columns = [(one.name, one.number, one.sql_type, list(one.kind.labels())) for one in self.columns]
        facts = (self.relation.sql, self.relation.oid, self.relation.file, self.where, list(self.key), columns)
        more += (self.encoding,) if self.encoding else ()
        return hashlib.sha256(repr((facts, self.zone, self.maps, more)).encode()).hexdigest()[:16]
