"""Calls the REST API of Fabric or Power BI until a deadline. The token goes to the configured origin and no other."""

import time
from collections.abc import Container
from contextlib import suppress
from itertools import count
from typing import Any, TypeVar
from urllib.parse import urlsplit

import msgspec
import requests
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from lakehouse_cli.output import span
from lakehouse_kit import ConnectorError, TokenCache, excerpt

T = TypeVar("T")

_ATTEMPTS = 5
_FIRST_WAIT_SECONDS = 1.0
_LONGEST_WAIT_SECONDS = 15
_SILENCE_SECONDS = 60
_REMEDIES = {
    401: "Check refresh.auth, and that the tenant lets service principals call Fabric's APIs.",
    403: "Make the identity a Contributor of the workspace.",
    404: "Check the ids under refresh, and that the identity is a Contributor of the workspace.",
}
_LATER = "Run `lakehouse refresh` later."


class Api:
    """One thread's client. It takes paths, never a URL from a response, and follows no redirect."""

    def __init__(self, url: str, tokens: TokenCache, deadline: float) -> None:
        self._url, self._tokens, self._deadline = url, tokens, deadline
        self._polls = count()

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def send(
        self, path: str, body: object = None, *, expected: Container[int] = (), is_repeatable: bool = True
    ) -> requests.Response:
        """GET the path, or POST the body. Raise unless the status is a success or `expected`.

        A request that is not repeatable is sent again only after a 429, which proves that it had no effect.
        """
        for attempt in count(1):
            may_retry, wait = attempt < _ATTEMPTS, _backoff(attempt - 1)
            try:
                response = self._send_once(path, body)
            except requests.RequestException as error:
                failure, may_retry = self._unanswered(error), may_retry and is_repeatable
            else:
                if (status := response.status_code) < 300 or status in expected:
                    break
                failure, wait = refusal(response), _retry_after(response) or wait
                may_retry &= status == 429 or (is_repeatable and status >= 500)
            if not may_retry or wait >= self.seconds_left:
                raise failure
            time.sleep(wait)
        return response

    def pause(self, waiting_for: str, response: requests.Response | None = None) -> None:
        """Wait before the next poll. The last one is made just before the deadline."""
        if (left := self.seconds_left) <= 0:
            remedy = "It may still finish. If it needs longer, raise refresh.timeout."
            raise ConnectorError(f"{waiting_for} had not ended at the timeout.", remedy)
        asked = None if response is None else _retry_after(response)
        time.sleep(min(asked or _backoff(next(self._polls)), left))

    def _send_once(self, path: str, body: object) -> requests.Response:
        def sign(request: requests.PreparedRequest) -> requests.PreparedRequest:  # as `auth`, or .netrc would win
            request.headers["Authorization"] = f"Bearer {self._tokens.get_token().token}"
            return request

        # Fabric may do all of the work before it answers a POST.
        patience = max(self.seconds_left, _FIRST_WAIT_SECONDS)
        silence = min(patience, _SILENCE_SECONDS)
        method, timeout = ("GET", (silence, silence)) if body is None else ("POST", (silence, patience))
        return requests.request(method, self._url + path, json=body, auth=sign, timeout=timeout, allow_redirects=False)

    def _unanswered(self, error: BaseException) -> ConnectorError:
        host = urlsplit(self._url).netloc
        if isinstance(error, requests.ReadTimeout):
            return ConnectorError(f"{host} did not answer in time.", "Raise refresh.timeout, or try again later.")
        while inner := error.__cause__ or error.__context__:
            error = inner
        return ConnectorError(f"{host} cannot be reached ({excerpt(str(error))}).", f"Check the network. {_LATER}")


def decode(response: requests.Response, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(response.content.removeprefix(b"\xef\xbb\xbf"), type=kind)
    except msgspec.DecodeError as error:
        remedy = "Check refresh.fabric_url and refresh.power_bi_url, and any proxy."
        raise ConnectorError(f"the answer is not one that the API gives ({error}).", remedy) from None


def refusal(response: requests.Response, remedy: str = "") -> ConnectorError:
    status = response.status_code
    try:
        reason = error_text(response.json())
    except ValueError:
        reason = ""
    cause = f"the API answered {status}" + (f" ({reason})" if reason else "")
    if wait := _retry_after(response):
        cause += f", and asks to wait {span(wait)}"
    usual = _LATER if status == 429 or status >= 500 else "Check the settings under refresh."
    return ConnectorError(f"{cause}.", remedy or _REMEDIES.get(status, usual))


def error_text(error: Any) -> str:
    """Return the code and the message of an error, in any of the forms of the two APIs."""
    if not isinstance(error, dict):
        return ""
    names = ("errorCode", "code", "message", "errorDescription")
    parts = [str(error[name]) for name in names if error.get(name)]
    return excerpt(": ".join(parts), 400).rstrip(".") or error_text(error.get("error"))


def id_in_location(response: requests.Response) -> str:
    """`Location` often names a regional host. Only its id is used, since the configured host serves that too."""
    return urlsplit(response.headers.get("Location", "")).path.rstrip("/").rpartition("/")[2]


def _retry_after(response: requests.Response) -> float | None:
    with suppress(KeyError, InvalidHeader):
        return Retry().parse_retry_after(response.headers["Retry-After"])
    return None


def _backoff(waits: int) -> float:
    return min(_FIRST_WAIT_SECONDS * 2.0 ** min(waits, 10), _LONGEST_WAIT_SECONDS)
