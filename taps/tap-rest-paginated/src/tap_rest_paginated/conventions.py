"""The usual names under which APIs put their records, totals, next links and errors."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from requests.utils import parse_header_links

from tap_rest_paginated.paths import path_to

# Names are compared in lower case, with letters and digits only. The likeliest comes first.
# fmt: off
RECORDS = ("results", "data", "items", "value", "records", "values", "rows", "content", "entries")
PAGE_SIZES = ("limit", "perpage", "pagesize", "maxresults", "top", "size", "count", "take", "first")
_ENVELOPES = ("meta", "metadata", "pagination", "paging", "page", "pageinfo", "info", "links", "cursors",
              "responsemetadata", "next", "nextpage", "data", "result", "response", "d")
_TOTALS = ("totalcount", "totalrecords", "totalitems", "totalresults", "totalentries", "totalelements",
           "totalrows", "totalsize", "odatacount", "total", "count")
_TOTAL_HEADERS = ("X-Total-Count", "Total-Count", "X-Total", "X-WP-Total")
_LINKS = ("next", "nexturl", "nextlink", "odatanextlink", "nextpageurl", "nextrecordsurl", "nextpage",
          "nexthref", "nextpageuri")
_CURSORS = ("nextcursor", "nextpagetoken", "nexttoken", "continuationtoken", "aftercursor", "endcursor",
            "nextoffset", "nextpage", "next", "cursor", "after")
_MORE_FLAGS = {"hasmore": True, "hasnext": True, "hasnextpage": True, "more": True, "hasmorepages": True,
               "islast": False, "islastpage": False, "last": False, "done": False}
_PAGE_COUNTS = ("totalpages", "pagecount", "lastpage", "numpages", "pages")
_PAGE_NUMBERS = ("page", "currentpage", "pagenumber")
# fmt: on
_URL = re.compile(r"https?://|\.{0,2}/|[\w./-]*\?\S*=", re.IGNORECASE)


def plain(name: str) -> str:
    return "".join(filter(str.isalnum, name)).lower()


def count_in(value: object) -> int | None:
    text = str(value)
    return int(text) if text.isascii() and text.isdigit() and len(text) < 19 else None


def next_in_link_header(headers: Mapping[str, str]) -> str | None:
    # Split only between links: a URL may itself hold commas and semicolons.
    for url, rest in re.findall(r"<([^>]*)>([^<]*)", headers.get("Link", "")):
        link = parse_header_links(f"<>{rest.rstrip(', ').lower()}")[0]
        if "next" in link.get("rel", "").split():
            return str(url)
    return None


def reports_error(body: Any) -> bool:
    """Whether a body that came with status 200 says that the request failed."""
    if not isinstance(body, dict):
        return False
    error = body.get("error") or body.get("errors")
    return (
        (bool(error) and str(error).lower() not in ("false", "none", "ok", "0"))
        or body.get("ok") is False
        or body.get("success") is False
        or str(body.get("status")).lower() in ("error", "fail")
    )


@dataclass(frozen=True)
class Found:
    where: str
    value: Any


class Envelope:
    """What a response says about itself, beside its records."""

    def __init__(self, body: Any, headers: Mapping[str, str]) -> None:
        self._headers = headers
        self._members = list(_members(body, ()))

    def totals(self) -> dict[str, int]:
        """Each count under a usual name, by where it is, the likeliest first."""
        found = [Found(f"the {name} header", self._headers.get(name)) for name in _TOTAL_HEADERS]
        counts = {item.where: count_in(item.value) for item in (*found, *self._named(_TOTALS))}
        return {where: count for where, count in counts.items() if count is not None}

    def next_link(self) -> Found | None:
        if link := next_in_link_header(self._headers):
            return Found("the Link header", link)
        for item in self._named(_LINKS):
            for member in ("href", "url", "uri", "link") if isinstance(item.value, dict) else ():
                if _URL.match(str(item.value.get(member))):
                    return Found(f"{item.where}.{member}", item.value[member])
            if isinstance(item.value, str) and _URL.match(item.value):
                return item
        for item in self._named(("links",)):
            for link in item.value if isinstance(item.value, list) else ():
                if isinstance(link, dict) and link.get("rel") == "next" and link.get("href"):
                    return Found(f"{item.where}[?@.rel=='next'].href", link["href"])
        return None

    def cursor(self) -> Found | None:
        for item in self._named(_CURSORS):
            if type(item.value) in (str, int) and item.value:
                return item
        return None

    def has_more(self) -> Found | None:
        """A flag under a usual name, as whether more pages follow."""
        for name, meaning in _MORE_FLAGS.items():
            for item in self._named((name,)):
                if isinstance(item.value, bool):
                    return Found(item.where, item.value is meaning)
        return None

    def pages_left(self) -> Found | None:
        """The page count, if the page number, or else 1, is below it."""
        number = next((item.value for item in self._named(_PAGE_NUMBERS) if type(item.value) is int), 1)
        counts = (item for item in self._named(_PAGE_COUNTS) if type(item.value) is int)
        return next((item for item in counts if item.value > number), None)

    def closes_links(self) -> bool:
        """Whether the response has a place for the next page, and it is empty."""
        return "Link" in self._headers or any(not item.value for item in self._named(_LINKS + _CURSORS))

    def _named(self, names: tuple[str, ...]) -> Iterator[Found]:
        for name in names:
            yield from (Found(path_to(*path), value) for key, path, value in self._members if key == name)


def _members(node: Any, path: tuple[str, ...]) -> Iterator[tuple[str, tuple[str, ...], Any]]:
    if isinstance(node, dict) and len(path) < 3:
        members = [(plain(name), (*path, name), value) for name, value in node.items()]
        yield from members
        for key, inner_path, value in members:
            if key in _ENVELOPES:
                yield from _members(value, inner_path)
