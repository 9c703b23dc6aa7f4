"""OAuth2 without a browser: the client credentials grant and the refresh token grant."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote_plus, urlencode

from msgspec import Meta

from lakehouse_kit import SENSITIVE, ConnectorError, Secret, add_secret, decode_json
from tap_rest_paginated.auth.authenticators import basic, bearer
from tap_rest_paginated.http import http_errors, urls
from tap_rest_paginated.http.calls import Call
from tap_rest_paginated.http.signing import Authenticator, Credentials, SignIn

ClientId = Annotated[str, Meta(min_length=1, description="The application's id")]
ClientSecret = Annotated[Secret | None, SENSITIVE, Meta(description="The application's secret")]


class _Grant(Authenticator, frozen=True, kw_only=True):
    token_url: Annotated[str, Meta(description="Where OAuth2 tokens are issued")]
    client_id: ClientId
    client_secret: ClientSecret = None
    client_auth: Annotated[Literal["body", "basic"], Meta(description="How the id and secret are sent")] = "body"
    scope: Annotated[str | None, Meta(description="The scopes to ask for, with spaces between")] = None
    token_params: Annotated[dict[str, str], SENSITIVE, Meta(description="More fields of the token request")] = {}

    def __post_init__(self) -> None:
        if not urls.is_http(self.token_url.strip()):
            raise ConnectorError("Setting 'auth.token_url' must be a valid URL that starts with https:// or http://.")

    def _request(self, sign_in: SignIn, **grant: str) -> dict[str, Any]:
        """The issuer's answer. It may hold tokens, so only its error members are ever quoted."""
        client_id, secret = self.client_id.strip(), (self.client_secret or "").strip()
        form, headers = grant | {"scope": self.scope or ""}, {"Content-Type": "application/x-www-form-urlencoded"}
        if self.client_auth == "basic":
            headers["Authorization"] = basic(quote_plus(client_id), quote_plus(secret))
        else:
            form |= {"client_id": client_id, "client_secret": secret}
        fields = {name: value for name, value in (form | self.token_params).items() if value}
        call = Call(self.token_url.strip(), "POST", tuple(headers.items()), urlencode(fields))
        response, answer = sign_in.send(call), {}
        with suppress(ValueError, TypeError, ArithmeticError, RecursionError):
            answer = dict(decode_json(response.content))
        for name in ("access_token", "refresh_token", "id_token"):
            add_secret(str(answer.get(name) or ""))
        if 200 <= response.status < 300 and answer.get("access_token"):
            return answer
        said = " ".join(str(answer[name]) for name in ("error", "error_description") if name in answer)
        said = response.excerpt(said.encode())
        problem = f"{call} answered {response.status} with no access token ({said or 'no reason given'})"
        if response.status in http_errors.TRANSIENT:
            raise http_errors.TransientError(problem)
        suspects = "auth.refresh_token, " if "refresh_token" in grant else ""
        raise ConnectorError(
            f"{problem}.", f"Check {suspects}auth.client_id, client_secret, client_auth and token_url."
        )


def _credentials(answer: dict[str, Any]) -> Credentials:
    lifetime = float("inf")
    with suppress(KeyError, TypeError, ValueError):
        lifetime = float(answer["expires_in"]) or lifetime
    return bearer(str(answer["access_token"]), lifetime)


class ClientCredentials(_Grant, frozen=True, tag="oauth2_client_credentials"):
    def credentials(self, sign_in: SignIn) -> Credentials:
        return _credentials(self._request(sign_in, grant_type="client_credentials"))


class RefreshToken(_Grant, frozen=True, kw_only=True, tag="oauth2_refresh_token"):
    refresh_token: Annotated[Secret, Meta(description="The first OAuth2 refresh token")]
    token_folder: Annotated[str | None, Meta(description="Where a rotated refresh token is kept")] = None

    def credentials(self, sign_in: SignIn) -> Credentials:
        with self._file() as file:
            token = file.read_text() if file.exists() else self.refresh_token.strip()
            add_secret(token)
            answer = self._request(sign_in, grant_type="refresh_token", refresh_token=token)
            if (rotated := answer.get("refresh_token")) and rotated != token:
                _replace(file, str(rotated))
        return _credentials(answer)

    @contextmanager
    def _file(self) -> Iterator[Path]:
        """The file of this token's latest successor, locked, so that two runs never spend the same one.

        Taking the lock also shows that the folder can be written, before the token is spent.
        """
        from fasteners import InterProcessLock  # type: ignore[import-untyped]

        state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "tap-rest-paginated")
        folder = Path(self.token_folder or state).expanduser()
        name = hashlib.sha256(f"{self.client_id.strip()} {self.refresh_token.strip()}".encode()).hexdigest()[:32]
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with InterProcessLock(folder / f"{name}.lock"):
                yield folder / f"{name}.token"
        except OSError as error:
            raise ConnectorError(
                f"cannot keep the refresh token in {folder}: {error.strerror}.",
                "Set auth.token_folder to another folder.",
            ) from None


def _replace(file: Path, text: str) -> None:
    with tempfile.NamedTemporaryFile("w", dir=file.parent, delete=False) as draft:  # only its owner may read it
        draft.write(text)
        draft.flush()
        os.fsync(draft.fileno())
    Path(draft.name).replace(file)
