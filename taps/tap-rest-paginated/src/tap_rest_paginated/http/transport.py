"""Sends a call and returns its response. It retries, follows redirects, and signs for the API's own origin only."""

import logging
import random
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import unquote, urlsplit

import requests
from msgspec import Struct

from lakehouse_kit import ConnectorError, ErrorKind, ThreadPool, excerpt, redact
from tap_rest_paginated.http import urls
from tap_rest_paginated.http.calls import Call, Decoder, Download, Response
from tap_rest_paginated.http.http_errors import DeadlineError, TransientError, check_size, is_rate_limit, retry_after
from tap_rest_paginated.http.parsing import Parser
from tap_rest_paginated.http.response_secrets import in_cookies, in_proxy, secrets_in_links
from tap_rest_paginated.http.session import Session, Spool
from tap_rest_paginated.http.settings import HttpSettings
from tap_rest_paginated.http.signing import Authenticator, Credentials, Signer, SignIn
from tap_rest_paginated.http.throttle import Throttle

MAX_REDIRECTS = 10
MAX_TOKEN_RESPONSE_MB = 1
#: The memory for all the bodies that are downloading or waiting to be parsed.
SPOOL_BYTES = 16 << 20
_REDIRECTS = {301, 302, 303, 307, 308}

_logger = logging.getLogger("tap-rest-paginated")


class Transport:
    """The run's HTTP client, which all streams and threads share."""

    def __init__(self, settings: HttpSettings, auth: Authenticator | None, path_key: str) -> None:
        self.parser = Parser(settings)
        self._settings = settings
        self._path_key = path_key
        self._headers = {name: urls.text(value).strip() for name, value in settings.headers.items()}
        self._new_session = partial(Session, settings.deadline_seconds)
        self._session = self._new_session(settings.max_concurrency)
        self._throttle = Throttle(settings.max_concurrency, settings.requests_per_second, settings.max_wait_seconds)
        self._signer = Signer(auth)
        self._routes: dict[tuple[str, str], dict[str, Any]] = {}
        self._secrets = set(settings.key_like_params)  # and the password of each proxy that has been used

    def get(self, call: Call, decode: Decoder, *, retry: bool = True) -> Response:
        attempt, is_retry = 1, False
        while True:
            try:
                return self.parser.parse(self.fetch(call, is_retry=is_retry), decode)
            except TransientError as error:
                is_retry |= not (error.response and is_rate_limit(error.response))
                wait = self._backoff(error, attempt, retry=retry)
            time.sleep(wait)  # only now, since the error holds its response in memory
            attempt += 1

    def _backoff(self, error: TransientError, attempt: int, *, retry: bool) -> float:
        """Return the seconds until the next attempt, or raise if there is to be none."""
        settings, response = self._settings, error.response
        if attempt > settings.max_retries or not retry:
            remedy = "Run again when the API is well, or raise max_retries."
            raise TransientError(f"{error}. Gave up after attempt {attempt}.", remedy, response) from None
        asked = (response and retry_after(response)) or 0
        if asked > settings.max_wait_seconds:
            remedy = "Run again later, or raise max_wait_seconds."
            raise TransientError(f"{error}, and asks for a wait of {asked:,.0f} s.", remedy, response) from None
        backoff: float = settings.backoff_seconds * 2 ** min(attempt - 1, 20) * random.uniform(1, 1.25)
        wait = max(min(backoff, settings.max_wait_seconds), asked)
        _logger.warning("%s. Trying again in %.1f s.", str(error), wait)
        return wait

    def fetch(self, call: Call, *, is_retry: bool = False) -> Download:
        """Make one attempt. The body is downloaded, but not yet loaded into memory."""
        hop = call
        for _ in range(MAX_REDIRECTS + 1):
            same_origin = urls.may_see_credentials(hop.url, self._settings.base_url)
            download = self._send_signed(hop) if same_origin else self._send_cross_origin(hop)
            response = download.response
            if response.status not in _REDIRECTS or "Location" not in response.headers:
                return download._replace(response=replace(response, call=call, url=hop.url, is_retry=is_retry))
            hop = hop.at(urls.resolve(hop.url, response.headers["Location"]))
            if response.status == 303:  # any other redirect keeps the body, which may say which page is meant
                hop = replace(hop, method="GET", body=None)
        raise ConnectorError(
            f"{call} redirects more than {MAX_REDIRECTS} times.", "Check base_url.", kind=ErrorKind.CONFIGURATION
        )

    def _send_signed(self, call: Call, refused: Credentials | None = None) -> Download:
        """After a 401, send the call once more, with new credentials in place of the `refused` ones."""
        with self._throttle.slot():  # sign only now, since a token may expire during the wait
            timeout, deadline = self._settings.timeout_seconds, self._settings.deadline_seconds
            sign_in = SignIn(call, self._request_token, self._route, timeout, self._new_session, deadline)
            credentials = self._signer.credentials(sign_in, refused)
            headers = (*self._headers.items(), *call.headers, *credentials.headers.items())
            download = self._send(self._session, replace(call, url=credentials.sign_url(call.url), headers=headers))
            self._throttle.observe(download.response)
        if download.response.status == 401 and credentials.lifetime is not None and refused is None:
            return self._send_signed(call, refused=credentials)
        return download

    def _send_cross_origin(self, call: Call) -> Download:
        if call.body and redact(call.body) != call.body:
            raise ConnectorError(
                f"{call} is on another origin, and the body holds a secret.",
                "Check base_url.",
                kind=ErrorKind.CONFIGURATION,
            )
        if self._path_key and self._path_key in unquote(urlsplit(call.url).path):
            raise ConnectorError(
                f"{call} is on another origin, and its path holds the API key.",
                "Check base_url.",
                kind=ErrorKind.CONFIGURATION,
            )
        url = urls.without_params(call.url, lambda _, value: redact(value) != value)  # the link may echo our key
        with self._throttle.slot(), self._new_session() as session:  # a new session has none of the API's cookies
            return self._send(session, replace(call, url=url, headers=()))

    def _request_token(self, call: Call) -> Response:
        with self._new_session() as session:
            download = self._send(session, call)
        check_size(call, download.size, MAX_TOKEN_RESPONSE_MB, "Check that auth names a token endpoint.")
        return replace(download.response, content=download.read())

    def _send(self, session: Session, call: Call) -> Download:
        settings, request, options = self._settings, session.prepare(call), self._route(call.url)
        secrets = self._secrets | secrets_in_links(call.url) | in_cookies(request.headers.get("Cookie", "").split(";"))
        started, spool = time.monotonic(), Spool(SPOOL_BYTES // (2 * settings.max_concurrency))
        try:
            with session.send(request, timeout=settings.timeout_seconds, allow_redirects=False, **options) as raw:
                is_framed = raw.raw.chunked or raw.raw.length_remaining is not None
                check_size(call, raw.raw.length_remaining or 0, settings.max_response_mb)
                for chunk in raw.iter_content(1 << 16):
                    check_size(call, spool.tell() + len(chunk), settings.max_response_mb)
                    spool.append(chunk)
        except requests.RequestException as error:
            if time.monotonic() - started >= settings.deadline_seconds:
                cause = f"{call} sent no whole response in {settings.deadline_seconds:,g} s."
                remedy = "Run again when the API is well, ask for smaller pages, or raise max_response_seconds."
                raise DeadlineError(cause, remedy) from None
            raise _connection_error(call, error, secrets) from None
        secrets |= in_cookies(raw.raw.headers.getlist("Set-Cookie"))
        response = Response(call, call.url, raw.status_code, raw.headers, time=time.time(), secrets=frozenset(secrets))
        response = response if is_framed else replace(response, is_framed=False)
        return Download(response, spool.tell(), spool.take)

    def _route(self, url: str) -> dict[str, Any]:
        """Return the proxy and TLS options for a URL. They are cached, since reading the environment is slow."""
        origin = urlsplit(url)[:2]
        if origin not in self._routes:
            proxy, bundle = self._settings.proxy_url, self._settings.ca_bundle
            proxies = {"http": proxy, "https": proxy} if proxy else {}
            options: dict[str, Any] = dict(self._session.merge_environment_settings(url, proxies, True, bundle, None))
            self._secrets.update(in_proxy(url, options["proxies"]))
            self._routes[origin] = options
        return self._routes[origin]


class Prefetcher(Struct):
    """Gives one stream its responses from the API, in order, although it requests expected pages in parallel."""

    _transport: Transport
    _workers: ThreadPool
    _decode: Decoder
    _pending: dict[Call, Future[Download]] = {}

    def get(self, call: Call, *, retry: bool = True) -> Response:
        if future := self._pending.pop(call, None):
            with suppress(TransientError):  # only a page that turns out to be needed is worth retries
                return self._transport.parser.parse(future.result(), self._decode)  # the worker only downloads
        return self._transport.get(call, self._decode, retry=retry)

    def prefetch(self, calls: Sequence[Call]) -> None:
        for call in self._pending.keys() - calls:
            self._pending.pop(call).cancel()
        for call in calls:
            if call not in self._pending:
                self._pending[call] = self._workers.submit(partial(self._transport.fetch, call))


def _connection_error(call: Call, error: BaseException, secrets: set[str]) -> ConnectorError:
    root = error  # quote only the innermost exception: the outer ones repeat the URL with its query
    while inner := root.__cause__ or root.__context__:
        root = inner
    cause = f"{call} failed: {excerpt(redact(str(root) or type(root).__name__, also=secrets))}"
    if isinstance(error, requests.exceptions.SSLError) and "CERTIFICATE" in str(error):
        return ConnectorError(
            f"{cause}.", "For a private certificate authority, set ca_bundle.", kind=ErrorKind.CONFIGURATION
        )
    return TransientError(cause + (" (at the proxy)" if isinstance(error, requests.exceptions.ProxyError) else ""))
