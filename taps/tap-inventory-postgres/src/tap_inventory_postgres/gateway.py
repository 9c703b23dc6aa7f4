"""The way to the server, and the settings of the sessions that go over it."""

import os
import re
from contextlib import ExitStack
from functools import partial
from typing import Any

import psycopg2
from psycopg2.extensions import connection as Connection
from psycopg2.extras import LogicalReplicationConnection

from lakehouse_kit import canonical_host, in_background
from tap_inventory_postgres import address, failures
from tap_inventory_postgres.connection import Session
from tap_inventory_postgres.settings import TapSettings

_UTF8 = "UTF8"
# The parsers in `columns` rely on them.
_OUTPUT_FORMATS = {"DateStyle": "ISO", "IntervalStyle": "iso_8601", "extra_float_digits": "3", "bytea_output": "hex"}


class Gateway:
    """It only ever connects outward: to the server, or to the SSH server in front of it."""

    def __init__(self, settings: TapSettings) -> None:
        self._settings = settings
        self._parameters = address.parameters(settings)
        self._route: dict[str, str] | None = None
        self._stack = ExitStack()
        self._encoding = _UTF8
        host, database = self._parameters.get("host", "localhost"), self._parameters.get("dbname")
        ssh = settings.tunnel
        machine = ssh.host if ssh and host in ("localhost", "127.0.0.1", "::1") else host
        self.origin = f"{machine}/{database or self._parameters.get('user')}"
        self.role = self._parameters.get("user", "the role")
        #: The zone in which the application's own sessions most likely write naive timestamps.
        self.server_timezone = "UTC"

    @property
    def legacy_encoding(self) -> str | None:
        """The encoding in which a SQL_ASCII database is read, unless that is UTF-8."""
        return None if self._encoding == _UTF8 else self._encoding

    @property
    def address(self) -> list[str]:
        """The way to the server, in one spelling: any SSH server's host and port, and then its own."""
        ssh, given = self._settings.tunnel, self._parameters
        jump = [canonical_host(ssh.host or ""), str(ssh.port)] if ssh else []
        host = given.get("host") or given.get("hostaddr", "localhost")
        return [*jump, canonical_host(host), given.get("port", "5432")]

    def session(self) -> Session:
        session = self._connect(Connection)
        if not session.is_pooled:
            session.set_for_session(_between_transactions(session.version))
        session.set_for_each_transaction(self._session_settings(session.version))
        return session

    def replication_session(self) -> Session:
        """Its commands run outside transactions, and it is never shared, so its settings are the session's."""
        session = self._connect(LogicalReplicationConnection)
        session.execute("IDENTIFY_SYSTEM")  # fails if a pooler has given us an ordinary connection instead
        lifted = {"wal_sender_timeout": "0"} | _between_transactions(session.version)
        session.set_for_session(self._session_settings(session.version) | lifted)
        return session

    def _connect(self, factory: type[Connection]) -> Session:
        arguments: dict[str, Any] = self._parameters | self._open_route() | {"client_encoding": self._encoding}
        try:
            session = Session(partial(psycopg2.connect, **arguments), factory)
        except psycopg2.Error as error:
            raise failures.connecting(error) from error
        self._stack.callback(session.close)
        self.server_timezone = session.connection.get_parameter_status("TimeZone") or "UTC"
        # Any other database converts its text to UTF-8. This one does not know what its bytes mean, but the user does.
        if session.server_encoding == "SQL_ASCII" and self._encoding != (declared := self._declared_encoding):
            session.close()
            self._encoding = declared
            return self._connect(factory)
        return session

    @property
    def _declared_encoding(self) -> str:
        declared = self._parameters.get("client_encoding", _UTF8)
        spelled = re.sub(r"[\W_]", "", declared).upper()
        return _UTF8 if spelled in ("SQLASCII", "AUTO", "UNICODE", _UTF8) else declared

    def _session_settings(self, version: int) -> dict[str, str]:
        """Like pg_dump, the tap lifts the timeouts that a server or a role sets for the application's queries."""
        timeouts = ["statement_timeout", "idle_in_transaction_session_timeout"]
        timeouts += ["transaction_timeout"] if version >= 17 else []
        return {
            **dict.fromkeys(timeouts, "0"),
            **_OUTPUT_FORMATS,
            "TimeZone": self._settings.source_timezone,
            "row_security": "on" if self._settings.allow_row_security else "off",  # off refuses, and hides nothing
            "lock_timeout": f"{self._settings.lock_timeout_seconds}s",
            "jit": "off",
        }

    def knock(self) -> list[failures.ConnectError]:
        """What keeps the server from being reached. With no authority to trust, libpq stops before it signs in."""
        distrust = {"sslmode": "verify-full", "sslrootcert": os.devnull, "gssencmode": "disable"}
        arguments: dict[str, Any] = self._parameters | distrust
        try:
            in_background(lambda: psycopg2.connect(**arguments)).result().close()
        except psycopg2.Error as error:
            if (failure := failures.connecting(error)).step == "Network":
                return [failure]
        return []

    def close(self) -> None:
        self._stack.close()

    def _open_route(self) -> dict[str, str]:
        if self._route is None:
            route = {}
            if ssh := self._settings.tunnel:
                from tap_inventory_postgres.tunnel import tunnel

                host, port = self._parameters.get("host", "localhost"), int(self._parameters.get("port", 5432))
                local = self._stack.enter_context(tunnel(ssh, host, port, self._settings.connect_timeout_seconds))
                # `host` stays, so that the certificate is checked against the server's real name.
                route = {"host": host, "hostaddr": "127.0.0.1", "port": str(local)}
            self._route = route | address.tls_files(self._settings, self._parameters, self._stack)
        return self._route


def _between_transactions(version: int) -> dict[str, str]:
    """The timeout that SET LOCAL cannot lift. Behind a pooler it ends only the pooler's own idle connections."""
    return {"idle_session_timeout": "0"} if version >= 14 else {}
