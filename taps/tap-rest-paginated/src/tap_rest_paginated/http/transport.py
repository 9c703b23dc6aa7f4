"""One whole JSON response for a call: with retries, and with credentials for the API's own origin only."""

import logging
import random
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote, urlsplit

import requests
from requests.structures import CaseInsensitiveDict

from lakehouse_kit import ConnectorError, excerpt, redact
from tap_rest_paginated.auth.authenticators import Credentials, Signer, SignIn
from tap_rest_paginated.http import http_errors, response_secrets, urls
from tap_rest_paginated.http.calls import Call, Download, Response
from tap_rest_paginated.http.http_errors import DeadlineError, Parser, TransientError
from tap_rest_paginated.http.session import Session
from tap_rest_paginated.http.throttle import Throttle

if TYPE_CHECKING:
    from tap_rest_paginated.settings import TapSettings

MAX_REDIRECTS = 10
MAX_TOKEN_RESPONSE_MB = 1
#: Of memory, for all the bodies that are coming in or waiting for their turn.
SPOOL_BYTES = 16 << 20
_REDIRECTS = {301, 302, 303, 307, 308}
_PLAIN_HEADERS = {**requests.utils.default_headers(), "Accept": "application/json", "User-Agent": "tap-rest-paginated"}

_logger = logging.getLogger("tap-rest-paginated")


class Transport:
    """Several threads may use it at once."""

    def __init__(self, settings: "TapSettings", parser: Parser) -> None:
        self.parse = parser.parse
        self._settings = settings
        self._headers = {name: urls.text(value).strip() for name, value in settings.headers.items()}
        self._new_session = partial(Session, settings.deadline_seconds)
        self._session = self._new_session(settings.max_concurrency)
        self._throttle = Throttle(settings.max_concurrency, settings.requests_per_second, settings.max_wait_seconds)
        self._signer = Signer(settings.auth)
        self._routes: dict[tuple[str, str], _Route] = {}
        self._guarded_params = settings.guarded_params

    def get(self, call: Call, *, retry: bool = True) -> Response:
        attempt, is_retry = 0, False
        while True:
            attempt += 1
            try:
                return self.parse(self.fetch(call, is_retry=is_retry))
            except TransientError as error:
                is_retry |= not (error.response and http_errors.is_rate_limit(error.response))
                wait = self._retry_delay(error, attempt, retry=retry)
            time.sleep(wait)

    def _retry_delay(self, error: TransientError, attempt: int, *, retry: bool) -> float:
        """The seconds until the next attempt. Raises if there is to be none."""
        settings, response = self._settings, error.response
        if attempt > settings.max_retries or not retry:
            remedy = "Run again when the API is well, or raise max_retries."
            raise TransientError(f"{error}. Gave up after attempt {attempt}. {remedy}", response) from None
        asked = (response and http_errors.wait_asked(response)) or 0
        if asked > settings.max_wait_seconds:
            remedy = "Run again later, or raise max_wait_seconds."
            raise TransientError(f"{error}, and asks for a wait of {asked:,.0f} s. {remedy}", response) from None
        backoff: float = settings.backoff_seconds * 2 ** min(attempt - 1, 20) * random.uniform(1, 1.25)
        wait = max(min(backoff, settings.max_wait_seconds), asked)
        _logger.warning("%s. Trying again in %.1f s.", str(error), wait)
        return wait

    def fetch(self, call: Call, *, is_retry: bool = False) -> Download:
        """One try, with the body not yet loaded."""
        hop = call
        for _ in range(MAX_REDIRECTS + 1):
            is_home = urls.may_see_credentials(hop.url, self._settings.base_url)
            download = self._send_signed(hop) if is_home else self._send_abroad(hop)
            response = download.response
            if response.status not in _REDIRECTS or "Location" not in response.headers:
                return download._replace(response=replace(response, call=call, url=hop.url, is_retry=is_retry))
            hop = hop.at(urls.resolve(hop.url, response.headers["Location"]))
            if response.status == 303:  # any other keeps the body, which may say which page is meant
                hop = replace(hop, method="GET", body=None)
        raise ConnectorError(f"{call} redirects more than {MAX_REDIRECTS} times.", "Check base_url.")

    def _send_signed(self, call: Call, refused: Credentials | None = None) -> Download:
        with self._throttle.slot():  # signed only now, since a token may expire during the wait
            timeout, deadline = self._settings.timeout_seconds, self._settings.deadline_seconds
            sign_in = SignIn(
                call, self._request_token, lambda url: self._route(url).options, timeout, self._new_session, deadline
            )
            credentials = self._signer.credentials(sign_in, refused)
            headers = (*self._headers.items(), *call.headers, *credentials.headers.items())
            signed = replace(call, url=credentials.sign_url(call.url), headers=headers)
            download = self._send(self._session, signed)
            self._throttle.observe(download.response)
        if download.response.status == 401 and credentials.lifetime is not None and refused is None:
            return self._send_signed(call, refused=credentials)
        return download

    def _send_abroad(self, call: Call) -> Download:
        if call.body and redact(call.body) != call.body:
            raise ConnectorError(f"{call} is on another origin, and the body holds a secret.", "Check base_url.")
        if (key := self._settings.path_key) and key in unquote(urlsplit(call.url).path):
            raise ConnectorError(f"{call} is on another origin, and its path holds the API key.", "Check base_url.")
        # The link may echo our key.
        url = urls.without_params(call.url, lambda _, value: redact(value) != value)
        with self._throttle.slot(), self._new_session() as session:  # with none of the API's cookies
            return self._send(session, replace(call, url=url, headers=()))

    def _request_token(self, call: Call) -> Response:
        with self._new_session() as session:
            download = self._send(session, call)
        http_errors.check_size(call, download.size, MAX_TOKEN_RESPONSE_MB, "Check that auth names a token endpoint.")
        return replace(download.response, content=download.read())

    def _send(self, session: requests.Session, call: Call) -> Download:
        request, route, settings = _prepare(session, call), self._route(call.url), self._settings
        secrets = {*route.secrets, *self._guarded_params, *response_secrets.in_links(call.url)}
        secrets.update(response_secrets.in_cookies(request.headers.get("Cookie", ""), ()))
        started = time.monotonic()
        try:
            with session.send(
                request, timeout=settings.timeout_seconds, allow_redirects=False, **route.options
            ) as reply:
                size, read = self._spool(call, reply)
        except requests.RequestException as error:
            if time.monotonic() - started >= settings.deadline_seconds:
                raise DeadlineError(
                    f"{call} sent no whole response in {settings.deadline_seconds:,g} s. Run again when the API is "
                    "well, ask for smaller pages, or raise max_response_seconds."
                ) from None
            problem = f"{call} failed: {excerpt(redact(_root_cause(error), also=secrets))}"
            if isinstance(error, requests.exceptions.SSLError) and "CERTIFICATE" in str(error):
                raise ConnectorError(f"{problem}. For a private certificate authority, set ca_bundle.") from None
            is_proxy = isinstance(error, requests.exceptions.ProxyError)
            raise TransientError(problem + (" (at the proxy)" if is_proxy else "")) from None
        secrets.update(response_secrets.in_cookies("", reply.raw.headers.getlist("Set-Cookie")))
        response = Response(
            call, call.url, reply.status_code, reply.headers, time=time.time(), secrets=frozenset(secrets)
        )
        return Download(response, size, read)

    def _spool(self, call: Call, reply: requests.Response) -> tuple[int, Callable[[], bytes]]:
        """Receive the body. A large one waits in a temporary file, so that downloads take little memory."""
        limit_mb = self._settings.max_response_mb
        http_errors.check_size(call, reply.raw.length_remaining or 0, limit_mb)
        spool = _Spool(SPOOL_BYTES // (2 * self._settings.max_concurrency))
        for piece in reply.iter_content(1 << 16):
            http_errors.check_size(call, spool.tell() + len(piece), limit_mb)
            spool.append(piece)
        return spool.tell(), spool.take

    def _route(self, url: str) -> "_Route":
        """Reading the proxies and the CA bundle from the environment is slow, so it is done once for an origin."""
        origin = urlsplit(url)[:2]
        if origin not in self._routes:
            proxy, bundle = self._settings.proxy_url, self._settings.ca_bundle
            proxies = {"http": proxy, "https": proxy} if proxy else {}
            options: dict[str, Any] = dict(self._session.merge_environment_settings(url, proxies, True, bundle, None))
            self._routes[origin] = _Route(options, response_secrets.in_proxy(url, options["proxies"]))
        return self._routes[origin]


class _Route(NamedTuple):
    options: dict[str, Any]  # as requests takes them
    secrets: list[str]


class _Spool(tempfile.SpooledTemporaryFile[bytes]):
    def append(self, piece: bytes) -> None:
        try:
            self.write(piece)
            self.flush()
        except OSError as error:
            raise ConnectorError(
                f"cannot hold a large response in the temporary folder: {error.strerror}.",
                "Set TMPDIR to one with room.",
            ) from None

    def take(self) -> bytes:
        with self:
            self.seek(0)
            return self.read()


def _prepare(session: requests.Session, call: Call) -> requests.PreparedRequest:
    headers = CaseInsensitiveDict(_PLAIN_HEADERS | ({} if call.body is None else {"Content-Type": "application/json"}))
    headers.update(call.headers)
    for name, value in headers.items():
        if not (value.isascii() and value.isprintable()) or value != value.lstrip():
            raise ConnectorError(f"header {name} may hold printable ASCII only.", "Check headers and auth.")
    data = None if call.body is None else call.body.encode()
    # The session's own way to prepare takes twice as long, and would send what it finds in ~/.netrc.
    request = requests.PreparedRequest()
    request.prepare(call.method, call.url, headers, data=data, auth=lambda same: same, cookies=session.cookies)
    if call.url.isascii() and " " not in call.url:  # requests re-encodes a URL, which breaks signed links
        request.url = call.url
    return request


def _root_cause(error: BaseException) -> str:
    """The innermost reason. The outer ones repeat the URL, with its query."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return str(error) or type(error).__name__
