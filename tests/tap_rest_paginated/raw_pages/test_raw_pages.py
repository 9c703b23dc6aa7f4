import gzip
import hashlib
import json
from datetime import date

import pytest

from lakehouse_sandbox.server import Reply
from tap_rest_paginated.pagination.seen_rows import digest
from tests.support.apis import Api, items, outcome, routed, run_streams, scripted
from tests.support.programs import json_file

KEY = {"type": "api_key", "key": "s3cr3t+/=", "name": "key", "location": "query"}


def manifest(raw, stream="items"):
    file = max(raw.glob(f"{stream}/*/*/manifest.json"))
    return json.loads(file.read_text()), file.parent


def test_responses_are_kept_byte_for_byte_with_a_manifest(tap, tmp_path):
    pages = [b'\xef\xbb\xbf{ "next":"?c=2",\r\n"results":[{"id":1.10,"x":"\\u00e9 X ***"}]}', b'{"results": []}']
    api = scripted(
        Reply(gzip.compress(pages[0]), headers={"Content-Encoding": "gzip", "Set-Cookie": "a=b"}), Reply(pages[1])
    )
    auth, raw = {"type": "basic", "username": "s3cr3t", "password": "X"}, tmp_path / "Files/bronze/api"
    tap.run(api, {"name": "../up"}, raw_uri=str(raw), auth=auth).ok()
    kept, folder = manifest(raw, "*")
    assert (kept["status"], kept["stream"], kept["fields"]) == ("complete", "../up", ["id", "x"])
    assert folder.relative_to(raw).parts[1:] == (str(date.fromisoformat(kept["run"][:8])), kept["run"])
    assert [(folder / one["file"]).read_bytes() for one in kept["responses"]] == pages
    first, second = kept["responses"]
    assert (first["status"], second["request"]["url"][-10:]) == (200, "/items?c=2")
    assert kept["started"] <= first["time"] <= second["time"]
    assert "Set-Cookie" not in first["headers"]
    assert "masked" not in first


@pytest.mark.parametrize("where", ["disk", "onelake"])
def test_replay_rebuilds_the_table_with_no_request(tap, host, lakehouse, remote, tmp_path, where):
    def echoing(request):
        body = Api("next_url", [row | {"shop": "north-shop"} for row in items(25)]).page(request).body
        return Reply(body | {"next": body["next"] and f"{body['next']}&key=s3cr3t%2B%2F%3D"})

    def shifting(api, _):
        if len(api.requests) == 3:
            api.rows.pop(0)

    pages = Api("page", items(20), total=False)
    apps = {"items": echoing, "pages": pages, "lines": lambda one: Reply([{"path": one.path}])}
    apps["moving"] = moving = Api("offset", items(60), before=shifting)
    url = host(routed(apps))
    streams = [{"name": "items"}, {"name": "lines", "parent": "items", "path": "lines/{id}"}]
    streams += [pages.stream(name="pages", max_pages=3), moving.stream(name="moving")]
    settings = {"streams": streams, "headers": {"X-Shop": "north-shop"}, "raw_uri": str(tmp_path / "raw")}
    if where == "onelake":
        store, _ = remote("onelake")
        settings |= {"raw_uri": f"{store.uri}/Files/bronze", "raw_storage_options": store.storage_options}
    pages.before = lambda _, one: one.params["page"] == "3" and Reply(b"<p>", 404)
    live = tap.run(url, auth=KEY, max_concurrency=3, **settings).ok()
    again = tap.run(url, replay="latest", **settings | {"proxy_url": host(proxy := scripted([]))}).ok()
    assert (again.records, proxy.requests) == (live.records, [])
    lakehouse.load(again.out).ok()
    assert lakehouse.column("shop") == ["north-shop"] * 25
    assert len(lakehouse.rows("lines", None)) == 25
    if where == "disk":
        assert [one.get("masked") for one in manifest(tmp_path / "raw")[0]["responses"]] == [True] * 3
        other = tap.run(url, replay="latest", **settings | {"headers": {"X-Shop": "south-shop"}})
        assert "a header that has changed" in outcome(other, "items")
        assert outcome(other, "moving") == outcome(live, "moving")
    assert not any(b"s3cr3t" in one.read_bytes() or b"north" in one.read_bytes() for one in tmp_path.glob("raw/**/*.*"))


def test_incomplete_run_is_refused(tap, host, tmp_path):
    raw = tmp_path / "raw"
    apps = {name: scripted(items(2)) for name in ("killed", "lost", "edited", "other", "unkept")}
    apps |= {"failed": lambda one: Reply([one.target], 403), "secret": scripted([{"key": "s3cr3t+/="}])}
    apps["trial"] = scripted({"results": items(2), "next": "?p=2"})
    apps["shorter"] = scripted(Reply(items(2), headers={"X-Session": "2"}), items(2, 3))
    streams = {name: {"name": name, "max_pages": 1} for name in apps}
    streams["shorter"] = {"name": "shorter", "pagination": {"type": "cursor", "cursor_path": "Headers.X-Session"}}
    url = host(routed(apps))
    tap.run(url, streams=[streams[name] for name in apps if name != "unkept"], raw_uri=str(raw), auth=KEY).failed("403")
    assert (manifest(raw, "failed")[1] / "000001.txt").read_text() == '["/failed?key=__REDACTED__"]'
    kept, folder = manifest(raw, "killed")
    (folder / "manifest.json").write_text(json.dumps(kept | {"status": "running"}))
    (manifest(raw, "lost")[1] / "000001.json").unlink()
    (manifest(raw, "edited")[1] / "000001.json").write_text("[]")
    streams["other"]["params"] = {"a": 1}
    result = tap.run(url, streams=list(streams.values()), raw_uri=str(raw), replay=str(folder)).failed()
    reasons = {"killed": "status is running", "lost": "000001.json is missing", "edited": "000001.json is changed"}
    reasons |= {"other": "no response", "unkept": "no manifest", "failed": "status is failed"}
    reasons |= {"secret": "held a secret", "trial": "status is partial", "shorter": "never asked for 000002.json"}
    for name, reason in reasons.items():
        assert reason in outcome(result, name)


def test_run_that_cannot_be_kept_fails(tap, tmp_path):
    def spoil(_):
        (manifest(tmp_path / "raw")[1] / "000001.json.part").mkdir()
        return items(2)

    run_streams(tap, {"items": (scripted(spoil), {})}, raw_uri=str(tmp_path / "raw")).failed("cannot use raw_uri")
    assert manifest(tmp_path / "raw")[0]["status"] != "complete"


def test_replay_moves_the_bookmark_to_the_kept_runs_unless_that_skips_changes(tap, host, tmp_path):
    url = host(scripted(*([{"id": 1, "at": f"2020-01-0{day}"}] for day in (1, 2))))
    stream = {"primary_keys": ["id"], "replication_key": "at", "replication_param": "since"}

    def run(state, **settings):
        args = ["--state", json_file(tmp_path, state)]
        result = tap.run(url, stream, args=args, raw_uri=str(tmp_path / "raw"), **settings).ok()
        assert bool(result.receipt().get("resumes")) == (bool(state) and settings.get("replay") != first_run)
        return result.state, result.state["bookmarks"]["items"].get("replication_key_value")

    first, _ = run({})
    first_run = manifest(tmp_path / "raw")[0]["run"]
    second, _ = run(first)
    assert run(second, replay=first_run)[1] == "2020-01-01"
    assert run(first, replay="latest")[1] == "2020-01-02"
    assert run({}, replay="latest")[1] is None


def kept_text(raw):
    return "".join(file.read_text() for file in raw.glob("**/*.*"))


def linking(link, rows=None, *, in_header=False, headers=None):
    """Three pages, whose links are `link` with the page's number. It answers only to its own links."""

    def app(request):
        page = next((page for page in (2, 3) if request.target.endswith(link.format(page))), 1)
        following = request.origin + request.path.partition("/;")[0] + link.format(page + 1) if page < 3 else None
        its_rows = [row | (rows or {}) for row in items(2, 2 * page - 1)]
        if in_header:
            return Reply(its_rows, headers={"Link": f'<{following}>; rel="next"'} if following else {})
        body = {"data": its_rows, "paging": {"next": following, "self": request.target}}
        text = json.dumps(body).replace("/", r"\/").replace("&", r"\u0026")  # as PHP and Go write it
        return Reply(text.encode(), headers=headers or {})

    return app


def test_secrets_in_links_stay_out_of_raw_pages_which_still_replay(tap, host, tmp_path):
    signed = {"photo": "https://cdn.example/a.png?sig=of-the-record", "shop": "north-shop"}
    session = {"Set-Cookie": "JSESSIONID=s3cr3t-session"}
    apps = {
        "token": linking("?after={}&access_token=s3cr3t%2Fissued", signed),
        "signature": linking("?sig=s3cr3t-{}"),  # its links differ in nothing else
        "header": linking("?after={0}&X-Amz-Signature=s3cr3t{0}", in_header=True),
        "session": linking("?after={}&s=s3cr3t-session", headers=session),
        "java": linking("/;jsessionid=s3cr3t-session?after={}", headers=session),
        "tenant": linking("?after={}&shop=north-shop", signed, headers={"Set-Cookie": "shop=north-shop"}),
        "cursor": linking("?pageToken=north-shop{}", signed),
    }
    url, raw = host(routed(apps)), tmp_path / "raw"
    settings = {"streams": [{"name": name} for name in apps], "raw_uri": str(raw)}
    live = tap.run(url, **settings).ok()
    assert [[row["id"] for row in outcome(live, name)] for name in apps] == [[1, 2, 3, 4, 5, 6]] * len(apps)
    assert "s3cr3t" not in kept_text(raw)
    assert tap.run(url, replay="latest", **settings).ok().records == live.records


def test_keys_in_base_url_stay_out_of_raw_pages_under_any_name(tap, host, tmp_path):
    def api(request):
        first = "after" not in request.params
        link = f"{request.target}&after=x" if first else None
        return Reply({"results": items(2, 1 if first else 3), "next": link})

    url, raw = host(api) + "?jwt={}&t=eyJs3cr3t.eyJzdWIi.c2ln&h=s3cr3t0123456789abcdef&v=2", tmp_path / "raw"
    assert tap.run(url.format("s3cr3t-jwt"), raw_uri=str(raw)).ok().records == items(4)
    assert "s3cr3t" not in kept_text(raw)
    assert tap.run(url.format("rotated"), raw_uri=str(raw), replay="latest").ok().records == items(4)


def test_own_key_in_a_link_to_the_same_page_is_no_sign_of_more_pages(tap, host, tmp_path):
    url = host(lambda request: Reply({"results": items(2), "this": request.origin + request.target}))
    for replay in (None, "latest"):
        result = tap.run(f"{url}?jwt=s3cr3t", auth=KEY, raw_uri=str(tmp_path / "raw"), replay=replay)
        assert result.ok().records == items(2)


def test_run_that_was_kept_with_its_secrets_and_http_links_in_clear_replays(tap, tmp_path):
    run, url = "20260301T020000123456Z-3fa9c1", "https://127.0.0.1"
    link = "http://127.0.0.1/items?jwt=old&after=2&sig=abc"
    pages = {f"{url}/items?jwt=old": {"results": items(2), "next": link}, link: {"results": items(1, 3), "next": None}}
    (folder := tmp_path / "items/2026-03-01" / run).mkdir(parents=True)
    responses = []
    for number, (address, body) in enumerate(pages.items(), 1):
        (file := folder / f"{number:06}.json").write_text(json.dumps(body))
        request = {"method": "GET", "url": address, "headers": {}, "body": None}
        kept = {"file": file.name, "request": request, "status": 200, "time": "2026-03-01T02:00:00Z", "headers": {}}
        responses.append(kept | {"sha256": hashlib.sha256(file.read_bytes()).hexdigest()})
    kept = {"stream": "items", "run": run, "status": "complete", "mode": "snapshot", "started": "2026-03-01T02:00:00Z"}
    (folder / "manifest.json").write_text(json.dumps(kept | {"manifest_version": 1, "responses": responses}))
    assert tap.run(f"{url}?jwt=rotated", raw_uri=str(tmp_path), replay="latest").ok().records == items(3)


def test_bookmark_from_before_a_parameter_counted_as_a_secret_still_holds(tap, host, tmp_path):
    url = host(api := scripted([{"id": 1, "at": 5}]))
    stream = {"primary_keys": ["id"], "replication_key": "at", "replication_param": "since"}
    call = {"url": f"{url}/items?jwt=abcdef", "method": "GET", "headers": [], "body": None}
    parts = json.dumps([[call, [None] * 5 + ["since", None, None]]], separators=(",", ":"))
    saved = {"replication_key": "at", "replication_key_value": 4, "shape": digest([parts, []]).hex()}
    tap.run(f"{url}?jwt=abcdef", stream, args=["--state", json_file(tmp_path, {"bookmarks": {"items": saved}})]).ok()
    assert api.requests[0].params["since"] == "3"  # just before it, for the ties


def test_raw_pages_with_hidden_fields_are_refused_until_the_user_accepts_them(tap, host, tmp_path):
    maps = {
        "dropped": {"ssn": None},
        "hashed": {"ssn": "md5(ssn)"},
        "blanked": {"ssn": "'hidden'"},
        "others": {"id": "id", "__else__": None},
        "added": {"shop": "'north'", "__filter__": "id > 0"},
        "renamed": {"label": "name", "name": None},
    }
    refused = ["dropped", "hashed", "blanked", "others", "deselected", "nested", "excluded"]
    url, raw = host(scripted([{"id": 1, "name": "a", "ssn": "123-45", "home": {"zip": 1}}])), tmp_path / "raw"
    streams = [{"name": name} for name in (*refused, "added", "renamed")]
    catalog = json.loads(tap.run(url, streams=streams, args=["--discover"]).ok().out)
    hidden = {"deselected": ["properties", "ssn"], "nested": ["properties", "home", "properties", "zip"]}
    for entry in catalog["streams"]:
        if crumb := hidden.get(entry["tap_stream_id"]):
            entry["metadata"].append({"breadcrumb": crumb, "metadata": {"selected": False}})
    settings = {"streams": streams, "stream_maps": maps, "raw_uri": str(raw)}
    settings |= {"args": ["--catalog", json_file(tmp_path, catalog)]}
    settings |= {"env": {"MELTANO_EXTRACT__SELECT": '["*.*", "!excluded.ssn"]'}}
    result = tap.run(url, **settings).failed("'hashed'", "the field 'ssn'", "allow_unmasked_raw_pages")
    assert all("allow_unmasked_raw_pages" in outcome(result, name) for name in refused)
    assert {file.relative_to(raw).parts[0] for file in raw.glob("**/000001.*")} == {"added", "renamed"}
    live = tap.run(url, allow_unmasked_raw_pages=True, **settings).ok()
    assert outcome(live, "others") == [{"id": 1}]
    assert tap.run(url, replay="latest", **settings).ok().records == live.records
