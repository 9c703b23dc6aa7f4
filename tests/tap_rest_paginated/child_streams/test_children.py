import json
from urllib.parse import unquote

from lakehouse_sandbox.server import Reply
from tests.support.apis import Api, Crowd, items, outcome, records_of, routed, scripted
from tests.support.programs import json_file

LINES = {"name": "lines", "parent": "items", "path": "lines/{id}", "primary_keys": ["items_id", "n"]}


def lines(counts):
    """Two to a page. `counts` says how many each parent has."""

    def app(request):
        app.asked.append(parent := unquote(request.path.split("/")[2]))
        rows, at = [{"n": n} for n in range(counts(parent))], int(request.params.get("at", 0))
        following = f"?at={at + 2}" if at + 2 < len(rows) else None
        return Reply({"count": len(rows), "results": rows[at : at + 2], "next": following})

    app.asked = []
    return app


def test_every_child_comes_in_its_parents_order(tap, lakehouse):
    children = Crowd(lines(lambda parent: 3 * (int(parent) % 3 == 2)), 4, start=1)
    notes = {"name": "notes", "parent": "lines", "path": "notes", "records_path": "$"}
    notes |= {"body": {"of": "{parent.items_id}", "q": "{n} is {parent.n}"}, "parent_fields": {"line": "n"}}
    apps = {"items": Api("next_url", items(25)), "lines": children, "notes": lambda one: Reply(one.body)}
    result = tap.run(routed(apps), streams=[notes, LINES, {"name": "items"}], max_concurrency=4).ok()
    expected = [{"n": n, "items_id": parent} for parent in range(2, 25, 3) for n in range(3)]
    assert (records_of(result, "lines"), children.most) == (expected, 4)
    assert records_of(result, "notes") == [
        {"of": line["items_id"], "q": f"{{n}} is {line['n']}", "line": line["n"]} for line in expected
    ]
    lakehouse.load(result.out).ok()
    counts = {row["stream"]: (row["rows_transferred"], row["source_rows"]) for row in lakehouse.audit()}
    assert counts == {"items": (25, 25), "lines": (24, 24), "notes": (24, None)}


def test_parent_values_stay_text(tap):
    ids = ["a/b", "../x", "a?b=1#c", "é %41", '"{id}\\']
    children = scripted([{"n": 1}])
    stream = LINES | {"params": {"of": "{parent.id}"}, "body": {"q": "id:{parent.id}"}}
    parents = scripted([{"id": one} for one in (*ids, None, ids[0])])
    result = tap.run(routed({"items": parents, "lines": children}), streams=[{"name": "items"}, stream]).ok()
    assert [row["items_id"] for row in records_of(result, "lines")] == ids
    assert [
        (list(map(unquote, one.path.split("/"))), one.params, json.loads(one.body)) for one in children.requests
    ] == [(["", "lines", one], {"of": one}, {"q": f"id:{one}"}) for one in ids]
    assert "Skipped 1 parents" in result.receipt("lines")["note"]


def test_child_pages_by_a_range_that_no_parent_value_can_fill(tap):
    def children(request):
        return Reply([{"n": 1, "path": unquote(request.path)}] if request.params["offset"] == "0" else [])

    stream = LINES | {"params": {"offset": "{at}"}, "pagination_rules": {"AbsoluteUrl.{at}": "RANGE:0::1"}}
    apps = {"items": scripted([{"id": "{at}"}]), "lines": children}
    result = tap.run(routed(apps), streams=[{"name": "items"}, stream]).ok()
    assert records_of(result, "lines") == [{"n": 1, "path": "/lines/{at}", "items_id": "{at}"}]


def test_child_that_fails_takes_its_parent_with_it(tap):
    missing = scripted([{"n": 1}], Reply({}, 404))
    cases = {
        "dots": ([{"id": ".."}], scripted([]), {}, "would lead to another path"),
        "typo": (items(1), scripted([]), {"path": "typo_child/{ID}"}, "no single value for 'ID'; it has id, name"),
        "gone": (items(2), missing, {}, "skip_missing"),
        "keys": (items(2), scripted([{"n": 1}]), {"primary_keys": ["n"]}, "Add keys_id to primary_keys"),
        "clash": (items(1), scripted([{"n": 7}]), {"parent_fields": {"n": "id"}}, "its own, other 'n'"),
        "short": (items(1), scripted({"count": 3, "results": items(2)}), {}, "reports 3 records"),
        "fine": (items(2), scripted([{"n": 1}], Reply({}, 404)), {"skip_missing": True}, None),
    }
    apps, streams = {}, []
    for name, (parents, app, settings, _) in cases.items():
        apps |= {name: scripted(parents), f"{name}_child": app}
        streams += [
            {"name": name},
            {"name": f"{name}_child", "parent": name, "path": f"{name}_child/{{id}}"} | settings,
        ]
    result = tap.run(routed(apps), streams=streams).failed()
    assert outcome(result, "fine_child") == [{"n": 1, "fine_id": 1}]
    for name, (*_, words) in list(cases.items())[:-1]:
        assert outcome(result, name) == outcome(result, f"{name}_child")
        assert outcome(result, name).startswith(f"Stream '{name}_child'")
        assert words in outcome(result, name)


def test_parent_that_is_updated_during_the_run_has_its_children_read_again(tap):
    first = {"results": [{"id": 1, "version": 1}], "next": "?p=2"}
    second = {"results": [{"id": 2, "version": 3}]}
    parents = scripted(first, second, first | {"results": [{"id": 1, "version": 2}]}, second)
    children = lines(lambda _: 1)
    parent = {"name": "items", "primary_keys": ["id"], "replication_key": "version", "replication_param": "since"}
    result = tap.run(routed({"items": parents, "lines": children}), streams=[parent, LINES]).ok()
    assert children.asked == ["1", "2", "1"]
    assert result.state["bookmarks"]["lines"]["replication_key_value"] == 3


def test_incremental_parent_keeps_the_unchanged_parents_children(tap, host, lakehouse, tmp_path):
    rows = [{"id": n, "at": f"2020-01-0{n}T00:00:00Z"} for n in (1, 2, 3)]
    counts = {"1": 1, "2": 2, "3": 1}
    children = lines(counts.get)

    def parents(request):
        return Reply([row for row in rows if row["at"] >= request.params.get("since", "")])

    url = host(routed({"items": parents, "lines": children}))
    parent = {"name": "items", "primary_keys": ["id"], "replication_key": "at", "replication_param": "since"}
    catalog = json.loads(tap.run(url, streams=[parent, LINES], args=["--discover"]).ok().out)
    assert {one["stream"]: list(one["schema"]["properties"]) for one in catalog["streams"]}["lines"] == [
        "n",
        "items_id",
    ]
    for entry in catalog["streams"]:
        entry["metadata"] = [{"breadcrumb": [], "metadata": {"selected": entry["stream"] == "lines"}}]

    def load(streams, state, *args):
        children.asked.clear()
        extracted = tap.run(url, streams=streams, args=["--state", json_file(tmp_path, state), *args]).ok()
        return lakehouse.load(extracted.out).ok().messages[-1]

    state = load([parent, LINES], load([parent], {}))
    assert children.asked == ["1", "2", "3"]  # the child is new, so the parent's bookmark does not hold for it
    rows[0]["at"], counts["1"] = "2020-02-01T00:00:00Z", 2
    state = load([parent, LINES], state, "--catalog", json_file(tmp_path, catalog))
    assert children.asked == ["1", "3"]
    assert sorted((row["items_id"], row["n"]) for row in lakehouse.rows("lines", None)) == [
        *((parent, n) for parent in (1, 2) for n in (0, 1)),
        (3, 0),
    ]
    marks = {name: mark["replication_key_value"][:10] for name, mark in state["bookmarks"].items()}
    assert marks == {"items": "2020-01-03", "lines": "2020-02-01"}
    tap.run(url, streams=[parent, LINES | {"primary_keys": []}]).failed("'lines'", "needs a key")


def test_stale_state_of_an_unselected_parent_does_not_concern_its_child(tap, host, tmp_path):
    url = host(routed({"items": (parents := scripted([{"id": 1, "at": 5}])), "lines": lines(lambda _: 1)}))
    parent = {"name": "items", "primary_keys": ["id"], "replication_key": "at", "replication_param": "since"}
    saved = {"replication_key": "at", "replication_key_value": 4}
    state = {"bookmarks": {"items": saved | {"shape": "of other settings"}, "lines": saved}}
    entries = [
        {"tap_stream_id": name, "schema": {}, "replication_method": "INCREMENTAL", "key_properties": keys}
        | {"metadata": [{"breadcrumb": [], "metadata": {"selected": name == "lines"}}]}
        for name, keys in (("items", ["id"]), ("lines", LINES["primary_keys"]))
    ]
    args = ["--state", json_file(tmp_path, state), "--catalog", json_file(tmp_path, {"streams": entries})]
    result = tap.run(url, streams=[parent, LINES], args=args).ok()
    assert parents.requests[0].params["since"] == "3"
    assert "no longer holds" not in result.log
