"""Keeps an Entra ID token valid for as long as a run lasts."""

import logging
import re
import threading
import time
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from lakehouse_kit.cloud.entra import EntraSignIn, Token, TransientSignInError
from lakehouse_kit.errors import ConnectorError
from lakehouse_kit.runtime.threads import in_background

# `az` returns its cached token until that has less than five minutes left.
_RENEW_BEFORE_SECONDS = 240
_MIN_INTERVAL_SECONDS = 0.25
_RENEWAL_WAIT_SECONDS = 3
_REFUSED = re.compile(r"AADSTS\d+|az login")

_logger = logging.getLogger(__name__)


class TokenCache:
    """Shares one token, and one renewal at a time, among all threads. Azure's clients take it as a credential."""

    def __init__(self, sign_in: EntraSignIn, scope: str, **options: Any) -> None:
        self._request_token = partial(sign_in.request_token, scope, **options)
        self._scope = scope
        self._lock = threading.Lock()
        self._token: Token | None = None
        self._renewal: Future[Token] | None = None
        self._renewal_started = self._renew_at = 0.0

    def get_token(self, *_: str, **__: Any) -> Token:
        """Return a valid token. A renewal that fails or hangs matters only once the last token has expired."""
        with self._lock:
            if self._renewal is None or (self._renewal.done() and time.time() >= self._renew_at):
                self._renewal, self._renewal_started = in_background(self._renew), time.time()
            renewal, deadline = self._renewal, self._renewal_started + _RENEWAL_WAIT_SECONDS
        wait([renewal], max(0, deadline - time.time()))
        return self._token if self._token and self._seconds_left() > 0 else renewal.result()

    def _renew(self) -> Token:
        try:
            self._token = self._request_token()
            return self._token
        except ConnectorError as error:
            if (left := self._seconds_left()) > 0:
                _logger.warning(
                    "Could not renew the token, which is valid for %.0f more seconds. %s", left, error.cause
                )
            # Settings that have given a token are right, so after that an unknown failure counts as transient.
            if self._token and not _REFUSED.search(error.cause):
                raise TransientSignInError(error.cause, self._scope) from None
            raise
        finally:
            left = self._seconds_left()
            self._renew_at = time.time() + max(left - _RENEW_BEFORE_SECONDS, left / 2, _MIN_INTERVAL_SECONDS)

    def _seconds_left(self) -> float:
        return self._token.expires_on - time.time() if self._token else 0
