"""One small class per way of paging. Each only decides which request comes next."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import msgspec

from lakehouse_kit import ConnectorError
from lakehouse_kit.settings import Positive
from tap_rest_paginated import conventions, urls
from tap_rest_paginated.pages import Page
from tap_rest_paginated.paths import find_one

Count = Annotated[int, msgspec.Meta(ge=0)]


@dataclass(frozen=True)
class Request:
    url: str
    position: int = 0  # the offset or the page number
    overlap: int = 0  # how many of its first rows the page before it has already shown
    stride: int = 0  # the most rows that a page has held


class Paginator(msgspec.Struct, frozen=True, kw_only=True, tag_field="type"):
    #: The tap numbers the pages itself, and may so ask for one that is past the end.
    counts: ClassVar[bool] = False
    #: A delete behind the reader can move unread rows onto pages that were read.
    slides: ClassVar[bool] = True
    #: What to check when paging ends early.
    setting: ClassVar[str] = "pagination"

    def first(self, url: str) -> Request:
        return Request(url)

    def after(self, request: Request, page: Page) -> Request | None:
        raise NotImplementedError

    def before(self, first: Request) -> str | None:
        """A page that may lie before the first one, if the settings leave that open."""
        return None

    def is_last(self, page: Page) -> bool:
        """Whether the page says outright that none follows."""
        flag = page.envelope.has_more()
        return flag is not None and not flag.value


def _follow(page: Page, link: object) -> Request | None:
    if link is None or link is False or link == "":
        return None
    if not isinstance(link, str):
        raise ConnectorError("pagination.next_path names something other than a URL. For a token, use type cursor.")
    return Request(urls.resolve(page.response.url, link))


class Automatic(Paginator, frozen=True, tag="auto"):
    """In force when the stream has no `pagination`."""

    def after(self, request: Request, page: Page) -> Request | None:
        link = page.envelope.next_link()
        return _follow(page, link and link.value)


class NextUrl(Paginator, frozen=True, tag="next_url"):
    setting = "pagination.next_path"

    next_path: str = "$.next"

    def after(self, request: Request, page: Page) -> Request | None:
        return _follow(page, find_one(self.next_path, page.response.body))


class LinkHeader(Paginator, frozen=True, tag="link_header"):
    def after(self, request: Request, page: Page) -> Request | None:
        return _follow(page, conventions.next_in_link_header(page.response.headers))


class Offset(Paginator, frozen=True, tag="offset"):
    counts = True
    setting = "pagination.offset_param, or set pagination.overlap to false if the API takes only round offsets"

    offset_param: str = "offset"
    limit_param: str = "limit"
    page_size: Positive | None = None
    start: Count = 0
    overlap: bool = True

    def first(self, url: str) -> Request:
        size = {self.limit_param: self.page_size} if self.page_size else {}
        return Request(urls.with_params(url, {**size, self.offset_param: self.start}), self.start)

    def after(self, request: Request, page: Page) -> Request:
        # The step is what came, not what was asked for: the API may cap the size without saying so.
        # Each page starts on the last row of the one before, which shows whether rows have moved.
        rows, stride = len(page.records), max(request.stride, len(page.records))
        if rows > request.overlap:
            overlap = int(self.overlap and rows > 1)
            position = request.position + rows - overlap
        elif request.overlap and not rows:  # some APIs answer only at the offsets where their pages start
            overlap, position = 0, request.position + request.overlap
        else:
            overlap, position = 0, request.position + (stride or self.page_size or 1)
        return Request(urls.with_params(request.url, {self.offset_param: position}), position, overlap, stride)


class PageNumber(Paginator, frozen=True, tag="page"):
    counts = True
    setting = "pagination.page_param and pagination.start"

    page_param: str = "page"
    start: Count | None = None
    size_param: str = "per_page"
    page_size: Positive | None = None

    def first(self, url: str) -> Request:
        size = {self.size_param: self.page_size} if self.page_size else {}
        number = 1 if self.start is None else self.start
        return Request(urls.with_params(url, {**size, self.page_param: number}), number)

    def before(self, first: Request) -> str | None:
        return urls.with_params(first.url, {self.page_param: 0}) if self.start is None else None

    def after(self, request: Request, page: Page) -> Request:
        number, stride = request.position + 1, max(request.stride, len(page.records))
        return Request(urls.with_params(request.url, {self.page_param: number}), number, stride=stride)


class Cursor(Paginator, frozen=True, tag="cursor"):
    slides = False
    setting = "pagination.cursor_path and pagination.cursor_param"

    cursor_path: str = "$.next_cursor"
    cursor_param: str = "cursor"
    has_more_path: str | None = None

    def after(self, request: Request, page: Page) -> Request | None:
        cursor = find_one(self.cursor_path, page.response.body)
        if isinstance(cursor, dict | list):
            raise ConnectorError("pagination.cursor_path names an object or an array. Point it at the cursor itself.")
        if cursor is None or cursor is False or cursor == "":  # 0 is a cursor
            if self._has_more(page):
                raise ConnectorError(
                    f"{self.has_more_path} says that more pages follow, but there is no cursor at "
                    f"{self.cursor_path}. Check pagination.cursor_path."
                )
            return None
        return Request(urls.with_params(request.url, {self.cursor_param: urls.text(cursor)}))

    def is_last(self, page: Page) -> bool:
        return self._has_more(page) is False if self.has_more_path else super().is_last(page)

    def _has_more(self, page: Page) -> bool | None:
        flag = find_one(self.has_more_path, page.response.body) if self.has_more_path else None
        return None if flag is None else urls.text(flag).lower() not in ("false", "0")


class SinglePage(Paginator, frozen=True, tag="none"):
    def after(self, request: Request, page: Page) -> None:
        return None

    def is_last(self, page: Page) -> bool:
        return True


Pagination = NextUrl | LinkHeader | Offset | PageNumber | Cursor | SinglePage
