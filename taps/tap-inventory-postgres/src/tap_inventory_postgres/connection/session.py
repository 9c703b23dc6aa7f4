"""A read-only session, which behaves the same on a direct connection and through a pooler."""

import socket
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager, suppress
from typing import Any, TypeVar

import psycopg2
from psycopg2.extensions import TRANSACTION_STATUS_IDLE, encodings
from psycopg2.extensions import connection as Connection

from lakehouse_kit import ConnectorError, ErrorKind, in_background
from tap_inventory_postgres.connection import errors

R = TypeVar("R")

APPLICATION = "tap-inventory-postgres"
STALL_SECONDS = 20.0
PROBE_SECONDS = 20.0

_SERVER_START = "extract(epoch FROM pg_postmaster_start_time())::text"


def identifier(*parts: str) -> str:
    return ".".join('"' + part.replace('"', '""') + '"' for part in parts)


def literal(value: object) -> str:
    return "E'" + str(value).replace("\\", "\\\\").replace("'", "''") + "'"


def array(texts: Iterable[str]) -> str:
    return f"ARRAY[{', '.join(map(literal, texts))}]::text[]"


class Session:
    """Runs queries on one connection. libpq's waits cannot be interrupted, so they happen in the background.

    A pooler in transaction mode may run each transaction on another server connection, and then lends that to the
    application. So every transaction makes its own settings, with SET LOCAL.
    """

    def __init__(self, connect: Callable[..., Connection], factory: type[Connection], zone: str) -> None:
        self._connect, self.zone = connect, zone
        self.connection = connection = in_background(lambda: connect(connection_factory=factory)).result()
        if factory is Connection:  # a replication connection always is
            connection.autocommit = True
        self.version, self.role = connection.server_version // 10_000, connection.info.user
        self.server_encoding = connection.get_parameter_status("server_encoding")
        #: The zone in which the application's own sessions most likely write naive timestamps.
        self.server_timezone = connection.get_parameter_status("TimeZone") or "UTC"
        self.encoding = connection.get_dsn_parameters().get("client_encoding", "UTF8")
        self.codec = encodings[connection.encoding]  # Python's name for it
        self.is_pooled = True  # until the first query shows otherwise
        self._query: Future[Any] | None = None
        self._has_stalled, self._set_local = False, ""
        self._is_backend, self._server_start = "false", "NULL"  # SQL that finds its server process
        ((process, start),) = self.rows(f"SELECT pg_backend_pid(), {_SERVER_START}")
        # A pooler makes up the process id that it tells a client. It never shares a replication connection.
        self.is_pooled = factory is Connection and process != connection.get_backend_pid()
        self._application = f"{APPLICATION} {uuid.uuid4().hex[:12]}" if self.is_pooled else APPLICATION
        self.server_start: str = start
        self._server_start = literal(start)
        # Behind a pooler that process may serve the application by now, and must never be cancelled by mistake.
        is_ours = f"application_name = {literal(self._application)}" if self.is_pooled else f"pid = {process}"
        self._is_backend = f"{is_ours} AND {_SERVER_START} = {self._server_start}"

    def set_for_each_transaction(self, settings: Mapping[str, str]) -> None:
        self._set_local = self._assignments("LOCAL", settings)

    def set_for_session(self, settings: Mapping[str, str]) -> None:
        assert not self.is_pooled
        self.execute(self._assignments("SESSION", settings))

    def _assignments(self, scope: str, settings: Mapping[str, str]) -> str:
        values = {**settings, "application_name": self._application}
        return "".join(f"SET {scope} {name} = {literal(value)}; " for name, value in values.items())

    def begin(self, mode: str = "READ ONLY") -> None:
        self._send(f"BEGIN {mode}; {self._set_local}")

    @contextmanager
    def transaction(self, mode: str = "READ ONLY") -> Iterator[None]:
        """It is rolled back, unless the block commits. That also undoes a `set_config` in the user's own SQL."""
        self.begin(mode)
        try:
            yield
        except ConnectorError:
            with suppress(ConnectorError):
                self.execute("ROLLBACK")
            raise
        if self._is_in_transaction:
            self.execute("ROLLBACK")

    def with_settings(self, sql: str) -> str:
        """Return what to send for `sql`. Statements that arrive together are one transaction, at one round trip."""
        if self._is_in_transaction or not self._set_local:
            return sql
        return f"SET TRANSACTION READ ONLY; {self._set_local}{sql}"

    def rows(self, sql: str) -> list[tuple[Any, ...]]:
        cursor = self.execute(sql)
        with self.translating_errors():
            return list(cursor.fetchall())

    def value(self, sql: str) -> Any:
        rows = self.rows(sql)
        return rows[0][0] if rows else None

    def execute(self, sql: str) -> Any:
        return self._send(self.with_settings(sql))

    def _send(self, sql: str) -> Any:
        with self.translating_errors():
            cursor = self.connection.cursor()
            self.run(lambda: cursor.execute(sql))
        return cursor

    def as_utf8(self, text: bytes | bytearray) -> bytes | bytearray:
        if self.connection.encoding == "UTF8":
            return text
        with self.translating_errors():
            return text.decode(self.codec).encode()

    def start(self, call: Callable[[], R]) -> Future[R]:
        if self._is_busy:
            raise ConnectorError(
                "the server did not respond when a query was cancelled.",
                "Run again.",
                kind=ErrorKind.SOURCE_UNAVAILABLE,
            )
        self._query = future = in_background(call)
        return future

    def run(self, call: Callable[[], R]) -> R:
        future, detector = self.start(call), StallDetector(self)
        while not wait([future], 1).done:
            detector.check()
        return future.result()

    @property
    def _is_busy(self) -> bool:
        return self._query is not None and not self._query.done()

    @property
    def _is_in_transaction(self) -> bool:
        return self.connection.info.transaction_status != TRANSACTION_STATUS_IDLE

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        try:
            yield
        except psycopg2.Error as error:
            if self._has_stalled:
                remedy = "Check the network, and run again."
                raise ConnectorError(
                    "the link to the server went silent.", remedy, kind=ErrorKind.SOURCE_UNAVAILABLE
                ) from error
            raise errors.query_error(error, is_lost=bool(self.connection.closed), is_pooled=self.is_pooled) from error
        except UnicodeError as error:  # its own text would quote the value
            raise ConnectorError(
                f"some text is not valid {self.connection.encoding}.", errors.ENCODING, kind=ErrorKind.DATA_REJECTED
            ) from error

    def cancel(self) -> None:
        # psycopg2's own `cancel` waits with the GIL held, which stops the tunnel that it has to go through.
        if self._is_busy:
            self._signal("pg_cancel_backend")

    def may_be_working(self) -> bool:
        """False if its process has gone or waits for the tap, or if a second connection gets no response either."""
        works = f"SELECT FROM pg_stat_activity WHERE {self._is_backend} AND wait_event_type IS DISTINCT FROM 'Client'"
        is_elsewhere = f"{_SERVER_START} <> {self._server_start}"  # a balancer may lead to a server that cannot tell
        try:
            return bool(self._probe(f"SELECT EXISTS ({works}) OR {is_elsewhere}", PROBE_SECONDS))
        except (psycopg2.Error, ConnectorError):  # such as a limit on connections
            return True
        except _QueryTimeoutError:  # a full pool lets a client in, and queues its query
            return self.is_pooled
        except TimeoutError:
            return False

    def terminate(self) -> None:
        """Fail whatever waits on the connection, and end the server process, which would keep its locks and slot."""
        self._has_stalled = True
        _shut_down(self.connection)
        self._signal("pg_terminate_backend")

    def terminate_application(self, name: str) -> None:
        """End the role's server processes that have this `application_name`."""
        self._signal("pg_terminate_backend", f"application_name = {literal(name)} AND usename = session_user")

    def _signal(self, function: str, condition: str | None = None) -> None:
        with suppress(psycopg2.Error, ConnectorError, TimeoutError):
            self._probe(f"SELECT count({function}(pid)) FROM pg_stat_activity WHERE {condition or self._is_backend}", 2)

    def _probe(self, sql: str, seconds: float) -> Any:
        """Run a query on a second connection."""
        signed_in: list[Connection] = []

        def query() -> Any:
            with closing(self._connect(connect_timeout=0)) as other:
                signed_in.append(other)
                other.autocommit = True
                cursor = other.cursor()
                cursor.execute(sql)
                return cursor.fetchall()[0][0]

        try:
            return in_background(query).result(seconds)
        except TimeoutError:
            if not signed_in:
                raise
            _shut_down(signed_in[0])  # or a pooler would run it later, when it no longer applies
            raise _QueryTimeoutError from None

    def close(self) -> None:
        self.cancel()
        if self.is_pooled and self._is_in_transaction and not (self._is_busy or self.connection.closed):
            # A pooler discards a server connection that its client leaves inside a transaction.
            wait([self.start(lambda: self.connection.cursor().execute("ROLLBACK"))], 2)
        if not self._is_busy:  # else it would wait for the thread
            self.connection.close()


class _QueryTimeoutError(TimeoutError):
    """The sign-in succeeded, but the query got no response."""


def _shut_down(connection: Connection) -> None:
    with suppress(OSError, psycopg2.Error), socket.socket(fileno=socket.dup(connection.fileno())) as link:
        link.shutdown(socket.SHUT_RDWR)


class StallDetector:
    """Tells a stalled connection from a slow query. A proxy that has stopped forwarding still passes keepalives."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._progress: object = None
        self._since, self._is_in_doubt = time.monotonic(), False

    def check(self, progress: object = None) -> None:
        """Call it while waiting. `progress` is any value that changes when data arrives."""
        if progress != self._progress:
            self._progress, self._since, self._is_in_doubt = progress, time.monotonic(), False
        elif time.monotonic() - self._since >= STALL_SECONDS:
            # One probe proves nothing, as the response may be on its way.
            was_in_doubt, self._is_in_doubt = self._is_in_doubt, not self._session.may_be_working()
            self._since = time.monotonic()
            if was_in_doubt and self._is_in_doubt:
                self._session.terminate()
