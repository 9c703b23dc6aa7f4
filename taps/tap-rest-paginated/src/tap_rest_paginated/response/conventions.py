"""The usual names under which APIs put their records, totals, next links and errors."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any

from requests.utils import parse_header_links

from lakehouse_kit.jsonpath import path_to

# Names are compared in lower case, with letters and digits only. The likeliest comes first.
# fmt: off
RECORDS = ("results", "data", "items", "value", "records", "values", "rows", "content", "entries")
PAGE_SIZES = ("limit", "perpage", "pagesize", "maxresults", "top", "size", "count", "take", "first")
OFFSETS = ("offset", "skip", "start", "startat", "startindex", "from", "pageoffset", "sysparmoffset", "resultoffset")
PAGE_NUMBERS = ("page", "pagenumber", "pageno", "pagenum", "pageindex", "currentpage", "p")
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
_ENVELOPE = re.compile(r"pag(e|ing|ination)|meta|info|link|cursor|^(next|data|additionaldata|result|response|d)$")
_URL = re.compile(r"https?://|\.{0,2}/|[\w./-]*\?\S*=", re.IGNORECASE)


@lru_cache(10_000)
def plain(name: str) -> str:
    return "".join(filter(str.isalnum, name)).lower()


@lru_cache(10_000)
def words(name: str) -> str:
    """`nextPageToken` and `next_page_token` as `next page token`."""
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)).lower()


def is_envelope_name(name: str) -> bool:
    return bool(_ENVELOPE.search(plain(name)))


def is_link(text: str) -> bool:
    return bool(_URL.match(text))


def is_position(name: str, value: str) -> bool:
    """Whether a parameter is an offset or a page number. `from` and `start` may also be a date or a time."""
    number = count_in(value)
    return plain(name) in OFFSETS + PAGE_NUMBERS and number is not None and number < 10**7


def count_in(value: object) -> int | None:
    text = str(value)
    return int(text) if text.isascii() and text.isdigit() and len(text) < 19 else None


def size_param(values: Iterable[tuple[str, Any]], rows: int) -> str | None:
    """The parameter that asks for just this many rows."""
    return next((name for name, value in values if str(value) == str(rows) and plain(name) in PAGE_SIZES), None)


def steps_by_position(before: Iterable[tuple[str, Any]], after: Iterable[tuple[str, Any]]) -> bool:
    """Whether an offset or a page number is among what differs between two requests."""
    earlier = dict(before)
    changed = (name for name, value in after if value != earlier.get(name) and count_in(value) is not None)
    return any(plain(name) in OFFSETS + PAGE_NUMBERS for name in changed)


def adds_token(first: Iterable[tuple[str, Any]], later: Iterable[tuple[str, Any]]) -> bool:
    """Whether a later request has text of the API's own, such as a signature, which may be good for only one use."""
    earlier = dict(first)
    return any(isinstance(value, str) and value != earlier.get(name) and not value.isdigit() for name, value in later)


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


def verdict(body: Any) -> dict[str, Any]:
    """The members with which an API may say how a request went."""
    members = body.items() if isinstance(body, dict) else ()
    return {name: value for name, value in members if value and plain(name) in ("status", "code", "message", "msg")}


@dataclass(frozen=True)
class Found:
    where: str
    value: Any


class Envelope:
    """What a response says about itself, beside its records. `holders` are the names on the way to those."""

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
                if _URL.match(str(item.value.get(member))):
                    return Found(f"{item.where}.{member}", item.value[member])
            if isinstance(item.value, str) and _URL.match(item.value):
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

    def counts_from_zero(self) -> bool:
        return any(str(item.value) == "0" for item in self._named(("number", "page", "pagenumber")))

    def counts_from_one(self, offset_name: str) -> bool:
        return any(str(item.value) == "1" for item in self._named((plain(offset_name),)))

    def closes_links(self) -> bool:
        """Whether the response has a place for the next page, and it is empty."""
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
            if inner != holders and (inner == holders[: len(inner)] or _ENVELOPE.search(key)):
                yield from _members(value, inner, holders)
