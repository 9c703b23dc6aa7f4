"""Classifies the hub's errors as fatal or transient, and gives each its remedy."""

import re

from lakehouse_kit import ConnectorError, ErrorKind, excerpt
from tap_eventhub.settings import TapSettings

_UNAUTHORIZED = re.compile(r"Status code: 40[13]|amqp:unauthorized-access|com\.microsoft:auth-failed")
_NOT_FOUND = re.compile(r"Status code: 404|amqp:not-found|amqp:resource-deleted")
_THROTTLED = re.compile(r"Status code: (429|503)|com\.microsoft:server-busy")
_SERVICE_FAULT = re.compile(r"Status code: (408|5\d\d)|amqp:internal-error|com\.microsoft:timeout")
_NETWORK_REMEDY = "Check the address and the network, and set websockets: true if port 5671 is closed."
_REFUSALS = {
    "Ip has been prevented": "Allow this machine's address in the namespace's firewall.",
    "LocalAuthDisabled": "The namespace takes no keys: set namespace and auth in place of connection_string.",
    "InvalidIssuer": "Sign in to the tenant that the namespace belongs to.",
}


class TransientError(Exception):
    """A connection has failed, and a new one may work. The remedy is for when the retries have run out."""

    def __init__(self, cause: str, remedy: str = _NETWORK_REMEDY) -> None:
        super().__init__(cause.rstrip("."))
        self.remedy = remedy


def hub_error(
    text: str, settings: TapSettings, opening: tuple[str, str] | None, *, token_has_expired: bool
) -> ConnectorError | TransientError:
    """Classify the hub's error, whose `text` has its status code or its AMQP condition.

    `opening` names the entity that was being opened, and the setting for it. It is None for a link that was open,
    since the hub also detaches those for temporary reasons. The next connection shows whether the refusal lasts.
    """
    host, cause = settings.address.host, excerpt(text.partition(" TrackingId:")[0], 300)
    if "amqp:link:stolen" in text:
        return ConnectorError(
            f"another reader has taken a partition of consumer group {settings.group!r} for itself ({cause}).",
            "Give this tap its own consumer_group.",
            kind=ErrorKind.CONFIGURATION,
        )
    if "amqp:resource-limit-exceeded" in text:
        if "receivers" in text:  # a reader that has crashed still counts until its connection times out
            return TransientError(cause, "Give this tap its own consumer_group.")
        return TransientError(cause, "Close other connections to the namespace, or raise its quota.")
    if token_has_expired or "ExpiredToken" in text:
        if settings.connection_parts.get("sharedaccesssignature"):  # a ready-made one, which cannot be renewed
            return ConnectorError(
                "the SharedAccessSignature in connection_string has expired.",
                "Generate a new one.",
                kind=ErrorKind.ACCESS_DENIED,
            )
        return TransientError(cause, "Check this machine's clock.")
    if opening and _NOT_FOUND.search(text):
        return ConnectorError(
            f"{host} does not have {opening[0]}.", f"Check {opening[1]}.", kind=ErrorKind.CONFIGURATION
        )
    if opening and _UNAUTHORIZED.search(text):
        needed = "auth has the Data Receiver role" if settings.auth else "connection_string has a key that may Listen"
        remedy = next((one for words, one in _REFUSALS.items() if words in text), f"Check the name, and that {needed}.")
        return ConnectorError(
            f"{host} refused the credentials for {opening[0]} ({cause}).", remedy, kind=ErrorKind.ACCESS_DENIED
        )
    if _THROTTLED.search(text):
        return TransientError(cause, "The service is busy. Run again later, or add throughput units.")
    if _SERVICE_FAULT.search(text):
        return TransientError(cause, "The fault is the service's. Run again later, or raise max_retries.")
    return TransientError(cause)
