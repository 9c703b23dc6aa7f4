"""Turns the settings into libpq's connection parameters."""

import os
import re
import ssl
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote, unquote

import psycopg2
from psycopg2.extensions import parse_dsn

from lakehouse_kit import ConnectorError, ErrorKind, add_if_secret, add_secret, canonical_host
from lakehouse_kit.sql import connection
from tap_inventory_postgres.settings import TapSettings

# As in SQLAlchemy, the password may hold an unescaped / or ?.
_URL = re.compile(r"postgres(?:ql)?(?:\+\w+)?://(?:([^:/@]*)(?::(.*))?@)?(.*)", re.DOTALL)
_TLS_PARAMETERS = dict(zip(connection.TLS_SETTINGS, ("sslrootcert", "sslcert", "sslkey"), strict=True))
# A peer that has gone is given up after a minute.
_KEEPALIVES = {"keepalives_idle": "30", "keepalives_interval": "10", "keepalives_count": "3"}


def from_settings(settings: TapSettings) -> dict[str, str]:
    given = {"host": settings.host, "port": settings.port, "user": settings.user, "dbname": settings.database}
    found = _from_url(settings.sqlalchemy_url) if settings.sqlalchemy_url else given
    found = {"password": settings.password, "connect_timeout": settings.connect_timeout_seconds} | _KEEPALIVES | found
    is_redirected = found.keys() & {"hostaddr", "service"} or os.environ.keys() & {"PGHOSTADDR", "PGSERVICE"}
    is_remote = bool(is_redirected) or canonical_host(str(found.get("host"))) != "localhost"
    found["sslmode"] = connection.ssl_mode(settings, str(found.get("sslmode", "")), is_remote=is_remote)
    found.pop("application_name", None)  # a pooler would leave it on the connection that it lends next
    return {name: str(value) for name, value in found.items() if value is not None}


def tls_files(settings: TapSettings, found: dict[str, str], stack: ExitStack) -> dict[str, str]:
    files = {_TLS_PARAMETERS[setting]: path for setting, path in connection.tls_files(settings, stack).items()}
    has_authority = "sslrootcert" in files | found or Path("~/.postgresql/root.crt").expanduser().exists()
    if found.get("sslmode") == "verify-full" and not has_authority:
        files["sslrootcert"] = ssl.get_default_verify_paths().cafile or "system"
    return files


def _from_url(url: str) -> dict[str, object]:
    try:
        if not (parts := _URL.fullmatch(url.strip())):
            raise psycopg2.ProgrammingError
        user, password, rest = (unquote(parts[1] or ""), unquote(parts[2] or ""), parts[3])
        add_secret(password)
        found = parse_dsn(f"postgresql://{quote(user, safe='')}:{quote(password, safe='')}@{rest}")
    except psycopg2.Error:  # its text would quote the URL
        form = "postgresql://user:password@host:port/database"
        raise ConnectorError(
            f"sqlalchemy_url is not of the form {form}.", "Correct it.", kind=ErrorKind.CONFIGURATION
        ) from None
    for name, value in found.items():
        add_if_secret(name, value)
    return dict(found)
