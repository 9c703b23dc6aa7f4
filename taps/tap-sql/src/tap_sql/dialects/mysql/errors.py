"""Gives the server's errors their remedies, by number."""

import ssl

from lakehouse_kit import ConnectorError, ErrorKind, excerpt
from lakehouse_kit.sql.errors import ConnectError

DENIED = (1142, 1143)
#: The warnings with which the server returns a value that is cut or NULL, or only some of the rows.
INCOMPLETE = {
    1260: "Have the query build smaller values.",
    1301: "Ask the administrator to raise max_allowed_packet.",
    1931: "Ask the administrator to raise max_recursive_iterations, or remove the LIMIT ROWS EXAMINED.",
    1977: "Read that column with HEX() in a query, or deselect it.",
}

_CUT_OFF = (0, 1053, 1213, 1317, 1927, 2006, 2013, 4031)
_TLS = ("TLS", "Check ssl_mode, ssl_certificate_authority, and host against the certificate's names.")
_CONNECTING = {
    (1045, 1698): ("Password", "Check user and password, the account's host, and whether it requires TLS."),
    (1130,): ("Password", "Ask the administrator for an account that may connect from this machine."),
    (1129,): ("Network", "Ask the administrator to flush the server's host cache."),
    (1820, 1862, 3118, 4151): ("Password", "Ask the administrator to unlock the account, or for a new password."),
    (2059,): ("Password", "Ask the administrator for an account that signs in with a password."),
    (1044,): ("Grants", "Check database, and ask the administrator to grant SELECT on it."),
    (1049,): ("Grants", "Check database."),
    (1040, 1203, 1226): ("Network", "Run again when the server or the account has a connection to spare."),
    (3159,): ("TLS", "Set ssl_mode to verify-full or require."),
    (2026,): ("TLS", "Turn on TLS on the server, or stop requiring it in ssl_mode or the URL."),
}
_QUERYING = {
    (*DENIED, 1044, 1370): "Ask the administrator to grant it, or check the name.",
    (1205,): "Run again when the table is free, or raise lock_timeout_seconds.",
    (1412,): "It was rebuilt while the run started. Run again.",
    (1356, 1449): "Have the view's owner repair it, or deselect it.",
    (1792,): "The tap only reads: correct the stream's query or where.",
    (1060,): "Give the query's columns distinct names, with AS.",
    (1046,): "Set database, or write the table as database.table.",
    (1114, 1021): "Ask the administrator for more room in the server's tmpdir.",
    _CUT_OFF: "Run again.",
}
# A failure to connect that is not here has the kind of its step.
_KINDS = {
    **dict.fromkeys((*_CUT_OFF, 1021, 1114, 1205, 1412), ErrorKind.SOURCE_UNAVAILABLE),
    **dict.fromkeys((*DENIED, 1044, 1129, 1370), ErrorKind.ACCESS_DENIED),
    **dict.fromkeys((1046, 1049, 1054, 1060, 1064, 1146, 1356, 1449, 1792), ErrorKind.CONFIGURATION),
}


def connect_error(error: BaseException, *, by_socket: bool) -> ConnectError:
    error = getattr(error, "original_exception", error)  # PyMySQL wraps the socket's
    number, text = _parts(error)
    way = "the unix_socket in sqlalchemy_url" if by_socket else "host, port and the firewall, or set ssh_tunnel"
    other = (
        _TLS
        if isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError)
        else ("Network", f"Check {way}.")
    )
    step, remedy = next((found for numbers, found in _CONNECTING.items() if number in numbers), other)
    return ConnectError(step, f"{text}.", remedy, kind=_kind(number))


def query_error(error: BaseException) -> ConnectorError:
    number, text = _parts(error)
    remedies = (remedy for numbers, remedy in _QUERYING.items() if number in numbers)
    cause = "the connection is closed." if number == 0 else f"the database says: {text}."
    return ConnectorError(cause, next(remedies, "Check the stream's settings."), kind=_kind(number))


def number_of(error: ConnectorError) -> int | None:
    """Return the server's number for an error that a session has raised."""
    return _parts(error.__cause__ or error)[0]


def _kind(number: int | None) -> ErrorKind | None:
    return None if number is None else _KINDS.get(number)


def _parts(error: BaseException) -> tuple[int | None, str]:
    match error.args:
        case (int(number), str(text)) if not isinstance(error, OSError):
            return number, excerpt(text, 500).rstrip(".")
    return None, excerpt(str(error), 500).rstrip(".")
