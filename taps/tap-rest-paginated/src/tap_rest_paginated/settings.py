"""The tap's settings."""

import re
from typing import Annotated, Any
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta

from lakehouse_kit import ConnectorError, Settings
from lakehouse_kit.redaction import add_if_secret, add_secret
from lakehouse_kit.settings import SENSITIVE, Positive, Seconds, rejoin_dotted
from tap_rest_paginated import urls
from tap_rest_paginated.auth import Auth
from tap_rest_paginated.pagination import Count, Pagination
from tap_rest_paginated.paths import compile_path
from tap_rest_paginated.urls import Scalar

Headers = dict[str, Scalar]

_HARMLESS_HEADER = re.compile(r"^(accept|content-|user-agent|prefer)|version", re.IGNORECASE)


class StreamSettings(msgspec.Struct, frozen=True, kw_only=True):
    name: Annotated[str, Meta(min_length=1)]
    path: str | None = None
    params: dict[str, Scalar | list[Scalar]] = {}
    headers: Headers = {}
    records_path: str | None = None
    total_path: str | None = None
    check_total: bool = True
    primary_keys: list[str] = []
    pagination: Pagination | None = None

    def __post_init__(self) -> None:
        for group in filter(None, (self, self.pagination)):
            for name, value in msgspec.structs.asdict(group).items():
                if name.endswith("_path") and value is not None:
                    try:
                        compile_path(value)
                    except ConnectorError as error:
                        raise ConnectorError(f"Stream {self.name!r}: {name} {error}") from None


class TapSettings(Settings, frozen=True, kw_only=True):
    base_url: Annotated[str, Meta(description="The API's root, such as https://pokeapi.co/api/v2")]
    streams: Annotated[list[StreamSettings], Meta(min_length=1, description="One entry per endpoint")]
    auth: Annotated[Auth | None, Meta(description="Bearer, basic or API-key authentication")] = None
    headers: Annotated[Headers, SENSITIVE, Meta(description="Sent to the API's own origin only")] = {}
    timeout_seconds: Annotated[Seconds, Meta(description="How long the API may stay silent")] = 60
    max_retries: Annotated[Count, Meta(description="Retries of one request")] = 5
    backoff_seconds: Annotated[Seconds, Meta(description="The first wait; each next one doubles")] = 0.5
    max_wait_seconds: Annotated[Seconds, Meta(description="The longest wait before a retry")] = 300
    max_response_mb: Annotated[Positive, Meta(description="The largest response, decompressed")] = 128
    max_concurrency: Annotated[Positive, Meta(description="The most requests that may be in flight")] = 1

    @classmethod
    def prepare(cls, config: dict[str, Any]) -> dict[str, Any]:
        return config | {"headers": rejoin_dotted(config.get("headers"))}

    def __post_init__(self) -> None:
        msgspec.structs.force_setattr(self, "base_url", self.base_url.strip())
        if not urls.is_http(self.base_url):
            raise ConnectorError("Setting 'base_url' must be a valid URL that starts with https:// or http://.")
        if "@" in urlsplit(self.base_url).netloc:
            raise ConnectorError("Setting 'base_url' holds a user name. Move it to auth: {type: basic}.")
        names = [stream.name for stream in self.streams]
        for stream in self.streams:
            if names.count(stream.name) > 1:
                raise ConnectorError(f"Two streams are named {stream.name!r}. Rename one.")
            for name, value in urls.params_of(self.url_of(stream)).items():
                add_if_secret(name, value)
            for name, header in (self.headers | stream.headers).items():
                if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
                    raise ConnectorError(f"{name!r} is not the name of a header. Correct it under headers.")
                if len(str(header)) >= 8 and not _HARMLESS_HEADER.search(name):  # any other may be a key
                    add_secret(str(header))

    def url_of(self, stream: StreamSettings) -> str:
        """The stream's first URL, before paging."""
        base = urlsplit(self.base_url)
        path, _, query = (
            (stream.name if stream.path is None else stream.path).strip().replace("#", "%23").partition("?")
        )
        if "://" in path:
            raise ConnectorError(f"Stream {stream.name!r}: path is a whole URL. Give the part after base_url.")
        full_path = f"{base.path.rstrip('/')}/{path.lstrip('/')}" if path else base.path
        url = base._replace(path=full_path, query="&".join(filter(None, (base.query, query)))).geturl()
        return urls.with_params(url, stream.params)
