"""Edits and compares URLs. An edit leaves the rest of a URL exactly as the API wrote it."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from urllib.parse import parse_qsl, quote, unquote_plus, urlencode, urljoin, urlsplit

from lakehouse_kit import ConnectorError, excerpt

Scalar = str | int | float | bool
Params = Mapping[str, Scalar | list[Scalar]]

DEFAULT_PORTS = {"http": 80, "https": 443}


def text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def params_of(url: str) -> dict[str, str]:
    return dict(parse_qsl(urlsplit(url).query, keep_blank_values=True))


def without_params(url: str, unwanted: Callable[[str, str], bool]) -> str:
    parts = urlsplit(url)
    kept = [item for item in parts.query.split("&") if item and not unwanted(*_pair(item))]
    return parts._replace(query="&".join(kept)).geturl()


def with_params(url: str, params: Params) -> str:
    """Return `url` with these parameters set, in place of any that have the same name."""
    if not params:
        return url
    parts = urlsplit(without_params(url, lambda name, _: name in params))
    pairs = [
        (name, text(item)) for name, value in params.items() for item in (value if isinstance(value, list) else [value])
    ]
    query = "&".join(filter(None, (parts.query, urlencode(pairs, quote_via=quote))))
    return parts._replace(query=query).geturl()


def is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in DEFAULT_PORTS and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def resolve(base: str, link: str) -> str:
    """Return the absolute URL of a link or a redirect."""
    with suppress(ValueError):
        if is_http(url := urljoin(base, link)):
            return with_https(url, base)
    target = excerpt(link.partition("?")[0])
    raise ConnectorError(f"the API links to {target}, which is no HTTP URL.", "Check pagination.")


def with_https(url: str, base: str) -> str:
    """Upgrade an http link to the https server at `base`, whose TLS ends at a proxy that the API does not know of.

    A link to any other port is left as it is, and so is another origin.
    """
    (scheme, host, port), api = _origin(url), _origin(base)
    if scheme == "http" and host and api[:2] == ("https", host) and port in (80, 443, api[2]):
        return urlsplit(url)._replace(scheme="https", netloc=urlsplit(base).netloc).geturl()
    return url


def may_see_credentials(url: str, base: str) -> bool:
    """Whether `url` is on the configured origin, or is its upgrade from http to https."""
    target, api = _origin(url), _origin(base)
    return target == api or (api == ("http", target[1], 80) and target == ("https", api[1], 443))


def shown(url: str) -> str:
    """Return `url` for a message, without the user and the query, which may hold keys and tokens."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def _origin(url: str) -> tuple[str, str | None, int | None]:
    parts = urlsplit(url)
    if "@" in parts.netloc or "\\" in parts.netloc:  # parsers disagree on the host of such a URL
        return parts.scheme, None, None
    return parts.scheme, parts.hostname, parts.port or DEFAULT_PORTS.get(parts.scheme)


def _pair(item: str) -> tuple[str, str]:
    name, _, value = item.partition("=")
    return unquote_plus(name), unquote_plus(value)
