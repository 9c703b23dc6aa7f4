"""Hashes what tells one stream's source from another's: the server, the path, and whatever selects a tenant.

Credentials, filters and page sizes are left out, since they change while the source stays the same.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any
from urllib.parse import unquote, urlsplit

import msgspec

from lakehouse_kit import canonical_host, json_encoder
from lakehouse_kit.secrets import is_secret_request_header
from tap_rest_paginated.auth.authenticators import Basic
from tap_rest_paginated.http import urls
from tap_rest_paginated.http.signing import Authenticator
from tap_rest_paginated.pagination.seen_rows import digest
from tap_rest_paginated.response import conventions
from tap_rest_paginated.settings import TapSettings
from tap_rest_paginated.stream_settings import StreamSettings

# These match a name as `conventions.to_words` writes it. A change to any of them changes what tables have stored.
_TENANT = re.compile(
    r"(^| )(tenant|account|org|organi[sz]ation|company|customer|workspace|project|subscription|realm|shop|store|site"
    r"|team|portal|property|instance|environment|database|db) ?(id|uuid|guid|name|code|slug|number)?$"
    r"|(tenant|org|organi[sz]ation|company|workspace|project|shop|store|site) key$"
)
_NO_SELECTOR = re.compile(
    r"^(accept|content|user agent|prefer|cache control|pragma|connection|if |referer|origin|from$|consistency|range)"
    r"|version|revision|\b(request|requested|correlation|trace\w*|idempotency|date|timestamp)\b"
    r"|page$|\b(limit|offset|cursor|size|max|count|timeout|language|locale|time ?zone|format|debug)\b"
)
_VARIABLE = re.compile(r"\{[^{}]*\}")
_SHORTEST_KEY = 20


def source_identity(api: TapSettings, stream: StreamSettings, parent_identity: str | None = None) -> str:
    """A parent's identity already covers the server, the shared headers and the account."""
    url = urlsplit(api.base_url)
    port = None if url.port == urls.DEFAULT_PORTS[url.scheme] else url.port
    server = parent_identity or [canonical_host(url.hostname or ""), port]
    shared_headers, account = ({}, ()) if parent_identity else (api.headers, _account(api.auth))
    call = api.call_of(stream)  # a declared key in its path is only a placeholder
    path = [unquote(part) for part in _VARIABLE.sub("{}", urlsplit(call.url).path).split("/") if part]
    headers = {conventions.to_words(name): value for name, value in (shared_headers | stream.headers).items()}
    selectors = [(name, value) for name, value in headers.items() if _may_select_a_tenant(name)]
    selectors += _tenant_values(call.values())
    # A paging variable or a parent's field is no fixed value.
    fixed = {(name, urls.text(value).strip()) for name, value in selectors if not _VARIABLE.fullmatch(str(value))}
    return digest([server, path, _slow_hash(tuple(sorted({*fixed, *account})))]).hex()


def _may_select_a_tenant(header: str) -> bool:
    """An unknown header counts: a refused table is a smaller harm than two tenants in one."""
    return bool(_TENANT.search(header)) or not (is_secret_request_header(header) or _NO_SELECTOR.search(header))


def _tenant_values(values: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, str]]:
    for name, value in values:
        words = conventions.to_words(name)
        if type(value) in (str, int) and _TENANT.search(words):
            yield words, str(value).strip()


def _account(auth: Authenticator | None) -> Iterator[tuple[str, str]]:
    settings = msgspec.structs.asdict(auth) if auth else {}
    yield from _tenant_values((settings | settings.get("token_params", {})).items())
    if token_url := settings.get("token_url"):  # many issuers have a host or a path for each tenant
        issuer = urlsplit(token_url.strip())
        yield "issuer", canonical_host(f"{issuer.hostname}/{issuer.path.strip('/')}")
    # The user name may be a key, or the id of one, which changes when the key is rotated.
    if isinstance(auth, Basic) and len(auth.password) > 1:
        user = auth.username.strip().lower()
        if "@" in user or len(user) < _SHORTEST_KEY:
            yield "user", user


@cache
def _slow_hash(selectors: tuple[tuple[str, str], ...]) -> str:
    """A header may be a password under an unknown name, so guessing it from the identity is made costly."""
    if not selectors:
        return ""
    return hashlib.pbkdf2_hmac("sha256", json_encoder.encode(selectors), b"source identity", 100_000).hex()
