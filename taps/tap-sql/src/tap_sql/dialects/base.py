"""What the tap asks of a database, with answers that need only SQLAlchemy. A subclass overrides what it knows better.

A run calls `engine` and `set_up`. Between a first `begin` and `end` it describes the relations, and calls
`replication_key`. Then it calls `before_long_read`, `begin` again, `hold` for each relation and `replaced_table`, and
reads.
"""

import logging
import re
from collections.abc import Callable, Collection, Generator, Sequence
from functools import cached_property, partial
from itertools import product
from operator import length_hint
from string import ascii_lowercase, ascii_uppercase
from typing import Any, ClassVar

import pyarrow as pa
import sqlalchemy
from sqlalchemy import URL, Engine, literal_column, text
from sqlalchemy.pool import NullPool

from lakehouse_kit import ConnectorError, ErrorKind, Proof, excerpt
from lakehouse_kit.sql.errors import BROKEN_TLS, ConnectError
from tap_sql import types
from tap_sql.dialects import reflection
from tap_sql.dialects.facts import Consistency, Extent, KeyComparison, ReplicationKey, Route, SharedView
from tap_sql.relation import Column, Relation
from tap_sql.session import Session
from tap_sql.settings import TapSettings
from tap_sql.types import ColumnType, Converter

FIRST_BLOCK_ROWS, _MAX_BLOCK_ROWS, _BLOCK_BYTES = 100, 20_000, 2 << 20
# Each pair of letters. Turkish tells I from i, and Czech cH from ch, even where they ignore case.
_MIXED_CASE = "".join(map("".join, product(ascii_lowercase, ascii_uppercase)))
_NO_DATABASE = "database .* does not exist|unknown database"
_CONNECTING = (
    ("Network", BROKEN_TLS, "Check the network, and run again."),
    ("Password", "password|authentication|log[io]n (failed|denied)|access denied", "Check user and password."),
    ("TLS", "SSL|TLS|certificate", "Check ssl_mode, ssl_certificate_authority, and host against its names."),
    ("Grants", "permission denied|privilege", "Ask the administrator for the right to connect."),
    ("Grants", _NO_DATABASE, "Check database."),
)
_QUERYING = (
    (
        "permission denied|privilege|not authorized",
        "Ask the administrator to grant SELECT on it.",
        ErrorKind.ACCESS_DENIED,
    ),
    ("read.?only", "The tap only reads: correct the stream's query or where.", ErrorKind.CONFIGURATION),
    (
        "lock timeout|is locked",
        "Run again when the table is free, or raise lock_timeout_seconds.",
        ErrorKind.SOURCE_UNAVAILABLE,
    ),
    ("connection|server closed", "Run again.", ErrorKind.SOURCE_UNAVAILABLE),
)

_logger = logging.getLogger("tap-sql")


class Dialect:
    #: The driver for a URL that names none, and the extra of tap-sql that installs it.
    default_driver: ClassVar[str | None] = None
    extra: ClassVar[str | None] = None
    default_port: ClassVar[int | None] = None
    #: The scope of an Entra ID token, if the database takes one.
    entra_scope: ClassVar[str | None] = None
    #: In lower case. They are discovered only if `filter_schemas` names them.
    system_schemas: ClassVar[Collection[str]] = ("information_schema", "sys", "system")
    #: Matches a string, a quoted name or a comment.
    quoted_text: ClassVar[str] = r"""'[^']*'|"[^"]*"|--[^\n]*|/\*.*?\*/"""
    count: ClassVar[str] = "COUNT(*)"
    #: Whether the driver still works in a process that is forked while it has a connection.
    can_fork: ClassVar[bool] = False

    def __init__(self, settings: TapSettings, url: URL) -> None:
        self.settings, self.url = settings, url

    # Connecting

    def engine(self, route: Route) -> Engine:
        """It is called for each connection."""
        url = self.url.set(host=route.host, port=route.port)
        return sqlalchemy.create_engine(url, poolclass=NullPool, connect_args=self.connect_arguments(route))

    def connect_arguments(self, route: Route) -> dict[str, Any]:
        if route.ssl_mode or route.client_certificate or route.client_key:
            cause = f"the ssl_ settings do not apply to {self.url.drivername}."
            raise ConnectError("TLS", cause, "Remove them, and put the driver's own TLS options in sqlalchemy_url.")
        return {}

    def set_up(self, session: Session) -> None:
        """Give a new session its time zone, its timeouts and so on."""

    def begin(self, session: Session) -> Consistency:
        """Begin a transaction that cannot write, or whose writes `end` undoes."""
        session.run(session.connection.begin)  # some drivers would otherwise commit each statement
        try:
            session.execute("SET TRANSACTION READ ONLY")
        except ConnectorError:
            self.end(session)
            session.run(session.connection.begin)
        else:
            if self.url.get_backend_name() == "oracle":  # there it also fixes the moment that all statements see
                return Consistency()
        unknown = f"the tap does not know how to get a consistent view from {self.url.get_backend_name()}"
        return Consistency(Proof.NONE, f"{unknown}. If rows change during a run, read from a copy that does not.")

    def is_in_transaction(self, session: Session) -> bool:
        """After a failure: whether the other streams can still be read in the transaction. Raising means no."""
        session.execute(self.select("1"))
        return True

    def end(self, session: Session) -> None:
        session.run((session.connection if session.connection.in_transaction() else session.driver).rollback)

    def before_long_read(self, session: Session) -> None:
        """It is called outside a transaction, unless each stream wants only a few rows."""

    def hold(self, session: Session, relation: Relation) -> Consistency | None:
        """Keep the relation from being truncated or altered. Return its consistency, if not that of the transaction."""
        session.execute(relation.prefix + self.select("1", relation.sql, "1 = 0"))
        return None

    def replaced_table(self, session: Session) -> str | None:
        """Name a table that was truncated or swapped between the snapshot and its `hold`, and so would look empty."""
        return None

    def cancel(self, session: Session) -> None:
        """Stop the session's query, from another thread."""
        session.driver.cancel()

    def identities(self, session: Session, address: list[str]) -> list[list[object]]:
        """Return what tells this database from others. It is the same source if any one of them matches."""
        return [[address, self.url.database or self.url.query.get("service_name")]]

    def connect_error(self, error: BaseException) -> ConnectError:
        cause = excerpt(str(error), 500).partition(" Is the server running")[0].rstrip(".?") + "."
        for step, pattern, remedy in _CONNECTING:
            if re.search(pattern, cause, re.IGNORECASE):
                return ConnectError(
                    step, cause, remedy, kind=ErrorKind.CONFIGURATION if pattern == _NO_DATABASE else None
                )
        return ConnectError("Network", cause, "Check host, port and the firewall, or set ssh_tunnel.")

    def query_error(self, error: BaseException) -> ConnectorError:
        if isinstance(error, UnicodeError):  # its own text would quote the value
            return ConnectorError(
                "some text is not valid in its encoding.",
                "Cast that column to binary in a query.",
                kind=ErrorKind.DATA_REJECTED,
            )
        cause = excerpt(str(error).strip().partition("\n")[0], 500).rstrip(".")
        known = ((remedy, kind) for pattern, remedy, kind in _QUERYING if re.search(pattern, cause, re.IGNORECASE))
        remedy, kind = next(known, ("Check the stream's settings.", None))
        return ConnectorError(f"the database says: {cause}.", remedy, kind=kind)

    # The catalog

    def schemas(self, session: Session) -> list[str]:
        return session.run(lambda: sqlalchemy.inspect(session.connection).get_schema_names())

    def default_schemas(self, session: Session) -> list[str]:
        """Return those to discover if `filter_schemas` is not set."""
        return [name for name in self.schemas(session) if name.lower() not in self.system_schemas]

    def tables(self, session: Session, schema: str) -> list[str]:
        """Return the names of its tables and views."""
        return session.run(lambda: reflection.table_names(session.connection, schema))

    def relations(self, session: Session, schema: str, tables: Collection[str]) -> list[Relation]:
        reflect = partial(reflection.tables, session.connection, schema, tables, self.column_type)
        try:
            found = session.run(lambda: list(reflect(with_keys=True)))
        except ConnectorError as error:  # some packages cannot list keys, which the user can name instead
            self.end(session)
            self.begin(session)
            found = session.run(lambda: list(reflect(with_keys=False)))
            _logger.warning("The keys in %r are unknown, since %s Name any in primary_keys.", schema, error.cause)
        return [
            Relation(
                f"{schema}-{name}",
                self.quote(schema, name),
                columns,
                unique_keys=tuple(filter(None, (key, *unique_keys))),
                schema=schema,
                table=name,
                has_primary_key=bool(key),
                is_view=is_view,
            )
            for name, columns, key, unique_keys, is_view in found
        ]

    def query_relation(self, session: Session, stream: str, query: str) -> Relation:
        source = f"({query}\n) q"  # the line break ends a comment
        fields = session.execute(self.select("*", source, "1 = 0"))
        return Relation(stream, source, tuple(self.query_column(session, field) for field in fields))

    def query_column(self, session: Session, field: Any) -> Column:
        """`field` is an item of the cursor's description."""
        name = self._sqlalchemy.normalize_name(field[0]) if self._sqlalchemy.requires_name_normalize else field[0]
        return Column(name, types.INFERRED, "unknown")

    def column_type(self, reflected: Any) -> ColumnType:
        """`reflected` is one of SQLAlchemy's types."""
        return reflection.column_type(reflected, self.settings.source_timezone)

    def check_read(self, session: Session, relation: Relation, columns: Sequence[Column], where: Sequence[str]) -> None:
        """Raise if the database would hide rows, or give false values of these columns, with no error."""

    def grant(self, session: Session, relation: Relation) -> str:
        """Return the SQL that lets the role read it. It is asked for every relation, so it should cost no query."""
        return f"GRANT SELECT ON {relation.sql} TO {self.quote(self.url.username or 'reader')};"

    def missing_grants(self, session: Session) -> list[ConnectorError]:
        """For `--test`: return the problems that neither a stream nor a relation's `forbidden` would show."""
        return []

    # SQL

    def quote(self, *names: str) -> str:
        preparer = self._sqlalchemy.identifier_preparer
        return ".".join([*map(preparer.quote_schema, filter(None, names[:-1])), preparer.quote(names[-1])])

    def literal(self, value: object) -> str:
        return self._compile(sqlalchemy.literal(value))

    def select(self, what: str, source: str = "", where: str = "", limit: int | None = None) -> str:
        """SQLAlchemy knows how each database spells a limit, and a SELECT from no table."""
        query: Any = sqlalchemy.select(literal_column("<what>")).limit(limit)
        query = query.select_from(text("<source>")) if source else query
        template = self._compile(query.where(text("<where>")) if where else query)
        parts = {"<what>": what, "<source>": source, "<where>": where}
        return re.sub("|".join(parts), lambda found: parts[found[0]], template)

    def read(self, session: Session, sql: str, converter: Converter) -> Generator[pa.RecordBatch, None, None]:
        """Yield the rows in blocks of a few megabytes. It runs on a background thread."""
        result = session.connection.exec_driver_sql(sql, execution_options={"stream_results": True})
        yield from in_blocks(result.fetchmany, converter, at_once=2000)  # each fetch may be a round trip

    # Shards

    def extent(self, session: Session, relation: Relation) -> Extent | None:
        """Return None if workers can never read this table."""
        return None

    def share_view(self, session: Session, relation: Relation) -> SharedView | None:
        """Return None if no other connection can be shown to see the session's rows. It holds `relation`."""
        return None

    def join_view(self, session: Session, name: str, relation: Relation) -> bool:
        """Begin a worker's transaction, and return whether it sees the same rows of the relation as the tap does.

        It must not wait for a lock, since it could only be queued behind a statement that waits for the tap.
        """
        return False

    def integer_key(self, relation: Relation) -> str | None:
        """Return the primary key's first column, if it is an integer."""
        first = relation.key and relation.column(relation.key[0], "its key")
        return self.quote(first.name) if first and re.match(r"\w*int(eger)?\b", first.sql_type, re.IGNORECASE) else None

    # INCREMENTAL

    def replication_key(self, session: Session, relation: Relation, column: Column) -> ReplicationKey:
        family, name = column.type.family, self.quote(column.name)
        if family == "unknown":
            value = session.value(relation.prefix + self.select(name, relation.sql, f"{name} IS NOT NULL", 1))
            family = types.type_of(value, self.settings.source_timezone).family
        return ReplicationKey(name, family, self.literal)

    def row_hash(self, columns: Sequence[Column]) -> str | None:
        """Return SQL for a 64-bit integer from 0 up, in which 40 bits or more depend on the columns' exact values.

        With None, the tap has to fetch these columns of all rows, and hash them itself.
        """
        return None

    def has_microseconds(self, time: str) -> str:
        """Return SQL that is true if a timestamp has digits below the millisecond."""
        digits = sqlalchemy.cast(sqlalchemy.extract("microsecond", literal_column("<time>")), sqlalchemy.Integer)
        return f"{self._compile(digits).replace('<time>', time)} % 1000 <> 0"

    def evaluated_once(self, select: str) -> str:
        """Return a subquery whose expressions the server does not copy into the query around it."""
        return select

    def key_comparison(self, session: Session, relation: Relation, column: Column) -> KeyComparison:
        """A text that is united with the column takes on its type and collation."""
        if column.type.family != "text":
            return KeyComparison()
        none = self.select(f"{self.quote(column.name)} AS v", relation.sql, "1 = 0")
        plain = _MIXED_CASE.lower()
        tests = ", ".join(f"CASE WHEN v = '{other}' THEN 1 ELSE 0 END" for other in (_MIXED_CASE, f"{plain} "))
        with_text = f"({none} UNION ALL {self.select(self.literal(plain))}) probe"
        return KeyComparison(*map(bool, session.rows(relation.prefix + self.select(tests, with_text))[0]))

    @cached_property
    def _sqlalchemy(self) -> Any:
        kind: Any = self.url.get_dialect()
        return kind(paramstyle="named")  # in another style it would double each %

    def _compile(self, expression: sqlalchemy.ClauseElement) -> str:
        return str(expression.compile(dialect=self._sqlalchemy, compile_kwargs={"literal_binds": True}))


def in_blocks(
    fetch: Callable[[int], Sequence[Any]], converter: Converter, at_once: int = 50
) -> Generator[pa.RecordBatch, None, None]:
    """Yield the rows that `fetch` returns. It asks for at most `at_once`, since later rows may be far larger."""
    wanted, is_done = FIRST_BLOCK_ROWS, False
    while not is_done:
        rows, size = list[Any](), 0
        while len(rows) < wanted and size < _BLOCK_BYTES:
            if is_done := not (more := fetch(min(at_once, wanted - len(rows)))):
                break
            rows += more
            size += len(more) * sum(map(length_hint, more[-1]))  # an estimate, from one row's text and bytes
        if rows:
            batch = converter.convert(list(zip(*rows, strict=True)))
            wanted = next_block_rows(len(batch), batch.nbytes)
            yield batch


def next_block_rows(rows: int, size: int) -> int:
    """Return how many rows to fetch after a block that had so many rows and bytes."""
    return max(1, min(_MAX_BLOCK_ROWS, 20 * rows, _BLOCK_BYTES * rows // max(1, size)))
