"""The tap's settings."""

import re
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import unquote, urlsplit

import msgspec
from msgspec import Meta

from lakehouse_kit import (
    SENSITIVE,
    ConnectorError,
    Positive,
    Seconds,
    Settings,
    add_if_secret,
    add_secret,
    is_secret,
    json_encoder,
    nearest,
    rejoin_dotted,
)
from tap_rest_paginated.auth.authenticators import KEY_PLACEHOLDER, KEY_VARIABLE, ApiKey
from tap_rest_paginated.http import urls
from tap_rest_paginated.http.calls import Call
from tap_rest_paginated.pagination.paginators import Count
from tap_rest_paginated.registry import Auth
from tap_rest_paginated.stream_settings import Headers, StreamSettings, check_header_names

_HARMLESS_HEADER = re.compile(r"^(accept|content-|user-agent|prefer)|version", re.IGNORECASE)
_KEY_LIKE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w.~+/=-]{16,}")
_VARIABLE = re.compile(r"\{[\w.]+\}")


class TapSettings(Settings, frozen=True, kw_only=True):
    base_url: Annotated[str, Meta(description="The API's root, such as https://pokeapi.co/api/v2")]
    streams: Annotated[list[StreamSettings], Meta(min_length=1, description="One entry per endpoint")]
    auth: Annotated[Auth | None, Meta(description="How requests are signed")] = None
    headers: Annotated[Headers, SENSITIVE, Meta(description="Sent to the API's own origin only")] = {}
    timeout_seconds: Annotated[Seconds, Meta(description="How long the API may stay silent")] = 60
    max_retries: Annotated[Count, Meta(description="Retries of one request")] = 5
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
    raw_uri: Annotated[str | None, Meta(description="A folder in which to keep every response")] = None
    raw_storage_options: Annotated[dict[str, Any], SENSITIVE, Meta(description="The sign-in for a remote raw_uri")] = {}
    allow_unmasked_raw_pages: Annotated[
        bool, Meta(description="Keep raw pages although they hold masked or deselected fields")
    ] = False
    replay: Annotated[str | None, Meta(description="Read a kept run instead of the API: its id, or latest")] = None

    @classmethod
    def prepare(cls, config: dict[str, Any]) -> dict[str, Any]:
        return config | {"headers": rejoin_dotted(config.get("headers"))}

    def for_ad_hoc_read(self) -> Self:
        return msgspec.structs.replace(self, raw_uri=None, replay=None)

    def __post_init__(self) -> None:
        msgspec.structs.force_setattr(self, "base_url", self.base_url.strip())
        if not urls.is_http(self.base_url):
            raise ConnectorError("Setting 'base_url' must be a valid URL that starts with https:// or http://.")
        if "@" in urlsplit(self.base_url).netloc:
            raise ConnectorError("Setting 'base_url' holds a user name.", "Move it to auth: {type: basic}.")
        if self.replay and not self.raw_uri:
            raise ConnectorError(
                "Setting 'replay' needs raw_uri, the folder that the run was kept in.", "Set that too."
            )
        self._check_route()
        self._check_names()
        self._check_path_key()
        for stream in self.streams:
            check_header_names(self.headers | stream.headers)
            for name, value in self.call_of(stream).values():
                if not _VARIABLE.search(str(value)):
                    add_if_secret(name, value)
        for header in self.guarded_headers:
            add_secret(header)

    def _check_route(self) -> None:
        if self.ca_bundle:
            msgspec.structs.force_setattr(self, "ca_bundle", str(Path(self.ca_bundle.strip()).expanduser()))
            if not Path(self.ca_bundle).exists():
                raise ConnectorError(
                    f"Setting 'ca_bundle' names {self.ca_bundle}, which is not there.", "Check the path."
                )
        if self.proxy_url:
            if not urls.is_http(self.proxy_url):
                raise ConnectorError("Setting 'proxy_url' must be a valid URL, such as http://user:password@host:3128.")
            add_secret(unquote(urlsplit(self.proxy_url).password or ""))

    def _check_names(self) -> None:
        parents = {stream.name: stream.parent for stream in self.streams}
        names = [stream.name for stream in self.streams]
        for stream in self.streams:
            if names.count(stream.name) > 1:
                raise ConnectorError(f"Two streams are named {stream.name!r}.", "Rename one.")
            line = [stream.name]
            while parent := parents[line[-1]]:
                if parent not in parents:
                    raise ConnectorError(
                        f"parent names no stream: {parent!r}.", f"Did you mean {nearest(parent, names)!r}?"
                    )
                if parent in line:
                    raise ConnectorError(f"Stream {parent!r} is its own ancestor.", "Correct its parent.")
                line.append(parent)

    def _check_path_key(self) -> None:
        paths = [urlsplit(self.base_url).path, *((stream.path or "").partition("?")[0] for stream in self.streams)]
        if self.path_key and not any(KEY_VARIABLE in path for path in paths):
            raise ConnectorError(
                f"Setting 'auth.location' is path, but no path has {KEY_VARIABLE}.",
                "Write that where the key goes, in the path of base_url or of a stream.",
            )
        if KEY_VARIABLE in self.base_url and not (self.path_key and KEY_VARIABLE in paths[0]):
            raise ConnectorError(
                f"Setting 'base_url' has {KEY_VARIABLE}, which only stands for a key in the path.",
                "Set auth to {type: api_key, location: path}, or remove it and use location: query.",
            )

    @property
    def deadline_seconds(self) -> float:
        return self.max_response_seconds or 5 * self.timeout_seconds

    @property
    def path_key(self) -> str | None:
        """The API key, if it goes in the URL's path."""
        return self.auth.key.strip() if isinstance(self.auth, ApiKey) and self.auth.location == "path" else None

    @property
    def guarded_headers(self) -> dict[str, str]:
        """The values of the headers that may be keys, whatever their names, each with where it is set."""
        return {
            value: f"{owner}_{name}"
            for owner, headers in (("", self.headers), *((stream.name, stream.headers) for stream in self.streams))
            for name, header in headers.items()
            if len(value := str(header)) >= 8 and not _HARMLESS_HEADER.search(name) and not _VARIABLE.search(value)
        }

    @property
    def guarded_params(self) -> list[str]:
        """The values in the query of `base_url` that look like keys, though their names do not."""
        return [
            value
            for name, value in urls.params_of(self.base_url).items()
            if _KEY_LIKE.fullmatch(value) and not is_secret(name, value) and "version" not in name.lower()
        ]

    def call_of(self, stream: StreamSettings) -> Call:
        """The stream's first call, before paging. A key in the path is a placeholder until the call is sent."""
        base = urlsplit(self.base_url)
        path, _, query = (
            (stream.name if stream.path is None else stream.path).strip().replace("#", "%23").partition("?")
        )
        full_path = f"{base.path.rstrip('/')}/{path.lstrip('/')}" if path else base.path
        if self.path_key:
            full_path = full_path.replace(KEY_VARIABLE, KEY_PLACEHOLDER)
        url = base._replace(path=full_path, query="&".join(filter(None, (base.query, query)))).geturl()
        # The transport adds the other shared headers. Left out here, they play no part in a replay.
        varying = {name: value for name, value in self.headers.items() if _VARIABLE.search(str(value))}
        headers = tuple((name, urls.text(value).strip()) for name, value in (varying | stream.headers).items())
        body = json_encoder.encode(stream.body).decode() if isinstance(stream.body, dict | list) else stream.body
        return Call(urls.with_params(url, stream.params), stream.verb, headers, body or None)
