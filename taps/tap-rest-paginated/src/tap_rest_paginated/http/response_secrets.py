"""Finds the secrets that belong to one request or response: cookies, a proxy's password, and tokens in links.

They are not given to `add_secret`. An API may issue new ones with every page, and a link's signature has to reach the
host that it is for.
"""

import base64
import json
import re
from collections.abc import Callable, Iterable, Mapping
from urllib.parse import unquote, urlsplit

from requests.utils import select_proxy

from lakehouse_kit import ConnectorError
from lakehouse_kit.secrets import is_secret_in_link

#: Starts each placeholder that stands for a secret in a raw page.
REDACTED = "__REDACTED"
SHORTEST_COOKIE = 6  # anything shorter is a preference, such as a language

# A parameter of a URL, also as JSON and HTML escape its punctuation.
_PARAMETER = re.compile(
    r"(?:[?&;]|\\u0026)(?P<name>[\w$%.\[\]-]{1,64}+)(?:=|\\u003[dD])"
    r"""(?P<value>(?:[^\s"'?&;#<>\\]++|\\/|\\u00(?:3[dD]|2[bB]))++)"""
)


def secrets_in_links(text: str) -> set[str]:
    """Return the values of the secret parameters of the URLs in `text`."""
    return set(filter(None, map(_secret_of, _PARAMETER.finditer(text))))


def redact_links(text: str, placeholder: Callable[[str], str | None] = lambda _: "***") -> str:
    """Replace the value of each secret parameter in `text` with `placeholder(value)`, unless that is None."""
    pieces, done = list[str](), 0
    for parameter in _PARAMETER.finditer(text):
        if (secret := _secret_of(parameter)) and (replacement := placeholder(secret)):
            pieces += text[done : parameter.start("value")], replacement
            done = parameter.end()
    return "".join((*pieces, text[done:]))


def _secret_of(parameter: re.Match[str]) -> str | None:
    name, value = parameter.groups()
    if not is_secret_in_link(name, value):
        return None
    return unquote(json.loads(f'"{value}"', strict=False))


def in_cookies(cookies: Iterable[str]) -> set[str]:
    values = (cookie.partition(";")[0].partition("=")[2].strip(' "') for cookie in cookies)
    return {form for value in values if len(value) >= SHORTEST_COOKIE for form in (value, unquote(value))}


def in_proxy(url: str, proxies: Mapping[str, str]) -> list[str]:
    """Return the password of the proxy for `url`, alone and as `Proxy-Authorization` carries it."""
    proxy = select_proxy(url, proxies) or ""
    try:
        parts = urlsplit(proxy if "://" in proxy else f"//{proxy}")
        user, password, _ = unquote(parts.username or ""), unquote(parts.password or ""), parts.port
        basic = base64.b64encode(f"{user}:{password}".encode("latin-1")).decode()
    except ValueError:  # its text would quote the password
        remedy = "In proxy_url, HTTPS_PROXY or HTTP_PROXY, percent-encode the password's special characters."
        raise ConnectorError("the proxy's URL is invalid.", remedy) from None
    return [password or user, basic] if user else []  # with no password, the user name is the key
