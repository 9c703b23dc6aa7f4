"""Next links that drop the stream's parameters, and tokens that stay the same while the rows change."""

import json
from urllib.parse import parse_qs, urlsplit

from lakehouse_sandbox.server import Reply
from tests.support.apis import items, outcome, outcomes, routed, says, scripted

ROWS = [row | {"state": "closed" if row["id"] % 3 == 0 and row["id"] > 20 else "open"} for row in items(45)]
ALL = {"params": {"state": ["closed", "open"], "per_page": 7}}


def listing(link, start, before=lambda _: None):
    """Lists only the open rows, ten to a page, unless it is asked otherwise."""

    def respond(request):
        states, size = parse_qs(urlsplit(request.target).query).get("state", ["open"]), request.params.get("per_page")
        rows, size = [row for row in ROWS if row["state"] in states], int(size or 10)
        at = start(request, size)
        return {"results": rows[at : at + size], "next": link(at + size, size) if at + size < len(rows) else None}

    return scripted(lambda request: before(request) or respond(request))


def by_page(request, size):
    return (int(request.params.get("page", 1)) - 1) * size


def by_token(request, _):
    return int(request.params.get("after", "t0")[1:])


def test_link_that_drops_parameters_gets_them_back(tap):
    apis = [
        listing(lambda at, size: f"?page={at // size + 1}", by_page),
        listing(lambda at, size: f"?state=open&page={at // size + 1}", by_page),
        listing(lambda at, _: f"?after=t{at}", by_token),
    ]
    rules = {"pagination_rules": {"AbsoluteUrl": "$.next"}}
    cases = [(api, ALL | extra) for api in apis for extra in ({}, rules)]
    cases.append((apis[2], {"params": ALL["params"] | {"page": 1}}))
    assert outcomes(tap, cases) == [ROWS] * len(cases)
    assert "page" not in apis[2].requests[-1].params


def test_link_that_drops_an_empty_parameter_or_one_named_like_an_offset_gets_it_back(tap):
    def api(wanted):
        def respond(request):
            rows, at = ROWS if wanted in request.target else ROWS[::2], by_page(request, 7)
            return {"results": rows[at : at + 7], "next": f"?page={at // 7 + 2}" if at + 7 < len(rows) else None}

        return scripted(respond)

    cases = [(api(f"{name}={value}"), {"params": {name: value}}) for name, value in [("all", ""), ("from", 2020)]]
    assert outcomes(tap, cases) == [ROWS, ROWS]


def test_link_whose_token_stands_for_the_parameters_is_followed_as_written(tap):
    def api(token, on_filter):
        def respond(request):
            at = int(request.params.get(token, "t0")[1:])
            if at and "state" in request.params:
                if on_filter:
                    return on_filter
                at = 0
            return {"results": ROWS[at : at + 7], "next": f"?{token}=t{at + 7}" if at < 38 else None}

        return scripted(respond)

    refusal = Reply({"errors": "no filter may go with a token"}, 400)
    apis = [api("page_info", refusal), api("c", refusal), api("c", Reply({"error": "no"})), api("c", None)]
    assert outcomes(tap, [(api, ALL) for api in apis]) == [ROWS] * 4
    assert [len(api.requests) for api in apis] == [7, 8, 8, 8]


def test_link_that_can_neither_take_nor_stand_for_the_parameters_fails(tap, host):
    def refusing(request):
        return {"page", "state"} <= request.params.keys() and Reply({}, 400)

    other = scripted([])
    there = host(other)
    apis = [listing(lambda *_: "?page=2", by_page, refusing), listing(lambda *_: f"{there}/case1?page=2", by_page)]
    refused, cross_origin = outcomes(tap, [(api, ALL) for api in apis])
    assert says(refused, "400", "next link lacked state, per_page")
    assert says(cross_origin, "without state, per_page", "another origin")
    assert not other.requests


def test_run_that_was_saved_with_the_links_as_written_replays_unproven(tap, host, tmp_path):
    url, raw = host(listing(lambda at, size: f"?page={at // size + 1}", by_page)), tmp_path / "raw"
    stream = {"params": {"per_page": 7}}
    live = tap.run(url, stream, raw_uri=str(raw)).ok()
    assert tap.run(url, stream, raw_uri=str(raw), replay="latest").ok().receipt()["proof"] == "end_signal"
    (file,) = raw.glob("items/*/*/manifest.json")
    manifest = json.loads(file.read_text())
    for saved in manifest["responses"]:  # as an earlier release asked
        saved["request"]["url"] = saved["request"]["url"].replace("&per_page=7", "")
    file.write_text(json.dumps(manifest))
    replayed = tap.run(url, stream, raw_uri=str(raw), replay="latest").ok()
    assert (replayed.records, replayed.receipt()["proof"]) == (live.records, "none")


def scroll(count, *, total=False, lost=None, fault=None, keeps_token=True):
    """Moves on with each request. The response to the request numbered `lost` is cut off."""
    served = []

    def respond(request):
        if fault and len(app.requests) == lost:
            return fault
        at = 10 * len(served)
        served.append(at)
        body = {"results": ROWS[:count][at : at + 10]} | ({"total": count} if total else {})
        body["next_cursor"] = "same" if keeps_token or at + 10 < count else None
        return Reply(body, cut_after=5 if len(app.requests) == lost else None)

    app = scripted(respond)
    return app, {"pagination": {"type": "cursor"}}


def test_scroll_is_read_to_its_end_and_replayed(tap, host, tmp_path):
    cases = {
        "counted": scroll(45, total=True),
        "uncounted": scroll(45),
        "ended": scroll(45, keeps_token=False),
        "throttled": scroll(45, lost=3, fault=Reply({}, 429)),
        "retried": scroll(45, total=True, lost=3, fault=Reply({}, 503)),
    }
    url = host(routed({name: app for name, (app, _) in cases.items()}))
    streams = [stream | {"name": name} for name, (_, stream) in cases.items()]
    for replay in (None, "latest"):
        result = tap.run(url, streams=streams, raw_uri=str(tmp_path / "raw"), replay=replay).ok()
        assert {name: outcome(result, name) for name in cases} == dict.fromkeys(cases, ROWS)


def test_scroll_whose_retry_skipped_a_page_fails(tap):
    uncounted = [
        scroll(count, lost=lost, keeps_token=keeps_token)
        for count, lost in ((45, 2), (45, 3), (45, 5), (25, 2), (15, 2))
        for keeps_token in (True, False)
    ]
    counted, *errors = outcomes(tap, [scroll(45, total=True, lost=3), *uncounted])
    assert says(counted, "reports 45 records", "35 came")
    for error in errors:
        assert says(error, "was retried", "total_path")


def test_retry_of_a_cursor_that_names_a_place_is_safe(tap):
    first, last = {"results": items(2), "next_cursor": "a"}, {"results": items(2, 3)}
    assert tap.run(scripted(first, Reply({}, 503), last), {"pagination": {"type": "cursor"}}).ok().records == items(4)


def test_token_that_stays_the_same_with_the_same_rows_is_a_loop(tap):
    def stamped(_):
        return {"results": [{"name": "a", "at": len(endless.requests)}], "next_cursor": "a"}

    endless = scripted(stamped)
    stuck = scripted({"results": items(2), "next_cursor": "a"}, {"results": items(2, 3), "next_cursor": "a"})
    for error in outcomes(tap, [(api, {"pagination": {"type": "cursor"}}) for api in (endless, stuck)]):
        assert says(error, "repeats a page")
    assert (len(endless.requests), len(stuck.requests)) == (2, 3)
