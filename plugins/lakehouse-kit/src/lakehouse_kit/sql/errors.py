"""Defines the failures to connect, with the steps at which they can happen, and to take a snapshot."""

from lakehouse_kit.errors import ConnectorError, ErrorKind

_KINDS = {
    "Network": ErrorKind.SOURCE_UNAVAILABLE,
    "SSH": ErrorKind.CONFIGURATION,
    "TLS": ErrorKind.CONFIGURATION,
    "Password": ErrorKind.ACCESS_DENIED,
    "Grants": ErrorKind.ACCESS_DENIED,
}
STEPS = tuple(_KINDS)
#: How drivers say that the link broke during the TLS handshake, which no TLS setting would mend.
BROKEN_TLS = "SSL SYSCALL|SSL connection has been closed|unexpected.eof|EOF occurred|handshake operation timed out"


class ConnectError(ConnectorError):
    """A failure to connect, at one of `STEPS`. Without a `kind`, it has the usual one of that step."""

    def __init__(self, step: str, cause: str, remedy: str, *, kind: ErrorKind | None = None) -> None:
        super().__init__(f"{step}: {cause}", remedy, kind=kind or _KINDS[step])
        self.step = step


#: How often a run takes its snapshot again, if a table is replaced just then.
SNAPSHOT_ATTEMPTS = 5


def replaced_error(table: str) -> ConnectorError:
    return ConnectorError(
        f"{table} was truncated or replaced while the run started.", "Run again.", kind=ErrorKind.SOURCE_UNAVAILABLE
    )
