"""Today's executables continue the tables, state and raw pages that release 3b73a1c wrote, with no step by the user."""

import hashlib
import os
import shutil
from decimal import Decimal
from pathlib import Path

import pytest

from tests.release_3b73a1c import sources
from tests.support.programs import BIN, Lakehouse


@pytest.fixture
def pipelines(tmp_path):
    shutil.copytree(Path(__file__).with_name("data"), tmp_path / "data", copy_function=shutil.copyfile)
    return sources.Pipelines(BIN, tmp_path / "data", tmp_path)


@pytest.fixture
def lakehouse(pipelines):
    return Lakehouse(pipelines.folder)


def ids(result, stream):
    return sorted(one["record"]["id"] for one in result.messages if one["type"] == "RECORD" and one["stream"] == stream)


def md5(text):
    return hashlib.md5(text.encode()).hexdigest()


def test_snapshot_is_replaced_and_an_incremental_parent_and_its_child_resume(pipelines, lakehouse, host):
    shop = sources.Shop()
    del shop.products[0]
    shop.lines |= {1: [12, 13], 4: [41]}
    shop.changed |= {1: 400, 4: 500}
    extracted = pipelines.sync_api(host(shop))
    assert ids(extracted, "orders") == [1, 4]
    assert sorted(shop.paths) == ["/orders", "/orders/1/lines", "/orders/4/lines", "/products"]
    assert lakehouse.ids("products") == [2, 3, 4, 5]
    assert lakehouse.column("changed", "orders") == [400, 200, 300, 500]
    assert lakehouse.ids("lines") == [12, 13, 21, 31, 41]


def test_raw_pages_are_replayed_with_no_request(pipelines, lakehouse, host):
    config = pipelines.rest_config(host(shop := sources.Shop())) | {"replay": "latest"}
    replayed = pipelines.extract("tap-rest-paginated", config, with_state=False)
    assert shop.paths == []
    for table in ("products", "orders", "lines"):
        assert ids(replayed, table) == lakehouse.ids(table)


def test_database_streams_resume_and_only_a_new_mask_clears_stored_values(pipelines, lakehouse):
    with sources.database() as server:
        server.sql("""
            UPDATE stock SET on_hand = 0, changed = '2026-01-02Z' WHERE id = 1;
            INSERT INTO stock VALUES (5, 50, 5.25, '2025-12-31Z');  -- behind the bookmark, so the saved xmin finds it
            INSERT INTO customers VALUES (5, 'Customer 5', '5@shop.example', '555-0105', '2026-01-02Z');
            DELETE FROM customers WHERE id = 1;
        """)
        extracted = pipelines.sync_database(server)
        assert (ids(extracted, "public-stock"), ids(extracted, "public-customers")) == ([1, 4, 5], [4, 5])
        assert lakehouse.column("on_hand", "public_stock") == [0, 20, 30, 40, 50]
        assert lakehouse.column("unit_cost", "public_stock")[-1] == Decimal("5.25")
        assert list(lakehouse.types("public_customers")) == ["id", "name", "email", "changed"]
        hashed = [md5(f"{number}@shop.example") for number in range(1, 6)]
        assert lakehouse.column("email", "public_customers") == hashed

        pipelines.sync_database(server, {"public-customers": sources.MASKS["public-customers"] | {"name": None}})
    assert lakehouse.column("name", "public_customers") == [None] * 5
    assert lakehouse.column("email", "public_customers") == hashed


@pytest.mark.parametrize("has_state", [True, False], ids=["from the state", "from the table's positions"])
def test_events_land_exactly_once(pipelines, lakehouse, has_state):
    if not has_state:
        (pipelines.folder / "state/tap-eventhub.json").unlink()
    with sources.event_hub() as hub:
        hub.add(0, sources.sales([4]))
        hub.add(1, sources.sales([5]))
        extracted = pipelines.sync_hub(hub)
    assert ids(extracted, "sales") == ([4, 5] if has_state else [1, 2, 3, 4, 5])
    assert lakehouse.ids("sales") == [1, 2, 3, 4, 5]


def test_active_version_is_added_to_and_a_new_one_replaces_it(pipelines, lakehouse):
    pipelines.load(*sources.plain_singer(1, [4])).ok()
    assert lakehouse.ids("notes") == [1, 2, 3, 4]
    pipelines.load(*sources.plain_singer(2, [3, 5])).ok()
    assert lakehouse.ids("notes") == [3, 5]


def test_audit_log_keeps_its_rows_and_gains_those_of_the_open_run(pipelines, lakehouse):
    before = lakehouse.audit()
    (open_run,) = lakehouse.path.glob("Files/_lakehouse/open_runs/*.json")
    os.utime(open_run, (0, 0))
    pipelines.load(*sources.plain_singer(1, [4])).ok()

    old_runs = {row["pipeline_run_id"] for row in before}
    assert [row for row in lakehouse.audit() if row["pipeline_run_id"] in old_runs] == [
        row | {"proof": None, "error_kind": None} for row in before
    ]
    added = {row["stream"]: row for row in lakehouse.audit() if row["pipeline_run_id"] not in old_runs}
    results = {stream: (row["execution_status"], row["rows_inserted"]) for stream, row in added.items()}
    assert results == {"returns": ("Failed", 2), "notes": ("Succeeded", 1)}
    assert "killed" in added["returns"]["error"]
    assert (added["returns"]["error_kind"], added["notes"]["error_kind"]) == ("interrupted", None)
    assert not open_run.exists()
