"""With no `pagination`, one response loads only if nothing in it could mean more. The advice must then work."""

import json
import re
from datetime import UTC, datetime, timedelta

import yaml
from hypothesis import assume, given
from hypothesis import strategies as st

from lakehouse_sandbox.server import Reply
from tap_rest_paginated import Call, Response
from tap_rest_paginated.response.paging_signals import Signals, is_about_response
from tap_rest_paginated.response.reader import PageReader
from tap_rest_paginated.response.records import RecordFinder
from tests.support.apis import items, outcome, outcomes, routed, run_streams, says, scripted

ROWS = items(95)
NONE = {"pagination": {"type": "none"}}


def paged(start, reply, size=37):
    """An API that takes its position only where `start` looks. `reply` gets the rows, and the next position or None."""

    def app(request):
        at = int(str(start(request) or 0).removeprefix("t"))
        body = reply(ROWS[at : at + size], at + size if at + size < len(ROWS) else None)
        return body if isinstance(body, Reply) else Reply(body)

    return app


def param(name):
    return lambda request: request.params.get(name)


def page_number(name, size=37, first=1):
    return lambda request: max(0, int(request.params.get(name, first)) - first) * size


def in_header(name):
    return lambda rows, n: Reply(rows, headers={name: f"t{n}"} if n else {})


def test_suggested_setting_loads_every_row(tap):
    def bare(rows, _):
        return rows

    def flagged(name):
        return lambda rows, n: {"data": rows, name: bool(n)}

    def graphql(rows, n):
        return {"data": {"nodes": rows, "pageInfo": {"endCursor": f"t{n or 95}", "hasNextPage": bool(n)}}}

    def arcgis(rows, n):
        return {"features": rows} | ({"exceededTransferLimit": True} if n else {})

    cases = {
        "arcgis": (paged(param("resultOffset"), arcgis), {}),
        "zoho": (paged(page_number("page"), lambda rows, n: {"data": rows, "info": {"more_records": bool(n)}}), {}),
        "truncated": (paged(param("offset"), flagged("truncated")), {}),
        "unknown_flag": (paged(param("skip"), flagged("weitere")), {}),
        "header": (paged(param("pageToken"), in_header("NextPageToken")), {}),
        "cosmos": (paged(lambda one: one.headers["x-ms-continuation"], in_header("x-ms-continuation")), {}),
        "unknown_token": (paged(param("suite"), lambda rows, n: {"data": rows, "suite": n and f"t{n}"}), {}),
        "unknown_link": (paged(param("at"), lambda rows, n: {"data": rows, "suite": n and f"?at={n}"}), {}),
        "solr": (paged(param("start"), lambda rows, _: {"docs": rows, "numFound": 95}), {}),
        "stripe": (paged(param("starting_after"), flagged("has_more")), {}),
        "bare_offset": (paged(param("offset"), bare, 50), {}),
        "bare_page": (paged(page_number("page", 30), bare, 30), {}),
        "from_zero": (paged(page_number("page", 20, first=0), bare, 20), {}),
        "odata": (paged(param("$skip"), lambda rows, _: {"value": rows}), {"params": {"$top": 37}}),
        "jira": (paged(param("startAt"), lambda rows, _: {"issues": rows, "maxResults": 37, "total": 95}), {}),
        "posted": (paged(lambda one: json.loads(one.body).get("from"), bare), {"body": {"size": 37}}),
        "graphql": (
            paged(lambda one: json.loads(one.body).get("variables", {}).get("after"), graphql),
            {"body": {"query": "query($after: String) { nodes }"}, "records_path": "$.data.nodes"},
        ),
        "wrong_type": (paged(param("pageToken"), in_header("NextPageToken")), {"pagination": {"type": "cursor"}}),
    }
    refused = run_streams(tap, cases).failed("'odata'", 'offset_param: "$skip"')
    for name, (_, stream) in cases.items():
        assert says(outcome(refused, name), "Set pagination: {"), name
        stream |= yaml.safe_load(re.search(r"pagination: \{.*?\}", outcome(refused, name))[0])
    followed = run_streams(tap, cases)
    assert {name: outcome(followed, name) for name in cases} == dict.fromkeys(cases, ROWS)


def test_anything_that_could_mean_more_fails_until_the_user_says_that_it_is_all(tap):
    extras = [
        {"done": False},
        {"fertig": False},
        {"status": "partial"},
        {"warnings": ["The result was truncated."]},
        {"remaining": 1},
        {"meta": {"limit": 7}},
        {"LastEvaluatedKey": {"pk": {"S": "a"}}},
        {"bookmark": "abc"},
        {"total": 7, "incomplete_results": True},
        {"next": None, "truncated": True},
        {"more_to_sync": True},
        {"status": {"total_count": 90}},
        {"query": {"totalHits": 90}},
        {"message": "Showing first 7 of 90"},
    ]
    replies = [{"results": items(7)} | extra for extra in extras]
    replies += [Reply(items(100), headers={"Link": '<?>; rel="self"'})]
    replies += [{"calls": items(7), "total_calls": 90}, {"orders": items(7), "order_count": 90}]
    replies += [Reply(items(7), headers={name: "90"}) for name in ("X-Result-Size", "X-Next-Timestamp")]
    replies += [{"data": items(100), "owner": {"id": 1, "limited": False}}]
    replies += [items(100), {"count": 100, "value": items(100)}, {"items": [], "NextToken": "abc"}]
    replies += [Reply(items(7), headers={name: "true"}) for name in ("X-Truncated", "X-Has-More")]
    replies += [Reply(items(7), 206, {"Content-Range": "0-6/*"}), Reply(items(7), headers={"Sforce-Locator": "MTA"})]
    for error in outcomes(tap, [(scripted(reply), {"params": {"v": 1}}) for reply in replies]):
        assert says(error, "If that is all, set pagination: {type: none}")
    assert all(isinstance(rows, list) for rows in outcomes(tap, [(scripted(reply), NONE) for reply in replies]))
    fabric = {"pagination_rules": {"SupportRFC5988": "true"}}
    tap.run(scripted(items(100)), fabric).failed("usual page size", "Remove pagination_rules")


def test_ordinary_envelope_and_headers_are_no_sign_of_more(tap):
    envelope = {
        "ok": True,
        "status": 200,
        "object": "list",
        "url": "/v1/items",
        "currency": "EUR",
        "request_id": "req_8fA3",
        "generated": "2026-01-01T00:00:00Z",
        "as_of": 1767225600,
        "took": 12,
        "api_version": "2.1",
        "year": 2026,
        "page": 1,
        "limit": 100,
        "has_previous": False,
        "rate_limit": {"remaining": 99},
        "nextSyncToken": "CPDAlvWDx70",
        "owner": {"id": 9, "admin": True, "login": "ann1"},
        "season": 2025,
        "region": "eu-west-1",
        "sandbox": False,
        "total_amount": 950,
        "total_requests": 950,
        "has_more_before": True,
    }
    headers = {
        "X-RateLimit-Remaining": "4999",
        "X-RateLimit-Limit": "7",
        "X-Request-Id": "9f8e",
        "CF-Ray": "8a1b-AMS",
        "Access-Control-Allow-Credentials": "true",
        "Access-Control-Expose-Headers": "Link, X-Next-Page",
        "Accept-Ranges": "bytes",
        "X-CSRF-Token": "a1",
        "X-Shopify-Shop-Api-Call-Limit": "1/40",
        "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT",
        "ETag": 'W/"a1"',
        "Report-To": '{"group":"cf-nel","max_age":604800}',
        "Sforce-Limit-Info": "api-usage=25/15000",
        "GitHub-Authentication-Token-Expiration": "2027-01-01 00:00:00 UTC",
        "X-Envoy-Attempt-Count": "2",
        "X-Served-From": "cache1",
        "X-Debug-Token": "a1b2c3",
    }
    api = scripted(Reply({"data": items(7)} | envelope, headers=headers))
    assert tap.run(api, {"params": {"year": 2026}}).ok().records == items(7)
    assert len(api.requests) == 1


def test_next_link_in_a_list_of_links_is_followed(tap):
    def linked(name, relation, url):
        return paged(
            param("at"), lambda rows, n: {"data": rows, name: [{relation: "next", url: f"?at={n}"}] if n else []}
        )

    apis = [linked("links", "rel", "url"), linked("link", "relation", "url")]
    assert outcomes(tap, [(api, {}) for api in apis]) == [ROWS, ROWS]


@given(st.text("bcdfgxz_", min_size=3), st.just(True) | st.integers(8, 10**6) | st.uuids().map(str), st.booleans())
def test_flag_count_or_token_under_an_unknown_name_could_mean_more(name, value, is_nested):
    assume(not is_about_response(name))
    body = {"results": items(7)} | ({"meta": {name: value}} if is_nested else {name: value})
    page = PageReader(RecordFinder(None)).read(Response(Call("http://api/x"), "http://api/x", body=body))
    assert [found.value for found in Signals(page).maybe_more] == [value]


def test_children_of_a_usual_page_size_are_whole_if_another_parent_has_more(tap):
    def family(name, counts):
        apps = {name: scripted(items(3)), f"{name}_lines": scripted(*map(items, counts))}
        return apps, [{"name": name}, {"name": f"{name}_lines", "parent": name, "path": f"{name}_lines/{{id}}"}]

    (apps, streams), (capped_apps, capped) = family("varied", [10, 3, 12]), family("capped", [10, 3, 10])
    result = tap.run(routed(apps | capped_apps), streams=streams + capped).failed("'capped_lines'", "usual page size")
    assert len(outcome(result, "varied_lines")) == 25


def test_date_window_that_may_be_cut_moves_no_bookmark_and_a_short_one_costs_no_probe(tap):
    start = (datetime.now(UTC) - timedelta(days=3)).isoformat()
    windows = {"primary_keys": ["id"], "replication_key": "at", "replication_param": "since", "start_value": start}
    windows |= {"window_days": 2, "replication_end_param": "until"}
    rows = [row | {"at": start} for row in items(10)]
    halved = scripted({"total": 11, "data": rows}, {"total": 10, "data": rows})
    result = run_streams(tap, {"full": (scripted(rows, []), windows), "halved": (halved, windows)})
    result.failed("'full'", "usual page size")
    assert "replication_key_value" not in result.state["bookmarks"]["full"]
    assert outcome(result, "halved") == rows
    assert {name for request in halved.requests for name in request.params} == {"since", "until"}
