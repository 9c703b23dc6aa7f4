"""Keeps the secrets that this process knows out of everything that it reports."""

import functools
import html
import json
import logging
import re
import traceback
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import quote, quote_plus

MASK = "***"
_SECRET_NAME = re.compile(
    r"(api|access|account|app|application|auth|functions|master|private|sas|subscription)[-_]?key|^(key|sig|appid|pwd)$"
    r"|token$|secret|passw|signature|authorization|auth$|credential$|cookie|jwt$|bearer$|^(sas|hmac|pass)$",
    re.IGNORECASE,
)

_MAYBE_SECRET_NAME = re.compile(r"key$|^code$", re.IGNORECASE)  # also `sort_key`, whose value is a short word
_JWT = re.compile(r"eyJ[\w-]+\.eyJ[\w-]+\.")

_spellings: set[str] = set()


def spellings(secret: str) -> set[str]:
    """`secret` as it is, and as a URL, a JSON body, a page or a `repr` would spell it."""
    if not secret.strip():
        return set()
    escaped = json.dumps(secret)[1:-1]
    misread = secret.encode(errors="replace").decode("latin-1")  # its UTF-8, as a header or a raw byte search reads it
    in_urls = {quote(secret), quote(secret, safe=""), quote_plus(secret)}
    in_json = {escaped, escaped.replace("/", r"\/")}
    return {secret, secret.strip(), misread, html.escape(secret), repr(secret)[1:-1], *in_urls, *in_json}


def add_secret(secret: str) -> None:
    """Mask `secret` from now on, in all its spellings."""
    _spellings.update(spellings(secret))


def is_secret(name: str, value: str) -> bool:
    """Whether a header, parameter or option has the name of a secret, or holds a JSON Web Token."""
    return bool(
        _SECRET_NAME.search(name) or (_MAYBE_SECRET_NAME.search(name) and len(value) >= 12) or _JWT.match(value)
    )


def add_if_secret(name: str, value: object) -> None:
    """Mask a header, parameter or option that looks like a secret."""
    words = str(value).split() if type(value) in (str, int) else []
    if words and is_secret(name, str(value)):
        add_secret(str(value))
        add_secret(words[-1])  # the token of "Bearer <token>"


@functools.lru_cache(2)
def _pattern(texts: frozenset[str]) -> re.Pattern[str]:
    # A very short secret is masked as a whole word only, or it would shred every message.
    parts = (
        re.escape(text) if len(text) > 3 else rf"(?<!\w){re.escape(text)}(?!\w)"
        for text in sorted(texts, key=len, reverse=True)
    )
    return re.compile("|".join(parts), re.IGNORECASE)


def redact(text: str, mask: str | Callable[[re.Match[str]], str] = MASK, *, also: Iterable[str] = ()) -> str:
    """`text` without the known secrets, and without those in `also`, which are not remembered."""
    texts = frozenset(_spellings).union(*map(spellings, also))
    return _pattern(texts).sub(mask, text) if texts else text


@functools.cache
def redact_logs() -> None:
    """Redact each log record as it is made, so that no library's logger or handler gets round it."""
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
