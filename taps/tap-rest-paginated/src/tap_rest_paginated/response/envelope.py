"""Reads totals, next links and errors beside a response's records. Paging acts on them, so only exact names count."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

from requests.utils import parse_header_links

from lakehouse_kit.jsonpath import path_to
from tap_rest_paginated.response.conventions import ENVELOPE, count_in, is_link, plain

# Names are as `plain` writes them. The likeliest comes first.
# fmt: off
_TOTALS = ("totalcount", "totalrecords", "totalitems", "totalresults", "totalentries", "totalelements",
           "totalrows", "totalsize", "odatacount", "total", "count")
_TOTAL_HEADERS = ("X-Total-Count", "Total-Count", "X-Total", "X-WP-Total", "Content-Range")
_LINKS = ("next", "nexturl", "nextlink", "odatanextlink", "nextpageurl", "nextrecordsurl", "nextpage",
          "nexthref", "nextpageuri")
_CURSORS = ("nextcursor", "nextpagetoken", "nexttoken", "continuationtoken", "continue", "aftercursor",
            "endcursor", "nextoffset", "nextpage", "next")
_VAGUE_CURSORS = ("cursor", "after")  # some APIs have these on their last page too
_CURSOR_HEADERS = ("X-Next-Page", "X-Next-Cursor", "X-MS-Continuation", "X-MS-ContinuationToken")
_MORE_FLAGS = {"hasmore": True, "hasnext": True, "hasnextpage": True, "more": True, "hasmorepages": True,
               "moreitemsincollection": True, "islast": False, "islastpage": False, "last": False,
               "endofstream": False}
_PAGE_COUNTS = ("totalpages", "pagecount", "lastpage", "numpages", "nbpages", "pages")
_PAGE_COUNT_HEADERS = ("X-Total-Pages", "X-WP-TotalPages")
# fmt: on


class Found(NamedTuple):
    where: str
    value: Any


class Envelope:
    """Indexes the fields and headers beside the records. `holders` are the names on the path to the records."""

    def __init__(self, body: Any, headers: Mapping[str, str], holders: Sequence[str] = ()) -> None:
        self.body = body
        self.holders = tuple(holders)
        # Most lookups miss, which is slow in a case-insensitive mapping.
        self._headers = {name: headers[name] for name in _known_headers(tuple(headers))}
        self._members: dict[str, list[tuple[tuple[str, ...], Any]]] = {}  # paths and values, by plain name
        for name, path, value in _members(body, (), self.holders):
            self._members.setdefault(name, []).append((path, value))

    def names(self) -> list[str]:
        return [path[-1] for members in self._members.values() for path, _ in members]

    def totals(self) -> dict[str, int]:
        """Each count under a usual name, by where it is, the likeliest first."""
        counts = {item.where: count_in(item.value.rpartition("/")[2]) for item in self._in_headers(_TOTAL_HEADERS)}
        for item in self._named(_TOTALS):
            counts[item.where] = count_in(item.value.get("value") if isinstance(item.value, dict) else item.value)
        return {where: count for where, count in counts.items() if count is not None}

    def next_link(self) -> Found | None:
        if link := next_in_link_header(self._headers):
            return Found("the Link header", link)
        for item in self._named(_LINKS):
            for member in ("href", "url", "uri", "link") if isinstance(item.value, dict) else ():
                if is_link(str(item.value.get(member))):
                    return Found(f"{item.where}.{member}", item.value[member])
            if isinstance(item.value, str) and is_link(item.value):
                return item
        for item in self._named(("links", "link")):
            for link in item.value if isinstance(item.value, list) else ():
                for relation, url in product(("rel", "relation"), ("href", "url", "uri")):
                    if isinstance(link, dict) and link.get(relation) == "next" and link.get(url):
                        return Found(f"{item.where}[?@.{relation}=='next'].{url}", link[url])
        return None

    def cursor(self, *, vague: bool = True) -> Found | None:
        tokens = (item for item in self._named(("offset",)) if count_in(item.value) is None)
        found = (*self._named(_CURSORS + _VAGUE_CURSORS if vague else _CURSORS), *tokens)
        live = (item for item in found if type(item.value) in (str, int) and item.value)
        return next(live, None) or next(self._in_headers(_CURSOR_HEADERS), None)

    def has_more(self) -> Found | None:
        """A flag under a usual name, as whether more pages follow."""
        for name in filter(self._members.__contains__, _MORE_FLAGS):
            for item in self._named((name,)):
                spelled = str(item.value).lower()
                if spelled in ("true", "false") or (name.startswith("has") and spelled in ("0", "1")):
                    return Found(item.where, (spelled in ("true", "1")) is _MORE_FLAGS[name])
        return None

    def next_number(self) -> Found | None:
        found = (*self._named(("nextpage",)), *self._in_headers(("X-Next-Page",)))
        return next((item for item in found if count_in(item.value)), None)

    def page_count(self) -> Found | None:
        found = (*self._named(_PAGE_COUNTS), *self._in_headers(_PAGE_COUNT_HEADERS))
        return next((Found(item.where, count) for item in found if (count := count_in(item.value))), None)

    def has_number(self, number: int, *names: str) -> bool:
        return any(str(item.value) == str(number) for item in self._named(tuple(map(plain, names))))

    def closes_links(self) -> bool:
        """Whether the response has a field for the next page, and it is empty."""
        paging_links = re.search(r"rel=.?(first|prev|last)", self._headers.get("Link", ""))
        return bool(paging_links) or any(not item.value for item in self._named(_LINKS + _CURSORS))

    def _named(self, names: tuple[str, ...]) -> Iterator[Found]:
        for name in filter(self._members.__contains__, names):
            yield from (Found(path_to(*path), value) for path, value in self._members[name])

    def _in_headers(self, names: tuple[str, ...]) -> Iterator[Found]:
        return (Found(f"the {name} header", self._headers[name]) for name in names if self._headers.get(name))


@lru_cache(100)
def _known_headers(names: tuple[str, ...]) -> list[str]:
    """Those of them that this module reads, as it spells them."""
    present = set(map(str.lower, names))
    return [one for one in ("Link", *_TOTAL_HEADERS, *_CURSOR_HEADERS, *_PAGE_COUNT_HEADERS) if one.lower() in present]


def _members(node: Any, path: tuple[str, ...], holders: tuple[str, ...]) -> Iterator[tuple[str, tuple[str, ...], Any]]:
    if isinstance(node, dict) and len(path) < len(holders) + 3:
        members = [(plain(name), (*path, name), value) for name, value in node.items()]
        yield from members
        for key, inner, value in members:
            if inner != holders and (inner == holders[: len(inner)] or ENVELOPE.search(key)):
                yield from _members(value, inner, holders)


def next_in_link_header(headers: Mapping[str, str]) -> str | None:
    # Split only between links: a URL may itself hold commas and semicolons.
    for url, rest in re.findall(r"<([^>]*)>([^<]*)", headers.get("Link", "")):
        link = parse_header_links(f"<>{rest.rstrip(', ').lower()}")[0]
        if "next" in link.get("rel", "").split():
            return str(url)
    return None


def reports_error(body: Any) -> bool:
    """Whether a body that came with status 200 says that the request failed."""
    members = {plain(name): value for name, value in body.items()} if isinstance(body, dict) else {}
    error = members.get("error") or members.get("errors") or members.get("errormessage")
    return (
        (bool(error) and str(error).lower() not in ("false", "none", "ok", "0"))
        or any(members.get(name) is False for name in ("ok", "success"))
        or str(members.get("status")).lower() in ("error", "fail", "failed", "failure", "false")
    )


def status_fields(body: Any) -> dict[str, Any]:
    """The members with which an API may say how a request went."""
    members = body.items() if isinstance(body, dict) else ()
    return {name: value for name, value in members if value and plain(name) in ("status", "code", "message", "msg")}
