"""The class for SQL Server 2016 and later, and Azure SQL."""

from collections.abc import Collection, Generator, Sequence
from contextlib import suppress

import pyarrow as pa
from sqlalchemy import URL, Engine

from lakehouse_kit import ConnectorError, ErrorKind, Proof
from lakehouse_kit.sql.errors import ConnectError
from tap_sql.dialects.base import Dialect
from tap_sql.dialects.facts import Consistency, ReplicationKey, Route
from tap_sql.dialects.mssql import catalog, drivers, errors, queries, types
from tap_sql.dialects.mssql.hints import refuse_hints
from tap_sql.dialects.mssql.protection import Protection
from tap_sql.relation import Column, Relation
from tap_sql.session import Session
from tap_sql.settings import TapSettings
from tap_sql.types import Converter

_MAX_INT, _MAX_BIGINT = 2**31 - 1, 2**63 - 1
_MEMORY_OPTIMIZED = (
    "a memory-optimized table is among the streams, and SQL Server reads none in a SNAPSHOT transaction. "
    "Load it in a run of its own, so that the others get a consistent view."
)


class SqlServer(Dialect):
    default_driver, extra, default_port = drivers.DEFAULT_DRIVER, "mssql", 1433
    entra_scope = "https://database.windows.net/.default"
    system_schemas = ("information_schema", "sys", "guest", "cdc")
    quoted_text = queries.QUOTED_TEXT
    count = "COUNT_BIG(*)"

    def __init__(self, settings: TapSettings, url: URL) -> None:
        super().__init__(settings, drivers.plain_address(url))
        if settings.tunnel and "\\" in (self.url.host or ""):
            cause = "an instance is looked up by its name over UDP, which ssh_tunnel does not carry."
            raise ConnectError("Network", cause, "Set port to the instance's own.", kind=ErrorKind.CONFIGURATION)
        self._protection: Protection | None = None
        self._reads_memory_optimized = False
        self._may_gain_old_rows: set[str] = set()  # streams whose `where` can come true for a row that has not changed

    # Connecting

    def engine(self, route: Route) -> Engine:
        return drivers.engine(self.url, route, self.settings.connect_timeout_seconds)

    def set_up(self, session: Session) -> None:
        milliseconds = min(1000 * self.settings.lock_timeout_seconds, _MAX_INT)
        session.execute(f"SET LOCK_TIMEOUT {milliseconds}; SET DEADLOCK_PRIORITY LOW; SET TEXTSIZE {_MAX_INT}")
        self._database = catalog.database(session)

    def begin(self, session: Session) -> Consistency:
        """`hold` begins the transaction, once it is known whether the streams allow one."""
        database = self._database
        if self._uses_snapshot:
            return Consistency()
        turn_on = f"ALTER DATABASE {self.quote(database.name)} SET ALLOW_SNAPSHOT_ISOLATION ON;"
        remedy = f"the database does not allow snapshot isolation. Ask the administrator for: {turn_on}"
        remedy = _MEMORY_OPTIMIZED if database.allows_snapshot else remedy
        if self._takes_locks:
            return Consistency(Proof.NONE, f"a row that changes during the read may be missed or repeated, as {remedy}")
        return Consistency(Proof.END_SIGNAL, f"it is read as of its own moment, with no count to check it, as {remedy}")

    def hold(self, session: Session, relation: Relation) -> Consistency | None:
        """It takes no lock. If a table is truncated or altered after the snapshot, the server fails its read."""
        if self._uses_snapshot and not session.value("SELECT @@TRANCOUNT"):
            session.execute("SET TRANSACTION ISOLATION LEVEL SNAPSHOT")
            session.execute("BEGIN TRANSACTION")
        if problems := self.missing_grants(session):
            proof, warning = self.begin(session)
            return Consistency(proof, f"{warning} {str(problems[0]).removeprefix('Grants: ')}".lstrip())
        return None

    def is_in_transaction(self, session: Session) -> bool:
        """Many errors roll the transaction back, and later statements then run with none."""
        return bool(session.value("SELECT @@TRANCOUNT")) or not self._uses_snapshot

    def end(self, session: Session) -> None:
        session.execute("IF @@TRANCOUNT > 0 ROLLBACK TRANSACTION")

    def cancel(self, session: Session) -> None:
        session.cursor.cancel()

    def identities(self, session: Session, address: list[str]) -> list[list[object]]:
        """A restore starts a new recovery fork, and hands out rowversions and identity values again."""
        database, fork = self._database, None
        with suppress(ConnectorError):  # not every edition has this view
            fork = session.value(catalog.RECOVERY_FORK)
        return [[database.server, database.name, database.created, fork], [address, database.name]]

    def connect_error(self, error: BaseException) -> ConnectError:
        known = errors.connect_error(error, has_token=bool(self.settings.auth))
        return known or super().connect_error(Exception(errors.message(error)))

    def query_error(self, error: BaseException) -> ConnectorError:
        plain = error if isinstance(error, UnicodeError) else Exception(errors.message(error))
        return errors.query_error(error) or super().query_error(plain)

    # The catalog

    def schemas(self, session: Session) -> list[str]:
        return sorted(name for (name,) in session.rows("SELECT name FROM sys.schemas"))

    def default_schemas(self, session: Session) -> list[str]:
        """Each built-in role has an empty schema."""
        return [name for name in catalog.schemas_in_use(session) if name.lower() not in self.system_schemas]

    def tables(self, session: Session, schema: str) -> list[str]:
        return catalog.tables(session, schema)

    def relations(self, session: Session, schema: str, tables: Collection[str]) -> list[Relation]:
        return catalog.relations(session, schema, tables, self.settings.source_timezone)

    def query_relation(self, session: Session, stream: str, query: str) -> Relation:
        prefix, body = queries.as_subquery(query)
        source = f"({body}\n) q"  # the line break ends a comment
        fields = session.execute(prefix + self.select("*", source, "1 = 0"))
        columns = catalog.query_columns(session, prefix + body, self.settings.source_timezone)
        return Relation(
            stream, source, tuple(columns or (self.query_column(session, one) for one in fields)), prefix=prefix
        )

    def check_read(self, session: Session, relation: Relation, columns: Sequence[Column], where: Sequence[str]) -> None:
        if self._protection is None:
            checks_policies = self._database.has_policies and not self.settings.allow_row_security
            self._protection = Protection(session, self._database.user, checks_policies=checks_policies)
            self._memory_optimized = catalog.memory_optimized_tables(session)
        self._protection.check(session, relation, columns, where)
        own = [] if relation.is_table else [f"{relation.prefix}SELECT * FROM {relation.sql}"]
        for sql in (*own, *where):
            refuse_hints(session, sql)
        if not all(queries.depends_only_on(test, relation.column_names) for test in where):
            self._may_gain_old_rows.add(relation.stream)
        self._reads_memory_optimized |= (relation.schema, relation.table) in self._memory_optimized

    def grant(self, session: Session, relation: Relation) -> str:
        return f"GRANT SELECT ON {relation.sql} TO {self.quote(self._database.user)};"

    def missing_grants(self, session: Session) -> list[ConnectorError]:
        database = self._database
        if database.sees_definitions or not database.has_policies or self.settings.allow_row_security:
            return []
        cause = "Grants: this user cannot see whether a security policy hides rows, or a view reads masked columns."
        grant = f"GRANT VIEW DEFINITION TO {self.quote(database.user)};"
        return [
            ConnectorError(
                cause, "Set allow_row_security, or ask the administrator for:", sql=grant, kind=ErrorKind.ACCESS_DENIED
            )
        ]

    # SQL

    def quote(self, *names: str) -> str:
        return queries.quote(*names)

    def literal(self, value: object) -> str:
        return queries.literal(value)

    def select(self, what: str, source: str = "", where: str = "", limit: int | None = None) -> str:
        top = "" if limit is None else f"TOP ({limit}) "
        return f"SELECT {top}{what}" + (source and f" FROM {source}") + (where and f" WHERE {where}")

    def read(self, session: Session, sql: str, converter: Converter) -> Generator[pa.RecordBatch, None, None]:
        """A scan that locks keeps its current page locked while it waits for the client, so it must not wait."""
        blocks = drivers.fetch(session.start_query(sql))
        yield from map(converter.convert, drivers.spooled(blocks) if self._takes_locks else blocks)

    # INCREMENTAL

    def replication_key(self, session: Session, relation: Relation, column: Column) -> ReplicationKey:
        name = self.quote(column.name)
        if column.sql_type in ("datetime", "smalldatetime"):
            return ReplicationKey(name, "timestamp", queries.datetime_literal)
        if column.sql_type != types.ROWVERSION:
            return super().replication_key(session, relation, column)
        # A view may read another database, or gain an old row through a join. A replica has no open transactions.
        needs_scan = not relation.is_table or relation.stream in self._may_gain_old_rows or self._database.is_read_only
        if not needs_scan and (settled := catalog.settled_rowversion(session, relation.sql)) is not None:
            return ReplicationKey(name, "integer", queries.rowversion_literal, settled=settled)
        return ReplicationKey(f"CAST({name} AS bigint)", "integer", self.literal)

    def row_hash(self, columns: Sequence[Column]) -> str | None:
        return types.row_hash([(self.quote(column.name), column) for column in columns])

    def has_microseconds(self, time: str) -> str:
        """GETDATE() has none, though a datetime2 stores its steps of 1/300 second as .0033333 and .0066667."""
        return f"DATEPART(microsecond, {time}) % 1000 NOT IN (0, 333, 666, 667)"

    def evaluated_once(self, select: str) -> str:
        return select.replace("SELECT ", f"SELECT TOP ({_MAX_BIGINT}) ", 1)

    @property
    def _uses_snapshot(self) -> bool:
        return self._database.allows_snapshot and not self._reads_memory_optimized

    @property
    def _takes_locks(self) -> bool:
        return not (self._uses_snapshot or self._database.has_statement_snapshots or self._database.is_read_only)
