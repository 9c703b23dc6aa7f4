"""Finds the table, the view or the query behind each stream."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property

from lakehouse_kit import ConnectorError, ErrorKind, describe
from lakehouse_kit.sql.relation import grants_to_ask_for, refuse_unless_one, unknown_schemas, warn_of_unreadable
from lakehouse_kit.sql.settings import StreamSettings
from lakehouse_kit.sql.tap import named_streams
from tap_sql.catalog.user_sql import one_expression
from tap_sql.dialects.base import Dialect
from tap_sql.relation import Relation
from tap_sql.session import Session


class Catalog:
    """It begins a transaction, which `close` ends."""

    def __init__(self, dialect: Dialect, session: Session) -> None:
        self._dialect, self._session, self._settings = dialect, session, dialect.settings
        self._tables: dict[str, list[str]] = {}  # by schema
        self._found: dict[tuple[str, str], Relation] = {}
        dialect.begin(session)

    def close(self) -> None:
        self._dialect.end(self._session)

    @contextmanager
    def recovering(self) -> Iterator[None]:
        """In some databases an error spoils the transaction, so a new one begins."""
        try:
            yield
        except ConnectorError:
            self._dialect.end(self._session)
            self._dialect.begin(self._session)
            raise

    def missing_schemas(self) -> list[ConnectorError]:
        return unknown_schemas(self._settings.filter_schemas, self._schemas)

    def missing_grants(self) -> list[ConnectorError]:
        """Return the problems that no stream would report, as the role cannot see enough for there to be one."""
        dialect, session, settings = self._dialect, self._session, self._settings
        problems, relations = dialect.missing_grants(session), self._describe(self._discoverable)
        if not (relations or problems or settings.named_streams or self.missing_schemas()):
            remedy = "Check database and filter_schemas, and that the role has SELECT on the tables."
            return [ConnectorError("Grants: the role sees no table or view.", remedy, kind=ErrorKind.ACCESS_DENIED)]
        return problems + grants_to_ask_for(relations, settings, lambda relation: dialect.grant(session, relation))

    def discover(self, logger: logging.Logger) -> dict[str, Relation | None]:
        """A stream with no relation is listed too, so that a run can say why it cannot be read."""
        relations = self._describe(self._discoverable)
        warn_of_unreadable(relations, logger)
        hidden = {relation.stream for relation in relations if relation.is_hidden}
        names = [f"{schema}-{table}" for schema, table in self._discoverable]
        found: dict[str, Relation | None] = {}
        for name in dict.fromkeys([*(one for one in names if one not in hidden), *named_streams(self._settings)]):
            try:
                with self.recovering():
                    found[name] = self.relation(name)
            except ConnectorError as error:
                logger.warning("Stream %r: %s", name, describe(error))
                found[name] = None
        return found

    def prefetch(self, streams: Collection[str]) -> None:
        """Describe these streams' tables together, which takes fewer queries."""
        self._describe([table for stream in streams for table in self._named(stream)])

    def relation(self, stream: str) -> Relation:
        dialect = self._dialect
        if query := self._settings.streams.get(stream, StreamSettings()).query:
            return dialect.query_relation(self._session, stream, one_expression(query, "query", dialect.quoted_text))
        tables = self._named(stream)
        for schema, table in (one for one in tables if one not in self._found):
            self._fetch(schema, [table])
        found = [self._found[one] for one in tables if one in self._found]
        refuse_unless_one(stream, [one.sql for one in found], lambda: list(map("-".join, self._discoverable)))
        return found[0]

    @cached_property
    def _schemas(self) -> list[str]:
        return self._dialect.schemas(self._session)

    @cached_property
    def _discoverable(self) -> list[tuple[str, str]]:
        wanted = [schema for schema in self._settings.filter_schemas if schema in self._schemas]
        schemas = wanted if self._settings.filter_schemas else self._dialect.default_schemas(self._session)
        return [(schema, table) for schema in schemas for table in self._tables_in(schema)]

    def _tables_in(self, schema: str) -> list[str]:
        if schema not in self._tables:
            self._tables[schema] = self._dialect.tables(self._session, schema)
        return self._tables[schema]

    def _named(self, stream: str) -> list[tuple[str, str]]:
        """A schema's name may have a hyphen too."""
        pairs = ((one, stream.removeprefix(f"{one}-")) for one in self._schemas if stream.startswith(f"{one}-"))
        return [(schema, table) for schema, table in pairs if table in self._tables_in(schema)]

    def _describe(self, tables: list[tuple[str, str]]) -> list[Relation]:
        """Return those that can be described. One broken view must not hide the others."""
        by_schema = defaultdict(list)
        for schema, table in (one for one in tables if one not in self._found):
            by_schema[schema].append(table)
        groups = list(by_schema.items())
        for schema, names in groups:
            try:
                with self.recovering():
                    self._fetch(schema, names)
            except ConnectorError:
                groups += [(schema, [name]) for name in names] if len(names) > 1 else []
        return [self._found[one] for one in tables if one in self._found]

    def _fetch(self, schema: str, tables: list[str]) -> None:
        self._found |= {(schema, one.table): one for one in self._dialect.relations(self._session, schema, tables)}
