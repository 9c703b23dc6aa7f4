import pytest

from tests.support.programs import BIN, finish, run, send, wait_for
from tests.support.singer import TEXT, as_bytes, extract, receipt, record, records, schema, snapshot, state

KEYED = schema(keys=["id"], name=TEXT)


def bookmarks(result):
    return [message["bookmarks"]["items"]["bookmark"] for message in result.messages]


def test_snapshot_replaces_the_table_in_one_commit(lakehouse):
    lakehouse.load(snapshot([1, 2, 3])).ok()
    result = lakehouse.load(snapshot([3, 4], bookmark="end")).ok()
    assert (lakehouse.ids(), lakehouse.delta().version(), bookmarks(result)) == ([3, 4], 1, ["end"])
    protocol = lakehouse.delta().protocol()
    assert (protocol.min_reader_version, protocol.min_writer_version) == (1, 2)


@pytest.mark.parametrize(
    ("ending", "words", "kind"),
    [
        ([], ["still open after 2 rows", "crashed or was killed"], "interrupted"),
        ([b'{"type":"RECORD","stream":"items","rec'], ["still open after 2 rows"], "interrupted"),
        ([receipt("failed", 2, error="the API is on fire")], ["the API is on fire"], None),
        ([receipt("failed", 2, error="it is down", error_kind="source_unavailable")], ["down"], "source_unavailable"),
        ([receipt("failed", 2, error="it is odd", error_kind="of_a_later_release")], ["it is odd"], None),
        ([receipt("complete", 3)], ["sent 3 rows but 2 arrived", "allow_filtered"], "incomplete"),
        ([receipt("complete", 2, id="another")], ["still open"], "interrupted"),
        ([receipt("running", id="another"), receipt("complete", 0, id="another")], ["opened another"], None),
        (["Traceback (most", receipt("complete", 2)], ["Line 5 is not a Singer message"], None),
    ],
)
def test_snapshot_that_is_not_proven_leaves_the_table_and_prints_no_state(lakehouse, ending, words, kind):
    lakehouse.load(snapshot([1])).ok()
    result = lakehouse.load(receipt("running"), schema(), records([8, 9]), ending).failed(*words)
    assert (lakehouse.ids(), lakehouse.delta().version(), result.out) == ([1], 0, b"")
    assert lakehouse.last_audit("execution_status", "rows_transferred", "verified") == ("Failed", 0, False)
    assert words[0] in lakehouse.last_audit("error")
    assert lakehouse.last_audit("error_kind") == kind


def test_crash_between_streams_is_seen(lakehouse):
    opening = receipt("running")
    opening["value"]["bookmarks"] |= receipt("running", stream="later")["value"]["bookmarks"]
    lakehouse.load(opening, schema(), records([1]), receipt("complete", 1)).failed("'later'")
    assert [(row["stream"], row["execution_status"], row["target_table"]) for row in lakehouse.audit()] == [
        ("items", "Succeeded", "items"),
        ("later", "Failed", "later"),
    ]


def test_tap_that_sends_nothing_is_audited_as_failed(lakehouse):
    lakehouse.load().failed("sent nothing")
    assert lakehouse.last_audit("execution_status", "stream") == ("Failed", None)


@pytest.mark.parametrize("early", ["items", "other"])
def test_stream_that_began_before_the_first_receipt_lands_no_row(lakehouse, early):
    opening, checkpoint = receipt("running", mode="changes"), receipt("running", 0, "changes")
    result = lakehouse.load(schema(early), opening, records([1], early), checkpoint, batch_size_rows=1)
    assert (result.failed(f"'{early}'", "before the first receipt").out, lakehouse.has(early)) == (b"", False)


def test_receipt_that_was_not_opened_here_and_a_repeated_one_change_nothing(lakehouse):
    lakehouse.load(snapshot([1]), receipt("running"), receipt("complete", 0, source_rows=0)).ok()
    lakehouse.load(receipt("complete", 1), schema(), records([2]), receipt("complete", 1)).ok()
    assert lakehouse.ids() == [1, 2]
    assert lakehouse.last_audit("load_method", "verified") == ("append-only", False)


@pytest.mark.parametrize("declared", [schema(), []], ids=["with a schema", "without"])
def test_proven_empty_snapshot_empties_the_table(lakehouse, declared):
    lakehouse.load(snapshot([1])).ok()
    lakehouse.load(receipt("running"), declared, receipt("complete", 0, source_rows=0)).ok()
    assert (lakehouse.rows(), lakehouse.types()) == ([], {"id": "long"})
    assert lakehouse.last_audit("execution_status", "rows_transferred", "rows_deleted") == ("Succeeded", 0, 1)


def test_extracts_in_turn_share_one_audit_row(lakehouse):
    changes = [record({"id": 1, "_sdc_deleted_at": "2024-01-01T00:00:00Z"}), *records([2, 3], name="new")]
    given_up = [receipt("running", id="zero"), KEYED, records([9]), receipt("failed", 1, id="zero", error="retrying")]
    lakehouse.load(
        given_up, extract(records([1, 2]), declared=KEYED), extract(changes, "changes", KEYED, id="two")
    ).ok()
    assert lakehouse.rows() == [{"id": 2, "name": "new"}, {"id": 3, "name": "new"}]
    assert len(lakehouse.audit()) == 1
    assert lakehouse.last_audit("rows_transferred", "rows_inserted", "rows_updated", "rows_deleted") == (5, 3, 1, 1)


@pytest.mark.parametrize("ending", [[], [receipt("failed", 3, "changes", error="gone", bookmark=2)]])
def test_changes_stay_at_their_last_right_checkpoint(lakehouse, ending):
    result = lakehouse.load(
        receipt("running", mode="changes"),
        KEYED,
        records([1, 2]),
        receipt("running", 2, "changes", bookmark=2),
        records([3]),
        receipt("running", 4, "changes", bookmark=4),
        ending,
    ).failed()
    assert (lakehouse.ids(), bookmarks(result)) == ([1, 2], [2])
    assert lakehouse.last_audit("execution_status", "rows_transferred") == ("Failed", 2)


@pytest.mark.parametrize("receipted", [True, False])
def test_idle_pipe_commits_and_only_then_prints_state(lakehouse, receipted):
    opening = [receipt("running", mode="changes")] if receipted else []
    checkpoint = receipt("running", 2, "changes") if receipted else state({"at": 1.5})
    target = lakehouse.start(opening, KEYED, records([1, 2]), checkpoint, records([3]), max_commit_interval=0.2)
    assert target.stdout.readline()
    assert lakehouse.ids() == [1, 2]
    send(target, [receipt("complete", 3, "changes")] if receipted else [])
    finish(target).ok()
    assert lakehouse.ids() == [1, 2, 3]


@pytest.mark.parametrize(("method", "ids"), [("append-only", [1, 2, 2, 3]), ("upsert", [1, 2, 3])])
def test_load_method_overrides_the_receipt(lakehouse, method, ids):
    for rows in ([1, 2], [2, 3]):
        lakehouse.load(snapshot(rows), streams={"items": {"load_method": method, "key_properties": ["id"]}}).ok()
    assert lakehouse.ids() == ids


@pytest.mark.parametrize("closes", [True, False])
def test_after_sigterm_it_reads_on_for_the_receipt_and_never_waits_for_eof(lakehouse, closes):
    target = lakehouse.start(receipt("running"), schema(), records([1]))
    wait_for(lambda: list(lakehouse.path.glob("Files/_lakehouse/open_runs/*.json")), "the target")
    target.terminate()
    send(target, [receipt("complete", 1)] if closes else [])
    assert target.wait(60) == (0 if closes else 1)
    assert lakehouse.has() == closes
    assert closes or "SIGTERM" in lakehouse.last_audit("error")


def test_table_names_schemas_and_run_id(lakehouse):
    messages = [schema("inventory-InventorySnapshot"), schema("orders"), records([1], "orders")]
    settings = {"default_target_schema": "dbo", "streams": {"orders": {"table": "sales_orders"}}}
    lakehouse.load(messages, env={"MELTANO_RUN_ID": "run-7"}, **settings).ok()
    assert (lakehouse.ids("dbo/inventory_InventorySnapshot"), lakehouse.ids("dbo/sales_orders")) == ([], [1])
    assert [(row["pipeline_run_id"], row["target_table"]) for row in lakehouse.audit("dbo/pipeline_audit_log")] == [
        ("run-7", "dbo.inventory_InventorySnapshot"),
        ("run-7", "dbo.sales_orders"),
    ]


def test_stream_name_with_a_dot_that_meltano_has_nested(lakehouse):
    lakehouse.load(schema("public.items"), streams={"public": {"items": {"table": "items"}}}).ok()
    assert lakehouse.has()


def test_unknown_setting_names_the_nearest(lakehouse):
    lakehouse.load(streams={"items": {"partition": ["day"]}}).failed("'streams.items.partition'", "'partition_by'")


def test_settings_from_the_environment(lakehouse):
    env = {"TARGET_LAKEHOUSE_DELTA_URI": lakehouse.uri, "TARGET_LAKEHOUSE_DELTA_MAX_COMMIT_INTERVAL": "0.5"}
    run([BIN / "target-lakehouse-delta", "--config", "ENV"], as_bytes(snapshot([1])), env).ok()
    assert lakehouse.ids() == [1]


def test_snapshot_that_the_tap_gave_up_does_not_hold_back_other_bookmarks(lakehouse):
    bad = [receipt("running", stream="bad"), schema("bad"), records([1], "bad"), receipt("failed", 1, stream="bad")]
    assert bookmarks(lakehouse.load(bad, extract(records([1]), "changes", bookmark=1)).failed("'bad'")) == [1]


def test_empty_changes_need_no_schema(lakehouse):
    lakehouse.load(receipt("running", mode="changes"), receipt("complete", 0, "changes")).ok()
    assert lakehouse.last_audit("execution_status", "rows_transferred") == ("Succeeded", 0)


def test_types_that_an_empty_first_extract_guessed_give_way_to_the_first_rows(lakehouse):
    guessed, seen = schema(keys=["id"], id=TEXT), schema(keys=["id"])
    for declared, ids in ((guessed, []), (seen, [2, 10])):
        declared["schema"]["additionalProperties"] = True
        lakehouse.load(extract(records(ids), "changes", declared)).ok()
    assert (lakehouse.types(), lakehouse.ids()) == ({"id": "long"}, [2, 10])
