"""The ways to sign a request. The transport adds the result to requests for the API's own origin only."""

import base64
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal
from urllib.parse import quote

import msgspec
import requests
from msgspec import Meta

from lakehouse_kit import SENSITIVE, Secret, add_secret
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
    #: Makes one request, as it is given. Its response is never kept.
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


def bearer(token: str, lifetime: float | None = None) -> Credentials:
    add_secret(token)
    return Credentials(headers={"Authorization": f"Bearer {token.strip()}"}, lifetime=lifetime)


def basic(username: str, password: str) -> str:
    pair = base64.b64encode(f"{username}:{password}".encode()).decode()
    add_secret(pair)
    return f"Basic {pair}"


class Bearer(Authenticator, frozen=True, tag="bearer"):
    token: Annotated[Secret, Meta(description="The bearer token")]

    def credentials(self, sign_in: SignIn) -> Credentials:
        return bearer(self.token)


class Basic(Authenticator, frozen=True, tag="basic"):
    username: Annotated[str, Meta(description="The user, for basic auth")]
    password: Annotated[str, SENSITIVE, Meta(description="That user's password")] = ""

    def credentials(self, sign_in: SignIn) -> Credentials:
        if len(self.password) < 2:  # some APIs take their key as the user name, with no password or an X
            add_secret(self.username)
        return Credentials(headers={"Authorization": basic(self.username, self.password)})


class ApiKey(Authenticator, frozen=True, tag="api_key"):
    key: Annotated[Secret, Meta(description="The API key")]
    name: Annotated[str | None, Meta(description="The key's header or parameter; X-API-Key or api_key if unset")] = None
    location: Annotated[
        Literal["header", "query", "path"], Meta(description="Where the key goes; in a path, it replaces {api_key}")
    ] = "header"

    def credentials(self, sign_in: SignIn) -> Credentials:
        if self.location == "path":
            segment = quote(self.key.strip(), safe=":@!$&'()*+,;=")  # what RFC 3986 allows in one segment
            add_secret(segment)
            return Credentials(path_key=segment)
        if self.location == "query":
            return Credentials(params={self.name or "api_key": self.key.strip()})
        return Credentials(headers={self.name or "X-API-Key": self.key.strip()})
