import threading
import time
from itertools import pairwise

import pytest

from lakehouse_sandbox.server import Reply
from tap_rest_paginated import Call, Response
from tap_rest_paginated.http.throttle import Throttle
from tests.support.apis import Api, Crowd, items, outcome, run_streams, scripted


def test_numbered_pages_are_fetched_together_and_sent_in_order(tap):
    apis = {f"{style}_{total}": Api(style, items(203), total=total) for style in ("offset", "page") for total in (1, 0)}
    crowds = {name: Crowd(api, 4) for name, api in apis.items()}
    result = run_streams(tap, {name: (crowds[name], api.stream()) for name, api in apis.items()}, max_concurrency=4)
    assert {name: (outcome(result, name), crowds[name].most) for name in apis} == {one: (items(203), 4) for one in apis}
    assert (len(apis["offset_1"].requests), len(apis["page_1"].requests)) == (23, 21)


def test_page_that_fails_ahead_of_its_turn_is_retried_or_fails_the_stream(tap):
    def failing(status, times):
        left = iter(range(times))
        api = Api("page", items(100))
        api.before = lambda _, one: one.params["page"] == "5" and next(left, None) is not None and Reply({}, status)
        return api, api.stream()

    result = run_streams(tap, {"mends": failing(503, 2), "stays": failing(403, 9)}, max_concurrency=4)
    assert outcome(result, "mends") == items(100)
    assert "403" in outcome(result, "stays")


def test_api_that_takes_two_requests_at_once_is_read_whole(tap):
    seats, api, refused = threading.Semaphore(2), Api("page", items(600)), threading.Event()

    def limited(request):
        if not seats.acquire(blocking=False):
            return refused.set() or Reply({}, 429)
        if request.params["page"] != "1":
            refused.wait(60)
        seats.release()
        return api(request)

    assert tap.run(limited, api.stream(), max_concurrency=8, max_retries=15).ok().records == api.rows
    assert refused.is_set()


def test_rate_limit_halves_the_requests_in_flight(monkeypatch):
    throttle, entered, blocked = Throttle(2, None, 10), threading.Event(), threading.Event()
    wait = throttle._changed.wait
    monkeypatch.setattr(throttle._changed, "wait", lambda timeout: blocked.set() or wait(timeout))
    for status in (429, 200, 200, 200):  # a few that pass do not undo it
        throttle.observe(Response(Call(""), "", status))

    def second():
        with throttle.slot():
            entered.set()

    with throttle.slot():
        threading.Thread(target=second).start()
        assert blocked.wait(30)
        assert not entered.is_set()
    assert entered.wait(30)


def test_requests_per_second_holds_across_threads(tap):
    moments = []
    api = Api("page", items(75), before=lambda *_: moments.append(time.monotonic()))
    tap.run(api, api.stream(), max_concurrency=4, requests_per_second=10).ok()
    # The other seven start only once the first is answered, however long that one was on its way.
    assert max(moments) - moments[0] >= 0.6


@pytest.mark.parametrize("prefix", ["X-RateLimit-", "RateLimit-"])
def test_used_up_rate_limit_is_waited_out_before_the_next_request(tap, prefix):
    def used_up(seconds):
        headers = {f"{prefix}Remaining": "0", f"{prefix}Reset": seconds}
        return lambda _: moments.append(time.monotonic()) or Reply({"results": [], "next": seconds}, headers=headers)

    moments = []
    tap.run(scripted(used_up("0.3"), used_up("3600")), {"pagination": {"type": "next_url"}}).failed(
        "3,600 s", "max_wait_seconds"
    )
    assert [later - earlier >= 0.3 for earlier, later in pairwise(moments)] == [True]
