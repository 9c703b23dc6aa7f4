"""The `proof` and the `source_rows` of each kind of read."""

from datetime import UTC, datetime, timedelta

from lakehouse_sandbox.server import Reply
from tests.support.apis import PAGINATION, Api, items, routed, scripted


def proofs(result):
    receipts = {name: bookmark["extract"] for name, bookmark in result.state["bookmarks"].items()}
    return {name: (receipt["proof"], receipt["source_rows"]) for name, receipt in receipts.items()}


def test_proof_of_a_list_is_the_same_in_its_replay(tap, host, tmp_path):
    def paged(style, expected, rows=23, settings=None, **options):
        api = Api(style, items(rows), **options)
        return api, api.stream(**settings or {}), expected

    def churning(api, _):
        if len(api.requests) == 2:
            api.rows[:] = [*api.rows[1:], *items(1, 99)]

    def single(body, expected, **settings):
        return scripted(body), settings, expected

    ended, unproven, none = ("end_signal", None), ("none", None), {"type": "none"}
    cases = {f"counted_{style}": paged(style, ("source_count", 23)) for style in PAGINATION}
    cases |= {style: paged(style, ended, total=False) for style in PAGINATION}
    cases |= {f"short_{style}": paged(style, ended, 3, total=False) for style in PAGINATION}
    cases |= {
        "churning": paged("offset", ended, before=churning),
        "unchecked": paged("page", ended, settings={"check_total": False}),
        "capped": paged("page", ("none", 23), settings={"max_pages": 1}),
        "bare": single(items(3), unproven),
        "empty": single([], unproven),
        "object": single({"id": 1}, unproven, records_path="$"),
        "repeats": single({"total": 3, "data": [*items(3), *items(1)], "next": None}, ended, primary_keys=["id"]),
        "total": single({"total": 100, "data": items(100)}, ("source_count", 100)),
        "count": single({"count": 3, "data": items(3)}, ("source_count", 3)),
        "null_link": single({"data": items(100), "next": None}, ended),
        "flag": single({"data": items(100), "exceededTransferLimit": False}, ended),
        "said_all": single(items(100), unproven, pagination=none),
        "cut_off": single({"count": 3, "data": items(3), "next": "?p=2"}, unproven, pagination=none),
        "wrong_type": single(items(100), unproven, pagination={"type": "link_header"}),
    }
    url = host(routed({name: api for name, (api, *_) in cases.items()}))
    streams = {name: stream | {"name": name} for name, (_, stream, _) in cases.items()}
    expected = {name: proof for name, (*_, proof) in cases.items()}
    assert proofs(tap.run(url, streams=list(streams.values()), raw_uri=str(tmp_path / "raw")).ok()) == expected
    del streams["capped"], expected["capped"]
    replayed = tap.run(url, streams=list(streams.values()), raw_uri=str(tmp_path / "raw"), replay="latest").ok()
    assert proofs(replayed) == expected


def test_proof_of_children_and_date_windows_is_their_weakest(tap):
    counted, linked, bare = {"total": 2, "data": items(2)}, {"data": items(2), "next": None}, items(2)
    replies = {"counted": [counted], "mixed": [counted, linked], "silent": [counted, bare]}
    replies["has_paged"] = [Reply(bare, headers={"Link": '<?p=2>; rel="next"'}), items(1, 3), items(10)]
    apps = {name: scripted(*responses) for name, responses in replies.items()}
    streams = [{"name": name, "parent": "items", "path": f"{name}/{{id}}"} for name in apps]
    streams += [{"name": "items"}, {"name": "bare"}, {"name": "of_bare", "parent": "bare", "path": "counted/{id}"}]
    apps |= {"items": scripted(counted), "bare": scripted(bare)}
    start = (datetime.now(UTC) - timedelta(days=3)).isoformat()
    windows = {"primary_keys": ["id"], "replication_key": "at", "replication_param": "since", "start_value": start}
    windows |= {"window_days": 1, "replication_end_param": "until"}
    rows = [{"id": 1, "at": start}]
    apps |= {"windows": scripted({"total": 1, "data": rows}), "bare_windows": scripted(rows)}
    streams += [windows | {"name": "windows"}, windows | {"name": "bare_windows"}]
    assert proofs(tap.run(routed(apps), streams=streams).ok()) == {
        "items": ("source_count", 2),
        "counted": ("source_count", 4),
        "mixed": ("end_signal", None),
        "silent": ("none", None),
        "has_paged": ("end_signal", None),
        "bare": ("none", None),
        "of_bare": ("none", 4),
        "windows": ("source_count", None),
        "bare_windows": ("none", None),
    }
