"""Plans a stream's read from the columns that its relation has now, and writes the SQL for it."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from lakehouse_kit import ConnectorError, ErrorKind, JsonSchema, Schema
from lakehouse_kit.sql.columns import ChosenColumns, choose_columns, shape
from tap_sql.catalog.user_sql import one_expression
from tap_sql.dialects.base import Dialect
from tap_sql.dialects.facts import KeyComparison
from tap_sql.relation import Column, Relation
from tap_sql.session import Session
from tap_sql.stream import RelationStream
from tap_sql.types import Converter


@dataclass(frozen=True)
class Plan(ChosenColumns[Column]):
    """What one stream reads in this run."""

    dialect: Dialect
    stream: RelationStream
    relation: Relation
    where: Sequence[str]
    comparisons: dict[str, KeyComparison]  # of the key columns of an upsert that have several spellings of one value

    def subquery(self, what: str, *conditions: str | None, limit: int | None = None) -> str:
        # The line break ends a comment in the user's filter.
        tests = " AND ".join(f"({test}\n)" for test in (*self.where, *conditions) if test)
        return self.dialect.select(what, self.relation.sql, tests, limit)

    def select(self, what: str, *conditions: str | None, limit: int | None = None) -> str:
        return self.relation.prefix + self.subquery(what, *conditions, limit=limit)

    def select_list(self, columns: Sequence[Column]) -> str:
        """It names only these columns, so no other leaves the database."""
        return ", ".join(column.type.select.replace("{}", self.dialect.quote(column.name)) for column in columns)

    def converter(self, columns: Sequence[Column]) -> Converter:
        return Converter({column.name: column.type for column in columns}, self.dialect.settings.source_timezone)

    def read(
        self, session: Session, columns: Sequence[Column], *conditions: str | None, limit: int | None = None
    ) -> Generator[tuple[pa.RecordBatch, JsonSchema], None, None]:
        """Yield each block of rows with its schema, which a value may have widened."""
        converter, sql = self.converter(columns), self.select(self.select_list(columns), *conditions, limit=limit)
        return session.prefetched((batch, converter.schema) for batch in self.dialect.read(session, sql, converter))

    def shape(self, *more: object) -> str:
        columns = [(one.name, one.id, one.sql_type) for one in self.columns]
        facts = (self.relation.prefix + self.relation.sql, list(self.where), list(self.key), columns)
        return shape(self.stream, self.columns, facts, self.dialect.settings.source_timezone, *more)

    def schema_message(self, schema: JsonSchema) -> Schema:
        fields = schema["properties"]
        fields = fields | {name: fields[name] | one.keywords for name, one in self.comparisons.items()}
        return Schema(self.stream, schema | {"properties": fields}, self.key, source_fields=self.relation.column_names)


def make_plan(dialect: Dialect, session: Session, stream: RelationStream, relation: Relation) -> Plan:
    if stream.options.replication_method == "LOG_BASED":
        remedy = "Use INCREMENTAL with a replication_key, and resync_every for deleted rows, or use FULL_TABLE."
        raise ConnectorError(
            "tap-sql reads no change log, so it has no LOG_BASED.", remedy, kind=ErrorKind.CONFIGURATION
        )
    is_upserted = stream.options.replication_method == "INCREMENTAL"
    ids = {column.id: column.name for column in relation.columns if column.id}
    grant = dialect.grant(session, relation) if relation.table else ""  # a query has no forbidden columns
    chosen = choose_columns(stream, relation, ids, grant, is_upserted=is_upserted)
    where = [one_expression(one, "where", dialect.quoted_text) for one in stream.where]
    plan = Plan(**vars(chosen), dialect=dialect, stream=stream, relation=relation, where=where, comparisons={})
    if where:  # a mistake in it shows now, and cannot spoil the transaction that the streams share
        session.execute(plan.select("1", "1 = 0"))
    compared = {one.name: dialect.key_comparison(session, relation, one) for one in plan.key_columns if is_upserted}
    return replace(plan, comparisons={name: one for name, one in compared.items() if any(one)})
