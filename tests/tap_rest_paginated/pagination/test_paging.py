from lakehouse_sandbox.server import Reply
from tests.support.apis import PAGINATION, Api, items, outcome, outcomes, run_streams, says, scripted


def test_every_row_comes_though_the_api_caps_the_page_size(tap):
    apis = {f"{style}_{total}": Api(style, items(1281), 100, total) for style in PAGINATION for total in (True, False)}
    result = run_streams(tap, {name: (api, api.stream(params={"limit": 500})) for name, api in apis.items()}).ok()
    messages, bookmarks = result.messages, result.state["bookmarks"]
    for name, api in apis.items():
        assert [one["record"] for one in messages if one["type"] == "RECORD" and one["stream"] == name] == api.rows
        expected = {
            "mode": "snapshot",
            "source": name,
            "origin": "127.0.0.1",
            "status": "complete",
            "rows": 1281,
            "source_rows": 1281 if api.total else None,
        }
        assert {key: bookmarks[name]["extract"][key] for key in expected} == expected
        assert len(api.requests) <= 14


def test_type_none_makes_one_request(tap):
    api = scripted({"results": items(3), "next": "/more"})
    assert tap.run(api, {"pagination": {"type": "none"}}).ok().records == items(3)
    assert len(api.requests) == 1


def test_with_no_setting_a_usual_link_is_followed(tap):
    firsts = [
        Reply(items(2), headers={"Link": '</case0?ids=1,2;3>; rel="next", </last>; rel="last"'}),
        {"results": items(2), "next": "/case1?ids=1,2;3"},
        {"value": items(2), "@odata.nextLink": "case2?ids=1,2;3"},
        {"data": items(2), "links": {"next": {"href": "?ids=1,2;3"}}},
        {"records": items(2), "done": False, "nextRecordsUrl": "/case4?ids=1,2;3"},
    ]
    lasts = [items(1, 3) if isinstance(first, Reply) else {next(iter(first)): items(1, 3)} for first in firsts]
    apis = list(map(scripted, firsts, lasts))
    assert outcomes(tap, [(api, {"params": {"filter": "x"}}) for api in apis]) == [items(3)] * len(apis)
    assert [api.requests[1].target for api in apis] == [f"/case{n}?ids=1,2;3&filter=x" for n in range(len(apis))]


def test_next_link_is_followed_as_written(tap):
    link = "/items?%24skiptoken=a%2Fb%7E+c&$top=2"
    api = scripted({"results": items(1), "next": link}, {"results": []})
    tap.run(api).ok()
    assert api.requests[1].target == link


def test_pages_that_cannot_be_followed_fail_with_the_setting_to_add(tap):
    cases = [
        ({"next_cursor": "abc"}, {}, 'type: cursor, cursor_path: "$.next_cursor"'),
        ({"meta": {"nextPageToken": "abc"}, "count": 10}, {}, 'cursor_path: "$.meta.nextPageToken"'),
        ({"has_more": True}, {}, "type: offset"),
        ({"total": 25}, {}, "type: offset"),
        ({"page": 1, "total_pages": 3}, {}, "type: page"),
        ({"next_page": 2}, {}, "type: page"),
        ({"count": 10, "number": 0, "totalPages": 3}, {}, "type: page, page_param: page, start: 0"),
        ({"count": 10}, {"params": {"limit": 10}}, "type: offset"),
        ({"offset": "itr7"}, {}, 'cursor_path: "$.offset"'),
        ({"result_info": {"has_more": "true"}}, {}, "type: offset"),
        ({"cursor": None, "nextCursor": "2"}, {"pagination": {"type": "cursor"}}, '"$.nextCursor"'),
        ({}, {"params": {"per_page": 10}}, "type: page"),
        ({"next": "/items?page=2"}, {"pagination": {"type": "link_header"}}, 'next_path: "$.next"'),
        ({"next": "/items?page=2"}, {"pagination": {"type": "next_url", "next_path": "$.nxt"}}, '"$.next"'),
        ({"next_cursor": "abc"}, {"pagination": {"type": "cursor", "cursor_path": "$.c"}}, '"$.next_cursor"'),
    ]
    errors = outcomes(tap, [(scripted({"results": items(10), **extra}), stream) for extra, stream, _ in cases])
    for error, (*_, setting) in zip(errors, cases, strict=True):
        assert says(error, "pagination: {", setting)


def test_api_that_answers_only_at_the_start_of_its_pages(tap):
    api = Api("offset", items(25), total=False)
    api.before = lambda _, request: int(request.params["offset"]) % 10 and Reply({"results": []})
    assert tap.run(api, api.stream()).ok().records == api.rows


def test_cursor_zero_is_a_cursor(tap):
    api = scripted({"results": items(1), "next_cursor": 0}, {"results": items(1, 2), "next_cursor": ""})
    assert tap.run(api, {"pagination": PAGINATION["cursor"]}).ok().records == items(2)
    assert api.requests[1].params == {"cursor": "0"}


def test_records_path(tap):
    cases = [
        ("$.results[*]", {"results": items(2)}),
        ("$['results']", {"results": items(2)}),
        ("$[*]", items(2)),
        ("$.data.edges[*].node", {"data": {"edges": [{"node": row} for row in items(2)]}}),
        ("$.by_id[*]", {"by_id": {str(row["id"]): row for row in items(2)}}),
        (None, {"products": items(2), "tags": ["a"]}),
    ]
    assert outcomes(tap, [(scripted(body), {"records_path": path}) for path, body in cases]) == [items(2)] * len(cases)


def test_wrong_records_path_is_not_an_empty_source(tap):
    body = {"edges": [{"node": row} for row in items(2)]}
    tap.run(scripted(body), {"records_path": "$.edges[*].nod"}).failed("nothing at $.edges[*].nod", "records_path")
    assert tap.run(scripted({"edges": []}), {"records_path": "$.edges[*].node"}).ok().records == []


def test_total_is_found_and_checked(tap):
    cases = [
        (Reply({"results": items(3), "stats": {"n": "5"}}), {"total_path": "$.stats.n"}),
        (Reply({"results": items(3), "count": 3, "meta": {"total_count": 5}}), {}),
        (Reply(items(3), headers={"X-Total-Count": "5"}), {}),
        (Reply(items(3), 206, {"Content-Range": "0-2/5"}), {}),
    ]
    for error in outcomes(tap, [(scripted(reply), stream) for reply, stream in cases]):
        assert says(error, "reports 5 records", "after 3")
    unchecked = {f"s{n}": (scripted(reply), stream | {"check_total": False}) for n, (reply, stream) in enumerate(cases)}
    result = run_streams(tap, unchecked).ok()
    assert {result.receipt(name)["source_rows"] for name in unchecked} == {None}


def test_total_path_that_finds_nothing_fails(tap):
    tap.run(scripted({"results": items(3)}), {"total_path": "$.count"}).failed("no count at $.count")


def test_count_of_the_page_alone_is_not_taken_for_the_total(tap):
    def count_the_page(api, request):
        body = api.page(request).body
        return Reply(body | {"count": len(body["results"])})

    apis = {style: Api(style, items(25), before=count_the_page) for style in ("offset", "page", "next_url")}
    result = run_streams(tap, {style: (api, api.stream()) for style, api in apis.items()}).ok()
    for style in apis:
        assert (outcome(result, style), result.receipt(style)["source_rows"]) == (items(25), None)


def test_equal_rows_are_all_kept_without_a_key(tap):
    rows = [{"colour": colour} for colour in "aabbbbcdaaeeeeeeeeeefgg"]
    api = Api("offset", rows, cap=5)
    assert tap.run(api, api.stream()).ok().records == rows


def test_key_that_is_not_unique_or_not_there_fails(tap):
    rows = [{"id": 1, "name": "a"}, {"id": 1, "name": "b"}]
    tap.run(scripted(rows), {"primary_keys": ["id"]}).failed("two different records", "id=1")
    tap.run(scripted(rows), {"primary_keys": ["ID"]}).failed("'ID'", "id, name", "primary_keys")


def numbered(pages, **extra):
    """An API with these pages by number. Any other number gets the `else` entry, or an empty page."""

    def api(request):
        page = pages.get(int(request.params["page"]), pages.get("else", []))
        return page if isinstance(page, Reply) else Reply({"results": page, **extra})

    return api


PAGES = {"pagination": {"type": "page"}}


def test_link_and_total_beside_nested_records(tap):
    api = scripted({"tracks": {"items": items(2), "total": 4, "next": "?p=2"}}, {"tracks": {"items": items(1, 3)}})
    tap.run(api, {"records_path": "$.tracks.items[*]"}).failed("reports 4 records ($.tracks.total)", "after 3")
    tap.run(scripted({"data": {"users": items(3)}, "included": items(1)})).failed("Set records_path")


def test_page_count_is_a_way_onward_and_an_end(tap):
    pages = {1: items(2), 2: [], 3: items(2, 3)}
    for end in (Reply({}, 400), items(2, 3)):
        assert tap.run(numbered(pages | {"else": end}, total_pages=3), PAGES).ok().records == items(4)
    tap.run(numbered(pages | {2: Reply({}, 404)}, total_pages=3), PAGES).failed("404")
    links = scripted(
        *({"results": items(2, at), "total_pages": 3, "next": link} for at, link in ((1, "?p=2"), (3, None)))
    )
    tap.run(links).failed("$.total_pages shows that there are more")


def test_api_that_counts_its_pages_from_zero(tap):
    api = numbered({0: items(2), 1: items(2, 3)})
    tap.run(api, PAGES).failed("page 0", "pagination.start")
    assert tap.run(api, {"pagination": {"type": "page", "start": 0}}).ok().records == items(4)


def test_total_that_was_proven_is_not_forgotten(tap):
    api = scripted({"total": 9, "results": items(3), "next": "?p=2"}, {"total": 3, "results": items(3, 4)})
    tap.run(api).failed("reports 9 records")


def test_key_that_comes_again_with_other_content_fails(tap):
    api = numbered({1: items(2), 2: [{"id": 2, "name": "another"}]})
    tap.run(api, PAGES | {"primary_keys": ["id"]}).failed("two different records", "id=2")


def test_ignored_page_number_is_seen_behind_fields_that_change(tap):
    api = scripted(lambda _: [row | {"link": len(api.requests)} for row in items(3)])
    tap.run(api, PAGES).failed("repeats a page")
    assert len(api.requests) == 2


def test_cursor_that_stays_on_the_last_linked_page_is_no_sign_of_more(tap):
    paging = {"cursors": {"after": "x"}}
    api = scripted({"data": items(2), "paging": paging | {"next": "?p=2"}}, {"data": items(1, 3), "paging": paging})
    assert tap.run(api).ok().records == items(3)
