"""Authenticators whose credentials never change: a bearer token, a user and password, or an API key."""

import base64
from typing import Annotated, Literal
from urllib.parse import quote

from msgspec import Meta

from lakehouse_kit import SENSITIVE, Secret, add_secret
from tap_rest_paginated.http.signing import Authenticator, Credentials, SignIn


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
    password: Annotated[str, SENSITIVE, Meta(description="The password, for basic auth")] = ""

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
