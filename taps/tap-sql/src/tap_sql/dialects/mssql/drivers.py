"""Connects through mssql-python, pyodbc or pymssql, with the same rules for TLS, and fetches rows from each."""

import os
import pickle
import ssl
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any
from urllib.parse import unquote

import sqlalchemy
from sqlalchemy import URL, Engine
from sqlalchemy.dialects import registry
from sqlalchemy.engine.default import DefaultDialect
from sqlalchemy.pool import NullPool

from lakehouse_kit import ErrorKind, private_folder
from lakehouse_kit.sql.errors import ConnectError
from tap_sql.dialects.base import FIRST_BLOCK_ROWS, next_block_rows
from tap_sql.dialects.facts import Route
from tap_sql.dialects.mssql.errors import TRANSIENT, error_number
from tap_sql.types import Values

DEFAULT_DRIVER = "mssqlpython"
_VERIFIED = ("verify-ca", "verify-full")  # no driver can check the issuer without the name
_UNENCRYPTED = ("disable", "allow")
_RETRY_PAUSE_SECONDS = 2


class MssqlPython(DefaultDialect):
    """SQLAlchemy has this driver from 2.1, but Meltano needs 2.0. The tap writes its own T-SQL, so this is enough."""

    name, driver, supports_statement_cache = "mssql", DEFAULT_DRIVER, False

    @classmethod
    def import_dbapi(cls) -> ModuleType:
        module = import_module("mssql_python")
        module.pooling(enabled=False)  # a pooled connection would outlive `close`
        return module

    def set_isolation_level(self, dbapi_connection: Any, level: str) -> None:
        dbapi_connection.autocommit = level == "AUTOCOMMIT"


registry.register(f"mssql.{DEFAULT_DRIVER}", __name__, MssqlPython.__name__)


def plain_address(url: URL) -> URL:
    """Take a server's name as Microsoft's tools write it: `tcp:name,1433` or `name\\INSTANCE`. A port wins."""
    host, _, port = unquote(url.host or "").strip().removeprefix("tcp:").partition(",")
    if port and not port.strip().isdecimal():
        raise ConnectError(
            "Network", "the port after the comma in host is no number.", "Correct host.", kind=ErrorKind.CONFIGURATION
        )
    number = int(port) if port else url.port
    return url.set(host=host.partition("\\")[0] if number else host or None, port=number)


def engine(url: URL, route: Route, timeout: int) -> Engine:
    if route.client_certificate or route.client_key:
        remedy = "Remove ssl_client_certificate and ssl_client_private_key."
        raise ConnectError("TLS", "SQL Server takes no client certificate.", remedy)
    driver = url.get_driver_name()
    if route.token and driver != DEFAULT_DRIVER:
        raise ConnectError(
            "Password",
            f"auth does not work with {driver}.",
            "Start the URL with mssql://.",
            kind=ErrorKind.CONFIGURATION,
        )
    if driver not in (DEFAULT_DRIVER, "pyodbc", "pymssql"):
        raise ConnectError(
            "Network",
            f"the tap cannot use the driver {driver}.",
            "Start the URL with mssql://.",
            kind=ErrorKind.CONFIGURATION,
        )
    routed = url.set(host=route.host, port=route.port)
    made = sqlalchemy.create_engine(routed, poolclass=NullPool, isolation_level="AUTOCOMMIT")  # see `SqlServer.hold`
    made.dialect.initialize = lambda connection: None  # type: ignore[method-assign]  # its queries serve only the ORM

    def connect(dialect: Any, _: object, arguments: list[Any], options: dict[str, Any]) -> Any:
        with ExitStack() as stack:
            if driver == "pymssql":
                stack.enter_context(_freetds_tls(route))
                options["login_timeout"] = timeout
            else:
                stack.enter_context(_trusting(route.certificate_authority))
                arguments, options = _odbc_arguments(routed, route, arguments, timeout)
            return _with_retries(lambda: dialect.connect(*arguments, **options, autocommit=True), timeout)

    sqlalchemy.event.listen(made, "do_connect", connect)
    return made


def _odbc_arguments(url: URL, route: Route, given: list[Any], timeout: int) -> tuple[list[Any], dict[str, Any]]:
    """`given` has the connection string that SQLAlchemy has made for pyodbc."""
    options = {name.lower(): values[-1] for name, values in url.normalized_query.items()}
    keywords: dict[str, Any] = _odbc_tls(route, options)
    if url.get_driver_name() != DEFAULT_DRIVER:  # of two equal keywords, ODBC takes the first
        own, is_set = _connection_string(keywords), route.ssl_mode is not None
        return [f"{own};{given[0]}" if is_set else f"{given[0]};{own}"], {"timeout": timeout}
    server = f"tcp:{url.host or 'localhost'}" + (f",{url.port}" if url.port else "")
    options.pop("driver", None)  # a URL that was written for pyodbc names one
    keywords = options | keywords | {"server": server, "database": url.database}
    if not (token := route.token):
        return [_connection_string(keywords | {"uid": url.username, "pwd": url.password})], {"timeout": timeout}
    provider = SimpleNamespace(get_token=lambda scope: SimpleNamespace(token=token()))
    return [_connection_string(keywords)], {"timeout": timeout, "token_provider": provider}


def _odbc_tls(route: Route, options: Mapping[str, str]) -> dict[str, str]:
    """`ssl_mode` wins over the URL's own keywords. With neither, the server is verified."""
    keywords = {"encrypt": "yes", "trustservercertificate": "no"}
    if route.host != route.server_name and route.server_name:
        keywords["hostnameincertificate"] = route.server_name
    keywords |= {name: options[name] for name in keywords if name in options}
    if mode := route.ssl_mode:
        is_strict = keywords["encrypt"].lower() == "strict"  # TDS 8, which always verifies
        keywords["encrypt"] = "no" if mode in _UNENCRYPTED else "strict" if is_strict else "yes"
        keywords["trustservercertificate"] = "no" if mode in _VERIFIED else "yes"
    if route.token and keywords["encrypt"].lower() not in ("yes", "true", "mandatory", "strict"):
        remedy = "Remove ssl_mode, and any Encrypt in sqlalchemy_url."
        raise ConnectError("TLS", "these settings could send auth's token without TLS.", remedy)
    return keywords


def _connection_string(keywords: Mapping[str, str | None]) -> str:
    return ";".join(f"{name}={{{value.replace('}', '}}')}}}" for name, value in keywords.items() if value)


@contextmanager
def _trusting(authority: str | None) -> Iterator[None]:
    """Microsoft's driver has no keyword for a CA. Its OpenSSL reads these variables for each connection."""
    with _environment({"SSL_CERT_FILE": authority, "SSL_CERT_DIR": os.devnull} if authority else {}):
        yield


@contextmanager
def _freetds_tls(route: Route) -> Iterator[None]:
    """pymssql takes its TLS options only from a file, and without one it verifies nothing."""
    mode = route.ssl_mode or "verify-full"
    lines = ["[global]", f"encryption = {'request' if mode in _UNENCRYPTED else 'require'}"]
    if mode in _VERIFIED:
        authority = route.certificate_authority or ssl.get_default_verify_paths().cafile or "system"
        name = (route.server_name or "").partition("\\")[0]
        lines += [f"ca file = {authority}", "check certificate hostname = yes", f"certificate hostname = {name}"]
    with private_folder() as folder:
        (path := folder / "freetds.conf").write_text("\n".join(lines) + "\n", encoding="utf-8")
        with _environment({"FREETDSCONF": str(path)}):
            yield


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


def _with_retries(connect: Callable[[], Any], timeout: int) -> Any:
    """Azure SQL refuses logins while a serverless database resumes, and for some seconds during its maintenance."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            return connect()
        except Exception as error:
            if error_number(error) not in TRANSIENT or time.monotonic() + _RETRY_PAUSE_SECONDS >= deadline:
                raise
        time.sleep(_RETRY_PAUSE_SECONDS)


def fetch(cursor: Any) -> Iterator[Sequence[Values]]:
    """Yield blocks of columns. mssql-python fills Arrow arrays, and the other drivers give Python rows."""
    size = FIRST_BLOCK_ROWS
    while True:
        if hasattr(cursor, "arrow_batch"):
            batch = cursor.arrow_batch(size)
            columns, rows, weight = batch.columns, len(batch), batch.nbytes
        else:
            found = cursor.fetchmany(size)
            columns, rows = list(zip(*found, strict=True)), len(found)
            weight = sum(sum(map(sys.getsizeof, column)) for column in columns)
        if not rows:
            cursor.close()
            return
        yield columns
        size = next_block_rows(rows, weight)


def spooled(blocks: Iterator[Sequence[Values]]) -> Iterator[Sequence[Values]]:
    """Fetch all blocks into a temporary file before the first is used."""
    with tempfile.TemporaryFile() as file:
        count = 0
        for block in blocks:
            pickle.dump(block, file, pickle.HIGHEST_PROTOCOL)
            count += 1
        file.seek(0)
        for _ in range(count):
            yield pickle.load(file)
