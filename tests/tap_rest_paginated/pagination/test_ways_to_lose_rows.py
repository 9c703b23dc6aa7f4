"""APIs that make other tools lose rows with exit code 0. The capped page size is in test_paging."""

import socket
from collections import defaultdict
from itertools import count

import pytest

from lakehouse_sandbox.server import Reply
from tests.support.apis import PAGINATION, Api, from_request, items, outcome, outcomes, routed, says, scripted

KEYS = {"primary_keys": ["id"]}


def test_short_and_empty_pages_with_a_link_onward(tap):
    pages = [items(10), items(3, 11), [], [], items(10, 14)]
    api = scripted(*({"results": rows, "next": f"?p={at}" if at < 4 else None} for at, rows in enumerate(pages)))
    assert tap.run(api).ok().records == items(23)


@pytest.mark.parametrize("way_onward", [{"count": 23}, {"has_more": True}])
def test_short_and_empty_numbered_pages_with_a_way_onward(tap, way_onward):
    pages = {"1": items(10), "2": items(3, 11), "3": [], "4": items(10, 14)}

    def api(request):
        number = request.params["page"]
        return Reply({"results": pages.get(number, [])} | (way_onward if int(number) < 4 else {}))

    assert tap.run(api, {"pagination": PAGINATION["page"]}).ok().records == items(23)


@pytest.mark.parametrize("keys", [KEYS, {}])
def test_offset_pages_that_the_api_thins_out_after_paging(tap, keys):
    visible = [row for row in items(50) if not 8 <= row["id"] <= 31]

    def api(request):
        start = int(request.params["offset"])
        return Reply({"count": len(visible), "results": [row for row in visible if start < row["id"] <= start + 10]})

    assert tap.run(api, {"pagination": {"type": "offset", "page_size": 10}, **keys}).ok().records == visible


def test_links_that_end_before_the_total_fail(tap):
    api = scripted({"count": 1281, "next": "?p=2", "results": items(300)}, {"count": 1281, "results": items(300, 301)})
    result = tap.run(api, {"pagination": PAGINATION["next_url"]})
    result.failed("Stream 'items'", "1,281", "600", "pagination.next_path")
    assert result.receipt()["status"] == "failed"


def test_api_that_breaks_into_empty_pages_with_a_zero_total_fails(tap):
    api = Api("next_url", items(30), before=from_request(2, Reply({"count": 0, "next": None, "results": []})))
    tap.run(api, api.stream()).failed("reports 30 records", "after 10")


def test_error_or_html_with_status_200_fails_and_is_quoted(tap):
    bodies = [
        {"message": "quota exceeded"},
        {"error": "quota exceeded", "results": []},
        {"ok": False, "detail": "quota exceeded", "results": None},
        {"status": "OVER_LIMIT", "error_message": "quota exceeded", "results": []},
        b"<html><body>quota exceeded</body></html>",
    ]
    faults = [from_request(number, Reply(body)) for body in bodies for number in (1, 2)]
    apis = [Api("offset", items(30), total=False, before=fault) for fault in faults]
    for error in outcomes(tap, [(api, api.stream()) for api in apis]):
        assert says(error, "quota exceeded")


def test_empty_page_with_a_new_status_is_not_the_end(tap):
    api = Api("page", items(30), total=False, before=from_request(2, Reply({"code": 500, "results": None})))
    tap.run(api, api.stream()).failed("another status", "500")


def test_null_results_or_404_past_the_last_page_finish(tap):
    def past_the_end(reply):
        return lambda _, request: int(request.params["page"]) > 2 and reply

    ends = [Reply({"results": None}), Reply({"detail": "Invalid page."}, 404), Reply(status=204)]
    apis = [Api("page", items(20), total=total, before=past_the_end(end)) for end in ends for total in (True, False)]
    assert outcomes(tap, [(api, api.stream()) for api in apis]) == [items(20)] * len(apis)


def test_404_before_the_last_page_fails(tap):
    totals = {"page": True, "next_url": False, "offset": False}
    apis = [Api(style, items(30), total=totals[style], before=from_request(2, Reply({}, 404))) for style in totals]
    for error in outcomes(tap, [(api, api.stream()) for api in apis]):
        assert says(error, "404")


@pytest.mark.parametrize("setting", [{"has_more_path": "$.has_more"}, {}])
def test_cursor_on_the_last_page_with_has_more_false_finishes(tap, setting):
    api = scripted(
        {"results": items(2), "next_cursor": "a", "has_more": True},
        {"results": items(2, 3), "next_cursor": "b", "has_more": False},
    )
    assert tap.run(api, {"pagination": PAGINATION["cursor"] | setting}).ok().records == items(4)
    assert len(api.requests) == 2


def test_page_that_repeats_for_ever_fails_within_a_few_requests(tap):
    def repeating(style):
        def same_rows(request):
            fresh = str(len(api.requests))
            onward = {"cursor": {"next_cursor": fresh}, "next_url": {"next": f"?p={fresh}"}}
            return {"count": 20, "results": items(10), **onward.get(style, {})}

        api = scripted(same_rows)
        return api

    styles = ["offset", "page", "cursor", "next_url"]
    cases = [(repeating(style), {"pagination": PAGINATION[style], **keys}) for style in styles for keys in (KEYS, {})]
    for error, (api, _) in zip(outcomes(tap, cases), cases, strict=True):
        assert says(error, "repeats a page", "pagination.")
        assert len(api.requests) <= 5


def test_links_that_go_round_in_a_circle_fail(tap):
    def api(request):
        page = int(request.params.get("p", 0))
        return Reply({"results": items(2, 2 * page), "next": f"?p={page % 3 + 1}"})

    tap.run(api).failed("repeats a page")


@pytest.mark.parametrize("body", [{"count": 20, "results": items(10, 11)}, {"error": "no such page"}])
def test_last_page_again_or_an_error_past_the_total_finishes(tap, body):
    api = Api("page", items(20), before=from_request(3, Reply(body)))
    assert tap.run(api, api.stream()).ok().records == api.rows


def test_row_lost_or_gained_between_two_pages(tap):
    def loses(api, _):
        if len(api.requests) == 3:
            api.rows.pop(0)

    def gains(api, _):
        if len(api.requests) == 3:
            api.rows.insert(0, {"id": 0, "name": "new"})

    def keeps_its_total(api, _):
        if len(api.requests) == 3:
            api.rows[:] = [*api.rows[1:], {"id": 99, "name": "new"}]

    apis = [
        (Api(style, items(41), total=total, before=change), keys)
        for style in ("offset", "page", "next_url", "link_header")
        for total in (True, False)
        for change in (loses, gains, keeps_its_total)
        for keys in (KEYS, {})
    ]
    found = outcomes(tap, [(api, api.stream(**keys)) for api, keys in apis])
    for (api, keys), records in zip(apis, found, strict=True):
        if api.before is gains and not (keys or api.total or api.style == "offset"):
            assert says(records, "rows moved", "Set primary_keys")
        else:
            ids = [row["id"] for row in records]
            assert len(ids) == len(set(ids))
            assert set(range(2, 42)) <= set(ids)


def test_pages_are_read_again_only_where_a_row_could_hide(tap):
    def fresh_each_time(api, request):
        body = api.page(request).body
        return Reply(body | {"results": [row | {"link": len(api.requests)} for row in body["results"]]})

    gap, named = [*items(20), *items(25, 31)], [{"id": f"n{number}"} for number in range(45)]
    apis = [
        Api("page", items(45)),
        Api("page", gap),
        Api("next_url", named),
        Api("page", named, before=fresh_each_time),
    ]
    apis += [Api("offset", named), Api("cursor", gap)]
    found = outcomes(tap, [(api, api.stream()) for api in apis], max_concurrency=3)
    assert [[row["id"] for row in records] for records in found] == [[row["id"] for row in api.rows] for api in apis]
    assert [len(api.requests) for api in apis] == [5, 7, 10, 10, 5, 5]


def test_quiet_list_that_never_answers_the_same_twice_is_whole_also_in_replay(tap, host, tmp_path):
    def changed(change):
        def before(api, request):
            body = api.page(request).body
            return Reply(body | {"results": change(body["results"], next(turns[request.target]))})

        return before

    def once(api, request):
        if request.params.get("token") not in (None, tokens[-1]):
            return Reply({"detail": "expired"}, 410)
        tokens.append(f"t{len(tokens)}")
        body = api.page(request).body
        return Reply(body | {"next": body["next"] and f"{body['next']}&token={tokens[-1]}"})

    def scrolling(api, request):
        scroll = request.params.get("scroll", f"s{len(api.requests)}")
        at = 10 * next(turns[scroll])
        link = f"?scroll={scroll}&page={at // 10 + 2}" if at + 10 < len(api.rows) else None
        return Reply({"results": api.rows[at : at + 10], "next": link})

    rows, keys = [{"name": f"n{number}", "kind": "a"} for number in range(195)], {"primary_keys": ["name"]}
    turns, tokens = defaultdict(count), ["t0"]
    cases = {
        "stamped": (Api("page", rows, before=changed(lambda page, n: [row | {"at": n} for row in page])), {}),
        "shuffled": (Api("page", rows, before=changed(lambda page, n: page[n:] + page[:n])), keys),
        "once": (Api("next_url", rows, before=once), keys),
        "scrolling": (Api("next_url", rows, before=scrolling), keys),
        "trusted": (Api("page", rows), {"recheck_pages": False}),
    }
    url = host(routed({name: api for name, (api, _) in cases.items()}))
    streams = [api.stream(name=name, **settings) for name, (api, settings) in cases.items()]
    live = tap.run(url, streams=streams, raw_uri=str(tmp_path / "raw"), max_concurrency=3).ok()
    for name in cases:
        assert sorted(row["name"] for row in outcome(live, name)) == sorted(row["name"] for row in rows)
    assert [live.log.count(f"{name!r}: reading pages a second time") for name in cases] == [1, 1, 1, 1, 0]
    assert [name for name in cases if live.receipt(name).get("note")] == ["once"]
    assert len(cases["trusted"][0].requests) == 20
    flipped = [stream | {"recheck_pages": "recheck_pages" in stream} for stream in streams]
    again = tap.run(url, streams=flipped, raw_uri=str(tmp_path / "raw"), replay="latest").ok()
    assert [outcome(again, name) for name in cases] == [outcome(live, name) for name in cases]
    assert again.log.count("the run was saved with recheck_pages") == len(cases)


def test_rows_with_no_id_and_a_time_of_response_fail_if_they_move(tap):
    def moving(api, request):
        if len(api.requests) == 3:
            api.rows[:] = [*api.rows[1:], {"name": "new"}]
        body = api.page(request).body
        return Reply(body | {"results": [row | {"at": len(api.requests) // 6} for row in body["results"]]})

    api = Api("page", [{"name": f"n{number}"} for number in range(45)], before=moving)
    tap.run(api, api.stream()).failed("Set primary_keys")


def test_capped_read_makes_no_more_requests_than_its_cap(tap):
    def shrinking(api, _):
        api.rows.pop(0)

    apis = {
        f"{style}_{total}_{bool(before)}": Api(style, [{"id": f"n{n}"} for n in range(400)], 10, total, before)
        for style in ("page", "offset")
        for total in (True, False)
        for before in (None, shrinking)
    }
    streams = [api.stream(name=name, max_pages=20, **KEYS) for name, api in apis.items()]
    states = tap.run(routed(apis), streams=streams).ok().state["bookmarks"]
    assert {(states[name]["extract"]["status"], len(api.requests)) for name, api in apis.items()} == {("partial", 20)}


AUTHS = [
    {"type": "bearer", "token": "s3cr3t+/="},
    {"type": "basic", "username": "ann", "password": "s3cr3t+/="},
    {"type": "api_key", "key": "s3cr3t+/=", "name": "X-Key"},
    {"type": "api_key", "key": "s3cr3t+/=", "name": "key", "location": "query"},
]


@pytest.mark.parametrize("auth", AUTHS)
@pytest.mark.parametrize("how", ["link", "redirect"])
def test_no_credential_goes_to_another_origin(tap, host, auth, how):
    other = scripted({"results": items(1, 2)})
    there = f"{host(other)}/items?page=2"

    def api(request):
        link = there + "&" + request.target.partition("?")[2]  # it echoes a key in the query
        cookie = {"Set-Cookie": "session=s3cr3t"}
        if how == "link":
            return Reply({"results": items(1), "next": link}, headers=cookie)
        return Reply(status=302, headers={"Location": link, **cookie})

    result = tap.run(api, auth=auth, headers={"X-Tenant": "s3cr3t-tenant"}).ok()
    assert result.records[-1]["id"] == 2
    (request,) = other.requests
    assert request.target == "/items?page=2"
    assert "s3cr3t" not in str(request.headers)
    assert "Authorization" not in request.headers


@pytest.mark.parametrize("how", ["echoes the request", "drops the connection", "is unreachable"])
@pytest.mark.parametrize("where", ["auth", "params"])
def test_key_in_the_query_is_in_no_log_error_state_or_audit_row(tap, lakehouse, how, where):
    def api(request):
        if how == "drops the connection":
            return Reply({"results": items(9)}, cut_after=5)
        return Reply({"failed": request.target, "key": request.params["key"]}, 500)

    given = {"auth": AUTHS[3]} if where == "auth" else {"stream": {"params": {"key": "s3cr3t+/="}}}
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}" if how == "is unreachable" else api
        extracted = tap.run(url, **given, max_retries=1, env={"LOGLEVEL": "debug"})
    loaded = lakehouse.load(extracted.out)
    assert extracted.code and loaded.code
    assert "Gave up" in lakehouse.last_audit("error")
    assert "s3cr3t" not in repr([extracted, loaded, lakehouse.audit()])
