"""The class for MySQL and MariaDB."""

from collections.abc import Collection, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import date, datetime
from decimal import Decimal
from typing import Any

import pyarrow as pa
import sqlalchemy
from sqlalchemy import URL, Engine
from sqlalchemy.pool import NullPool

from lakehouse_kit import ConnectorError, ErrorKind, Proof, excerpt
from lakehouse_kit.sql.errors import ConnectError
from tap_sql.dialects.base import Dialect
from tap_sql.dialects.facts import Consistency, Extent, ReplicationKey, Route, SharedView
from tap_sql.dialects.mysql import catalog, commits, engines, errors
from tap_sql.dialects.mysql.catalog import Table
from tap_sql.dialects.mysql.columns import has_bytes, is_large
from tap_sql.dialects.mysql.url_options import with_url_options
from tap_sql.relation import Column, Relation
from tap_sql.session import Session
from tap_sql.settings import TapSettings
from tap_sql.types import Converter

_ALL_ROWS = 2**64 - 1
# A slow target must not end the read, and no default of the server's may cut a result short. An answer from the query
# cache would take no lock on its table.
_SETTINGS = f"""
SET time_zone = '+00:00', net_write_timeout = 86400, wait_timeout = 86400, lock_wait_timeout = {{lock_timeout}},
    sql_select_limit = {_ALL_ROWS}, sql_big_selects = 1, group_concat_max_len = {2**30}, sql_auto_is_null = 0,
    sql_buffer_result = 0, completion_type = 'NO_CHAIN'
    /*!50708 , max_execution_time = 0 */
    /*M!100300 , max_statement_time = 0, idle_transaction_timeout = 0, idle_readonly_transaction_timeout = 0,
    query_cache_type = 0, max_error_count = 65535 */
"""
# These decide what the user's `where` and `query` mean. The other modes could only change or refuse stored values.
_SYNTAX_MODES = {"ANSI_QUOTES", "PIPES_AS_CONCAT", "NO_BACKSLASH_ESCAPES", "IGNORE_SPACE", "HIGH_NOT_PRECEDENCE"}
_SYNTAX_MODES |= {"NO_UNSIGNED_SUBTRACTION"}
_WHILE_LOCKED = "it is read at another moment than other tables, while writers wait"
_SERVER = "SHOW GLOBAL VARIABLES WHERE variable_name IN ('server_uuid', 'server_uid', 'hostname')"


class MySql(Dialect):
    default_driver, extra, default_port = "pymysql", "mysql", 3306
    system_schemas = ("information_schema", "mysql", "performance_schema", "sys")
    can_fork = True
    # The server runs what is in /*! */, so that is no comment.
    quoted_text = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`[^`]*`|(?:#|--(?=\s))[^\n]*|/\*(?!M?!).*?\*/"""

    def __init__(self, settings: TapSettings, url: URL) -> None:
        """A URL that names another driver works too, but only PyMySQL is used."""
        super().__init__(settings, url.set(drivername="mysql+pymysql"))
        self._locked: set[str] = set()  # the relations whose SELECT locks a table against writers
        self._partly_granted: set[str] = set()
        self._account = ""
        self._last_commit: str | None = None  # before the snapshot, if the server can tell

    # Connecting

    def engine(self, route: Route) -> Engine:
        from tap_sql.dialects.mysql.connection import Connection  # the driver is an extra

        route = with_url_options(route, self.url)

        def connect() -> Connection:
            opened = Connection(self.url, route, self.settings.connect_timeout_seconds)
            with opened.cursor() as cursor:  # before SQLAlchemy's own first queries
                cursor.execute(_SETTINGS.format(lock_timeout=min(self.settings.lock_timeout_seconds, 31_536_000)))
                cursor.execute("SELECT @@sql_mode")
                modes = _SYNTAX_MODES.intersection(cursor.fetchall()[0][0].split(","))
                cursor.execute(f"SET sql_mode = '{','.join([*modes, 'ALLOW_INVALID_DATES'])}'")
                cursor.execute("SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            return opened

        return sqlalchemy.create_engine("mysql+pymysql://", poolclass=NullPool, creator=connect)

    def begin(self, session: Session) -> Consistency:
        """InnoDB takes its snapshot at the first read. By then `hold` has locked the tables, so none can be swapped."""
        session.execute("START TRANSACTION READ ONLY")
        return Consistency()

    def check_read(self, session: Session, relation: Relation, columns: Sequence[Column], where: Sequence[str]) -> None:
        """The catalog omits the columns that are not granted, and the engines behind a view, a query or a filter."""
        try:
            session.execute(self.select("*", relation.sql, "1 = 0"))
        except ConnectorError as error:
            if errors.number_of(error) not in errors.DENIED:
                raise
            self._partly_granted.add(relation.sql)
        if where or not relation.is_table:
            tests = " AND ".join(["1 = 0", *(f"({test}\n)" for test in where)])
            if engines.reads_non_transactional(session, self.select("1", relation.sql, tests)):
                self._locked.add(relation.sql)

    def before_long_read(self, session: Session) -> None:
        self._last_commit = commits.last_commit_if_idle(session)

    def hold(self, session: Session, relation: Relation) -> Consistency | None:
        """Take the metadata lock with DO, since a SELECT from a view may start the snapshot too early.

        A table that RENAME swaps in after that would look empty.
        """
        session.execute(f"DO ({self.select('1', relation.sql, '1 = 0')})")
        proof, warnings = Proof.SOURCE_COUNT, []
        if relation.sql in self._partly_granted:
            warnings.append("the account may read only some of its columns, so the others are left out.")
        if isinstance(relation, Table) and not relation.is_view and relation.engine != "InnoDB":
            proof, effect = Proof.NONE, "rows that change during the read may be missed"
            if relation.engine in engines.LOCKING_ENGINES:
                self._locked.add(relation.sql)
                proof, effect = Proof.END_SIGNAL, _WHILE_LOCKED
            remedy = f"To change that, ask the administrator for: ALTER TABLE {relation.sql} ENGINE = InnoDB;"
            warnings.append(f"its engine {relation.engine} is outside the run's snapshot, so {effect}. {remedy}")
        elif relation.sql in self._locked:
            proof, remedy = Proof.END_SIGNAL, "To change that, ask the administrator to convert that table to InnoDB."
            warnings.append(f"it uses a table outside the run's snapshot, as with MyISAM, so {_WHILE_LOCKED}. {remedy}")
        return Consistency(proof, " Also, ".join(warnings))

    def is_in_transaction(self, session: Session) -> bool:
        """A deadlock over metadata locks ends it."""
        session.execute("DO 0")
        return bool(session.driver.server_status & 1)

    def identities(self, session: Session, address: list[str]) -> list[list[object]]:
        """MariaDB's id comes from a network card's address, which containers on two machines may share."""
        known = dict(session.rows(_SERVER))
        server = known.get("server_uuid") or (known.get("server_uid") and [known["server_uid"], known["hostname"]])
        return [*([["mysql", server]] if server else []), ["mysql", address, self.url.query.get("unix_socket")]]

    def connect_error(self, error: BaseException) -> ConnectError:
        return errors.connect_error(error, by_socket="unix_socket" in self.url.query)

    def query_error(self, error: BaseException) -> ConnectorError:
        return super().query_error(error) if isinstance(error, UnicodeError) else errors.query_error(error)

    # The catalog

    def schemas(self, session: Session) -> list[str]:
        return [name for (name,) in session.rows("SHOW DATABASES")]

    def default_schemas(self, session: Session) -> list[str]:
        return [session.value("SELECT DATABASE()")] if self.url.database else super().default_schemas(session)

    def tables(self, session: Session, schema: str) -> list[str]:
        return [
            name for name, kind in session.rows(f"SHOW FULL TABLES FROM {self.quote(schema)}") if kind != "SEQUENCE"
        ]

    def relations(self, session: Session, schema: str, tables: Collection[str]) -> list[Relation]:
        return catalog.describe_tables(self, session, schema, tables)

    def query_relation(self, session: Session, stream: str, query: str) -> Relation:
        return catalog.describe_query(self, session, stream, query)

    def grant(self, session: Session, relation: Relation) -> str:
        if not self._account:
            self._account = "@".join(map(self.quote, session.value("SELECT CURRENT_USER()").rsplit("@", 1)))
        return f"GRANT SELECT ON {relation.sql} TO {self._account};"

    # SQL. All of it means the same in every sql_mode.

    def quote(self, *names: str) -> str:
        return ".".join("`" + name.replace("`", "``") + "`" for name in names)

    def literal(self, value: object) -> str:
        if isinstance(value, date):  # one with an offset is in UTC, as the session is
            return f"'{value.replace(tzinfo=None) if isinstance(value, datetime) else value}'"
        if isinstance(value, str):
            return f"_utf8mb4 X'{value.encode().hex()}'" if "\\" in value else "'" + value.replace("'", "''") + "'"
        return f"{Decimal(str(value)):f}"

    def select(self, what: str, source: str = "", where: str = "", limit: int | None = None) -> str:
        clauses = {"SELECT": what, "FROM": source, "WHERE": where, "LIMIT": "" if limit is None else limit}
        return " ".join(f"{keyword} {clause}" for keyword, clause in clauses.items() if clause != "")

    def read(self, session: Session, sql: str, converter: Converter) -> Generator[pa.RecordBatch, None, None]:
        fields, blocks = session.driver.start_result(sql), session.driver.blocks()
        is_locked = any(f" FROM {table}" in sql for table in self._locked)
        with closing(blocks):  # at once, or the next statement would take unread rows for its result
            for columns in engines.spooled(blocks) if is_locked else blocks:
                yield converter.convert(list(map(_decoded, converter.types.items(), fields, columns)))
        for _, number, text in session.driver.warnings():
            if number in errors.INCOMPLETE:
                cause = f"the server changed the result, with the warning: {excerpt(text, 300).rstrip('.')}."
                raise ConnectorError(cause, errors.INCOMPLETE[number], kind=ErrorKind.CONFIGURATION)

    # Shards. No connection can join another's snapshot, but two are the same if nothing was committed between them.

    def extent(self, session: Session, relation: Relation) -> Extent | None:
        assert isinstance(relation, Table)
        return Extent(relation.size, relation.rows, self.integer_key(relation)) if session.driver.is_mariadb else None

    def share_view(self, session: Session, relation: Relation) -> SharedView | None:
        if self._last_commit and self._has_snapshot_of(session, self._last_commit, relation):
            return SharedView(self._last_commit, commits.spare_connections(session))
        return None

    def join_view(self, session: Session, name: str, relation: Relation) -> bool:
        session.execute("SET lock_wait_timeout = 0")
        self.begin(session)
        return self._has_snapshot_of(session, name, relation)

    def _has_snapshot_of(self, session: Session, commit: str, relation: Relation) -> bool:
        session.execute(self.select("1", relation.sql, limit=1))  # the first read takes the snapshot
        return commits.last_commit(session) == commit

    # INCREMENTAL

    def replication_key(self, session: Session, relation: Relation, column: Column) -> ReplicationKey:
        """The server would round the highest FLOAT to six digits, perhaps upward, and send a BIT as bytes."""
        key = super().replication_key(session, relation, column)
        is_misprinted = column.sql_type.startswith(("float", "bit"))
        return replace(key, sql=f"({column.type.select.replace('{}', key.sql)})") if is_misprinted else key

    def row_hash(self, columns: Sequence[Column]) -> str:
        def exact_bytes(column: Column) -> str:
            """A length keeps neighbours apart. MySQL's QUOTE would fail on bytes that are not UTF-8."""
            value = self.quote(column.name) + " + 0e0" * (column.type.family == "float")
            value = f"CAST({f'SHA2({value}, 256)' if is_large(column.sql_type) else value} AS BINARY)"
            if is_large(column.sql_type) or column.type.family.startswith(("date", "timestamp")):
                return f"IFNULL({value}, '')"  # it has no comma, and is never empty
            return f"IFNULL(LENGTH({value}), -1), {value}"

        digest = f"SHA2(CONCAT_WS(',', {', '.join(map(exact_bytes, columns))}), 256)"  # MySQL 9.6 has no MD5
        return f"CAST(CONV(LEFT({digest}, 15), 16, 10) AS SIGNED)"

    def evaluated_once(self, select: str) -> str:
        return f"{select} LIMIT {_ALL_ROWS}"


def _decoded(column: tuple[str, Any], field: Any, values: pa.Array) -> pa.Array:
    name, kind = column
    try:
        return values if has_bytes(field) and kind.family != "text" else values.cast(pa.string())
    except pa.ArrowInvalid:
        cause = f"a value of {name!r} has bytes that are no text in its character set."
        raise ConnectorError(
            cause,
            "Correct the value, read that column with HEX() in a query, or deselect it.",
            kind=ErrorKind.DATA_REJECTED,
        ) from None
