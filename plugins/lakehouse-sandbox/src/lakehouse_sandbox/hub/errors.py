"""The errors that Event Hubs replies with."""

from typing import NamedTuple


class Error(NamedTuple):
    """A reply on `$cbs` or `$management` has all three parts. A link or a connection ends with the last two."""

    status: int
    condition: str
    description: str


class RefusedError(Exception):
    def __init__(self, error: Error) -> None:
        self.error = error


SERVER_BUSY = Error(503, "com.microsoft:server-busy", "The namespace is being throttled. Try again later.")
INTERNAL_ERROR = Error(500, "amqp:internal-error", "The service was unable to process the request.")
TIMEOUT = Error(408, "com.microsoft:timeout", "The operation did not complete in time.")
INVALID_SIGNATURE = Error(401, "com.microsoft:auth-failed", "InvalidSignature: The token is not valid.")
EXPIRED_TOKEN = Error(401, "com.microsoft:auth-failed", "ExpiredToken: The token is expired.")
UNAUTHORIZED = Error(401, "amqp:unauthorized-access", "Unauthorized access. 'Listen' claim(s) are required.")
LINK_STOLEN = Error(410, "amqp:link:stolen", "A receiver with a higher epoch has the partition.")
TOO_MANY_READERS = Error(
    403, "amqp:resource-limit-exceeded", "Exceeded the maximum number of allowed receivers per partition, which is 5."
)
IDLE_CONNECTION = Error(408, "amqp:connection:forced", "The connection was inactive for too long.")


def not_found(entity: str) -> Error:
    return Error(404, "amqp:not-found", f"The messaging entity '{entity}' could not be found.")


def past_the_end(position: str, last: int) -> Error:
    description = f"The supplied sequence number '{position}' is invalid. The last one in the system is '{last}'."
    return Error(400, "com.microsoft:argument-error", description)
