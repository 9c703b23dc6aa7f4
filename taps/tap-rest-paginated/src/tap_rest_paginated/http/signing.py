"""Defines what an authenticator provides, and holds the run's credentials. The authenticators are in `auth`."""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
import requests

from tap_rest_paginated.http import urls
from tap_rest_paginated.http.calls import Call, Response

RENEW_SECONDS_EARLY = 60
#: Where a key goes in the path of `base_url` or of a stream.
KEY_VARIABLE = "{api_key}"
#: What stands there in a `Call`. It has no braces, which name a parent's field or a paging variable.
KEY_PLACEHOLDER = "<api_key>"


@dataclass(frozen=True)
class Credentials:
    headers: dict[str, str] = field(default_factory=dict)
    params: dict[str, str] = field(default_factory=dict)
    #: The seconds that they last. With None they never change; with any number, a 401 also renews them once.
    lifetime: float | None = None
    #: Takes the place of `{api_key}` in the URL's path, percent-encoded already.
    path_key: str | None = None

    def sign_url(self, url: str) -> str:
        if self.path_key:
            path, separator, query = url.partition("?")
            url = path.replace(KEY_PLACEHOLDER, self.path_key) + separator + query
        return urls.with_params(url, self.params)


@dataclass(frozen=True)
class SignIn:
    """What an authenticator may use."""

    #: The call to sign. Credentials with a lifetime of 0 are made anew for each.
    call: Call
    #: Makes one request, as it is given. Its response is never saved.
    send: Callable[[Call], Response]
    #: The `proxies` and `verify` for a URL, as requests takes them.
    route: Callable[[str], Mapping[str, Any]]
    timeout: float
    #: Makes a session in which each response has the run's deadline, for a library that sends its own requests.
    new_session: Callable[[], requests.Session] = requests.Session
    #: That deadline, in seconds.
    deadline: float = float("inf")


class Authenticator(msgspec.Struct, frozen=True, kw_only=True, tag_field="type"):
    """Its fields are the settings under `auth`, and its tag is the `type`."""

    def credentials(self, sign_in: SignIn) -> Credentials:
        raise NotImplementedError


class Signer:
    """Holds the run's credentials. One thread renews them, and the others wait for it."""

    def __init__(self, authenticator: Authenticator | None) -> None:
        self._authenticator = authenticator
        self._lock = threading.Lock()
        self._current = Credentials()
        self._renew_at = float("-inf")

    def credentials(self, sign_in: SignIn, refused: Credentials | None) -> Credentials:
        with self._lock:
            now = time.monotonic()
            if self._authenticator and (now >= self._renew_at or self._current is refused):
                self._current = self._authenticator.credentials(sign_in)
                lifetime = float("inf") if self._current.lifetime is None else self._current.lifetime
                self._renew_at = now + lifetime - min(RENEW_SECONDS_EARLY, lifetime / 2)
            return self._current
