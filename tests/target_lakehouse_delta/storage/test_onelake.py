"""What the product needs of OneLake. Azurite stands in for it, unless `make test-onelake` names a real lakehouse."""

import json
import os
import uuid

import pytest

from lakehouse_sandbox.server import Reply
from target_lakehouse_delta.storage.locations import parse_address
from tests.support.programs import BIN, Lakehouse, finish, run, send
from tests.support.singer import TEXT, extract, record, records, schema, snapshot, state

KEYED = schema(keys=["id"], name=TEXT)


@pytest.fixture
def onelake(request, tmp_path):
    """A lakehouse in a new folder under the given one's `Files`, which is emptied afterwards."""
    if request.config.getoption("--real-lakehouse"):
        uri, options = (os.environ.get(f"LAKEHOUSE_TEST_{name}") for name in ("URI", "STORAGE_OPTIONS"))
        if not (uri and options):
            pytest.exit("Set LAKEHOUSE_TEST_URI and LAKEHOUSE_TEST_STORAGE_OPTIONS: see docs/stores.md.", 2)
        root, options = parse_address(uri).root, json.loads(options)
    else:
        stand_in, gateway = request.getfixturevalue("remote")("onelake")
        gateway.hook = lambda asked, _: asked.params.get("comp") == "batch" and Reply(b"BadRequest", 400)
        root, options = stand_in.uri, stand_in.storage_options
    lakehouse = Lakehouse(tmp_path, f"{root}/Files/_lakehouse_tests/{uuid.uuid4().hex}", options)
    lakehouse.store.files.put("Tables/README.txt", b"Made by the tests of Lakehouse Connectors.")
    yield lakehouse
    lakehouse.store.delete(list(files(lakehouse)))


def files(lakehouse, folder=""):
    """Sizes by path."""
    return {item["path"]: item["size"] for item in lakehouse.store.files.list(folder).collect() if "." in item["path"]}


def test_each_load_method_and_a_file(onelake):
    onelake.load(snapshot([7])).ok()
    onelake.load(snapshot([1, 2, 3])).ok()
    onelake.load(KEYED, records([2, 4], name="b"), record({"id": 3, "_sdc_deleted_at": "2024-01-01T00:00:00Z"})).ok()
    onelake.load(schema(), records([5], name=1.5)).ok()
    assert (onelake.ids(), onelake.column("name")) == ([1, 2, 4, 5], [None, "b", "b", "1.5"])
    onelake.load(snapshot([1]), streams={"items": {"file": "Files/items.csv"}}).ok()
    assert onelake.store.files.get("Files/items.csv").bytes() == b'"id"\n1\n'
    assert [row["execution_status"] for row in onelake.audit()] == ["Succeeded"] * 5


def test_events_land_once(onelake):
    for ids in ([0, 1], [0, 1, 2]):
        onelake.load(extract(records(ids, part="0"), "log")).ok()
    assert onelake.ids() == [0, 1, 2]


def test_two_runs_at_once_lose_no_commit(onelake):
    onelake.load(schema()).ok()
    targets = [onelake.start(schema(), batch_size_rows=1) for _ in range(2)]
    for number in range(6):
        send(targets[number % 2], records([number]), state(number))
    for target in targets:
        finish(target).ok()
    assert (onelake.ids(), len(onelake.audit())) == (list(range(6)), 3)


def test_maintain_deletes_data_files_and_log_entries(onelake):
    for number in range(3):
        onelake.load(snapshot([number])).ok()
    env = {"TARGET_LAKEHOUSE_STORAGE_OPTIONS": json.dumps(onelake.storage_options)}
    command = [BIN / "lakehouse", "maintain", "--uri", onelake.uri, "--retain", "0h", "--force"]
    run(command, env=env, cwd=onelake.folder).ok()
    left = files(onelake, "Tables/items")
    assert sorted(path.partition(".")[2] for path in left) == ["checkpoint.parquet", "json", "snappy.parquet"]
    assert all(left.values())
    onelake.load(schema(), records([3])).ok()
    assert onelake.ids() == [2, 3]
