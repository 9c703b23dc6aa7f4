"""A stream is a snapshot only if the run sends every row of it."""

import json
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kit.with_receipts.sdk_tap import STREAMS, Design, sync
from tests.kit.with_receipts.wrapping import entry, modes, receipts, wrap
from tests.support.singer import TEXT, activate, records, schema, state

ITEMS = [schema(), records([1, 2])]
ORDERS, LINES = schema("orders", ["id"]), schema("lines", ["id"])
BOTH = [entry("orders", "INCREMENTAL"), entry("lines")]


def bookmarks(**streams):
    return {"bookmarks": streams}


@pytest.mark.parametrize(
    ("streams", "mode"),
    [
        ([], "snapshot"),
        ([entry("items")], "snapshot"),
        ([entry("items", replication_key="id")], "snapshot"),
        ([entry("items", "INCREMENTAL")], "changes"),
        ([entry("items", "LOG_BASED")], "changes"),
        ([entry("items", None, forced_replication_method="INCREMENTAL")], "changes"),
        ([entry("items", None, replication_key="id")], "changes"),
        ([{"stream": "items", "replication_method": "incremental"}], "changes"),
        ([entry("db-public-items", "INCREMENTAL") | {"stream": "items"}], "changes"),
        ([entry("goods", "INCREMENTAL") | {"stream_alias": "items"}], "changes"),
        ([entry("items"), entry("old-items", "INCREMENTAL") | {"stream": "items"}], "changes"),
        ([entry("items"), entry("old-items", "INCREMENTAL", selected=False) | {"stream": "items"}], "snapshot"),
        ([entry("items", parent_tap_stream_id="a"), entry("a", "INCREMENTAL", selected=False)], "changes"),
        ([entry("items", parent_stream="a"), entry("a", parent_stream="b"), entry("b", "INCREMENTAL")], "changes"),
        ([entry("items", parent_tap_stream_id="a"), entry("a", parent_tap_stream_id="items")], "snapshot"),
    ],
)
def test_the_catalog_decides_a_run_with_no_state(streams, mode):
    assert modes(wrap(ITEMS, streams=streams)) == {"items": mode}


def test_with_no_catalog_the_schema_names_the_replication_key():
    receipt = receipts(wrap(schema() | {"bookmark_properties": ["id"]}, records([1])))["items"]
    assert (receipt["mode"], receipt["replication_key"], receipt.get("note")) == ("changes", "id", None)


@pytest.mark.parametrize("when", ["given", "written"])
@pytest.mark.parametrize(
    ("value", "mode"),
    [
        (bookmarks(items={"version": 7, "xmin": None, "last_replication_method": "FULL_TABLE"}), "snapshot"),
        (bookmarks(items={"partitions": [{"context": {"id": 1}}]}) | {"currently_syncing": "items"}, "snapshot"),
        (bookmarks(items={"initial_full_table_complete": True}), "snapshot"),
        (bookmarks(items={"version": 7, "xmin": 740}), "changes"),
        (bookmarks(items={"last_pk_fetched": {"id": 0}}), "changes"),
        (bookmarks(items={"modified_since": "2026-01-01"}), "changes"),
        (bookmarks(items={"partitions": [{"context": {"file": "a"}, "replication_key_value": 1}]}), "changes"),
        (bookmarks(items="2026-01-01"), "changes"),
        (bookmarks(items=["a.csv"]), "changes"),
        (bookmarks(tenant={"items": {"since": 1}}), "changes"),
        ({"bookmarks": [{"stream": "items", "at": 1}]}, "changes"),
        ({"items": "2026-01-01"}, "changes"),
        ({"last_sync": "2026-01-01"}, "changes"),
        ("2026-01-01", "changes"),
    ],
)
def test_a_bookmark_of_any_shape_overrules_full_table(value, mode, when):
    messages, saved = ([ITEMS], value) if when == "given" else ([ITEMS, state(value)], None)
    receipt = receipts(wrap(*messages, streams=[entry("items")], state=saved))["items"]
    assert (receipt["mode"], "note" in receipt) == (mode, mode == "changes")


def test_a_position_that_the_tap_clears_at_the_end_leaves_a_snapshot():
    midway, end = state(bookmarks(items={"xmin": 5})), state(bookmarks(items={"xmin": None}))
    assert modes(wrap(ITEMS, midway, records([3]), activate(1), end)) == {"items": "snapshot"}


INITIAL = [schema(), activate(1), records([1]), state(bookmarks(items={"lsn": 5})), records([2]), activate(1)]


@pytest.mark.parametrize(
    ("messages", "saved", "mode"),
    [
        (INITIAL, None, "snapshot"),
        (INITIAL, bookmarks(orders={"lsn": 3}), "snapshot"),
        (INITIAL, bookmarks(items={"lsn": 5, "xmin": 7}), "changes"),
        (INITIAL, {"lsn": 5}, "changes"),
        (INITIAL[:-1], None, "changes"),
        ([*INITIAL, records([3]), activate(1)], None, "changes"),
        ([ITEMS, activate(1)], None, "changes"),
        ([schema(), state({}), activate(1)], None, "changes"),
    ],
)
def test_a_change_log_is_a_snapshot_only_in_a_run_that_sends_one_whole_version(messages, saved, mode):
    streams = [entry("items", "LOG_BASED"), entry("orders", "LOG_BASED")]
    assert modes(wrap(*messages, streams=streams, state=saved)) == {"items": mode}


def test_a_change_log_with_no_initial_snapshot_does_not_wait_for_the_tap_to_exit():
    output = wrap(ITEMS, state(bookmarks(items=1)), streams=[entry("items", "LOG_BASED")])
    checkpoint = output.messages[-2]["value"]["with_receipts"]["extracts"]["items"]
    assert (checkpoint["mode"], checkpoint["status"]) == ("changes", "running")


@pytest.mark.parametrize(
    ("saved", "streams", "key", "resumes"),
    [
        (bookmarks(items={"day": "Monday"}), [], "day", True),
        (bookmarks(items={"last_id": 2}), [], "id", True),
        (bookmarks(items="Monday"), [entry("items", "INCREMENTAL", valid_replication_keys=["day"])], "day", True),
        ({"last_id": 2}, [], "id", True),
        ({"offset": 2}, [], None, True),
        ({"offset": 2} | bookmarks(orders={"last_id": 2}), [], None, True),
        # The target then compares the rows with all stored ones.
        ({"last_run": 1_800_000_000}, [], None, None),
        ({"last_sync": "Monday"}, [], None, None),
        ({"runs": 2}, [entry("items")], None, None),
    ],
)
def test_the_bookmark_of_a_stream_with_no_key_shows_which_rows_may_come_again(saved, streams, key, resumes):
    messages = [schema(day=TEXT), records([1, 2]), state(saved)]
    receipt = receipts(wrap(messages, streams=streams, state=wrap(messages, streams=streams).state))["items"]
    assert (receipt.get("replication_key"), receipt.get("resumes")) == (key, resumes)


def order(*ids):
    return records(ids, "orders")


def line(*ids):
    return records(ids, "lines")


SYNCING = state(bookmarks(orders="day 1") | {"currently_syncing": "orders"})
MOVED = state(bookmarks(orders="day 2"))


@pytest.mark.parametrize(
    ("messages", "mode"),
    [
        ([ORDERS, order(1, 2), MOVED, LINES, line(1)], "snapshot"),
        ([LINES, line(1), ORDERS, order(1, 2), MOVED], "snapshot"),
        ([ORDERS, LINES, order(1, 2), line(1), MOVED], "snapshot"),
        ([LINES, line(1)], "snapshot"),  # `orders` is no longer selected
        ([ORDERS, LINES, order(1), line(1), order(2), line(2), MOVED], "changes"),
        ([ORDERS, order(1), schema("lines", order_id=TEXT), line(1), MOVED], "changes"),
        ([SYNCING, ORDERS, order(1), LINES, line(1), SYNCING], "changes"),
        ([LINES, line(1), MOVED], "changes"),  # `orders` is read, though it is not selected
        ([ORDERS, LINES], "changes"),  # no order has changed, so the tap may have read no lines
    ],
)
def test_the_output_shows_a_child_that_the_catalog_does_not_declare(messages, mode):
    assert modes(wrap(*messages, streams=BOTH, state=bookmarks(orders="day 1")))["lines"] == mode


def test_a_parent_is_remembered_for_runs_that_do_not_show_it():
    first = wrap(ORDERS, LINES, order(1), line(1), order(2), line(2), MOVED, streams=BOTH)
    second = wrap(ORDERS, LINES, order(2), line(2), MOVED, streams=BOTH, state=first.state)
    assert modes(first) == modes(second) == {"orders": "changes", "lines": "changes"}
    assert receipts(second)["lines"]["resumes"] and "parent-tap-stream-id" in receipts(second)["lines"]["note"]


@pytest.mark.parametrize("metadata", [{"parent_tap_stream_id": ""}, {"schema_name": "public"}])
def test_a_stream_that_is_known_to_have_no_parent_is_not_guessed_at(metadata):
    streams = [BOTH[0], entry("lines", **metadata)]
    assert modes(wrap(ORDERS, LINES, order(1), line(1), order(2), MOVED, streams=streams))["lines"] == "snapshot"


def test_a_stream_that_the_tap_renames_or_copies_follows_the_bookmark_of_its_source():
    saved = bookmarks(orders={"file_hashes": {"a": "1"}})
    renamed = wrap(LINES, line(1), streams=[entry("orders")], state=saved)
    copied = wrap(ORDERS, LINES, order(1), line(1), streams=[entry("orders")], state=saved)
    assert modes(renamed)["lines"] == modes(copied)["lines"] == "changes"


@pytest.mark.parametrize(
    ("messages", "streams", "saved", "closing"),
    [
        ([schema()], [entry("items")], None, ("snapshot", 0)),
        ([schema(), state({}), activate(1)], [], {"currently_syncing": "orders"}, ("snapshot", 0)),
        ([schema(), activate(1)], [], None, ("snapshot", None)),  # the target refuses to empty a table for this
        ([activate(1)], [entry("items")], None, ("changes", None)),
        ([schema()], [entry("items")], {"currently_syncing": "orders"}, ("changes", None)),
    ],
)
def test_no_rows_empty_a_table_only_if_the_tap_read_the_stream(messages, streams, saved, closing):
    receipt = receipts(wrap(*messages, streams=streams, state=saved))["items"]
    assert (receipt["mode"], receipt["source_rows"]) == closing


def test_a_selected_stream_that_the_tap_never_starts_has_no_receipt():
    assert modes(wrap(ITEMS, streams=[entry("items"), entry("orders")])) == {"items": "snapshot"}


SOME = st.frozensets(st.sampled_from(STREAMS))
ALL = frozenset(STREAMS)
DESIGNS = st.builds(
    Design,
    incremental=SOME,
    selected=SOME.map(ALL.difference),
    has_partitions=st.booleans(),
    state_keys=st.sampled_from([None, (), ("region",)]),
    empty=st.frozensets(st.sampled_from(STREAMS), max_size=1),
)


@settings(max_examples=60)
@given(DESIGNS, st.booleans(), st.sampled_from([[1], [1, 2], [1, 2, 3]]))
def test_a_singer_sdk_stream_is_a_snapshot_only_with_all_of_its_rows(design, was_all_selected, days):
    """The state comes from a bare pipe, so the wrapper has only one run to judge by."""
    _, first = sync(replace(design, selected=ALL if was_all_selected else design.selected, empty=()), [1, 2], {})
    saved = next((one["value"] for one in map(json.loads, first.splitlines()[::-1]) if "value" in one), {})
    catalog, output = sync(design, days, json.loads(json.dumps(saved)))
    whole = Counter(one["stream"] for one in map(json.loads, sync(design, days, {})[1].splitlines()) if "record" in one)

    for name, receipt in receipts(wrap(output.encode(), streams=catalog["streams"], state=saved)).items():
        lineage = {name, *{"lines": ["orders"], "notes": ["orders", "lines"]}.get(name, [])}
        if receipt["mode"] == "snapshot":
            assert receipt["rows"] == whole[name] and name not in design.incremental
        elif design.selected == ALL and not design.empty:
            assert lineage & design.incremental, receipt
