"""Gives SQL Server's errors a remedy. It goes by their numbers, since their text is in the login's language."""

import re

from lakehouse_kit import ConnectorError, ErrorKind, excerpt
from lakehouse_kit.sql.errors import ConnectError

_LOGIN_FAILED, _NO_DATABASE, _DATABASE_UNAVAILABLE = 18456, 4060, 40613
_BUSY = (4221, 10928, 10929, 40197, 40501, 49918)  # Azure SQL is moving the database, or is at a limit
#: A later login may succeed.
TRANSIENT = (_DATABASE_UNAVAILABLE, *_BUSY)

_FIREWALL = "Add this machine's address to the server's firewall rules, or set ssh_tunnel."
_CONNECTING = {
    _LOGIN_FAILED: (
        "Password",
        "Check user, password and database, and that the server allows SQL logins. It does not say which is wrong.",
    ),
    _NO_DATABASE: ("Grants", "Check database. If it is right, ask the administrator for a user in it."),
    4064: ("Grants", "Set database."),
    976: ("Network", "This replica is not readable. Set host to the primary, or to the availability group's listener."),
    978: ("Network", "End sqlalchemy_url with ?ApplicationIntent=ReadOnly, or set host to the primary."),
    **dict.fromkeys(
        _BUSY, ("Network", "Run again, or raise connect_timeout_seconds, and the tap will try for longer.")
    ),
    _DATABASE_UNAVAILABLE: (
        "Network",
        "A paused serverless database takes about a minute to resume. Run again, or set connect_timeout_seconds to "
        "120, and the tap will wait for it.",
    ),
    20002: ("TLS", "pymssql gives no reason. Check ssl_certificate_authority, and host against the certificate."),
    40532: ("Network", "Check host. Through ssh_tunnel, write user as name@server."),
    40615: ("Network", _FIREWALL),
    40914: ("Network", _FIREWALL),
    47073: ("Network", "The server has no public access. Use its private endpoint, or set ssh_tunnel."),
    **dict.fromkeys((18470, 18486, 18487, 18488), ("Password", "Ask the administrator to renew or unlock the login.")),
}
_NO_ENTRA_USER = "Check database, and ask the administrator to run there: CREATE USER [<name>] FROM EXTERNAL PROVIDER;"
_NO_INSTANCE = "Error Locating Server/Instance"  # also if the server is down
_BY_TEXT = (
    ("Failed to load the driver", "Network", "On Debian or Ubuntu, run: apt-get install libltdl7 libgssapi-krb5-2"),
    ("Unknown keyword|Reserved keyword", "Network", "Remove that option from sqlalchemy_url."),
    ("does not match host name", "TLS", "Set host to a DNS name that the server's certificate has."),
    (
        "certificate verify failed|not trusted",
        "TLS",
        "Set ssl_certificate_authority to the issuer of the server's certificate. If it has only the one that SQL "
        "Server makes for itself, ssl_mode: require encrypts without verifying the server.",
    ),
    ("Encryption not supported", "TLS", "Ask the administrator to turn on TLS."),
    (
        _NO_INSTANCE,
        "Network",
        "Check the instance's name, and that SQL Server Browser answers on UDP port 1434. Or set the instance's port.",
    ),
)
_ALTERED = "Run again: the table was altered or truncated, or an index was rebuilt, during the run."
_QUERYING = {
    **dict.fromkeys((229, 230, 916), "Ask the administrator to grant SELECT on it."),
    **dict.fromkeys((601, 3961), _ALTERED),
    **dict.fromkeys(TRANSIENT, "Run again."),
    1205: "Run again. The tap gives way to the application in a deadlock.",
    1222: "Run again when the table is free, or raise lock_timeout_seconds.",
    3952: "It also reads another database. Ask the administrator to set ALLOW_SNAPSHOT_ISOLATION ON there too.",
    3958: "Run again, or ask the administrator for more room in tempdb.",
    7420: "It reads a linked server. Load those tables from that server itself.",
    8155: "Give each column of the query a name, with AS.",
    8156: "Give each column of the query its own name, with AS.",
    41332: "It reads a memory-optimized table. Load that table as a stream of its own.",
}
# A failure to connect that is not here has the kind of its step.
_KINDS = {
    **dict.fromkeys((*TRANSIENT, 601, 1205, 1222, 3958, 3961, 20002), ErrorKind.SOURCE_UNAVAILABLE),
    **dict.fromkeys((229, 230, 916, 40615, 40914, 47073), ErrorKind.ACCESS_DENIED),
    **dict.fromkeys((978, 3952, 4064, 7420, 8155, 8156, 40532, 41332), ErrorKind.CONFIGURATION),
}


def error_number(error: BaseException) -> int | None:
    """mssql-python has it as an attribute, pymssql as an argument, and pyodbc in its text."""
    if number := getattr(error, "native_error", None):
        return int(number)
    numbers = [int(one or other) for one, other in re.findall(r"^\(+(\d+), |\((\d+)\)(?: \(SQL|;|\W*$)", str(error))]
    return _NO_DATABASE if _NO_DATABASE in numbers else next(iter(numbers), None)


def message(error: BaseException) -> str:
    """Return the server's own words, without the names of the layers that passed them on."""
    parts = error.args[0] if error.args and isinstance(error.args[0], tuple) else error.args
    text = getattr(error, "ddbc_error", None) or (parts[-1] if parts else "")
    text = text.decode(errors="replace") if isinstance(text, bytes) else str(text)
    text = re.sub(r"\[(Microsoft|SQL Server|ODBC Driver[^]]*|[0-9A-Z]{5})\]|DB-Lib error message [^:]*:", "", text)
    return excerpt(" ".join(text.split()), 500).rstrip(".") + "."


def connect_error(error: BaseException, *, has_token: bool) -> ConnectError | None:
    number, cause = error_number(error), message(error)
    if number == _LOGIN_FAILED and has_token:
        return ConnectError("Password", cause, _NO_ENTRA_USER)
    if number in _CONNECTING:
        step, remedy = _CONNECTING[number]
        return ConnectError(step, cause, remedy, kind=_KINDS.get(number))
    for text, step, remedy in _BY_TEXT:
        if re.search(text, cause):
            return ConnectError(step, cause, remedy, kind=None if text == _NO_INSTANCE else ErrorKind.CONFIGURATION)
    return None


def query_error(error: BaseException) -> ConnectorError | None:
    remedy = "Run again." if str(getattr(error, "sqlstate", "")).startswith("08") else None  # the link has failed
    number = error_number(error) or 0
    remedy, kind = _QUERYING.get(number, remedy), _KINDS.get(number, ErrorKind.SOURCE_UNAVAILABLE)
    return ConnectorError(f"the database says: {message(error)}", remedy, kind=kind) if remedy else None
