"""A stream's `Request` says what the user wants. Its `Plan` adds the columns that the relation has now, and the SQL."""

import hashlib
import logging
from collections.abc import Generator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from msgspec import structs

from lakehouse_kit import (
    DELETED_AT,
    ConnectorError,
    FieldPolicy,
    JsonSchema,
    LakehouseStream,
    Message,
    Schema,
    State,
    Stored,
    nearest,
    withhold_renamed,
)
from tap_inventory_postgres.catalog.options import primary_key
from tap_inventory_postgres.catalog.relations import Relation, SystemCatalog
from tap_inventory_postgres.connection.session import APPLICATION, Session, identifier
from tap_inventory_postgres.settings import StreamSettings
from tap_inventory_postgres.state import TableState
from tap_inventory_postgres.types.columns import Column

Messages = Generator[Message, None, None]

logger = logging.getLogger(APPLICATION)


def inform(stream: str, message: str, level: int = logging.INFO) -> None:
    logger.log(level, "Stream %r: %s", stream, message)


def warn(stream: str, message: str) -> None:
    inform(stream, message, logging.WARNING)


@dataclass(frozen=True, kw_only=True)
class Request:
    stream: LakehouseStream  # readers only name it in their messages
    name: str
    is_upserted: bool  # as it is by every method but FULL_TABLE
    options: StreamSettings
    entry: dict[str, Any]  # in the Singer catalog
    where: list[str]
    zone: str
    limit: int | None
    fields: FieldPolicy
    state: TableState
    bookmark: Stored | None


@dataclass(frozen=True, kw_only=True)
class Plan(Request):
    relation: Relation
    columns: Sequence[Column]
    key: Sequence[str]
    withheld: dict[str, str]
    encoding: str  # in which the server sends text

    @property
    def key_columns(self) -> list[Column]:
        return [self.column(column, "its key") for column in self.key]

    def column(self, wanted: str, setting: str) -> Column:
        for column in self.columns:
            if column.name == wanted:
                return column
        known = [column.name for column in self.relation.columns]
        raise ConnectorError(f"{setting} names no column: {wanted!r}.", f"Did you mean {nearest(wanted, known)!r}?")

    def select(self, what: str, *conditions: str | None) -> str:
        # The line break ends a comment in the user's filter.
        tests = " AND ".join(f"({test}\n)" for test in (*self.where, *conditions) if test)
        return f"SELECT {what} FROM {self.relation.sql}" + (f" WHERE {tests}" if tests else "")

    def to_copy(self, condition: str | None) -> str:
        """Return what follows COPY. It names only the selected columns, so no other leaves the database."""
        names = ", ".join(identifier(column.name) for column in self.columns)
        is_plain = self.relation.kind == "r" and not self.relation.has_child_tables
        if is_plain and not (self.where or condition or self.limit or any(one.is_generated for one in self.columns)):
            return f"{self.relation.sql} ({names})"  # faster than a query
        return f"({self.select(names, condition)}" + (f" LIMIT {self.limit})" if self.limit else ")")

    def shape(self, *more: object) -> str:
        """Return a hash that changes whenever the rows loaded so far may not be those that the plan would give."""
        columns = [(one.name, one.number, one.sql_type, list(one.type.labels)) for one in self.columns]
        facts = (self.relation.sql, self.relation.oid, self.relation.file, self.where, list(self.key), columns)
        more += () if self.encoding == "UTF8" else (self.encoding,)
        return hashlib.sha256(repr((facts, self.zone, self.fields.map_rules, more)).encode()).hexdigest()[:16]

    def declare(self, schema: JsonSchema) -> Schema:
        return Schema(self.stream, schema, self.key, source_fields=self.relation.column_names)

    def save(self, state: TableState) -> State:
        return State(self.stream, structs.replace(state, withheld=self.withheld or None))


class Planner:
    """Makes plans from what the system catalog holds when the planner is made."""

    def __init__(self, session: Session, requests: Sequence[Request]) -> None:
        self._session = session
        self._catalog = SystemCatalog(session, requests[0].zone, [request.name for request in requests])

    def relation(self, request: Request) -> Relation:
        return self._catalog.relation(request.name, request.options.query)

    def plan(self, request: Request, relation: Relation | None = None) -> Plan:
        relation = relation or self.relation(request)
        grant = relation.grant(self._session.role)
        if relation.is_hidden:
            raise ConnectorError("the role may not read it.", "Ask the administrator for:", sql=grant)
        for name in relation.forbidden:
            if request.fields.catalog.get((name,)):  # it was readable when the catalog was made
                raise ConnectorError(f"the role may not read {name!r}.", "Deselect it, or ask for:", sql=grant)
        selected, withheld = _selected(request, relation)
        key = primary_key(request.options, request.entry, relation.key, [one.name for one in relation.columns])
        key = key or (relation.unique_key_among(selected) if request.is_upserted else ())
        columns = [one for one in relation.columns if one.name in (*selected, *key, request.options.replication_key)]
        if not columns:
            raise ConnectorError("none of its columns is selected.", "Select one, or deselect the stream.")
        if request.is_upserted and any(column.name == DELETED_AT for column in columns):
            raise ConnectorError(f"its own column {DELETED_AT} would delete rows.", "Deselect it, or use FULL_TABLE.")
        given, encoding = {one.name: vars(request)[one.name] for one in fields(Request)}, self._session.client_encoding
        plan = Plan(**given, relation=relation, columns=columns, key=key, withheld=withheld, encoding=encoding)
        for name in key:
            plan.column(name, "its key")
        return plan


def _selected(request: Request, relation: Relation) -> tuple[list[str], dict[str, str]]:
    """Return the columns that the field policy selects apart from any key, and the next `TableState.withheld`."""
    policy = replace(request.fields, primary_keys=(), replication_key=None, kept_columns=())
    selected = policy.select(relation.column_names)
    names = {f"{relation.oid}.{one.number}": one.name for one in relation.columns if relation.oid}
    withheld = withhold_renamed(selected, names, request.state.withheld or {})
    renamed = {names[number]: old for number, old in withheld.items() if names[number] in selected}
    for name in () if isinstance(request, Plan) else renamed:  # a stream that is planned again has been warned
        warn(request.name, f"{name!r} is withheld until the state is cleared: it was {renamed[name]!r}.")
    return [name for name in selected if name not in renamed], withheld
