"""Finds the credentials in a config that no settings class describes, by their names and their form."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from lakehouse_kit.secrets import is_credential

_WHOLE = re.compile(r"\A\s*(?:(?:Bearer|Basic|Token) +)?(\S(?:.*\S)?)", re.IGNORECASE | re.DOTALL)
_URL_PASSWORD = re.compile(r"://[^/:@]*:([^/]+)@")
_URL_TOKEN = re.compile(r"https?://([^/:@]+)@")
_LIST_ITEM = re.compile(r"(?<!\bkey)s\.\d+$")  # `auth_tokens.0` is a token, and `keys.0` a column
_PAIR = re.compile(r"(?:^|[;?&\s])([\w-]+)=([^;&\s]+)")
_QUOTED_PAIR = re.compile(r"""([\w-]{1,64})['"]: ?['"]([^'"]+)""")


def texts(value: Any, setting: str = "") -> Iterator[tuple[str, str]]:
    """Each text or whole number in a config, with its dotted name."""
    if isinstance(value, str) or type(value) is int:
        yield setting, str(value)
    elif isinstance(value, Mapping | list):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from texts(item, dotted(setting, name))


def dotted(setting: str, name: object) -> str:
    return f"{setting}.{name}" if setting else str(name)


def credentials_in(message: str) -> Iterator[str]:
    """The credentials in the URLs and the JSON that an error quotes."""
    yield from (message[start:end] for start, end in credential_spans("", message))
    yield from (found[2] for found in _QUOTED_PAIR.finditer(message) if is_credential(found[1]))


def credential_spans(setting: str, text: str) -> Iterator[tuple[int, int]]:
    """Where the credentials stand: the whole text, the password in a URL, or the key in a connection string."""
    if is_credential(_LIST_ITEM.sub("", setting).rpartition(".")[2]) and "://" not in text:
        yield from (found.span(1) for found in _WHOLE.finditer(text))
    else:
        yield from (found.span(1) for form in (_URL_PASSWORD, _URL_TOKEN) for found in form.finditer(text))
        yield from (found.span(2) for found in _PAIR.finditer(text) if is_credential(found[1]))
