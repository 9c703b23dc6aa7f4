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


def test_failed_run_is_audited_as_failed_though_the_maps_leave_no_stream(lakehouse):
    cut_off = b'{"type":"REC'
    lakehouse.load(receipt("running"), schema(), cut_off, stream_maps={"items": None}).failed("still open")
    assert lakehouse.last_audit("stream", "execution_status", "error_kind") == (None, "Failed", "interrupted")


def test_skipped_stream_keeps_its_result_when_a_later_schema_renames_it(lakehouse):
    skipped = [receipt("running"), receipt("partial", 0, note="No access.")]
    lakehouse.load(skipped, schema(), stream_maps={"items": {"__alias__": "goods"}}).ok()
    assert lakehouse.last_audit("stream", "execution_status", "note") == ("goods", "Succeeded", "No access.")


def test_stream_with_no_receipt_fails_alone_also_if_its_batch_file_is_missing(lakehouse):
    opening, streams = snapshots("a")
    batch = {"type": "BATCH", "stream": "b", "encoding": {"format": "jsonl"}, "manifest": ["missing.jsonl"]}
    lakehouse.load(opening, batch, streams).failed("'b'", "no receipt")
    assert lakehouse.ids("a") == [1]


def test_after_a_crash_a_log_that_cannot_commit_leaves_the_others_their_checkpoints(lakehouse):
    def until_checkpoint(name, part):
        rows = [schema(name), records([1], name, part=part)]
        return [receipt("running", 0, "log", name), rows, receipt("running", 1, "log", name)]

    pipe = [until_checkpoint("a", None), until_checkpoint("b", "0")]
    lakehouse.load(pipe, max_commit_interval=600).failed("'a'", "is null or missing")
    assert (lakehouse.has("a"), lakehouse.ids("b")) == (False, [1])


def test_mapper_renames_a_stream_that_opens_at_the_checkpoint_of_another(lakehouse):
    def receipts(status, child_rows):
        parent, child = receipt(status, 1, "changes", "parent"), receipt(status, child_rows, "changes", "child")
        return state({"bookmarks": parent["value"]["bookmarks"] | child["value"]["bookmarks"]})

    parent, alias = ([schema(name, keys=["id"]), records([1], name)] for name in ("parent", "alias"))
    opening = receipt("running", None, "changes", "parent")
    result = lakehouse.load(opening, parent, receipts("running", None), alias, receipts("complete", 1)).ok()
    assert b"complete" in result.out
    assert (lakehouse.ids("parent"), lakehouse.ids("alias"), lakehouse.has("child")) == ([1], [1], False)
