"""The tap piped into our target, and into other people's."""

import csv
import json
from decimal import Decimal

import pytest

from lakehouse_sandbox.server import Reply
from tests.support.apis import Api, items, scripted
from tests.support.peers import peer
from tests.support.programs import json_file, run

DRIFTING = [*items(1350), {"id": 1351, "name": 7, "late": True}]


@pytest.fixture
def drifting(tap):
    return tap.run(Api("next_url", DRIFTING, cap=100), {"primary_keys": ["id"]}).ok().out


def test_target_jsonl_gets_every_row(drifting, tmp_path):
    config = json_file(tmp_path, {"destination_path": str(tmp_path), "do_timestamp_file": False})
    run([peer("target-jsonl") / "target-jsonl", "--config", config], drifting).ok()
    assert list(map(json.loads, (tmp_path / "items.jsonl").read_text().splitlines())) == DRIFTING


def test_target_csv_gets_every_row(drifting, tmp_path):
    config = json_file(tmp_path, {"output_path": str(tmp_path)})
    run([peer("target-csv") / "target-csv", "--config", config], drifting).ok()
    rows = list(csv.DictReader((tmp_path / "items.csv").read_text().splitlines()))
    assert [(row["id"], row["name"]) for row in rows] == [(str(row["id"]), str(row["name"])) for row in DRIFTING]
    assert rows[-1]["late"] == "True"


def test_late_fields_land_types_widen_and_numbers_keep_their_digits(tap, lakehouse):
    first = b'{"id": 1, "code": 7, "qty": 1, "exact": 0.1, "none": null, "tags": {"n": 1.10}}'
    last = b"""{"id": 2, "code": "007", "qty": 2.5, "exact": 12345678901234567890.123456789,
                "late": 18446744073709551616, "huge": 1e400}"""
    api = scripted(Reply(b'{"results": [%b], "next": "?p=2"}' % first), Reply(b'{"results": [%b]}' % last))
    lakehouse.load(tap.run(api).ok().out).ok()
    assert {name: lakehouse.column(name) for name in lakehouse.types()} == {
        "id": [1, 2],
        "code": ["7", "007"],
        "qty": [1, 2.5],
        "exact": [Decimal("0.1"), Decimal("12345678901234567890.123456789")],
        "none": [None, None],
        "tags": ['{"n":1.10}', None],
        "late": [None, Decimal(2**64)],
        "huge": [None, "1E+400"],
    }


def test_source_that_has_become_empty_gives_an_empty_table_with_its_columns(tap, host, lakehouse):
    url = host(scripted(items(3), {"count": 0, "results": []}))
    lakehouse.load(tap.run(url).out).ok()
    lakehouse.load(tap.run(url, {"primary_keys": ["id"]}).out).ok()
    assert (lakehouse.rows(), lakehouse.types()) == ([], {"id": "long", "name": "string"})
    assert lakehouse.last_audit("execution_status", "rows_transferred", "source_rows") == ("Succeeded", 0, 0)


def test_failed_stream_does_not_hold_back_the_others(tap, lakehouse):
    def api(request):
        return Reply(items(2)) if request.path == "/good" else Reply({"detail": "no"}, 403)

    extracted = tap.run(api, streams=[{"name": "bad"}, {"name": "good"}]).failed("403")
    loaded = lakehouse.load(extracted.out).failed("Stream 'bad'", "403")
    for result in (extracted, loaded):
        points = [json.loads(line.partition("METRIC: ")[2]) for line in result.log.splitlines() if "METRIC: " in line]
        found = {(point["tags"]["stream"], point["tags"].get("status", point["value"])) for point in points}
        assert found == {("bad", 0), ("bad", "failed"), ("good", 2), ("good", "succeeded")}
        assert result.log.count("Stream 'bad'") == 1
    assert (lakehouse.ids("good"), lakehouse.has("bad")) == ([1, 2], False)
    assert [(row["stream"], row["execution_status"]) for row in lakehouse.audit()] == [
        ("bad", "Failed"),
        ("good", "Succeeded"),
    ]
