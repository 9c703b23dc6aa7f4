"""Defines one small class for each way of paging. A paginator only builds the next request."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple

import msgspec

from lakehouse_kit import ConnectorError, Positive
from lakehouse_kit.jsonpath import ABSENT
from tap_rest_paginated.http import urls
from tap_rest_paginated.http.calls import Call, Location, Response
from tap_rest_paginated.response.pages import Page, select

Count = Annotated[int, msgspec.Meta(ge=0)]


@dataclass(frozen=True)
class Request:
    call: Call
    position: int = 0  # the offset or the page number
    overlap: int = 0  # how many of its first rows the page before it has already shown
    stride: int = 0  # the most rows that an earlier page held: the page size that the API really uses
    is_link: bool = False  # the API wrote its URL


class Probe(NamedTuple):
    """A page outside those that were read. With no total, only asking for it shows whether rows were missed."""

    call: Call
    cause: str  # of the error, if the page has new rows
    remedy: str
    shifted: bool = False  # it is expected to share most of its rows with a page that was read


class Paginator(msgspec.Struct, frozen=True, kw_only=True, tag_field="type"):
    """Builds a list's requests. Its fields are the settings under `pagination`, and its tag is the `type`."""

    is_numbered: ClassVar[bool] = False  # the tap numbers the pages itself, so it may ask for one past the end
    slides: ClassVar[bool] = True  # a delete behind the reader can move unread rows onto pages that were read
    setting: ClassVar[str] = "pagination"  # what to check when paging ends early
    is_list_per_page: ClassVar[bool] = False  # each page may be a list of its own, such as a shop's, with its own total
    is_default: ClassVar[bool] = False  # the user has not configured paging, so a missing link proves nothing

    def first(self, call: Call) -> Request:
        return Request(call)

    def after(self, request: Request, page: Page) -> Request | None:
        raise NotImplementedError

    def probes(self, last: Request, page: Page) -> list[Probe]:
        """Return the pages to probe if there is no total. Here and below, `page` is the last that had rows."""
        return []

    def why_short(self, last: Request, page: Page, total: int) -> str | None:
        """Return why fewer rows came than the total, if the settings show it."""
        return None

    def ends_on(self, response: Response) -> bool:
        """Whether a response with no array of records is the end that the user has described."""
        return False

    def has_next_field(self, page: Page) -> bool:
        """Whether the last page has the configured field for a link or a cursor, so that its path is right."""
        return False

    def knows_its_end(self, *, is_counted: bool) -> bool:
        """Whether the settings say where numbered pages end, so that a short or empty one is no end."""
        return False

    def says_more(self, page: Page) -> bool | None:
        """Return the page's own flag for whether another follows, if it has one."""
        flag = page.envelope.has_more()
        return None if flag is None else bool(flag.value)

    def is_last(self, page: Page) -> bool:
        """Whether the page says outright that none follows."""
        return self.says_more(page) is False


def is_nothing(value: object) -> bool:
    return value is None or value is False or value == ""  # 0 is a cursor


def follow(request: Request, page: Page, link: object) -> Request | None:
    if is_nothing(link):
        return None
    if not isinstance(link, str):
        raise ConnectorError("the next link is not a URL.", "For a token, use pagination type cursor.")
    return Request(request.call.at(urls.resolve(page.response.url, link)), is_link=True)


class Automatic(Paginator, frozen=True, tag="auto"):
    """Follows a next link under a usual name. It is in force when the stream has no `pagination`."""

    is_default = True

    def after(self, request: Request, page: Page) -> Request | None:
        link = page.envelope.next_link()
        return follow(request, page, link and link.value)


class NextUrl(Paginator, frozen=True, tag="next_url"):
    setting = "pagination.next_path"

    next_path: str = "$.next"

    def after(self, request: Request, page: Page) -> Request | None:
        return follow(request, page, select(self.next_path, page.response))

    def has_next_field(self, page: Page) -> bool:
        return select(self.next_path, page.response, ABSENT) is not ABSENT


class LinkHeader(Paginator, frozen=True, tag="link_header"):
    def after(self, request: Request, page: Page) -> Request | None:
        return follow(request, page, page.envelope.link_header())


class Offset(Paginator, frozen=True, tag="offset"):
    is_numbered = True
    setting = "pagination.offset_param, or set pagination.overlap to false if the API takes only round offsets"

    offset_param: str = "offset"
    limit_param: str = "limit"
    page_size: Positive | None = None
    start: Count = 0
    overlap: bool = True
    location: Location = "query"

    def first(self, call: Call) -> Request:
        size = {self.limit_param: self.page_size} if self.page_size else {}
        return Request(call.with_values(self.location, {**size, self.offset_param: self.start}), self.start)

    def after(self, request: Request, page: Page) -> Request:
        # The step is what came, not what was asked for: the API may cap the size without saying so.
        # Each page starts on the last row of the one before, which shows whether rows have moved.
        rows, stride = len(page.records), max(request.stride, len(page.records))
        if rows > request.overlap:
            overlap = int(self.overlap and rows > 1)
            position = request.position + rows - overlap
        elif request.overlap and not rows:  # some APIs respond only at the offsets where their pages start
            overlap, position = 0, request.position + request.overlap
        else:
            overlap, position = 0, request.position + (stride or self.page_size or 1)
        call = request.call.with_values(self.location, {self.offset_param: position})
        return Request(call, position, overlap, stride)


class PageNumber(Paginator, frozen=True, tag="page"):
    is_numbered = True
    setting = "pagination.page_param and pagination.start"

    page_param: str = "page"
    start: Count | None = None
    size_param: str = "per_page"
    page_size: Positive | None = None
    location: Location = "query"

    def first(self, call: Call) -> Request:
        size = {self.size_param: self.page_size} if self.page_size else {}
        number = 1 if self.start is None else self.start
        return Request(call.with_values(self.location, {**size, self.page_param: number}), number)

    def probes(self, last: Request, page: Page) -> list[Probe]:
        call = last.call.with_values(self.location, {self.page_param: 0})
        probe = Probe(call, "page 0 has other records than page 1.", "Set pagination.start to 0, or else to 1.")
        return [probe] if self.start is None else []

    def after(self, request: Request, page: Page) -> Request:
        number, stride = request.position + 1, max(request.stride, len(page.records))
        return Request(request.call.with_values(self.location, {self.page_param: number}), number, stride=stride)


class Cursor(Paginator, frozen=True, tag="cursor"):
    slides = False
    setting = "pagination.cursor_path and pagination.cursor_param"

    cursor_path: str = "$.next_cursor"
    cursor_param: str = "cursor"
    has_more_path: str | None = None
    location: Location = "query"

    def after(self, request: Request, page: Page) -> Request | None:
        cursor = select(self.cursor_path, page.response)
        if isinstance(cursor, dict | list):
            raise ConnectorError("pagination.cursor_path names an object or an array.", "Point it at the cursor.")
        if is_nothing(cursor):
            if self.says_more(page) and self.has_more_path:
                raise ConnectorError(
                    f"{self.has_more_path} says that more pages follow, but there is no cursor at {self.cursor_path}.",
                    "Check pagination.cursor_path.",
                )
            return None
        return Request(request.call.with_values(self.location, {self.cursor_param: cursor}))

    def has_next_field(self, page: Page) -> bool:
        return select(self.cursor_path, page.response, ABSENT) is not ABSENT or self.is_last(page)

    def says_more(self, page: Page) -> bool | None:
        if not self.has_more_path:
            return super().says_more(page)
        flag = select(self.has_more_path, page.response)
        return None if flag is None else urls.text(flag).lower() not in ("false", "0")


class SinglePage(Paginator, frozen=True, tag="none"):
    def after(self, request: Request, page: Page) -> None:
        return None

    def is_last(self, page: Page) -> bool:
        return True


PAGINATORS = (NextUrl, LinkHeader, Offset, PageNumber, Cursor, SinglePage)
