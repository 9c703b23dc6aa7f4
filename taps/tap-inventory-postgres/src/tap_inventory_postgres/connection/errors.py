"""Translates the server's errors, and gives each its remedy."""

import re

import psycopg2
from psycopg2 import errorcodes

from lakehouse_kit import ConnectorError, ErrorKind
from lakehouse_kit.sql.errors import BROKEN_TLS, ConnectError
from lakehouse_kit.sql.postgresql import ROW_SECURITY_REMEDY, error_kind

ENCODING = "If the database is SQL_ASCII, name its text's encoding in sqlalchemy_url, as in ?client_encoding=LATIN1."

_NO_DATABASE = "database .* does not exist|no such database"
_BAD_OPTION = "client_encoding|unsupported startup parameter"
_CONNECTING = (
    ("Network", f"(?i){BROKEN_TLS}", "Check the network, and run again."),
    ("Password", "(password|SASL) authentication|no password supplied|role .* (does not exist|is not permitted)",
     "Check user and password, or auth."),
    ("Password", "pg_hba.conf", "Ask the administrator for a line in pg_hba.conf, or set ssl_mode to match one."),
    ("Grants", "permission denied for database", "Ask the administrator for: GRANT CONNECT ON DATABASE."),
    ("Grants", _NO_DATABASE, "Check database."),
    ("Network", _BAD_OPTION, "Correct or remove it in sqlalchemy_url."),
    ("Grants", "replication role|REPLICATION attribute", "Ask the administrator for: ALTER ROLE … REPLICATION."),
    ("TLS", "SSL|certificate|private key", "Check ssl_mode, ssl_certificate_authority, and host against its names."),
)  # fmt: skip
_REMEDIES = {
    errorcodes.INSUFFICIENT_PRIVILEGE: "Ask the administrator to grant it.",
    errorcodes.LOCK_NOT_AVAILABLE: "Run again when the table is free, or raise lock_timeout_seconds.",
    errorcodes.QUERY_CANCELED: "Run again, or ask the administrator what cancels long queries.",
    errorcodes.CHARACTER_NOT_IN_REPERTOIRE: ENCODING,
    errorcodes.SERIALIZATION_FAILURE: "Set the standby's hot_standby_feedback, or its max_standby_streaming_delay.",
    errorcodes.READ_ONLY_SQL_TRANSACTION: "The tap only reads: correct the stream's query or where.",
    errorcodes.CONFIGURATION_LIMIT_EXCEEDED: "LOG_BASED needs one more slot while it runs. Raise that limit.",
}


def connect_error(error: psycopg2.Error) -> ConnectError:
    text = " ".join(str(error).split()).rstrip(".")
    for step, pattern, remedy in _CONNECTING:
        if re.search(pattern, text):
            kind = ErrorKind.CONFIGURATION if pattern in (_NO_DATABASE, _BAD_OPTION) else None
            return ConnectError(step, f"{text}.", remedy, kind=kind)
    cause = text.partition(" Is the server running")[0].rstrip("?")
    return ConnectError("Network", f"{cause}.", "Check host, port and the firewall, or set ssh_tunnel.")


def query_error(error: psycopg2.Error, *, is_lost: bool, is_pooled: bool) -> ConnectorError:
    text, code = (error.diag.message_primary or " ".join(str(error).split())).rstrip("."), error.pgcode or ""
    if is_lost or not code or code.startswith(("08", "57P")):
        hint = " Behind a pooler, check that it has a free connection and is not in statement mode." * is_pooled
        return ConnectorError(
            f"the connection to the server was lost ({text}).", f"Run again.{hint}", kind=ErrorKind.SOURCE_UNAVAILABLE
        )
    if "row-level security" in text:
        return ConnectorError(f"{text}, so rows may be hidden.", ROW_SECURITY_REMEDY, kind=ErrorKind.ACCESS_DENIED)
    remedy = "Check the stream's settings." if code.startswith(("42", "22")) else "See the server's log."
    return ConnectorError(f"PostgreSQL says: {text}.", _REMEDIES.get(code, remedy), kind=error_kind(code))


def sqlstate(error: ConnectorError) -> str | None:
    return error.__cause__.pgcode if isinstance(error.__cause__, psycopg2.Error) else None
