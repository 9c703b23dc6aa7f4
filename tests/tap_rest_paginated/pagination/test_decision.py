"""The paging decision by itself, on pages that no API sent, and the pure functions around it."""

from contextlib import suppress
from functools import reduce
from operator import add

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from lakehouse_kit import ConnectorError, Proof
from tap_rest_paginated import Call, Request, Response
from tap_rest_paginated.pagination import decision, shifts
from tap_rest_paginated.pagination.paginators import Cursor, NextUrl, Offset, PageNumber
from tap_rest_paginated.pagination.result import PagingResult, Verdict
from tap_rest_paginated.pagination.seen_rows import SeenRows
from tap_rest_paginated.pagination.state import FetchedPage, PagingState, Stop
from tap_rest_paginated.response.reader import PageReader
from tap_rest_paginated.response.records import RecordFinder
from tests.support.apis import items

NUMBERED, LINKED = [Offset(), Offset(overlap=False), PageNumber()], [Cursor(), NextUrl()]


def states(paginator, bodies, max_requests=None):
    """The state after each of these responses, until paging stops."""
    first = paginator.first(Call("http://api/items"))
    state = PagingState(paginator=paginator, first=first, next=first, keys=["id"], max_requests=max_requests)
    reader, seen = PageReader(RecordFinder("$.results")), SeenRows(["id"])
    for body in bodies:
        page = reader.read(Response(state.next.call, state.next.call.url, body=body))
        fetched = FetchedPage(state.next, page, page.records, seen.identify(page.records, page.records))
        state = replace(state, requests=state.requests + 1, counts_before_page=state.counts)
        before, _ = seen.admit(state, fetched, has_shifted=False)
        state = decision.decide(before, fetched, seen.calls)
        assert state == decision.decide(before, fetched, frozenset(seen.calls))
        yield state
        if isinstance(state.next, Stop):
            return


def body(rows, first=1, token=None, **fields):
    return {"results": items(rows, first), "next_cursor": token, "next": token and f"?c={token}", **fields}


FIELDS = {"total": st.integers(0, 30), "has_more": st.booleans(), "total_pages": st.integers(1, 5)}
ANY_BODY = st.builds(
    lambda rows, first, token, fields: body(rows, first, token, **fields),
    st.integers(0, 4),
    st.integers(1, 30),
    st.sampled_from([None, *"abcdefgh"]),
    st.fixed_dictionaries({}, optional=FIELDS),
)


@given(st.sampled_from(NUMBERED + LINKED), st.lists(ANY_BODY, min_size=1), st.none() | st.integers(1, 4))
def test_whatever_comes_paging_keeps_to_the_cap_and_repeats_a_request_only_in_a_scroll(paginator, bodies, cap):
    requested = set()
    with suppress(ConnectorError):
        for state in states(paginator, bodies, cap):
            requested.add(state.latest.request.call)
            assert state.is_capped == (state.next is Stop.CAPPED)
            assert not state.is_capped or state.requests == cap
            if isinstance(state.next, Request):
                assert cap is None or state.requests < cap
                assert state.is_scrolling or state.next.call not in requested


@given(st.sampled_from(NUMBERED), st.lists(st.integers(2, 9), min_size=1))
def test_numbered_page_with_new_rows_is_never_the_end_however_short(paginator, sizes):
    found = list(states(paginator, [body(size, 10 * at) for at, size in enumerate(sizes)]))
    assert [isinstance(state.next, Request) for state in found] == [True] * len(sizes)


@given(st.sampled_from(LINKED), st.lists(st.integers(0, 3)), st.integers(0, 9))
def test_link_or_cursor_is_followed_past_empty_pages_and_the_total(paginator, sizes, total):
    bodies = [body(size, 10 * at, f"t{at}", total=total) for at, size in enumerate(sizes)]
    *_, last = states(paginator, [*bodies, body(0)])
    assert (last.next, last.pages, last.counts.rows) == (Stop.NO_NEXT_PAGE, len(sizes) + 1, sum(sizes))


@given(st.sampled_from(NUMBERED + LINKED), ANY_BODY.filter(lambda page: len(page["results"]) > 1))
def test_page_that_repeats_for_ever_stops_or_fails_within_a_few_requests(paginator, page):
    seen = []
    try:
        seen += states(paginator, [page] * 9)
        assert isinstance(seen[-1].next, Stop)
    except ConnectorError as error:
        assert "repeats a page" in error.cause
    assert len(seen) <= 1 + decision.MAX_STALE_PAGES


@pytest.mark.parametrize(
    ("paginator", "bodies", "cap", "reason"),
    [
        (Cursor(), [body(2, token="a", has_more=False)], None, Stop.LAST_PAGE),
        (Cursor(), [body(2)], 1, Stop.NO_NEXT_PAGE),
        (Cursor(), [body(2, token="a"), body(0, token="a")], None, Stop.REPEATED_REQUEST),
        (PageNumber(), [body(2), body(0)], None, Stop.EMPTY_PAGE),
        (PageNumber(), [body(2, total=9), *[body(0)] * decision.MAX_GUESSED_PAGES], None, Stop.EMPTY_PAGE),
        (PageNumber(), [body(2, total=3), body(1, 3, total=3)], None, Stop.COUNT_REACHED),
        (PageNumber(), [body(2, total=2)], 1, Stop.COUNT_REACHED),
        (PageNumber(), [body(2, total=3)], 1, Stop.CAPPED),
    ],
)
def test_each_stop_has_its_reason(paginator, bodies, cap, reason):
    *_, last = states(paginator, bodies, cap)
    assert (last.next, last.pages) == (reason, len(bodies))


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 8)), max_size=8), st.integers(1, 3))
def test_two_pages_are_gapless_only_if_other_pages_cover_the_rows_between(others, gap):
    reads = [[list(range(start, start + size))] for start, size in others]
    links = {row for (page,) in reads for row in page[:-1]}  # rows that were seen together with the next one
    pages = [[5, 6, 7], [7 + gap, 8 + gap]]
    assert shifts.is_gapless([*reads, pages]) == (set(range(7, 7 + gap)) <= links)


VERDICTS = st.builds(Verdict, st.sampled_from(Proof), st.integers(0, 3), st.booleans(), st.booleans())
RESULTS = st.builds(PagingResult, source_rows=st.none() | st.integers(0, 9), is_capped=st.booleans(), verdict=VERDICTS)


@given(st.lists(RESULTS, min_size=1, max_size=4))
def test_sum_of_results_claims_no_more_than_each_of_them_in_any_order(results):
    forward, backward = reduce(add, results), reduce(add, reversed(results))
    assert forward == backward
    assert (forward.source_rows is None) == any(one.source_rows is None for one in results)
    if forward.proof.verifies:
        assert all(one.verdict.proof.verifies and not one.is_capped for one in results)
    if forward.proof is Proof.SOURCE_COUNT:
        assert {one.verdict.proof for one in results} == {Proof.SOURCE_COUNT}
