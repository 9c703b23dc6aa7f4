"""Opens sessions: it turns the settings into a URL and a dialect, and sets up the tunnel and the TLS files."""

import logging
from functools import cached_property

from sqlalchemy import URL, Connection, make_url
from sqlalchemy.exc import ArgumentError, NoSuchModuleError

from lakehouse_kit import (
    ConnectorError,
    ErrorKind,
    add_if_secret,
    add_secret,
    canonical_host,
    classified_as,
    in_background,
)
from lakehouse_kit.sql import connection
from lakehouse_kit.sql.errors import ConnectError
from tap_sql.dialects import dialect_class
from tap_sql.dialects.facts import Route
from tap_sql.session import Session, driver_error
from tap_sql.settings import TapSettings

_ALIASES = {"postgres": "postgresql", "sqlserver": "mssql"}
# By its name alone, an installer would take the tap from an index, where anyone could publish it.
_BY_EXTRA = "Install the tap as tap-sql[{}]@<its wheel's or repository's URL>; under Meltano, write that in pip_url."
_GRACE_SECONDS = 5  # lets a driver that has a timeout of its own say why


class SessionFactory(connection.BaseSessionFactory[TapSettings]):
    """Connects to the server, directly or through the SSH server in front of it. Closing it closes its sessions."""

    @classified_as(ErrorKind.CONFIGURATION)
    def __init__(self, settings: TapSettings) -> None:
        url = _url(settings)
        backend = url.get_backend_name()
        kind = dialect_class(backend)
        if "+" not in url.drivername and kind.default_driver:
            url = url.set(drivername=f"{backend}+{kind.default_driver}")
        if settings.auth and not kind.entra_scope:
            raise ConnectorError(f"auth does not apply to {backend}.", "Remove it, and set a password.")
        super().__init__(settings, kind.entra_scope or "")
        self.dialect = kind(settings, url)
        url = self.dialect.url  # it may know other spellings of an address
        self._port = url.port or kind.default_port
        self.origin = connection.origin(settings, url.host or "localhost", url.database or "")
        self.address = connection.address(settings, url.host or "localhost", self._port)

    def session(self) -> Session:
        dialect, route, seconds = self.dialect, self.route, self.settings.connect_timeout_seconds
        logging.getLogger("sqlalchemy").setLevel(logging.CRITICAL)  # it logs a traceback if a broken link is closed
        if route.token:
            route.token()  # signing in has its own time limit
        opening = in_background(lambda: self._connect(route))
        try:
            opened = opening.result(seconds + _GRACE_SECONDS)
        except TimeoutError:
            remedy = "Check host, port and the firewall, or raise connect_timeout_seconds."
            raise ConnectError("Network", f"the server did not respond within {seconds} seconds.", remedy) from None
        session = Session(opened, dialect.query_error, dialect.cancel)
        self._stack.callback(session.close)
        dialect.set_up(session)
        return session

    def _connect(self, route: Route) -> Connection:
        dialect, url = self.dialect, self.dialect.url
        try:
            return dialect.engine(route).connect()
        except ConnectorError:
            raise
        except NoSuchModuleError:
            remedy = "Use mssql, mysql, mariadb or sqlite, or install the package that adds this one."
            raise ConnectError(
                "Network", f"SQLAlchemy knows no dialect {url.drivername!r}.", remedy, kind=ErrorKind.CONFIGURATION
            ) from None
        except ImportError as error:
            is_default = dialect.extra and url.get_driver_name() == dialect.default_driver
            remedy = _BY_EXTRA.format(dialect.extra) if is_default else "Install it beside the tap."
            raise ConnectError(
                "Network",
                f"the driver for {url.drivername} is missing ({error}).",
                remedy,
                kind=ErrorKind.CONFIGURATION,
            ) from None
        except Exception as error:  # a driver may raise anything over an option in the URL
            raise dialect.connect_error(driver_error(error)) from error

    @cached_property
    def route(self) -> Route:
        """The first connection sets up the tunnel and the temporary files."""
        settings, url, tokens = self.settings, self.dialect.url, self._tokens
        host, port = url.host, url.port
        mode = connection.ssl_mode(settings, None, is_remote=canonical_host(host or "") != "localhost")
        if ssh := settings.tunnel:
            if not self._port:
                raise ConnectError(
                    "Network", "ssh_tunnel needs the database's port.", "Set port.", kind=ErrorKind.CONFIGURATION
                )
            host, port = "127.0.0.1", self._open_tunnel(ssh, host or "localhost", self._port)
        files = connection.tls_files(settings, self._stack)
        authority, certificate, key = map(files.get, connection.TLS_SETTINGS)
        token = (lambda: tokens.get_token().token) if tokens else None
        return Route(host, port, url.host, mode, authority, certificate, key, token)


def _url(settings: TapSettings) -> URL:
    """The other settings fill in what `sqlalchemy_url` lacks."""
    try:
        url = make_url((settings.sqlalchemy_url or f"{settings.dialect}://").strip())
        if "@" in (url.host or "") or (url.host and url.password is None and "@" in (url.database or "")):
            raise ValueError  # the rest of a password would be taken for the host, and printed
    except (ArgumentError, ValueError):  # its text would quote the URL
        if not settings.sqlalchemy_url:
            raise ConnectorError("dialect is no URL scheme.", "Use mssql, mysql, mariadb or sqlite.") from None
        cause = "sqlalchemy_url is not of the form dialect://user:password@host:port/database."
        raise ConnectorError(cause, "Correct it. Write an @ in the password as %40, or set password instead.") from None
    add_secret(url.password or "")
    for name, values in url.normalized_query.items():
        for value in values:
            add_if_secret(name, value)
    backend, plus, driver = url.drivername.lower().partition("+")
    return url.set(
        drivername=_ALIASES.get(backend, backend) + plus + driver,
        username=url.username or settings.user,
        password=url.password or settings.password,
        host=url.host or settings.host,
        port=url.port or settings.port,
        database=url.database or settings.database,
    )
