"""Decides which names hold secrets, and redacts the known secrets from everything that this process reports."""

import functools
import html
import json
import logging
import re
import traceback
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import quote, quote_plus

REDACTED = "***"
REFERENCE_PREFIX = "keyvault://"

# Stored formats depend on the patterns in this group, so a change to one needs an upgrade path. The REST tap hashes
# redacted settings into its state and identities, and replay compares each request with its redacted raw page.
_SECRET_NAME = re.compile(
    r"(api|access|account|app|application|auth|functions|master|private|sas|subscription)[-_]?key|^(key|sig|appid|pwd)$"
    r"|token$|secret|passw|signature|authorization|auth$|credential$|cookie|jwt$|bearer$|^(sas|hmac|pass)$",
    re.IGNORECASE,
)
_SECRET_IF_LONG = re.compile(r"key$|^code$", re.IGNORECASE)  # also `sort_key`, whose value is a short word
_JWT = re.compile(r"eyJ[\w-]+\.eyJ[\w-]+\.")
_SESSION_COOKIES = ("jsessionid", "phpsessid")  # which servers also write into their links
# The patterns from here on are compiled on first use, since most runs need none of them.
_CURSOR_NAME = (
    r"pag(e|in)|next|prev|skip|delta|continu|cursor|sync|start|after|before|last|resum|scroll|partition|row|sort"
)
_RESPONSE_HEADER = r"cookie|auth|access.?token|refresh|secret|api.?key|jwt|[cx]srf|session|^location"
_REQUEST_HEADER = r"key$|token|secret|passw|pwd|auth|credential|cookie|session|signature|jwt|bearer|\bsig$"

# Nothing stored depends on these.
_CREDENTIAL = (
    r"(passw(or)?d|pwd|passphrase|secret|token|signature|authorization|credential|cookie|^key|^sig|(^|[-_])pass"
    r"|(api|app|application|access|account|auth|consumer|licen[cs]e|master|private|sas|subscription|secret|signing)"
    r"[-_]?key)$"
)
_PAGING_TOKEN = r"(page|next|continuation)[-_]?token$"
_SUSPECT = (
    r"(api|access|account|app|auth|private|sas|subscription|functions).key|token|pwd|authoriz|authentic|credential"
    r"|session|appid"
)

_spellings: set[str] = set()


def is_secret(name: str, value: str) -> bool:
    """Whether a header, parameter or option has the name of a secret, or holds a JSON Web Token."""
    return bool(_SECRET_NAME.search(name) or (_SECRET_IF_LONG.search(name) and len(value) >= 12) or _JWT.match(value))


def is_secret_in_link(name: str, value: str) -> bool:
    """The same for a parameter of a link that an API wrote. A cursor is no secret, and is often a record's id."""
    return (is_secret(name, value) or name.lower() in _SESSION_COOKIES) and not _has(_CURSOR_NAME, name)


def is_secret_response_header(name: str) -> bool:
    """Whether a saved response must leave the header out. Paging tokens stay, since replay needs them."""
    return _has(_RESPONSE_HEADER, name)


def is_secret_request_header(words: str) -> bool:
    """Whether a header may rotate like a secret, and so cannot identify a source. Its name has spaces for hyphens."""
    return _has(_REQUEST_HEADER, words)


def is_credential(name: str) -> bool:
    """A stricter test, for where a false alarm would fail a check."""
    return _has(_CREDENTIAL, name) and not _has(_PAGING_TOKEN, name)


def may_be_secret(name: str, value: str | None = None) -> bool:
    """A wider test, for where a false alarm costs little. Without a `value`, any key counts."""
    is_key = value is None and _SECRET_IF_LONG.search(name)
    return bool(is_key or is_secret(name, value or "") or is_credential(name) or _has(_SUSPECT, name))


def _has(pattern: str, name: str) -> bool:
    return bool(re.search(pattern, name, re.IGNORECASE))


def is_reference(text: str) -> bool:
    """Whether `text` is meant as the address of a secret in Key Vault."""
    return text.lstrip().lower().startswith(REFERENCE_PREFIX)


def spellings(secret: str) -> set[str]:
    """Return `secret` as it is, and as a URL, a JSON, XML or CSV body, a page or a `repr` would spell it."""
    if not secret.strip():
        return set()
    escaped = json.dumps(secret)[1:-1]
    misread = secret.encode(errors="replace").decode("latin-1")  # its UTF-8, as a header or a raw byte search reads it
    in_urls = {quote(secret), quote(secret, safe=""), quote_plus(secret)}
    in_json = {escaped, escaped.replace("/", r"\/")}
    in_text = html.escape(secret, quote=False)
    in_markup = {
        in_text.replace('"', double).replace("'", single)
        for double in ('"', "&quot;", "&#34;")
        for single in ("'", "&apos;", "&#39;", "&#x27;")
    }
    in_csv = secret.replace('"', '""')
    return {secret, secret.strip(), misread, in_csv, repr(secret)[1:-1], *in_urls, *in_json, *in_markup}


def add_secret(secret: str) -> None:
    """Redact `secret` from now on, in all its spellings. A reference to a secret is none, and errors may show it."""
    if not (is_reference(secret) and len(secret.split()) == 1):
        _spellings.update(spellings(secret))


def add_if_secret(name: str, value: object) -> None:
    """Redact a header, parameter or option that looks like a secret."""
    words = str(value).split() if type(value) in (str, int) else []
    if words and is_secret(name, str(value)):
        add_secret(str(value))
        add_secret(words[-1])  # the token of "Bearer <token>"


@functools.lru_cache(2)
def _pattern(texts: frozenset[str]) -> re.Pattern[str]:
    # A very short secret is redacted as a whole word only, or it would shred every message.
    parts = (
        re.escape(text) if len(text) > 3 else rf"(?<!\w){re.escape(text)}(?!\w)"
        for text in sorted(texts, key=len, reverse=True)
    )
    return re.compile("|".join(parts), re.IGNORECASE)


def redact(text: str, placeholder: str | Callable[[re.Match[str]], str] = REDACTED, *, also: Iterable[str] = ()) -> str:
    """Return `text` without the known secrets, and without those in `also`, which are not remembered."""
    texts = frozenset(_spellings).union(*map(spellings, also))
    return _pattern(texts).sub(placeholder, text) if texts else text


@functools.cache
def redact_logs() -> None:
    """Redact each log record as it is made, so that no library's logger or handler bypasses it."""
    make_record = logging.getLogRecordFactory()

    def make_redacted(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        message = text = record.getMessage()
        if record.exc_info and record.exc_info[1]:
            text += "\n" + "".join(traceback.format_exception(record.exc_info[1]))
            record.exc_info = None
        if (clean := redact(text)) != message:
            record.msg, record.args = clean, ()
        return record

    logging.setLogRecordFactory(make_redacted)
