"""Recognises the usual names of records and of paging parameters, however an API spells them."""

import re
from functools import lru_cache

from tap_rest_paginated.http.calls import Call

# Names are as `normalize` writes them.
RECORDS = ("results", "data", "items", "value", "records", "values", "rows", "content", "entries")
PAGE_SIZES = ("limit", "perpage", "pagesize", "maxresults", "top", "size", "count", "take", "first")
OFFSETS = ("offset", "skip", "start", "startat", "startindex", "from", "pageoffset", "sysparmoffset", "resultoffset")
PAGE_NUMBERS = ("page", "pagenumber", "pageno", "pagenum", "pageindex", "currentpage", "p")
POSITIONS = OFFSETS + PAGE_NUMBERS
ENVELOPE = re.compile(r"pag(e|ing|ination)|meta|info|link|cursor|^(next|data|additionaldata|result|response|d)$")
_URL = re.compile(r"https?://|\.{0,2}/|[\w./-]*\?\S*=", re.IGNORECASE)


@lru_cache(10_000)
def normalize(name: str) -> str:
    """Write `Per-Page` and `per_page` as `perpage`."""
    return "".join(filter(str.isalnum, name)).lower()


@lru_cache(10_000)
def to_words(name: str) -> str:
    """Write `nextPageToken` and `next_page_token` as `next page token`."""
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)).lower()


def is_link(text: str) -> bool:
    return bool(_URL.match(text))


def is_position(name: str, value: str) -> bool:
    """Whether a parameter is an offset or a page number. `from` and `start` may also be a date or a time."""
    number = count_in(value)
    return normalize(name) in POSITIONS and number is not None and number < 10**7


def count_in(value: object) -> int | None:
    text = str(value)
    return int(text) if text.isascii() and text.isdigit() and len(text) < 19 else None


def size_param(call: Call, rows: int) -> str | None:
    """Return the parameter that asks for just this many rows."""
    return next(
        (name for name, value in call.values() if str(value) == str(rows) and normalize(name) in PAGE_SIZES), None
    )


def steps_by_position(before: Call, after: Call) -> bool:
    """Whether an offset or a page number is among what differs between two requests."""
    earlier = dict(before.values())
    changed = (name for name, value in after.values() if value != earlier.get(name) and count_in(value) is not None)
    return any(normalize(name) in POSITIONS for name in changed)


def adds_token(first: Call, later: Call) -> bool:
    """Whether a later request has text of the API's own, such as a signature, which may be good for only one use."""
    earlier = dict(first.values())
    return any(isinstance(one, str) and one != earlier.get(name) and not one.isdigit() for name, one in later.values())
