"""Turns the settings into libpq's connection parameters."""

import os
import re
import ssl
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import quote, unquote

import psycopg2
from psycopg2.extensions import parse_dsn

from lakehouse_kit import ConnectorError, add_if_secret, add_secret, canonical_host, private_folder
from tap_inventory_postgres.connection.errors import ConnectError
from tap_inventory_postgres.settings import TapSettings

# As in SQLAlchemy, the password may hold an unescaped / or ?.
_URL = re.compile(r"postgres(?:ql)?(?:\+\w+)?://(?:([^:/@]*)(?::(.*))?@)?(.*)", re.DOTALL)
_PEM = "-----BEGIN"
_TLS_FILES = {
    "sslrootcert": "ssl_certificate_authority",
    "sslcert": "ssl_client_certificate",
    "sslkey": "ssl_client_private_key",
}
# A peer that has gone is given up after a minute.
_KEEPALIVES = {"keepalives_idle": "30", "keepalives_interval": "10", "keepalives_count": "3"}


def from_settings(settings: TapSettings) -> dict[str, str]:
    given = {"host": settings.host, "port": settings.port, "user": settings.user, "dbname": settings.database}
    found = _from_url(settings.sqlalchemy_url) if settings.sqlalchemy_url else given
    found = {"password": settings.password, "connect_timeout": settings.connect_timeout_seconds} | _KEEPALIVES | found
    is_redirected = found.keys() & {"hostaddr", "service"} or os.environ.keys() & {"PGHOSTADDR", "PGSERVICE"}
    needs_tls = settings.auth and (is_redirected or canonical_host(str(found.get("host"))) != "localhost")
    if settings.ssl_mode:
        found["sslmode"] = settings.ssl_mode
    elif settings.ssl_enable or settings.ssl_certificate_authority or needs_tls:
        found.setdefault("sslmode", "verify-full")
    if needs_tls and found["sslmode"] not in ("require", "verify-ca", "verify-full"):
        raise ConnectorError(f"ssl_mode {found['sslmode']} could send auth's token without TLS.", "Use verify-full.")
    found.pop("application_name", None)  # a pooler would leave it on the connection that it lends next
    return {name: str(value) for name, value in found.items() if value is not None}


def unusable_files(settings: TapSettings) -> list[ConnectError]:
    return [
        ConnectError("TLS", f"{setting} must be PEM text or an existing file.", "Check the path.")
        for setting in _TLS_FILES.values()
        if (value := getattr(settings, setting)) and _PEM not in value and not Path(value).expanduser().is_file()
    ]


def tls_files(settings: TapSettings, found: dict[str, str], stack: ExitStack) -> dict[str, str]:
    """libpq reads certificates from files only, so PEM text gets one that lasts as long as `stack`."""
    for error in unusable_files(settings):
        raise error
    files = {}
    for parameter, setting in _TLS_FILES.items():
        if (value := getattr(settings, setting)) is None:
            continue
        path = Path(value)
        if _PEM in value:
            path = stack.enter_context(private_folder()) / parameter
            path.touch(0o600)
            path.write_text(value, encoding="utf-8")
        files[parameter] = str(path.expanduser())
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
        raise ConnectorError(f"sqlalchemy_url is not of the form {form}.", "Correct it.") from None
    for name, value in found.items():
        add_if_secret(name, value)
    return dict(found)
