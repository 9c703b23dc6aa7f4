"""Recognises the usual names of records and of paging parameters, however an API spells them."""

import re
from functools import lru_cache

# Names are as `plain` writes them.
RECORDS = ("results", "data", "items", "value", "records", "values", "rows", "content", "entries")
PAGE_SIZES = ("limit", "perpage", "pagesize", "maxresults", "top", "size", "count", "take", "first")
OFFSETS = ("offset", "skip", "start", "startat", "startindex", "from", "pageoffset", "sysparmoffset", "resultoffset")
PAGE_NUMBERS = ("page", "pagenumber", "pageno", "pagenum", "pageindex", "currentpage", "p")
POSITIONS = OFFSETS + PAGE_NUMBERS
ENVELOPE = re.compile(r"pag(e|ing|ination)|meta|info|link|cursor|^(next|data|additionaldata|result|response|d)$")
_URL = re.compile(r"https?://|\.{0,2}/|[\w./-]*\?\S*=", re.IGNORECASE)


@lru_cache(10_000)
def plain(name: str) -> str:
    return "".join(filter(str.isalnum, name)).lower()


@lru_cache(10_000)
def to_words(name: str) -> str:
    """`nextPageToken` and `next_page_token` as `next page token`."""
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)).lower()


def is_link(text: str) -> bool:
    return bool(_URL.match(text))


def is_position(name: str, value: str) -> bool:
    """Whether a parameter is an offset or a page number. `from` and `start` may also be a date or a time."""
    number = count_in(value)
    return plain(name) in POSITIONS and number is not None and number < 10**7


def count_in(value: object) -> int | None:
    text = str(value)
    return int(text) if text.isascii() and text.isdigit() and len(text) < 19 else None
