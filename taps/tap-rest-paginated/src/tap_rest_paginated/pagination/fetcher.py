"""Gets one page of a list from the API, or from a replayed run, and identifies its rows."""

import dataclasses
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from lakehouse_kit import Record
from tap_rest_paginated.http.calls import Call, ResponseSource
from tap_rest_paginated.http.http_errors import NotSavedError, RefusedError
from tap_rest_paginated.pagination import decision, links
from tap_rest_paginated.pagination.paginators import Request
from tap_rest_paginated.pagination.seen_rows import Identity, SeenRows
from tap_rest_paginated.pagination.state import FetchedPage, PagingState
from tap_rest_paginated.response.pages import Page
from tap_rest_paginated.response.reader import FailureError, PageReader
from tap_rest_paginated.response.records import NoRecordsError


class PageFetcher(Struct, frozen=True):
    source: ResponseSource
    reader: PageReader
    seen: SeenRows
    shape: Callable[[Page], list[Record]]

    def fetch(self, state: PagingState, request: Request) -> FetchedPage:
        """An error where the list may have ended comes back as an empty page."""
        try:
            response = self.source.get(request.call)
            page = self.reader.read(response)
        except RefusedError as error:
            if not decision.may_be_missing(state, request, error.status):
                raise
            return FetchedPage(request, Page.past_the_end(request.call), refusal=error)
        except NoRecordsError as error:
            if state.pages and not isinstance(error, FailureError) and state.paginator.ends_on(response):
                page = Page.past_the_end(request.call, response)
            elif state.is_count_reached:
                page = Page.past_the_end(request.call)
            else:
                raise
        rows = self.shape(page)
        return FetchedPage(request, page, rows, self.seen.identify(rows, page.records))

    def fetch_next(self, state: PagingState, request: Request) -> tuple[PagingState, FetchedPage]:
        """Fetch the next page. If its link has dropped the stream's parameters, first try it with them put back."""
        first, link = state.first.call, request.call
        dropped = links.dropped_params(first, link) if request.is_link and state.resends_params is not False else {}
        if not dropped:
            fetched = self.fetch(state, request)
            return state if state.pages else replace(state, first_identities=fetched.identities), fetched
        may_go_without = state.resends_params is None and links.has_token(first, link)
        try:
            fetched = self.fetch(state, dataclasses.replace(request, call=link.with_values("query", dropped)))
            starts_over = fetched.rows and fetched.identities == state.first_identities
            if not (may_go_without and starts_over):
                return replace(state, resends_params=True), fetched
        except NotSavedError:
            state = replace(state, has_lost_params=True)
        except (RefusedError, NoRecordsError) as error:
            if not may_go_without:
                error.cause += f" The API's next link lacked {', '.join(dropped)}, which the tap sent again."
                raise
        return replace(state, resends_params=False), self.fetch(state, request)

    def probe(self, call: Call, *, retry: bool = False) -> list[Identity]:
        """Identify the rows of a page that is no part of the read."""
        page = self.reader.read(self.source.get(call, retry=retry))
        return self.seen.identify(self.shape(page), page.records)
