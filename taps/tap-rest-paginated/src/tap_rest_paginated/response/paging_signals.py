"""Reads the fields and headers around a page's records for any sign that more records follow, or that none do.

Paging never acts on these signs: they only fail or prove a read. No list of names is complete, so a field counts unless
its name or value shows that it is something else. Headers count by name only, since every proxy adds opaque ones.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import Any
from urllib.parse import unquote, urlsplit

from lakehouse_kit import redact
from lakehouse_kit.jsonpath import path_to
from tap_rest_paginated.http import urls
from tap_rest_paginated.http.calls import Response
from tap_rest_paginated.http.response_secrets import REDACTED
from tap_rest_paginated.response.conventions import ENVELOPE, OFFSETS, count_in, is_link, plain, to_words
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


class _Meaning(Enum):
    MORE = auto()
    MAYBE_MORE = auto()
    END = auto()


@dataclass(frozen=True)
class Signals:
    more: list[Found]  # flags and tokens whose names say that more records follow
    maybe_more: list[Found]  # other fields and headers that could mean so
    says_end: bool  # a flag, an empty next link or a page count says that this page is the last


def read_signals(page: Page, *, trusts_counts: bool = True) -> Signals:
    """Unless it `trusts_counts`, a number under an unknown name is not taken for a possible total."""
    envelope = page.envelope
    classifier = _Classifier(page.response, envelope.holders, len(page.records), trusts_counts)
    found: dict[_Meaning, list[Found]] = {meaning: [] for meaning in _Meaning}
    totals = envelope.totals()
    for meaning, item in (*classifier.fields(envelope.body, ()), *classifier.headers()):
        if item.where.removesuffix(".value") not in totals:
            found[meaning].append(item)
    count = envelope.page_count()
    says_end = bool(found[_Meaning.END]) or envelope.closes_links() or bool(count and count.value == 1)
    return Signals(found[_Meaning.MORE], found[_Meaning.MAYBE_MORE], says_end)


def is_about_response(name: str) -> bool:
    """Whether a field with this name is about the response, and so is no part of a record."""
    words = to_words(name)
    patterns = (_UNRELATED, _MORE_FLAG, _END_FLAG, _TOKEN, _PAGE_SIZE, _PAGING, _DESCRIPTIVE)
    return bool(ENVELOPE.search(plain(name))) or any(one.search(words) for one in patterns)


@dataclass(frozen=True)
class _Classifier:
    """Finds what each field and header of one response means for paging."""

    response: Response
    holders: tuple[str, ...]
    rows: int
    trusts_counts: bool

    def fields(self, node: Any, path: tuple[str, ...], *, by_name: bool = False) -> Iterator[tuple[_Meaning, Found]]:
        """With `by_name`, the object describes something else, so only a paging name counts in it."""
        if not isinstance(node, dict) or len(path) > len(self.holders) + 2:
            return
        for name, value in node.items():
            inner, words = (*path, name), to_words(name)
            if inner == self.holders[: len(inner)]:
                yield from self.fields(value, inner) if inner != self.holders else ()
            elif value is True and _CLEAR_FLAG.search(words):
                yield _Meaning.MORE, Found(path_to(*inner), value)
            elif self._counts_more_records(words, value):
                yield _Meaning.MAYBE_MORE, Found(path_to(*inner), value)
            elif _UNRELATED.search(words):
                continue
            elif isinstance(value, dict) and value:
                if _TOKEN.search(words) and not any(map(is_about_response, value.keys() - {"id"})):  # a compound key
                    yield _Meaning.MAYBE_MORE, Found(path_to(*inner), value)
                is_other = by_name or "id" in value or bool(_DESCRIPTIVE.search(words))
                yield from self.fields(value, inner, by_name=is_other)
            else:
                is_other = by_name or bool(_DESCRIPTIVE.search(words) or _CONTEXT.search(words))
                meaning = self._meaning(words, value, by_name=is_other)
                if meaning and not (by_name and meaning is _Meaning.END):  # what has ended may be that other thing
                    yield meaning, Found(path_to(*inner), value)

    def headers(self) -> Iterator[tuple[_Meaning, Found]]:
        for name in self.response.headers:
            if words := _paging_header(name):
                value = self.response.headers[name]
                if words == "content range":  # with no total, only status 206 says that this is a part
                    meaning = _Meaning.MAYBE_MORE if self.response.status == 206 else None
                else:  # under a name such as Report-To or Sforce-Limit-Info, other text than a count is no token
                    is_count = re.fullmatch(r"[\d\s/-]+", value)
                    is_other = not (is_count or re.search(r"pag(e|in)|offset|range", words))
                    meaning = self._meaning(words, value, by_name=is_other)
                if meaning:
                    yield meaning, Found(f"the {name} header", value)

    def _counts_more_records(self, words: str, value: Any) -> bool:
        """Whether it is a count of the records, such as `total_calls` beside `calls`, and more than have come."""
        if not (self.trusts_counts and type(value) is int and value > self.rows):
            return False
        match = _CLEAR_TOTAL.match(words)
        nouns = (*_RECORD_NOUNS, *(plain(name).removesuffix("s") for name in self.holders))
        return match is not None and (match[1] or match[2]) in nouns

    def _meaning(self, words: str, value: Any, *, by_name: bool) -> _Meaning | None:
        if isinstance(value, str):
            number = count_in(value)
            value = {"true": True, "false": False}.get(value.lower(), value if number is None else number)
        if _END_FLAG.search(words) and isinstance(value, bool):
            return _Meaning.END if value else _Meaning.MORE
        is_flag, is_next = _MORE_FLAG.search(words), _NEXT_TOKEN.search(words)
        if value in _EMPTY:
            if is_next or (is_flag and value is not None and not value) or words in ("cursor", "remaining"):
                return _Meaning.END
            is_unknown = value is False and not (by_name or _INCOMPLETE_FLAG.search(words) or words.startswith("has"))
            return _Meaning.MAYBE_MORE if is_unknown else None
        if is_next or (value is True and (is_flag or _INCOMPLETE_FLAG.search(words))):
            return _Meaning.MORE
        return _Meaning.MAYBE_MORE if self._could_mean_more(words, value, by_name=by_name) else None

    def _could_mean_more(self, words: str, value: Any, *, by_name: bool) -> bool:
        if type(value) is int and _PAGE_SIZE.search(words) and not _TOKEN.search(words):
            return value == self.rows
        if _TOKEN.search(words) or _MORE_FLAG.search(words):
            return not self._was_sent(words, value)
        if isinstance(value, list):
            return any(isinstance(item, str) and _SAYS_CUT.search(item) for item in value)
        if isinstance(value, str) and _SAYS_CUT.search(value):
            return True
        if by_name or value is True:
            return not by_name
        if type(value) is int:
            is_length = value == self.rows and plain(words) not in OFFSETS
            is_count = 1 < value < 10**9 and not is_length  # a larger number is a time
            return is_count and self.trusts_counts and not self._was_sent(words, value)
        return isinstance(value, str) and self._is_token_or_link(value) and not self._was_sent(words, value)

    def _is_token_or_link(self, text: str) -> bool:
        if is_link(text):
            params = urls.params_of(f"?{text.partition('?')[2]}")
            added = params.items() - urls.params_of(self.response.url).items()
            return not all(_is_secret(value) for _, value in added)
        is_prose = " " in text and not text.startswith("{")
        return bool(_OPAQUE.search(text)) and not (is_prose or _TIME_OR_VERSION.match(text))

    def _was_sent(self, words: str, value: Any) -> bool:
        """Whether the response only repeats a value of the request. A number may be the same by chance."""
        call, is_text = self.response.call, isinstance(value, str)
        sent = [one for name, one in (*call.values(), *call.headers) if is_text or to_words(name) == words]
        if is_text or not _TOKEN.search(words):
            sent += unquote(urlsplit(call.url).path).split("/")
        return urls.text(value) in map(urls.text, sent) or (is_text and _is_secret(value))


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
