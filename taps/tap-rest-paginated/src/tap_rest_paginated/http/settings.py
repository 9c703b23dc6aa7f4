"""The settings that control how requests are sent. The tap's settings extend them."""

import re
from pathlib import Path
from typing import Annotated
from urllib.parse import unquote, urlsplit

from msgspec import Meta
from msgspec.structs import force_setattr

from lakehouse_kit import SENSITIVE, ConnectorError, Positive, Seconds, Settings, add_secret, is_secret
from tap_rest_paginated.http import urls

_KEY_LIKE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w.~+/=-]{16,}")


class HttpSettings(Settings, frozen=True, kw_only=True):
    base_url: Annotated[str, Meta(description="The API's root, such as https://pokeapi.co/api/v2")]
    headers: Annotated[dict[str, urls.Scalar], SENSITIVE, Meta(description="Sent to the API's own origin only")] = {}
    timeout_seconds: Annotated[Seconds, Meta(description="How long the API may stay silent")] = 60
    max_retries: Annotated[int, Meta(ge=0, description="Retries of one request")] = 5
    backoff_seconds: Annotated[Seconds, Meta(description="The first wait; each next one doubles")] = 0.5
    max_wait_seconds: Annotated[Seconds, Meta(description="The longest wait for a retry or a rate limit")] = 300
    max_response_mb: Annotated[Positive, Meta(description="The largest response, decompressed")] = 128
    max_response_seconds: Annotated[
        Seconds | None, Meta(description="How long a whole response may take; 5 times timeout_seconds if unset")
    ] = None
    max_memory_mb: Annotated[int, Meta(ge=100, description="Refuse a response that would need more memory")] = 500
    max_concurrency: Annotated[Positive, Meta(description="The most requests that may be in flight")] = 1
    requests_per_second: Annotated[Seconds | None, Meta(description="The most requests to start in a second")] = None
    ca_bundle: Annotated[str | None, Meta(description="A PEM file of the certificate authorities to trust")] = None
    proxy_url: Annotated[str | None, SENSITIVE, Meta(description="A proxy for all requests")] = None

    def __post_init__(self) -> None:
        force_setattr(self, "base_url", self.base_url.strip())
        if not urls.is_http(self.base_url):
            raise ConnectorError("Setting 'base_url' must be a valid URL that starts with https:// or http://.")
        if "@" in urlsplit(self.base_url).netloc:
            raise ConnectorError("Setting 'base_url' holds a user name.", "Move it to auth: {type: basic}.")
        if self.ca_bundle:
            force_setattr(self, "ca_bundle", str(path := Path(self.ca_bundle.strip()).expanduser()))
            if not path.exists():
                raise ConnectorError(f"Setting 'ca_bundle' names {path}, which is not there.", "Check the path.")
        if self.proxy_url:
            if not urls.is_http(self.proxy_url):
                raise ConnectorError("Setting 'proxy_url' must be a valid URL, such as http://user:password@host:3128.")
            add_secret(unquote(urlsplit(self.proxy_url).password or ""))

    @property
    def deadline_seconds(self) -> float:
        return self.max_response_seconds or 5 * self.timeout_seconds

    @property
    def key_like_params(self) -> list[str]:
        """The values in the query of `base_url` that look like keys, though their names do not."""
        return [
            value
            for name, value in urls.params_of(self.base_url).items()
            if _KEY_LIKE.fullmatch(value) and not is_secret(name, value) and "version" not in name.lower()
        ]
