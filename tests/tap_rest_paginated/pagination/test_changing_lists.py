"""The page iterator against lists that change at random while they are read."""

import random

import msgspec
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from lakehouse_kit import ConnectorError
from tap_rest_paginated import Call
from tap_rest_paginated.endpoint import Endpoint
from tap_rest_paginated.http import urls
from tap_rest_paginated.http.http_errors import DeadlineError
from tap_rest_paginated.stream_settings import StreamSettings
from tests.support.apis import PAGINATION, Api, Direct, items


def pages(api, prefetch=0, **settings):
    stream = msgspec.convert(api.stream(name="items", **settings), StreamSettings)
    return Endpoint(stream, Call("http://api/items"), Direct(api), prefetch).pages()


def read(api, keys, prefetch=0):
    return [row["id"] for block in pages(api, prefetch, primary_keys=keys) for row in block]


KEYS = st.sampled_from([["id"], ["id", "name"], []])
PREFETCH = st.sampled_from([0, 4])


@given(st.sampled_from(list(PAGINATION)), st.integers(0, 40), st.integers(1, 12), st.booleans(), KEYS, PREFETCH)
def test_quiet_list_is_read_exactly(style, count, cap, total, keys, prefetch):
    assert read(Api(style, items(count), cap, total), keys, prefetch) == list(range(1, count + 1))


BY_POSITION = st.sampled_from(["offset", "page", "next_url", "link_header"])


@given(st.data(), BY_POSITION, st.booleans(), st.integers(20, 90), st.integers(3, 9), KEYS)
def test_each_row_that_is_there_throughout_comes_once(data, style, total, count, cap, keys):
    request_number = data.draw(st.integers(2, 20))
    changes = data.draw(st.lists(st.tuples(st.booleans(), st.integers(0, 90)), min_size=1, max_size=8))
    assume(keys or sum(is_delete for is_delete, _ in changes) < cap)  # with no key, a wholly new first page fails
    throughout = set(range(1, count + 1))

    def mutate(api, _):
        for number, (is_delete, at) in enumerate(changes if len(api.requests) == request_number else ()):
            if is_delete:
                throughout.discard(api.rows.pop(at % len(api.rows))["id"])
            else:
                api.rows.insert(at, {"id": 1000 + number, "name": "new"})

    try:
        ids = read(Api(style, items(count), cap, total, mutate), keys, data.draw(PREFETCH))
    except ConnectorError as error:
        assert not keys and style != "offset" and "primary_keys" in str(error)
        return
    assert len(ids) == len(set(ids))
    assert throughout <= set(ids)


@pytest.mark.parametrize("total", [True, False])
def test_row_that_an_insert_pushes_onward_while_pages_are_reread_comes_once(total):
    def mutate(api, _):
        if len(api.requests) == 20:
            api.rows.insert(0, {"id": "new"})

    api = Api("page", [{"id": f"n{number}"} for number in range(250)], 10, total, mutate)
    assert sorted(read(api, [])) == sorted(row["id"] for row in api.rows)


@given(BY_POSITION, st.booleans(), st.booleans(), KEYS)
def test_list_that_loses_its_first_row_before_every_request(style, total, is_refilled, keys):
    def mutate(api, _):
        api.rows[:] = api.rows[1:] + items(int(is_refilled), 1000 + len(api.requests))

    api = Api(style, items(409), 20, total, mutate)
    ids = read(api, keys)
    assert len(ids) == len(set(ids))
    assert {row["id"] for row in api.rows if row["id"] < 1000} <= set(ids)


@pytest.mark.parametrize("seed", range(12))
def test_list_that_loses_a_row_and_gains_one_anywhere_before_every_request(seed):
    chance, rows = random.Random(seed), [{"id": f"n{number}"} for number in range(900)]
    throughout = {row["id"] for row in rows}

    def mutate(api, _):
        throughout.discard(rows.pop(chance.randrange(900))["id"])
        rows.insert(chance.randrange(900), {"id": f"new{len(api.requests)}"})

    ids = read(Api(("page", "next_url")[seed % 2], rows, 25, seed % 4 < 2, mutate), ["id"], seed % 3 * 2)
    assert len(ids) == len(set(ids))
    assert throughout <= set(ids)


@given(st.sampled_from(list(PAGINATION)), st.integers(0, 40), st.booleans(), st.integers(1, 6))
def test_result_is_capped_or_else_proves_every_row(style, count, total, cap):
    iterator = pages(Api(style, items(count), 7, total), max_pages=cap)
    rows, result = [row for block in iterator for row in block], iterator.result
    assert rows == items(iterator.state.counts.rows)
    assert result.requests <= cap
    assert result.proof.verifies != result.is_capped
    assert result.is_capped or (len(rows), result.source_rows) == (count, count if total else None)


def test_missed_deadline_of_a_probe_for_page_zero_is_no_end_signal():
    def slow_page_zero(_, request):
        if request.params["page"] == "0":
            raise DeadlineError("too slow")

    with pytest.raises(DeadlineError):
        list(pages(Api("page", items(3), total=False, before=slow_page_zero), pagination={"type": "page"}))


@given(st.dictionaries(st.text(min_size=1), st.text()))
def test_parameters_stay_text(params):
    url = urls.with_params("http://api/items?%FF%FE=a%2Fb", params)
    assert url.isascii()
    assert "%FF%FE=a%2Fb" in url
    assert urls.params_of(url).items() >= params.items()
