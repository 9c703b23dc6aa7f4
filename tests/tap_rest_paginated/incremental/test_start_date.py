import json

import pytest

from lakehouse_kit import ConnectorError
from lakehouse_sandbox.server import Reply
from tap_rest_paginated.tap import TapRestPaginated
from tests.support.apis import scripted
from tests.support.database import catalog_of
from tests.support.programs import json_file

ROWS = [{"id": day, "at": f"2026-01-0{day}T08:00:00Z"} for day in (1, 2, 3)]
FILTERED = {"path": "dated", "primary_keys": ["id"], "replication_key": "at", "replication_param": "since"}
STREAMS = {
    "iso": FILTERED,
    "date": FILTERED | {"replication_format": "date"},
    "epoch": FILTERED | {"replication_format": "epoch_seconds"},
    "pattern": FILTERED | {"replication_format": "%d.%m.%Y", "replication_template": "at gt {start}"},
    "windows": FILTERED | {"window_days": 99_999, "replication_end_param": "until"},
    "own_start": FILTERED | {"start_value": "2020-01-01"},
    "by_id": FILTERED | {"replication_key": "id"},
    "snapshot": {"path": "dated"},
}


def test_each_filter_starts_at_start_date_until_there_is_a_bookmark(tap, host, lakehouse, tmp_path):
    asked = {}

    def dated(request):
        asked.setdefault(request.params["for"], request.params.get("since"))
        return Reply({"results": ROWS, "count": 3})

    streams = [one | {"name": name, "params": {"for": name}} for name, one in STREAMS.items()]
    settings = {"streams": streams, "raw_uri": str(tmp_path / "raw")}
    url = host(dated)
    first = tap.run(url, start_date="2026-01-02", **settings).ok()
    assert asked == {
        "iso": "2026-01-02T00:00:00Z",
        "date": "2026-01-02",
        "epoch": "1767312000",
        "pattern": "at gt 02.01.2026",
        "windows": "2026-01-02T00:00:00Z",
        "own_start": "2020-01-01",
        "by_id": None,
        "snapshot": None,
    }
    assert "'by_id': start_date does not apply" in first.log
    assert (first.receipt("iso")["mode"], first.receipt("iso").get("resumes")) == ("changes", None)
    state = json.loads(lakehouse.load(first.out).ok().out.splitlines()[-1])
    assert lakehouse.ids("iso") == [1, 2, 3]

    # Meltano works a start such as "3 days ago" out anew for each run.
    assert tap.run(url, start_date="2026-01-01", replay="latest", **settings).ok().records == first.records
    asked.clear()
    tap.run(url, start_date="2026-06-01", args=["--state", json_file(tmp_path, state)], **settings).ok()
    assert asked["iso"] == "2026-01-03T07:55:00Z"

    # An override makes a stream read all of its rows again. From the later start_date, it would skip changes.
    asked.clear()
    catalog = catalog_of("iso", "own_start")
    for entry in catalog["streams"]:
        entry["schema"]["properties"]["id"] = {"type": "string"}
        entry |= {"key_properties": ["id"], "replication_key": "at"}
    files = ["--state", json_file(tmp_path, state), "--catalog", json_file(tmp_path, catalog)]
    streams = [FILTERED | {"name": name, "params": {"for": name}} for name in ("iso", "own_start")]
    again = tap.run(url, start_date="2026-06-01", args=files, streams=streams).ok()
    assert asked == {"iso": "2026-01-02T00:00:00Z", "own_start": "2020-01-01T00:00:00Z"}
    assert [row["id"] for row in again.records] == ["1", "2", "3"] * 2


def test_a_key_that_turns_out_to_be_a_number_fails_the_stream(tap):
    api = scripted([{"id": 1, "at": 7}])
    tap.run(api, FILTERED, start_date="2026-01-02").failed("at is a number", "replication_format", "start_value")


def test_windows_need_a_start():
    stream = STREAMS["windows"] | {"name": "items"}
    with pytest.raises(ConnectorError, match="without start_value or start_date"):
        TapRestPaginated(config={"base_url": "http://api", "streams": [stream]})
