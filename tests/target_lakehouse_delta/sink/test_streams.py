"""Each stream stands alone, and takes its settings by name or by pattern."""

from tests.support.singer import receipt, records, schema, state


def snapshots(*names):
    """As our taps send them: one STATE opens all."""
    opening = {name: receipt("running", stream=name)["value"]["bookmarks"][name] for name in names}
    streams = [[schema(name), records([1], name), receipt("complete", 1, stream=name)] for name in names]
    return [state({"bookmarks": opening}), streams]


def test_two_streams_with_one_table_fail_alone(lakehouse):
    lakehouse.load(snapshots("a", "T", "t", "z")).failed("'T'", "'t'", "another table")
    statuses = {row["stream"]: row["execution_status"] for row in lakehouse.audit()}
    assert statuses == {"a": "Succeeded", "T": "Failed", "t": "Failed", "z": "Succeeded"}
    assert [lakehouse.has(name) for name in "aTtz"] == [True, False, False, True]


def test_pattern_serves_many_streams_and_the_more_exact_entry_wins(lakehouse):
    streams = {
        "public-*": {"load_method": "append-only"},
        "public-order?": {"load_method": "overwrite"},
        "public-notes": {"table": "notes"},
        "public-order[1]": {"load_method": "append-only"},
        "sales-*": {"allow_shrink": True},
    }
    for _ in range(2):
        pipe = snapshots("public-items", "public-orders", "public-notes", "public-order[1]", "other")
        log = lakehouse.load(pipe, streams=streams).ok().log
    tables = ("public_items", "public_orders", "notes", "public_order_1_", "other")
    assert [len(lakehouse.ids(table)) for table in tables] == [2, 1, 2, 2, 1]
    assert [line.rpartition("| ")[2][:28] for line in log.splitlines() if "WARNING" in line] == [
        "No stream is named 'sales-*'"
    ]
