"""Reads the fields and headers around a page's records for any sign that more records follow, or that none do.

Paging never acts on these signs: they only fail or prove a read. No list of names is complete, so a field counts unless
its name or value shows that it is something else. Headers count by name only, since every proxy adds opaque ones.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, Literal
from urllib.parse import unquote, urlsplit

from lakehouse_kit import redact
from lakehouse_kit.jsonpath import path_to
from tap_rest_paginated.http import urls
from tap_rest_paginated.http.response_secrets import REDACTED
from tap_rest_paginated.response.conventions import ENVELOPE, OFFSETS, count_in, is_link, normalize, to_words
from tap_rest_paginated.response.envelope import Found
from tap_rest_paginated.response.pages import Page

# These match a name as `to_words` writes it.
_UNRELATED = re.compile(
    r"rate ?limit|limit remain|quota|credit|throttl|^content (?!range)|^access control|nextjs|last (modif|updat)"
    r"|\b(retry|calls?|requests|usage|prev|previous|before|self|first|[cx]srf|auth|access|refresh|sync|delta|cached?)\b"
)
_MORE_FLAG = re.compile(r"\b(has|is)?(more|next)|truncat|exceed|overflow|capped|limited|limit reached")
_INCOMPLETE_FLAG = re.compile(r"incomplete|partial|timed out")  # false does not say that the list has ended
_END_FLAG = re.compile(
    r"^(is )?(done|complete|finished|exhausted|eof|(last|final)( page| batch)?|end of \w+|no more.*)$"
)
_NEXT_TOKEN = re.compile(r"(\bnext|continu[a-z]+) ?(page|batch)? ?(token|cursor|marker|key|id|link|ur[il]|offset|$)")
_TOKEN = re.compile(
    r"next|cursor|continu|marker|bookmark|scroll|token|resum|locator|remain|truncat|omitted"
    r"|\b(after|since|left|more|max id|last (id|key|evaluated|seen))\b"
)
_PAGE_SIZE = re.compile(r"limit|per ?page|(page|batch) ?size|\b(max|top|take)")
_PAGING = re.compile(r"pag(e|ing|ination)|offset|skip|total|count|range|\b(start|from|to|end|size|number)\b")
_DESCRIPTIVE = re.compile(
    r"\b(ok|success\w*|errors?|warnings?|status|code|messages?|msg|version|api|jsonrpc|kind|type|object|e ?tag|id|uuid"
    r"|request|trace|correlation|took|time\w*|duration|elapsed|ms|date|at|ttl|expires|generated|updated|server|host"
    r"|context|schema|query|q|params|parameters|filters?|sort\w*|order|empty|paged|unpaged|live ?mode|deprecated"
    r"|copyright|licen[cs]e|attribution|help|docs|documentation|locale|encoding|format|shards)\b"
)
# These say what the records are about. A record may have such a field too, so they do not show an envelope.
_CONTEXT = re.compile(
    r"\b(year|season|month|week|seconds|utc|region|lat|latitude|lon|lng|longitude|elevation|currency|units|amount|price"
    r"|balance|account|tenant|environment|sandbox|authenticated|build|commit|revision|checksum)\b"
)
# These two count even where the rest of the name, or the object around it, seems unrelated.
_CLEAR_FLAG = re.compile(r"^(?!.*\b(prev|previous|before)\b).*(\b(has)?more\b|truncat)")
_CLEAR_TOTAL = re.compile(r"^(?:total|num|number of) ?(\w+?)s?(?: count)?$|^(\w+?)s? (?:count|total)$")
_RECORD_NOUNS = ("count", "hit", "result", "record", "item", "row", "found")
_OTHER_HEADER = re.compile(r"account|country|request|time|session|security|speed|expir|attempt|debug|query count|parts")

_SAYS_CUT = re.compile(
    r"truncat|^(partial|incomplete)|more (results|records|rows|data|items)|limited to|showing (the )?first",
    re.IGNORECASE,
)
_TIME_OR_VERSION = re.compile(r"\d{4}-\d\d-\d\d|v?\d+(\.\d+)+$")
_OPAQUE = re.compile(r"[\d=]|[a-z][A-Z]{2}|[A-Za-z]{24}")
_EMPTY: tuple[Any, ...] = (None, False, 0, "", "null", [], {})


_Meaning = Literal["more", "maybe more", "end"]
_Sign = tuple[_Meaning | None, Found]


class Signals:
    """Sorts the fields and headers of one page by what they mean for paging."""

    def __init__(self, page: Page, *, trusts_counts: bool = True) -> None:
        """Unless it `trusts_counts`, a number under an unknown name is not taken for a possible total."""
        envelope = page.envelope
        self._response, self._outer_names, self._rows = page.response, envelope.outer_names, len(page.records)
        self._trusts_counts = trusts_counts
        by_meaning, totals = defaultdict(list), envelope.totals()
        for meaning, found in (*self._fields(envelope.body, ()), *self._headers()):
            if found.where.removesuffix(".value") not in totals:
                by_meaning[meaning].append(found)
        self.more = by_meaning["more"]  # flags and tokens whose names say that more records follow
        self.maybe_more = by_meaning["maybe more"]  # other fields and headers that could mean so
        is_only_page = (count := envelope.page_count()) and count.value == 1
        self.says_end = bool(by_meaning["end"] or envelope.has_empty_next() or is_only_page)

    def _fields(self, node: Any, path: tuple[str, ...], *, is_other: bool = False) -> Iterator[_Sign]:
        """An object that `is_other` describes something other than the list, so only a paging name counts in it."""
        if not isinstance(node, dict) or len(path) > len(self._outer_names) + 2:
            return
        for name, value in node.items():
            inner, words = (*path, name), to_words(name)
            found, is_descriptive = Found(path_to(*inner), value), is_other or bool(_DESCRIPTIVE.search(words))
            if inner == self._outer_names[: len(inner)]:
                yield from self._fields(value, inner) if inner != self._outer_names else ()
            elif value is True and _CLEAR_FLAG.search(words):
                yield "more", found
            elif self._counts_more_records(words, value):
                yield "maybe more", found
            elif _UNRELATED.search(words):
                continue
            elif isinstance(value, dict) and value:
                if _TOKEN.search(words) and not any(map(is_about_response, value.keys() - {"id"})):  # a compound key
                    yield "maybe more", found
                yield from self._fields(value, inner, is_other=is_descriptive or "id" in value)
            else:
                meaning = self._meaning(words, value, is_other=is_descriptive or bool(_CONTEXT.search(words)))
                if not (is_other and meaning == "end"):  # what has ended may be that other thing
                    yield meaning, found

    def _headers(self) -> Iterator[_Sign]:
        for name, value in self._response.headers.items():
            if words := _paging_header(name):
                if words == "content range":  # with no total, only status 206 says that this is a part
                    meaning: _Meaning | None = "maybe more" if self._response.status == 206 else None
                else:  # under a name such as Report-To or Sforce-Limit-Info, other text than a count is no token
                    is_other = not (re.fullmatch(r"[\d\s/-]+", value) or re.search(r"pag(e|in)|offset|range", words))
                    meaning = self._meaning(words, value, is_other=is_other)
                yield meaning, Found(f"the {name} header", value)

    def _counts_more_records(self, words: str, value: Any) -> bool:
        """Whether it is a count of the records, such as `total_calls` beside `calls`, and more than have come."""
        if not (self._trusts_counts and type(value) is int and value > self._rows):
            return False
        match = _CLEAR_TOTAL.match(words)
        nouns = (*_RECORD_NOUNS, *(normalize(name).removesuffix("s") for name in self._outer_names))
        return match is not None and (match[1] or match[2]) in nouns

    def _meaning(self, words: str, value: Any, *, is_other: bool) -> _Meaning | None:
        if isinstance(value, str):
            number = count_in(value)
            value = {"true": True, "false": False}.get(value.lower(), value if number is None else number)
        if _END_FLAG.search(words) and isinstance(value, bool):
            return "end" if value else "more"
        is_flag, is_next = _MORE_FLAG.search(words), _NEXT_TOKEN.search(words)
        if value in _EMPTY:
            if is_next or (is_flag and value is not None and not value) or words in ("cursor", "remaining"):
                return "end"
            is_unknown = value is False and not (is_other or _INCOMPLETE_FLAG.search(words) or words.startswith("has"))
            return "maybe more" if is_unknown else None
        if is_next or (value is True and (is_flag or _INCOMPLETE_FLAG.search(words))):
            return "more"
        return "maybe more" if self._could_mean_more(words, value, is_other=is_other) else None

    def _could_mean_more(self, words: str, value: Any, *, is_other: bool) -> bool:
        if type(value) is int and _PAGE_SIZE.search(words) and not _TOKEN.search(words):
            return value == self._rows
        if _TOKEN.search(words) or _MORE_FLAG.search(words):
            return not self._was_sent(words, value)
        if isinstance(value, list):
            return any(isinstance(item, str) and _SAYS_CUT.search(item) for item in value)
        if isinstance(value, str) and _SAYS_CUT.search(value):
            return True
        if is_other or value is True:
            return not is_other
        if type(value) is int:
            is_length = value == self._rows and normalize(words) not in OFFSETS
            is_count = 1 < value < 10**9 and not is_length  # a larger number is a time
            return is_count and self._trusts_counts and not self._was_sent(words, value)
        return isinstance(value, str) and self._is_token_or_link(value) and not self._was_sent(words, value)

    def _is_token_or_link(self, text: str) -> bool:
        if is_link(text):
            params = urls.params_of(f"?{text.partition('?')[2]}")
            added = params.items() - urls.params_of(self._response.url).items()
            return not all(_is_secret(value) for _, value in added)
        is_prose = " " in text and not text.startswith("{")
        return bool(_OPAQUE.search(text)) and not (is_prose or _TIME_OR_VERSION.match(text))

    def _was_sent(self, words: str, value: Any) -> bool:
        """Whether the response only repeats a value of the request. A number may be the same by chance."""
        call, is_text = self._response.call, isinstance(value, str)
        sent = [one for name, one in (*call.values(), *call.headers) if is_text or to_words(name) == words]
        if is_text or not _TOKEN.search(words):
            sent += unquote(urlsplit(call.url).path).split("/")
        return urls.text(value) in map(urls.text, sent) or (is_text and _is_secret(value))


def is_about_response(name: str) -> bool:
    """Whether a field with this name is about the response, and so is no part of a record."""
    words = to_words(name)
    patterns = (_UNRELATED, _MORE_FLAG, _END_FLAG, _TOKEN, _PAGE_SIZE, _PAGING, _DESCRIPTIVE)
    return bool(ENVELOPE.search(normalize(name))) or any(one.search(words) for one in patterns)


def _is_secret(text: str) -> bool:
    """Whether it is a secret that we sent, or what stands for one in a raw page."""
    return text.startswith(REDACTED) or redact(text, "") == ""


@lru_cache(1000)
def _paging_header(name: str) -> str | None:
    """The words of a header's name, if they have to do with paging."""
    words = to_words(name).removeprefix("x ")
    patterns = (_MORE_FLAG, _INCOMPLETE_FLAG, _END_FLAG, _TOKEN, _PAGE_SIZE, _PAGING)
    is_paging = any(pattern.search(words) for pattern in patterns)
    is_other = _UNRELATED.search(words) or (_OTHER_HEADER.search(words) and not _MORE_FLAG.search(words))
    return words if is_paging and not is_other else None
