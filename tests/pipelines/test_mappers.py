"""A real mapper plugin between a tap with receipts and the target."""

import json
import re

import pytest
import yaml

from lakehouse_sandbox.server import Reply
from tests.support.meltano import Meltano
from tests.support.peers import peer
from tests.support.programs import BIN, json_file, run
from tests.support.singer import as_bytes, records, schema

MAPS = {
    "filtered": {"__filter__": "id > 1"},
    "renamed": {"__alias__": "people", "__filter__": "id < 3"},
    "copy": {"__source__": "copied"},
}
NAMES = ["filtered", "renamed", "copied"]


@pytest.fixture
def mapped(tmp_path):
    def mapped(output, maps):
        command = [peer("mapper") / "meltano-map-transform", "--config", json_file(tmp_path, {"stream_maps": maps})]
        return run(command, output)

    return mapped


def api_config(host, rows, names):
    def api(request):
        name = request.path.strip("/")
        return Reply([{"id": number} for number in rows.get(name, rows[None])])

    return {"base_url": host(api), "streams": [{"name": name, "path": name} for name in names]}


def test_under_meltano_the_target_needs_no_setting(tmp_path, host, lakehouse):
    meltano, rows = Meltano(tmp_path), {None: [1, 2, 3]}
    project = yaml.safe_load((tmp_path / "meltano.yml").read_text())
    maps = MAPS | {"dropped": None, "copied": {"ratio": "int(6 / id)"}}
    project["plugins"]["mappers"] = [
        {
            "name": "mapper",
            "namespace": "mapper",
            "executable": str(peer("mapper") / "meltano-map-transform"),
            "mappings": [{"name": "unused", "config": {}}, {"name": "tidy", "config": {"stream_maps": maps}}],
        }
    ]
    (tmp_path / "meltano.yml").write_text(yaml.safe_dump(project))
    config = api_config(host, rows, [*NAMES, "dropped"])
    env = {
        "TAP_REST_PAGINATED_BASE_URL": config["base_url"],
        "TAP_REST_PAGINATED_STREAMS": json.dumps(config["streams"]),
    }

    def tables_after_run(*, succeeds):
        result = meltano.run("run", "tap-rest-paginated", "tidy", "target-lakehouse", **env)
        assert (result.code == 0) == succeeds, result.log
        names = {path.name for path in (lakehouse.path / "Tables").iterdir()} - {"pipeline_audit_log"}
        return {name: lakehouse.ids(name) for name in names}

    assert tables_after_run(succeeds=True) == {
        "filtered": [2, 3],
        "people": [1, 2],
        "copied": [1, 2, 3],
        "copy": [1, 2, 3],
    }
    rows |= {None: [2, 3, 4], "copied": [2, 0, 4]}  # the mapper dies at the 0
    tables = tables_after_run(succeeds=False)
    assert (tables["copied"], tables["copy"]) == ([1, 2, 3], [1, 2, 3])
    assert [row["execution_status"] for row in lakehouse.audit() if row["stream"] == "copy"] == ["Succeeded", "Failed"]


def test_on_a_plain_pipe_the_errors_give_the_lines_to_add(tmp_path, host, lakehouse, mapped):
    rows = {None: [1, 2, 3], "copied": [1, 2, 3, 4]}
    tap = [BIN / "tap-rest-paginated", "--config", json_file(tmp_path, api_config(host, rows, NAMES))]
    output = mapped(run(tap).ok().out, MAPS).ok().out
    lines = re.findall(r"add this to the target's config: (.*)", lakehouse.load(output).failed().log)
    streams = {name: entry for line in lines for name, entry in yaml.safe_load(line)["streams"].items()}
    assert streams == {
        "filtered": {"allow_filtered": True},
        "people": {"receipt_from": "renamed", "allow_filtered": True},
        "copy": {"receipt_from": "copied"},
    }
    lakehouse.load(output, streams=streams).ok()
    assert [lakehouse.ids(name) for name in ("filtered", "people", "copied", "copy")] == [
        [2, 3],
        [1, 2],
        *[[1, 2, 3, 4]] * 2,
    ]


def test_alias_of_a_stream_that_opens_by_itself_needs_no_setting(tmp_path, lakehouse, mapped):
    """`with-receipts` opens each extract just before the stream's first message."""
    tap = tmp_path / "tap"
    (tmp_path / "output").write_bytes(as_bytes([schema("a"), schema("b"), records([1], "a"), records([2], "b")]))
    tap.write_text(f"#!/bin/sh\ncat '{tmp_path}/output'\n")
    tap.chmod(0o755)
    output = run([BIN / "with-receipts", tap]).ok().out
    lakehouse.load(mapped(output, {"a": {"__alias__": "x"}, "b": {"__alias__": "y"}}).ok().out).ok()
    assert (lakehouse.ids("x"), lakehouse.ids("y")) == ([1], [2])
    assert [(row["stream"], row["proof"]) for row in lakehouse.audit()] == [("x", "exit_code"), ("y", "exit_code")]
