"""PostgreSQL takes the generic path. This adds only sign-in, a consistent view, grants, and values as exact text."""

import ssl
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from sqlalchemy import types as sql
from sqlalchemy.dialects.postgresql import DOMAIN

from lakehouse_kit import ConnectorError
from lakehouse_kit.sql.errors import ConnectError
from lakehouse_kit.sql.postgresql import ENTRA_SCOPE, REPLACED_TABLE, ROW_SECURITY_REMEDY, error_kind, session_settings
from tap_sql import types
from tap_sql.dialects.base import Dialect
from tap_sql.dialects.facts import Consistency, Extent, Route, SharedView
from tap_sql.relation import Column, Relation
from tap_sql.session import Session
from tap_sql.types import ColumnType

_BY_OID = {16: sql.Boolean(), 1082: sql.Date(), 1114: sql.DateTime(), 1184: sql.DateTime(True), 1700: sql.Numeric()}
_BY_OID |= dict.fromkeys((20, 21, 23), sql.Integer()) | dict.fromkeys((700, 701), sql.Float())
_BY_OID |= dict.fromkeys((25, 1042, 1043), sql.String()) | dict.fromkeys((114, 3802), sql.JSON())
_COLUMNS = """
SELECT c.relname, a.attname, has_schema_privilege(n.oid, 'USAGE') AND has_column_privilege(c.oid, a.attnum, 'SELECT')
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace JOIN pg_attribute a ON a.attrelid = c.oid
WHERE n.nspname = {schema} AND c.relkind IN ('r', 'p', 'v', 'm', 'f') AND a.attnum > 0 AND NOT a.attisdropped
"""
_PARTITIONS = """
SELECT relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE nspname = {schema} AND relispartition
"""
# A key does not cover the rows of child tables, and an index whose build has failed covers none.
_UNENFORCED = """
SELECT relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE nspname = {schema} AND (
    relkind = 'r' AND relhassubclass
    OR EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisunique AND NOT indisvalid))
"""
_EXTENT = """
SELECT pg_table_size(c.oid), greatest(c.reltuples, 0)::int8 FROM pg_class c
WHERE c.oid = to_regclass({table}) AND c.relkind = 'r' AND NOT c.relhassubclass
    AND has_function_privilege('pg_export_snapshot()', 'EXECUTE')
"""
# Workers take at most half of the connections that are free.
_EXPORT = """
SELECT pg_export_snapshot(), (current_setting('max_connections')::int - count(datid)) / 2 FROM pg_stat_activity
"""


class PostgreSql(Dialect):
    default_driver, extra, default_port = "psycopg2", "postgres", 5432
    system_schemas = ("information_schema",)
    entra_scope, can_fork = ENTRA_SCOPE, True
    quoted_text = rf"(?<!\w)[eE]'(?:[^'\\]|\\.)*'|(?<![\w$])\$(\w*)\$.*?\$\1\$|{Dialect.quoted_text}"

    def connect_arguments(self, route: Route) -> dict[str, Any]:
        given = {"password": route.token()} if route.token else dict[str, str | None]()
        if self.url.get_driver_name() not in ("psycopg2", "psycopg"):
            return super().connect_arguments(route) | given
        if (authority := route.certificate_authority) is None and route.ssl_mode == "verify-full":
            authority = str(self.url.query.get("sslrootcert") or ssl.get_default_verify_paths().cafile or "system")
        given |= {"sslmode": route.ssl_mode, "sslrootcert": authority, "sslcert": route.client_certificate}
        given |= {"sslkey": route.client_key, "connect_timeout": str(self.settings.connect_timeout_seconds)}
        given |= {"keepalives_idle": "30", "keepalives_interval": "10", "keepalives_count": "3"}
        given |= {"host": route.server_name, "hostaddr": route.host} if self.settings.tunnel else {}
        return {name: value for name, value in given.items() if value is not None}

    def connect_error(self, error: BaseException) -> ConnectError:
        if "pg_hba.conf" in str(error):
            return ConnectError("Password", " ".join(str(error).split()), "Ask the administrator for a matching line.")
        return super().connect_error(error)

    def query_error(self, error: BaseException) -> ConnectorError:
        found = super().query_error(error)
        remedy = ROW_SECURITY_REMEDY if "row-level security" in found.cause else found.remedy
        sqlstate = getattr(error, "pgcode", None) or getattr(error, "sqlstate", None)  # psycopg2's, or psycopg's
        return ConnectorError(found.cause, remedy, kind=error_kind(sqlstate) if sqlstate else found.kind)

    def begin(self, session: Session) -> Consistency:
        version, *_ = session.connection.dialect.server_version_info or (0,)
        values = session_settings(self.settings, version)
        local = "".join(f"; SET LOCAL {name} = {self.literal(value)}" for name, value in values.items())
        session.execute(f"SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY{local}")
        return Consistency()

    def replaced_table(self, session: Session) -> str | None:
        found: str | None = session.value(REPLACED_TABLE)
        return found

    def tables(self, session: Session, schema: str) -> list[str]:
        """A partition's rows come with its parent's."""
        partitions = {name for (name,) in session.rows(_PARTITIONS.format(schema=self.literal(schema)))}
        return [name for name in super().tables(session, schema) if name not in partitions]

    def relations(self, session: Session, schema: str, tables: Collection[str]) -> list[Relation]:
        columns = session.rows(_COLUMNS.format(schema=self.literal(schema)))
        hidden = {(table, name) for table, name, is_readable in columns if not is_readable}
        unenforced = {name for (name,) in session.rows(_UNENFORCED.format(schema=self.literal(schema)))}
        return [
            replace(
                one,
                enforces_keys=one.table not in unenforced,
                columns=tuple(column for column in one.columns if (one.table, column.name) not in hidden),
                forbidden=tuple(column.name for column in one.columns if (one.table, column.name) in hidden),
            )
            for one in super().relations(session, schema, tables)
        ]

    def query_column(self, session: Session, field: Any) -> Column:
        sql_type = session.value(f"SELECT format_type({int(field[1])}, NULL)")
        return Column(field[0], self.column_type(_BY_OID.get(field[1])), sql_type)

    def column_type(self, reflected: Any) -> ColumnType:
        """The driver would make 9999-12-31 of infinity, 30 days of a month, and floats of JSON's numbers."""
        found = super().column_type(reflected.data_type if isinstance(reflected, DOMAIN) else reflected)
        if found.family in ("timestamp", "timestamptz"):
            found = replace(found, is_precise=True)
        is_exact = found is types.BOOLEAN or found.family in ("integer", "float", "numeric", "text")
        return found if is_exact else replace(found, select="CAST({} AS TEXT)")

    def grant(self, session: Session, relation: Relation) -> str:
        usage = f"GRANT USAGE ON SCHEMA {self.quote(relation.schema)} TO {self.quote(self.url.username or 'reader')};"
        return f"{usage} {super().grant(session, relation)}"

    def extent(self, session: Session, relation: Relation) -> Extent | None:
        found = session.rows(_EXTENT.format(table=self.literal(relation.sql)))
        return Extent(found[0][0], found[0][1], self.integer_key(relation)) if found else None

    def share_view(self, session: Session, relation: Relation) -> SharedView | None:
        return SharedView(*session.rows(_EXPORT)[0])

    def join_view(self, session: Session, name: str, relation: Relation) -> bool:
        self.begin(session)
        session.execute(f"SET TRANSACTION SNAPSHOT {self.literal(name)}; SET LOCAL lock_timeout = '100ms'")
        return True

    def literal(self, value: object) -> str:
        if isinstance(value, str):  # this form means the same under any standard_conforming_strings
            return "E'" + value.replace("\\", "\\\\").replace("'", "''") + "'"
        return super().literal(value)
