"""Gets one page of a list from the API, or from a replayed run, and identifies its rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace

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


@dataclass
class PageFetcher:
    """Fetches the pages of one list. Its first next link decides whether dropped parameters are sent again."""

    source: ResponseSource
    reader: PageReader
    seen: SeenRows
    shape: Callable[[Page], list[Record]]
    has_lost_params: bool = False  # a replayed run followed links without them, which the API may have needed
    _resends_params: bool | None = None  # None until a link has been tried with them
    _first_page: list[Identity] | None = None

    def fetch(self, state: PagingState, request: Request) -> FetchedPage:
        """Return an empty page in place of an error if the list may have ended there."""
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

    def fetch_next(self, state: PagingState, request: Request) -> FetchedPage:
        """Fetch the next page. If its link has dropped the stream's parameters, first try it with them put back."""
        first, link = state.first.call, request.call
        if request.is_link and self._resends_params is not False and (dropped := links.dropped_params(first, link)):
            may_go_without = self._resends_params is None and links.has_token(first, link)
            try:
                fetched = self.fetch(state, replace(request, call=link.with_values("query", dropped)))
                starts_over = fetched.rows and fetched.identities == self._first_page
                if not (may_go_without and starts_over):
                    self._resends_params = True
                    return fetched
            except NotSavedError:
                self.has_lost_params = True
            except (RefusedError, NoRecordsError) as error:
                if not may_go_without:
                    error.cause += f" The API's next link lacked {', '.join(dropped)}, which the tap sent again."
                    raise
            self._resends_params = False
        fetched = self.fetch(state, request)
        if not state.pages:
            self._first_page = fetched.identities
        return fetched

    def probe(self, call: Call, *, retry: bool = False) -> list[Identity]:
        """Identify the rows of a page that is no part of the read."""
        page = self.reader.read(self.source.get(call, retry=retry))
        return self.seen.identify(self.shape(page), page.records)
