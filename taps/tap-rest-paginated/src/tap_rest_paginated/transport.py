"""One whole JSON response for a URL: with retries, and with credentials for the API's own origin only."""

import logging
import random
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any

import requests
from requests.structures import CaseInsensitiveDict

from lakehouse_kit import ConnectorError
from lakehouse_kit.errors import excerpt
from lakehouse_kit.inference import decode_json
from lakehouse_kit.redaction import redact
from tap_rest_paginated import urls
from tap_rest_paginated.auth import Credentials

if TYPE_CHECKING:
    from tap_rest_paginated.settings import TapSettings

MAX_REDIRECTS = 10
_TRANSIENT = {408, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524}
_REMEDIES = {
    401: "Check auth.",
    403: "Check auth, and that its user may read this.",
    404: "Check base_url and the stream's path.",
}
_HALF_A_PAIR = re.compile(rb"(?<!\\)\\ud[89ab]\w\w[^\\]", re.IGNORECASE)
_PLAIN_HEADERS = {"Accept": "application/json", "User-Agent": "tap-rest-paginated"}

_logger = logging.getLogger("tap-rest-paginated")


@dataclass(frozen=True)
class Response:
    url: str
    headers: Mapping[str, str]
    body: Any
    text: str


class RefusedError(ConnectorError):
    """The API answered with an error that a retry would not change."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class _TransientError(Exception):
    def __init__(self, problem: str, wait: float | None = None) -> None:
        super().__init__(problem)
        self.wait = wait


class _Session(requests.Session):
    def __init__(self) -> None:
        super().__init__()
        self.auth = lambda request: request  # or requests would send what it finds in ~/.netrc

    def get_redirect_target(self, resp: requests.Response) -> None:
        """Redirects are followed by the transport, which checks the origin of each."""


class Transport:
    def __init__(self, settings: "TapSettings", headers: Mapping[str, urls.Scalar]) -> None:
        self._settings = settings
        self._headers = {name: urls.text(value).strip() for name, value in headers.items()}
        self._session = _Session()

    def get(self, url: str, *, retry: bool = True) -> Response:
        settings, attempt = self._settings, 0
        while True:
            attempt += 1
            try:
                return self._follow(url)
            except _TransientError as error:
                problem, asked = f"GET {urls.shown(url)} {error}", error.wait
            if attempt > settings.max_retries or not retry:
                raise ConnectorError(
                    f"{problem}. Gave up after attempt {attempt}. Run again when the API is well, or raise max_retries."
                )
            if asked is not None and asked > settings.max_wait_seconds:
                raise ConnectorError(
                    f"{problem}, and asks for a wait of {asked:,.0f} s. Run again later, or raise max_wait_seconds."
                )
            backoff = settings.backoff_seconds * 2 ** min(attempt - 1, 20) * random.uniform(1, 1.25)
            wait = max(min(backoff, settings.max_wait_seconds), asked or 0)
            _logger.warning("%s. Trying again in %.1f s.", problem, wait)
            time.sleep(wait)

    def _follow(self, url: str) -> Response:
        for _ in range(MAX_REDIRECTS + 1):
            response, content = self._send(url)
            if not response.is_redirect:
                return self._read(url, response, content)
            url = urls.resolve(url, response.headers["Location"])
        raise ConnectorError(f"GET {urls.shown(url)} redirects more than {MAX_REDIRECTS} times. Check base_url.")

    def _send(self, url: str) -> tuple[requests.Response, bytes]:
        session, request = self._prepare(url)
        limit, content = self._settings.max_response_mb << 20, bytearray()
        try:
            options = session.merge_environment_settings(request.url, {}, True, None, None)
            timeout = self._settings.timeout_seconds
            with session.send(request, timeout=timeout, allow_redirects=False, **options) as response:
                for piece in response.iter_content(1 << 18):
                    content += piece
                    if len(content) > limit:
                        raise ConnectorError(
                            f"GET {urls.shown(url)} answered with more than {limit >> 20} MB. "
                            "Ask for smaller pages, or raise max_response_mb."
                        )
        except requests.exceptions.SSLError as error:
            if "CERTIFICATE" not in str(error):
                raise _TransientError(f"failed: {_root_cause(error)}") from None
            raise ConnectorError(
                f"GET {urls.shown(url)} failed: {_root_cause(error)}. "
                "For a private certificate authority, set REQUESTS_CA_BUNDLE."
            ) from None
        except requests.RequestException as error:
            raise _TransientError(f"failed: {_root_cause(error)}") from None
        return response, bytes(content)

    def _prepare(self, url: str) -> tuple[requests.Session, requests.PreparedRequest]:
        headers, session = CaseInsensitiveDict(_PLAIN_HEADERS), self._session
        if urls.may_see_credentials(url, self._settings.base_url):
            credentials = self._settings.auth.credentials() if self._settings.auth else Credentials()
            headers.update(self._headers | credentials.headers)
            url = urls.with_params(url, credentials.params)
        else:
            # The link may echo our key, and a new session holds none of the API's cookies.
            url, session = urls.without_params(url, lambda _, value: redact(value) != value), _Session()
        for name, value in headers.items():
            if not (value.isascii() and value.isprintable()):
                raise ConnectorError(f"header {name} may hold printable ASCII only. Check headers and auth.")
        request = session.prepare_request(requests.Request("GET", url, headers=headers))
        if url.isascii() and " " not in url:  # requests re-encodes a URL, which breaks signed links
            request.url = url
        return session, request

    def _read(self, url: str, response: requests.Response, content: bytes) -> Response:
        status = response.status_code
        if status == 204:
            return Response(url, response.headers, [], "")
        if 200 <= status < 300:
            try:
                text = content.decode("utf-8-sig")
                return Response(url, response.headers, decode_json(text), text)
            except (ValueError, ArithmeticError, RecursionError) as error:
                if _HALF_A_PAIR.search(content):
                    raise ConnectorError(
                        f"GET {urls.shown(url)} answered with half of a surrogate pair, such as a cut emoji, which "
                        "has no form in UTF-8. Correct the text at the source, or leave its field out in params."
                    ) from None
                if "truncated" in str(error) or "unexpected end of data" in str(error):
                    raise _TransientError(f"answered with a cut-off body: {_quote(content)}") from None
                why = "nested too deeply" if isinstance(error, RecursionError) else error
                raise ConnectorError(
                    f"GET {urls.shown(url)} answered {status} with something other than JSON ({why}): "
                    f"{_quote(content)}. Check base_url, path and auth."
                ) from None
        problem = f"answered {status} {response.reason}: {_quote(content)}"
        wait = _retry_after(response.headers)
        if status in _TRANSIENT or (status == 403 and wait is not None):
            raise _TransientError(problem, wait)
        remedy = _REMEDIES.get(status, "Check the stream's path, params and pagination.")
        if not urls.may_see_credentials(url, self._settings.base_url):
            remedy = "That is another origin than base_url's, so it got no credentials. Check base_url."
        raise RefusedError(f"GET {urls.shown(url)} {problem}. {remedy}", status)


def _quote(content: bytes) -> str:
    return excerpt(content[:65536].decode(errors="replace")) or "(no body)"


def _root_cause(error: BaseException) -> str:
    """The innermost reason. The outer ones repeat the URL, with its query."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return excerpt(str(error) or type(error).__name__)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    value = headers.get("Retry-After", "")
    with suppress(ValueError):
        return max(0.0, float(value))
    with suppress(ValueError):
        moment = parsedate_to_datetime(value)
        return max(0.0, (moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.now(UTC)).total_seconds())
    with suppress(KeyError, ValueError):
        if headers["X-RateLimit-Remaining"] == "0":  # GitHub gives the moment, others the seconds until then
            reset = float(headers["X-RateLimit-Reset"])
            return max(0.0, reset - time.time()) if reset > 1e9 else reset
    return None
