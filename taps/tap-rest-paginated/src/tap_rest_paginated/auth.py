"""The ways to sign a request. The transport adds the result to requests for the API's own origin only."""

import base64
from dataclasses import dataclass, field
from typing import Annotated, Literal

import msgspec

from lakehouse_kit import Secret
from lakehouse_kit.redaction import add_secret
from lakehouse_kit.settings import SENSITIVE


@dataclass(frozen=True)
class Credentials:
    headers: dict[str, str] = field(default_factory=dict)
    params: dict[str, str] = field(default_factory=dict)


class Authenticator(msgspec.Struct, frozen=True, kw_only=True, tag_field="type"):
    def credentials(self) -> Credentials:
        raise NotImplementedError


class Bearer(Authenticator, frozen=True, tag="bearer"):
    token: Secret

    def credentials(self) -> Credentials:
        return Credentials(headers={"Authorization": f"Bearer {self.token.strip()}"})


class Basic(Authenticator, frozen=True, tag="basic"):
    username: str
    password: Annotated[str, SENSITIVE] = ""

    def credentials(self) -> Credentials:
        pair = base64.b64encode(f"{self.username}:{self.password}".encode()).decode()
        add_secret(pair)
        if len(self.password) < 2:  # some APIs take their key as the user name, with no password or an X
            add_secret(self.username)
        return Credentials(headers={"Authorization": f"Basic {pair}"})


class ApiKey(Authenticator, frozen=True, tag="api_key"):
    key: Secret
    name: str | None = None
    location: Literal["header", "query"] = "header"

    def credentials(self) -> Credentials:
        if self.location == "query":
            return Credentials(params={self.name or "api_key": self.key.strip()})
        return Credentials(headers={self.name or "X-API-Key": self.key.strip()})


Auth = Bearer | Basic | ApiKey
