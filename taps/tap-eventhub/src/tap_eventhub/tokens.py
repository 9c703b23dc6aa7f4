"""Gets and renews the Entra ID token."""

import logging
import re
import threading
import time
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any

from lakehouse_kit import ConnectorError, add_secret, describe, excerpt, in_background
from tap_eventhub.errors import TransientError

if TYPE_CHECKING:
    from azure.core.credentials import AccessToken, TokenCredential

_SCOPE = "https://eventhubs.azure.net/.default"
# `az` and azure-identity hand back their cached token until it has less than five minutes left.
_RENEW_BEFORE_SECONDS = 240
_MIN_INTERVAL_SECONDS = 0.25
_RENEWAL_WAIT_SECONDS = 3
# azure-identity raises one type for all of these, and `az` gives only text.
_TRANSIENT = re.compile(
    r"\b(408|429|50[0234])\b|temporar|transient|throttl|timed? ?out|service unavailable|server.error"
    r"|connection|ServiceRe(quest|sponse)Error|Unexpected response|Failed to invoke the Azure CLI",
    re.IGNORECASE,
)
_REFUSED = re.compile(r"AADSTS\d+|az login")


class TokenCache:
    """One token, and one renewal at a time, for all connections. The client asks for a token twice on each."""

    def __init__(self, credential: "TokenCredential", logger: logging.Logger) -> None:
        self._credential, self._logger = credential, logger
        self._lock = threading.Lock()
        self._token: AccessToken | None = None
        self._renewal: Future[AccessToken] | None = None
        self._renewal_started = self._renew_at = 0.0

    def get_token(self, *_: str, **__: Any) -> "AccessToken":
        """A renewal that fails or hangs matters only once the token has expired."""
        with self._lock:
            if self._renewal is None or (self._renewal.done() and time.time() >= self._renew_at):
                self._renewal, self._renewal_started = in_background(self._renew), time.time()
            renewal, deadline = self._renewal, self._renewal_started + _RENEWAL_WAIT_SECONDS
        wait([renewal], max(0, deadline - time.time()))
        return self._token if self._token and self._seconds_left() > 0 else renewal.result()

    def _renew(self) -> "AccessToken":
        try:
            token = self._credential.get_token(_SCOPE)
            add_secret(token.token)
            self._token = token
            return token
        except Exception as error:
            cause = excerpt(describe(error), 400)
            if (left := self._seconds_left()) > 0:
                self._logger.warning("Could not renew the token, which is valid for %.0f more seconds: %s", left, cause)
            # Settings that have given a token are right, so after that an unknown failure counts as transient.
            if _TRANSIENT.search(describe(error)) or (self._token and not _REFUSED.search(str(error))):
                remedy = "Check that this machine can reach Entra ID, and run again."
                raise TransientError(f"Entra ID gave no token ({cause})", remedy) from None
            raise ConnectorError(f"Entra ID gave no token ({cause}).", "Check auth.") from None
        finally:
            left = self._seconds_left()
            self._renew_at = time.time() + max(left - _RENEW_BEFORE_SECONDS, left / 2, _MIN_INTERVAL_SECONDS)

    def _seconds_left(self) -> float:
        return self._token.expires_on - time.time() if self._token else 0
