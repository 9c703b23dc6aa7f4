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

from lakehouse_kit import SENSITIVE, ConnectorError, ErrorKind, Secret, add_secret, decode_json
from tap_rest_paginated.auth.authenticators import basic, bearer
from tap_rest_paginated.http import http_errors, urls
from tap_rest_paginated.http.calls import Call
from tap_rest_paginated.http.signing import Authenticator, Credentials, SignIn


class _Grant(Authenticator, frozen=True, kw_only=True):
    """The settings and the token request that both grants share."""

    token_url: Annotated[str, Meta(description="Where OAuth2 tokens are issued")]
    client_id: Annotated[str, Meta(min_length=1, description="The application's id")]
    client_secret: Annotated[Secret | None, SENSITIVE, Meta(description="The application's secret")] = None
    client_auth: Annotated[Literal["body", "basic"], Meta(description="How the id and secret are sent")] = "body"
    scope: Annotated[str | None, Meta(description="The scopes to ask for, with spaces between")] = None
    token_params: Annotated[dict[str, str], SENSITIVE, Meta(description="More fields of the token request")] = {}

    def __post_init__(self) -> None:
        if not urls.is_http(self.token_url.strip()):
            raise ConnectorError("Setting 'auth.token_url' must be a valid URL that starts with https:// or http://.")

    def _request_token(self, sign_in: SignIn, **grant: str) -> dict[str, Any]:
        """Return the token response. It may hold tokens, so an error quotes only its error members."""
        client_id, secret = self.client_id.strip(), (self.client_secret or "").strip()
        form, headers = grant | {"scope": self.scope or ""}, {"Content-Type": "application/x-www-form-urlencoded"}
        if self.client_auth == "basic":
            headers["Authorization"] = basic(quote_plus(client_id), quote_plus(secret))
        else:
            form |= {"client_id": client_id, "client_secret": secret}
        fields = {name: value for name, value in (form | self.token_params).items() if value}
        call = Call(self.token_url.strip(), "POST", tuple(headers.items()), urlencode(fields))
        response, payload = sign_in.send(call), {}
        with suppress(ValueError, TypeError, ArithmeticError, RecursionError):
            payload = dict(decode_json(response.content))
        for name in ("access_token", "refresh_token", "id_token"):
            add_secret(str(payload.get(name) or ""))
        if 200 <= response.status < 300 and payload.get("access_token"):
            return payload
        reason = " ".join(str(payload[name]) for name in ("error", "error_description") if name in payload)
        reason = response.excerpt(reason.encode())
        cause = f"{call} answered {response.status} with no access token ({reason or 'no reason given'})"
        if response.status in http_errors.TRANSIENT:
            raise http_errors.TransientError(cause)
        suspects = "auth.refresh_token, " if "refresh_token" in grant else ""
        remedy = f"Check {suspects}auth.client_id, client_secret, client_auth and token_url."
        # OAuth 2 refuses a grant with 400, and some servers do so with 200.
        kind = ErrorKind.ACCESS_DENIED if response.status <= 400 else http_errors.kind_of_status(response.status)
        raise ConnectorError(f"{cause}.", remedy, kind=kind)


def _credentials(payload: dict[str, Any]) -> Credentials:
    lifetime = float("inf")
    with suppress(KeyError, TypeError, ValueError):
        lifetime = float(payload["expires_in"]) or lifetime
    return bearer(str(payload["access_token"]), lifetime)


class ClientCredentials(_Grant, frozen=True, tag="oauth2_client_credentials"):
    def credentials(self, sign_in: SignIn) -> Credentials:
        return _credentials(self._request_token(sign_in, grant_type="client_credentials"))


class RefreshToken(_Grant, frozen=True, kw_only=True, tag="oauth2_refresh_token"):
    refresh_token: Annotated[Secret, Meta(description="The first OAuth2 refresh token")]
    token_folder: Annotated[str | None, Meta(description="Where a rotated refresh token is kept")] = None

    def credentials(self, sign_in: SignIn) -> Credentials:
        with self._locked_file() as file:
            token = file.read_text() if file.exists() else self.refresh_token.strip()
            add_secret(token)
            payload = self._request_token(sign_in, grant_type="refresh_token", refresh_token=token)
            if (rotated := payload.get("refresh_token")) and rotated != token:
                _write_atomically(file, str(rotated))
        return _credentials(payload)

    @contextmanager
    def _locked_file(self) -> Iterator[Path]:
        """Lock the file that holds the newest refresh token, so that two runs never use the same one.

        Taking the lock also proves that the folder is writable, before the issuer invalidates the old token.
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


def _write_atomically(file: Path, text: str) -> None:
    with tempfile.NamedTemporaryFile("w", dir=file.parent, delete=False) as draft:  # only its owner may read it
        draft.write(text)
        draft.flush()
        os.fsync(draft.fileno())
    Path(draft.name).replace(file)
