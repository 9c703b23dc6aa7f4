"""Finds the `pagination` setting to suggest when a response shows more records than the stream's settings reach.

The names in the request and the response give the candidates. The API is asked for each one's second page, so that
the suggestion is one that it really takes. The stream fails either way: a guess never loads a row.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from urllib.parse import urlsplit

from msgspec import to_builtins
from msgspec.structs import replace

from lakehouse_kit import ConnectorError
from lakehouse_kit.jsonpath import path_to
from tap_rest_paginated.http import urls
from tap_rest_paginated.http.calls import Call, Location
from tap_rest_paginated.http.http_errors import DeadlineError, TransientError
from tap_rest_paginated.pagination.paginators import Cursor, LinkHeader, NextUrl, Offset, PageNumber, Paginator
from tap_rest_paginated.pagination.seen_rows import Identity
from tap_rest_paginated.response.conventions import (
    PAGE_NUMBERS,
    PAGE_SIZES,
    POSITIONS,
    count_in,
    is_link,
    normalize,
    to_words,
)
from tap_rest_paginated.response.envelope import Found
from tap_rest_paginated.response.pages import Page
from tap_rest_paginated.response.paging_signals import Signals

MAX_PROBES = 12
ReadRows = Callable[[Call], list[Identity]]

# By a name in the request or the response, the offsets or page numbers that APIs pair with it.
_PAIRED_NAMES = {
    "$top": ("$skip",),
    "@odata.context": ("$skip",),
    "top": ("skip",),
    "take": ("skip",),
    "maxresults": ("startAt",),
    "resultrecordcount": ("resultOffset",),
    "exceededtransferlimit": ("resultOffset",),
    "sysparm_limit": ("sysparm_offset",),
    "$limit": ("$offset",),
    "_limit": ("_start", "_page"),
    "page[limit]": ("page[offset]",),
    "page[size]": ("page[number]",),
    "rows": ("start",),
    "numfound": ("start",),
    "size": ("from", "page"),
}
_USUAL_POSITIONS = ("offset", "page", "skip", "$skip", "start", "pageNumber")
_ALWAYS_SHOWN = ("type", "next_path", "offset_param", "page_param", "cursor_path", "cursor_param")


def suggest_pagination(page: Page, read: ReadRows | None) -> str:
    """Return the setting as text. `read` gets the rows of a request, and is given if `page` is the first."""
    if link := page.envelope.next_link():
        return _as_setting(NextUrl(next_path=link.where) if link.where.startswith("$") else LinkHeader())
    candidates = list(islice(dict.fromkeys(_candidates(page)), MAX_PROBES))
    if read and (tested := _first_that_works(candidates, page, read)):
        return _as_setting(tested)
    return f"{_as_setting(candidates[0])}, or as the API's docs name its paging"


def _first_that_works(candidates: list[Paginator], page: Page, read: ReadRows) -> Paginator | None:
    """Return the first that gets new rows, or else the first that the API does not ignore."""

    def second_page(paginator: Paginator) -> list[Identity] | None:
        try:
            following = paginator.after(paginator.first(page.response.call), page)
            return read(following.call) if following else None
        except ConnectorError as error:
            # A rate limit ends the search. So does a missed deadline, since each further request could take as long.
            if isinstance(error, DeadlineError) or (isinstance(error, TransientError) and error.status in (403, 429)):
                raise
            return None

    understood = None
    with suppress(ConnectorError):
        first_rows = read(page.response.call)
        for candidate in candidates:
            if (rows := second_page(candidate)) is None:
                continue
            if rows and rows[-1] not in first_rows:
                if isinstance(candidate, PageNumber):
                    from_zero = replace(candidate, start=0)
                    return from_zero if set(second_page(from_zero) or ()) - set(first_rows) else candidate
                return candidate
            if rows[:1] != first_rows[:1]:
                understood = understood or candidate
    return understood


def _candidates(page: Page) -> Iterator[Paginator]:
    """Yield the paginators that the names suggest, the likeliest first."""
    signals, envelope = Signals(page), page.envelope
    signs = [*filter(None, [envelope.cursor()]), *signals.more, *signals.maybe_more]
    flags = (sign for sign in signals.more if str(sign.value).lower() == "true")
    flag = None if envelope.has_more() else next(flags, None)
    location, prefix = _location(page)
    tokens = [sign for sign in signs if isinstance(sign.value, str) and sign.value.lower() not in ("true", "false")]
    for token in tokens[:2]:
        if count_in(token.value) is None or not re.search(r"(?i)(page|offset)$", _name(token)):
            yield from _cursors(token, flag, page)
    positions = _position_names(page, signs)
    for name in positions[:1]:
        yield _numbered(name, page)
    if page.records and "id" in page.records[-1] and envelope.outer_names and envelope.has_more():
        last_id = f"{path_to(*envelope.outer_names)}[-1].id"
        for name in ("starting_after", "after"):
            yield Cursor(cursor_path=last_id, cursor_param=prefix + name, location=location)
    for sign in signs[:1]:
        if count_in(sign.value) is not None:
            yield from islice(_cursors(sign, flag, page), 2)
    for name in positions[1:]:
        yield _numbered(name, page)


def _cursors(token: Found, flag: Found | None, page: Page) -> Iterator[Paginator]:
    call = page.response.call
    if isinstance(token.value, str) and is_link(token.value):
        # A link to any other path may do something, so it is not tried.
        if token.value.partition("?")[0] in ("", urlsplit(call.url).path, urls.shown(call.url)):
            yield NextUrl(next_path=_selector(token))
        return
    name, (location, prefix) = _name(token), _location(page)
    bare = re.sub(r"(?i)^(x-)?_?(next|end)?[-_]?", "", name)
    bare = bare[:1].lower() + bare[1:]
    names = [name, bare] if bare in ("", "token") else [bare, name]
    cursor = Cursor(cursor_path=_selector(token), has_more_path=_selector(flag) if flag else None, location=location)
    for param in filter(None, (*names, "_".join(to_words(bare).split()), "cursor", "after")):
        yield replace(cursor, cursor_param=prefix + param)
    if not token.where.startswith("$"):
        yield replace(cursor, cursor_param=name, location="header")


def _position_names(page: Page, signs: list[Found]) -> list[str]:
    """Return what the API may call its offset or its page number."""
    envelope = page.envelope
    seen = [*(name for name, _ in page.response.call.values()), *envelope.names(), *map(_name, signs)]
    names = [name for name in seen if normalize(name) in POSITIONS]
    names = [name for name in names if name not in ("from", "start") or name in envelope.names()]  # or a date filter
    names += [paired for name in seen for paired in _PAIRED_NAMES.get(name.lower(), ())]
    if envelope.page_count() or any("page" in name.lower() for name in seen):
        names.append("page")
    return list(dict.fromkeys((*names, *_USUAL_POSITIONS)))


def _numbered(name: str, page: Page) -> Paginator:
    location, prefix = _location(page)
    if normalize(name) in PAGE_NUMBERS:
        start = 0 if page.envelope.has_number(0, "number", "page", "pagenumber") else None
        return PageNumber(page_param=prefix + name, start=start, location=location)
    return Offset(offset_param=prefix + name, start=int(page.envelope.has_number(1, name)), location=location)


def _location(page: Page) -> tuple[Location, str]:
    """Return where paging values go, and the prefix of their names there."""
    call = page.response.call
    in_query = any(normalize(name) in PAGE_SIZES for name in urls.params_of(call.url))
    if in_query or not (call.body or "").lstrip().startswith("{"):
        return "query", ""
    members = dict(call.at("").values())
    return "body", "variables." if "variables" in members or "{" in str(members.get("query")) else ""


def _name(found: Found) -> str:
    return str(re.findall(r"[^.'\[\]]+", _selector(found))[-1])


def _selector(found: Found) -> str:
    return found.where if found.where.startswith("$") else f"Headers.{found.where.split()[1]}"


def _as_setting(paginator: Paginator) -> str:
    defaults = to_builtins(type(paginator)())
    settings = [
        f"{name}: {value if str(value).isidentifier() else json.dumps(value)}"
        for name, value in to_builtins(paginator).items()
        if value != defaults[name] or name in _ALWAYS_SHOWN
    ]
    return "pagination: {" + ", ".join(settings) + "}"
