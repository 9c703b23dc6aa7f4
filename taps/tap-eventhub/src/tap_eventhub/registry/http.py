"""Requests JSON from a schema registry, with retries. Every failure here ends the run, since no event is at fault."""

import json
import time
from collections.abc import Callable
from http.client import responses as reasons
from typing import Any

import requests
import urllib3

from lakehouse_kit import ConnectorError, ErrorKind, LogStream, TransientSignInError, excerpt
from tap_eventhub.retries import FOLLOWER_RETRIES, MAX_WAIT_SECONDS, PREVIEW_RETRIES, RETRIES, backoff_seconds
from tap_eventhub.settings import TapSettings

MAX_RESPONSE_MB = 8
_TRANSIENT = {408, 429, 500, 502, 503, 504}
_CHECK_URL = "Check schema_registry.url."


class _TransientError(Exception):
    def __init__(self, cause: str, retry_after: str = "") -> None:
        super().__init__(cause)
        self.wait = min(float(retry_after), MAX_WAIT_SECONDS) if retry_after.isdecimal() else 0.0


class NotFoundError(Exception):
    """The registry says that it has no such schema."""


class RegistryHttp:
    """Sends requests to one registry. It follows no redirect, so the credentials go nowhere else."""

    def __init__(
        self,
        url: str,
        authorization: Callable[[], str | None],
        refusal_remedy: str,
        settings: TapSettings,
        stream: LogStream,
    ) -> None:
        self.url, self._authorization, self._refusal_remedy = url, authorization, refusal_remedy
        self._settings, self._stream = settings, stream
        self._ca_bundle = settings.schema_registry and settings.schema_registry.ca_bundle
        self._has_responded = False

    def get(self, path: str) -> Any:
        failures = 0
        while True:
            try:
                return self._request(path)
            except (_TransientError, TransientSignInError) as error:
                failures += 1
                cause = error.cause.rstrip(".") if isinstance(error, ConnectorError) else str(error)
                wait = max(backoff_seconds(failures), error.wait if isinstance(error, _TransientError) else 0)
            if failures > self._retries or self._stream.stopping:
                problem = f"cannot reach the schema registry {self.url}, after {failures} tries: {cause}."
                raise ConnectorError(
                    problem,
                    "Run again when it is well, or check schema_registry.url.",
                    kind=ErrorKind.SOURCE_UNAVAILABLE,
                )
            self._stream.logger.warning("The schema registry failed: %s. Trying again in %.1f s.", cause, wait)
            until = time.monotonic() + wait
            while time.monotonic() < until and not self._stream.stopping:
                time.sleep(0.1)

    @property
    def _retries(self) -> int:
        retries = self._settings.max_retries
        if retries is None:  # until the registry has responded once, a wrong address is as likely as an outage
            retries = FOLLOWER_RETRIES if self._settings.follow and self._has_responded else RETRIES
        return retries if self._stream.limit is None else min(retries, PREVIEW_RETRIES)

    def _request(self, path: str) -> Any:
        authorization, timeout = self._authorization(), self._settings.timeout_seconds
        try:
            with requests.get(
                self.url + path,
                headers={"Authorization": authorization} if authorization else {},
                auth=lambda same: same,  # or requests would send what it finds in ~/.netrc
                timeout=timeout,
                verify=self._ca_bundle or True,
                allow_redirects=False,
                stream=True,
            ) as response:
                content = self._content(response, time.monotonic() + timeout)
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            root: BaseException = error
            while inner := root.__cause__ or root.__context__:
                root = inner
            cause = excerpt(str(root) or type(root).__name__)
            if "CERTIFICATE" in cause:
                remedy = "For a private certificate authority, set schema_registry.ca_bundle."
                raise ConnectorError(
                    f"cannot trust the schema registry {self.url}: {cause}.", remedy, kind=ErrorKind.CONFIGURATION
                ) from None
            raise _TransientError(cause) from None
        except OSError as error:
            raise ConnectorError(
                f"{excerpt(str(error))}.", "Check schema_registry.ca_bundle.", kind=ErrorKind.CONFIGURATION
            ) from None
        return self._parse(response, content)

    def _content(self, response: requests.Response, deadline: float) -> bytes:
        content = bytearray()
        while chunk := response.raw.read1(1 << 14, decode_content=True):  # which returns with whatever has come
            content += chunk
            if len(content) > MAX_RESPONSE_MB << 20:
                raise ConnectorError(f"the schema registry sent more than {MAX_RESPONSE_MB} MB.", _CHECK_URL)
            if time.monotonic() > deadline:
                raise _TransientError("timed out")
        return bytes(content)

    def _parse(self, response: requests.Response, content: bytes) -> Any:
        status = response.status_code
        quote = excerpt(content[:4096].decode(errors="replace")) or "(no body)"
        answer = f"answered {status} {reasons.get(status, '')}".rstrip() + f": {quote}"
        if status in _TRANSIENT:
            raise _TransientError(f"it {answer}", response.headers.get("Retry-After", ""))
        if status == 404:
            raise NotFoundError(answer)
        if status != 200:
            cause = f"the schema registry {self.url} {answer}."
            if status in (401, 403):
                raise ConnectorError(cause, self._refusal_remedy, kind=ErrorKind.ACCESS_DENIED)
            raise ConnectorError(cause, _CHECK_URL)
        try:
            document = json.loads(content)
        except (ValueError, RecursionError):
            raise ConnectorError(f"the schema registry {self.url} sent no JSON: {quote}.", _CHECK_URL) from None
        self._has_responded = True
        return document
