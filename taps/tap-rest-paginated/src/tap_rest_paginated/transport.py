"""One whole JSON response for a call: with retries, and with credentials for the API's own origin only."""

import logging
import random
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

import requests
from requests.adapters import HTTPAdapter
from requests.structures import CaseInsensitiveDict

from lakehouse_kit import ConnectorError, excerpt, redact
from tap_rest_paginated import answers, urls
from tap_rest_paginated.answers import TransientError
from tap_rest_paginated.auth import Credentials, Signer, SignIn
from tap_rest_paginated.calls import Call, Response
from tap_rest_paginated.throttle import Throttle

if TYPE_CHECKING:
    from tap_rest_paginated.settings import TapSettings

MAX_REDIRECTS = 10
_REDIRECTS = {301, 302, 303, 307, 308}
_PLAIN_HEADERS = {**requests.utils.default_headers(), "Accept": "application/json", "User-Agent": "tap-rest-paginated"}

_logger = logging.getLogger("tap-rest-paginated")


class _Session(requests.Session):
    def __init__(self, connections: int = 1) -> None:
        super().__init__()
        for scheme in ("http://", "https://"):
            self.mount(scheme, HTTPAdapter(pool_maxsize=connections))

    def get_redirect_target(self, resp: requests.Response) -> None:
        """Redirects are followed by the transport, which checks the origin of each."""


class Transport:
    """Several threads may use it at once."""

    def __init__(self, settings: "TapSettings") -> None:
        self._settings = settings
        self._headers = {name: urls.text(value).strip() for name, value in settings.headers.items()}
        self._session = _Session(settings.max_concurrency)
        self._throttle = Throttle(settings.max_concurrency, settings.requests_per_second, settings.max_wait_seconds)
        self._signer = Signer(settings.auth)
        self._routes: dict[tuple[str, str], dict[str, Any]] = {}

    def get(self, call: Call, *, retry: bool = True) -> Response:
        settings, attempt, is_retry = self._settings, 0, False
        while True:
            attempt += 1
            try:
                return self.parse(replace(self.fetch(call), is_retry=is_retry))
            except TransientError as error:
                problem, response = str(error), error.response
                is_retry |= not (response and answers.is_rate_limit(response))
            if attempt > settings.max_retries or not retry:
                remedy = "Run again when the API is well, or raise max_retries."
                raise TransientError(f"{problem}. Gave up after attempt {attempt}. {remedy}", response)
            asked = (response and answers.wait_asked(response)) or 0
            if asked > settings.max_wait_seconds:
                remedy = "Run again later, or raise max_wait_seconds."
                raise TransientError(f"{problem}, and asks for a wait of {asked:,.0f} s. {remedy}", response)
            backoff = settings.backoff_seconds * 2 ** min(attempt - 1, 20) * random.uniform(1, 1.25)
            wait = max(min(backoff, settings.max_wait_seconds), asked)
            _logger.warning("%s. Trying again in %.1f s.", problem, wait)
            time.sleep(wait)

    def parse(self, response: Response) -> Response:
        return answers.parse(response, self._settings.base_url)

    def fetch(self, call: Call) -> Response:
        """One try, with the body not yet parsed."""
        hop = call
        for _ in range(MAX_REDIRECTS + 1):
            is_home = urls.may_see_credentials(hop.url, self._settings.base_url)
            response = self._send_signed(hop) if is_home else self._send_abroad(hop)
            if response.status not in _REDIRECTS or "Location" not in response.headers:
                return replace(response, call=call, url=hop.url)
            hop = hop.at(urls.resolve(hop.url, response.headers["Location"]))
            if response.status == 303:  # any other keeps the body, which may say which page is meant
                hop = replace(hop, method="GET", body=None)
        raise ConnectorError(f"{call} redirects more than {MAX_REDIRECTS} times. Check base_url.")

    def _send_signed(self, call: Call, refused: Credentials | None = None) -> Response:
        with self._throttle.slot():  # signed only now, since a token may expire during the wait
            sign_in = SignIn(call, self._send_alone, self._route, self._settings.timeout_seconds)
            credentials = self._signer.credentials(sign_in, refused)
            headers = (*self._headers.items(), *call.headers, *credentials.headers.items())
            signed = replace(call, url=credentials.sign_url(call.url), headers=headers)
            response = self._send(self._session, signed)
            self._throttle.observe(response)
        if response.status == 401 and credentials.lifetime is not None and refused is None:
            return self._send_signed(call, refused=credentials)
        return response

    def _send_abroad(self, call: Call) -> Response:
        if call.body and redact(call.body) != call.body:
            raise ConnectorError(f"{call} is on another origin, and the body holds a secret. Check base_url.")
        if (key := self._settings.path_key) and key in unquote(urlsplit(call.url).path):
            raise ConnectorError(f"{call} is on another origin, and its path holds the API key. Check base_url.")
        # The link may echo our key.
        url = urls.without_params(call.url, lambda _, value: redact(value) != value)
        with self._throttle.slot():
            return self._send_alone(replace(call, url=url, headers=()))

    def _send_alone(self, call: Call) -> Response:
        """With none of the API's cookies."""
        with _Session() as session:
            return self._send(session, call)

    def _send(self, session: requests.Session, call: Call) -> Response:
        request, timeout = _prepare(session, call), self._settings.timeout_seconds
        limit, content = self._settings.max_response_mb << 20, bytearray()
        try:
            with session.send(request, timeout=timeout, allow_redirects=False, **self._route(call.url)) as reply:
                for piece in reply.iter_content(1 << 18):
                    content += piece
                    if len(content) > limit:
                        raise ConnectorError(
                            f"{call} answered with more than {limit >> 20} MB. "
                            "Ask for smaller pages, or raise max_response_mb."
                        )
        except requests.RequestException as error:
            problem = f"{call} failed: {_root_cause(error)}"
            if isinstance(error, requests.exceptions.SSLError) and "CERTIFICATE" in str(error):
                raise ConnectorError(f"{problem}. For a private certificate authority, set ca_bundle.") from None
            is_proxy = isinstance(error, requests.exceptions.ProxyError)
            raise TransientError(problem + (" (at the proxy)" if is_proxy else "")) from None
        return Response(call, call.url, reply.status_code, reply.headers, bytes(content), time=time.time())

    def _route(self, url: str) -> Mapping[str, Any]:
        """The proxies and the CA bundle for `url`. Reading them from the environment is slow, so it is done once."""
        origin = urlsplit(url)[:2]
        if origin not in self._routes:
            proxy, bundle = self._settings.proxy_url, self._settings.ca_bundle
            proxies = {"http": proxy, "https": proxy} if proxy else {}
            self._routes[origin] = dict(self._session.merge_environment_settings(url, proxies, True, bundle, None))
        return self._routes[origin]


def _prepare(session: requests.Session, call: Call) -> requests.PreparedRequest:
    headers = CaseInsensitiveDict(_PLAIN_HEADERS | ({} if call.body is None else {"Content-Type": "application/json"}))
    headers.update(call.headers)
    for name, value in headers.items():
        if not (value.isascii() and value.isprintable()) or value != value.lstrip():
            raise ConnectorError(f"header {name} may hold printable ASCII only. Check headers and auth.")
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
    return excerpt(str(error) or type(error).__name__)
