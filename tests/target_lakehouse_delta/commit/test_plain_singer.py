"""Pipes from taps that send no receipts."""

import json
from datetime import UTC, datetime
from importlib.resources import files

import pyarrow as pa
import pytest

from tests.support.programs import finish, send, wait_for
from tests.support.singer import TEXT, activate, record, records, schema, state

KEYED = schema(keys=["id"], name=TEXT)
DELETED = "2024-01-01T00:00:00Z"


def test_upserts_with_keys_and_appends_without(lakehouse):
    for ids in ([1, 2], [2, 3]):
        result = lakehouse.load(KEYED, schema("plain"), records(ids), records(ids, "plain"), state({"at": 0.1})).ok()
    assert (lakehouse.ids(), lakehouse.ids("plain"), result.out) == ([1, 2, 3], [1, 2, 2, 3], b'{"at": 0.1}\n')
    assert [(row["load_method"], row["verified"]) for row in lakehouse.audit()[2:]] == [
        ("upsert", False),
        ("append-only", False),
    ]
    assert [bool(row["note"]) for row in lakehouse.audit()] == [False, False, False, True]
    assert f"Stream 'plain': {lakehouse.last_audit('note')}" in result.log
    assert "twice. Run the tap under with-receipts" in result.log


def test_interleaved_streams_in_any_spelling(lakehouse):
    lakehouse.load(
        b"\xef\xbb\xbf",
        KEYED,
        schema("other"),
        b'  { "record" : { "name" : "a\\nb" ,\t"id" : 1 } , "stream" : "items" , "type" : "RECORD" }\r\n\r\n',
        records([7], "other"),
        '{"stream":"it\\u0065ms","type":"RECORD","extra":[1],"record":{"\\u0069d":2,"name":"\\"type\\":\\"STATE\\""}}',
        b'{"type":"RECORD","stream":"other","record":{"id":8}}',
    ).ok()
    assert lakehouse.rows() == [{"id": 1, "name": "a\nb"}, {"id": 2, "name": '"type":"STATE"'}]
    assert lakehouse.ids("other") == [7, 8]


def test_schema_change_keeps_the_order_of_rows_and_undeclared_fields(lakehouse):
    lakehouse.load(
        schema(keys=["id"], code={"type": "integer"}),
        records([1, 2], code=5, extra=1.5),
        schema(keys=["id"], code=TEXT, added={"type": "boolean"}),
        record({"id": 1, "code": "007", "added": True}),
    ).ok()
    assert lakehouse.rows() == [
        {"id": 1, "code": "007", "added": True, "extra": None},
        {"id": 2, "code": "5", "added": None, "extra": 1.5},
    ]


def test_last_record_of_a_composite_key_wins_within_and_across_blocks(lakehouse):
    declared = schema(keys=["id", "shop"], shop=TEXT, name=TEXT, note=TEXT)
    lakehouse.load(declared, records([0, 1], shop="a", name="stored", note="stored")).ok()
    rounds = [records(range(1, 4000), shop=shop, name=name * 200) for name in "xyz" for shop in "ab"]
    lakehouse.load(declared, rounds, records([1], shop="a", name="last")).ok()
    rows = {(row["id"], row["shop"]): (row["name"][:6], row["note"]) for row in lakehouse.rows()}
    assert len(rows) == len(lakehouse.rows()) == 7999
    assert (rows.pop((0, "a")), rows.pop((1, "a"))) == (("stored", "stored"), ("last", None))
    assert set(rows.values()) == {("zzzzzz", None)}
    assert lakehouse.last_audit("rows_inserted", "rows_updated") == (7997, 1)


def test_deletes(lakehouse):
    lakehouse.load(KEYED, records([1, 2, 3, 4]), records([4], _sdc_deleted_at=DELETED)).ok()
    lakehouse.load(KEYED, records([1, 2, 9], _sdc_deleted_at=DELETED), records([2], _sdc_deleted_at=None, new=1)).ok()
    assert lakehouse.rows() == [{"id": 2, "name": None, "new": 1}, {"id": 3, "name": None, "new": None}]
    assert lakehouse.last_audit("rows_inserted", "rows_updated", "rows_deleted") == (0, 1, 1)


def test_without_hard_delete_rows_stay_and_are_marked(lakehouse):
    lakehouse.load(KEYED, records([1, 2, 3], version=1), activate(1), hard_delete=False).ok()
    lakehouse.load(KEYED, records([1], _sdc_deleted_at=DELETED), hard_delete=False).ok()
    lakehouse.load(KEYED, records([3], version=2), activate(2), hard_delete=False).ok()
    first, second, third = lakehouse.column("_sdc_deleted_at")
    assert (str(first)[:10], bool(second), third) == (DELETED[:10], True, None)


@pytest.mark.parametrize("fields", [{"id": None}, {"name": "no id"}])
def test_null_key_is_refused_by_name(lakehouse, fields):
    declared = schema(keys=["id"], id={"type": ["integer", "null"]})
    lakehouse.load(declared, records([1]), record(fields)).failed("Stream 'items'", "line 3", "'id'", "key")
    assert not lakehouse.has()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b'{"type":"RECORD","stream":"items","record":{"id"', ["middle of line 4"]),
        (record({"id": 1}, "unknown"), ["'unknown'", "before its SCHEMA"]),
        ({"type": "RECORD", "stream": "items"}, ["line 4", "not a JSON object"]),
        ({"type": "RECORD", "stream": "items", "record": [1]}, ["line 4", "not a JSON object"]),
        ({"type": "ROW"}, ["Line 4", "unknown type 'ROW'"]),
        ({"type": "STATE"}, ["Line 4", "no value"]),
        ("[1]", ["Line 4", "not a Singer message"]),
    ],
)
def test_broken_pipe_commits_nothing(lakehouse, line, words):
    assert lakehouse.load(KEYED, records([1]), state({"at": 1}), line).failed(*words).out == b""
    assert not lakehouse.has()
    assert {row["execution_status"] for row in lakehouse.audit()} == {"Failed"}


@pytest.mark.parametrize("declared", [KEYED, schema()], ids=["keyed", "keyless"])
def test_activated_version_leaves_only_its_rows(lakehouse, declared):
    lakehouse.load(declared, activate(1), records([1, 2, 3], version=1), activate(1)).ok()
    lakehouse.load(declared, records([9], version=1), records([3, 4], version=2), activate(2)).ok()
    assert (lakehouse.ids(), lakehouse.delta().version()) == ([3, 4], 1)
    lakehouse.load(declared, activate(2), records([5], version=2), activate(2)).ok()
    assert lakehouse.ids() == [3, 4, 5]
    lakehouse.load(declared, activate(3), activate(3)).ok()
    assert lakehouse.ids() == []


def test_version_that_is_only_opened_changes_nothing_and_does_not_become_active(lakehouse):
    lakehouse.load(KEYED, records([1, 2], version=1), activate(1)).ok()
    lakehouse.load(KEYED, activate(2)).failed("never closed")
    target = lakehouse.start(KEYED, activate(2), activate(2), records([7], version=2), state(1), batch_size_rows=1)
    send(target, record({"id": "invalid"}, version=2), activate(2))
    assert finish(target).failed("line 6").out == b""
    assert (lakehouse.ids(), lakehouse.delta().version()) == ([1, 2], 0)
    lakehouse.load(KEYED, activate(2), records([7]), activate(2)).ok()
    assert lakehouse.ids() == [7]


@pytest.mark.parametrize("settings", [{"process_activate_version_messages": False}, {"load_method": "append-only"}])
def test_settings_under_which_versions_delete_nothing(lakehouse, settings):
    for version in (1, 2):
        lakehouse.load(KEYED, records([version], version=version), activate(version), **settings).ok()
    assert lakehouse.ids() == [1, 2]


def test_batch_size_rows_commits_at_the_next_checkpoint(lakehouse):
    pairs = [[records([number]), state(number)] for number in range(1, 6)]
    assert lakehouse.load(schema(), pairs, batch_size_rows=2).ok().messages == [2, 4, 5]
    assert (lakehouse.ids(), lakehouse.delta().version()) == ([1, 2, 3, 4, 5], 2)


def test_record_metadata(lakehouse):
    first = record({"id": 1}, time_extracted="2024-05-06T07:08:09+02:00", version=3)
    lakehouse.load(KEYED, first, records([2], version=3), add_record_metadata=True).ok()
    one, two = lakehouse.rows()
    assert (one["_sdc_extracted_at"], two["_sdc_extracted_at"]) == (datetime(2024, 5, 6, 5, 8, 9, tzinfo=UTC), None)
    assert (one["_sdc_table_version"], one["_sdc_deleted_at"]) == (3, None)
    assert one["_sdc_sequence"] < two["_sdc_sequence"]
    assert all(one[name] for name in ("_sdc_received_at", "_sdc_batched_at", "_sdc_sync_started_at"))


def test_stream_maps(lakehouse):
    maps = {
        "items": {"__alias__": "people", "name": "md5(name)", "twice": "id * 2", "__filter__": "id > 1"},
        "copy": {"__source__": "items", "name": None},
        "dropped": None,
    }
    lakehouse.load(KEYED, schema("dropped"), records([1, 2], name="a"), records([1], "dropped"), stream_maps=maps).ok()
    assert lakehouse.rows("people") == [{"id": 2, "name": "0cc175b9c0f1b6a831c399e269772661", "twice": 4}]
    assert lakehouse.rows("copy") == [{"id": 1}, {"id": 2}]
    assert not lakehouse.has("dropped")


def test_partitions(lakehouse):
    settings = {"streams": {"items": {"partition_by": ["name"]}}}
    lakehouse.load(KEYED, records([1], name="../../a b"), records([2], name=None), **settings).ok()
    lakehouse.load(KEYED, records([2], name="c")).ok()
    assert lakehouse.column("name") == ["../../a b", "c"]
    assert lakehouse.delta().metadata().partition_columns == ["name"]
    assert {path.name for path in lakehouse.path.iterdir()} == {"Files", "Tables"}
    lakehouse.load(KEYED, records([3], name=""), **settings).failed("'name'", "empty text")


STANDARD = sorted(files("singer_sdk.testing.target_test_streams").glob("*.singer"))
STANDARD_FAILURES = {
    "invalid_schema": "no properties",
    "record_before_schema": "before its SCHEMA",
    "record_missing_key_property": "is a key",
    "record_missing_required_property": "is required",
}


def test_the_sdk_has_twenty_standard_streams():
    assert len(STANDARD) == 20


@pytest.mark.parametrize("path", STANDARD, ids=lambda path: path.stem)
def test_sdk_standard_stream_reads_back(lakehouse, path):
    result = lakehouse.load(path.read_bytes())
    if path.stem in STANDARD_FAILURES:
        result.failed(STANDARD_FAILURES[path.stem])
        assert [table.name for table in (lakehouse.path / "Tables").iterdir()] == ["pipeline_audit_log"]
        return
    result.ok()
    keys, expected, states = {}, {}, []
    for number, message in enumerate(map(json.loads, path.read_text().splitlines())):
        if message["type"] == "SCHEMA":
            keys[message["stream"]] = message.get("key_properties", [])
            expected.setdefault(message["stream"], {})
        elif message["type"] == "RECORD":
            key = tuple(message["record"][name] for name in keys[message["stream"]]) or number
            expected[message["stream"]][key] = message["record"]
        elif message["type"] == "STATE":
            states.append(message["value"])
    assert result.messages[-1:] == states[-1:]
    for stream, wanted in expected.items():
        rows = lakehouse.rows("".join(letter if letter.isalnum() else "_" for letter in stream), by=None)
        assert len(rows) == len(wanted)
        for fields in wanted.values():
            rows.remove(next(row for row in rows if is_stored_form(row, fields)))


def is_stored_form(row, fields):
    def same(stored, sent):
        if isinstance(stored, datetime):
            moment = datetime.fromisoformat(sent)
            return stored == moment.replace(tzinfo=moment.tzinfo or UTC)
        return sent == (json.loads(stored) if isinstance(sent, dict | list) and stored else stored)

    sent = {name.replace(" ", "_"): value for name, value in fields.items()}
    return sent.keys() <= row.keys() and all(same(value, sent.get(name)) for name, value in row.items())


def child_stream(version, *parents):
    """SDK taps repeat a child stream's SCHEMA and opening ACTIVATE_VERSION for each parent."""
    return [[KEYED, activate(version), records(ids, version=version), state({})] for ids in parents]


def test_repeated_opening_does_not_close_a_version(lakehouse):
    lakehouse.load(child_stream(1, [1, 2], [3], [])).ok()
    for crashed in (child_stream(2, [1], []), child_stream(2, [], [])):
        lakehouse.load(crashed).failed("never closed")
    assert lakehouse.ids() == [1, 2, 3]
    lakehouse.load(child_stream(3, [2], [], [4, 5]), load_method="overwrite").ok()
    assert lakehouse.ids() == [2, 4, 5]


def test_rows_after_the_closing_add_to_their_version_also_under_overwrite(lakehouse):
    rows = [records([1, 2], version=1), activate(1), records([2, 3], version=1)]
    lakehouse.load(KEYED, rows, load_method="overwrite").ok()
    assert lakehouse.ids() == [1, 2, 3]


def test_version_with_no_rows_that_is_never_closed_cannot_empty_the_table(lakehouse):
    lakehouse.load(KEYED, records([1], version=1), activate(1)).ok()
    lakehouse.load(KEYED, state({}), activate(2), streams={"items": {"allow_shrink": True}}).failed("with-receipts")
    assert lakehouse.ids() == [1]


def test_closed_version_is_audited_as_succeeded_when_another_stream_fails(lakehouse):
    lakehouse.load(KEYED, records([7], version=2), activate(2), schema("later"), record({"id": "x"}, "later")).failed()
    assert (lakehouse.ids(), [row["execution_status"] for row in lakehouse.audit()]) == ([7], ["Succeeded", "Failed"])


def test_refused_stream_keeps_appends_from_landing_without_their_state(lakehouse):
    lakehouse.load(schema("big"), records(range(10), "big")).ok()
    messages = [schema(), records([1]), schema("big"), records([1], "big"), state({})]
    lakehouse.load(messages, streams={"big": {"load_method": "overwrite"}}).failed("would replace 10")
    assert not lakehouse.has()


def test_delete_may_bring_only_its_key(lakehouse):
    declared = schema(keys=["id"], name={"type": "string"}, _sdc_deleted_at=TEXT)
    declared["schema"]["required"] = ["id", "name"]
    lakehouse.load(declared, records([1, 2], name="a"), records([1], _sdc_deleted_at=DELETED)).ok()
    assert lakehouse.ids() == [2]


def test_timestamp_keys_never_collapse_or_double(lakehouse):
    declared = schema(keys=["at"], at={"type": "string", "format": "date-time"})
    lakehouse.load(declared, records([1], at="2020-01-01T00:00:00.1234560+00:00")).ok()
    lakehouse.load(declared, records([2], at="2020-01-01T00:00:00.1234561Z")).failed("'at'", "finer")
    lakehouse.load(schema(keys=["at"], at=TEXT), records([2], at="2020-01-01T00:00:00.123456+00:00")).failed("'at'")
    assert lakehouse.ids() == [1]


def test_idle_pipe_with_no_state_commits_too(lakehouse):
    target = lakehouse.start(KEYED, records([1]), max_commit_interval=0.1)
    wait_for(lakehouse.has, "the commit")
    assert lakehouse.ids() == [1]
    finish(target).ok()


def test_run_with_no_stream_is_audited_and_unused_settings_are_named(lakehouse):
    result = lakehouse.load(state({"at": 1}), streams={"item": {"table": "x"}}).ok()
    assert (result.messages, lakehouse.last_audit("execution_status", "stream")) == ([{"at": 1}], ("Succeeded", None))
    assert "No stream is named 'item'" in result.log


def test_upsert_of_most_of_a_large_table(lakehouse):
    def many(ids, name):
        return b"".join(
            b'{"type":"RECORD","stream":"items","record":{"id":%d,"name":"%b"}}\n' % (at, name) for at in ids
        )

    lakehouse.load(KEYED, many(range(10), b"old")).ok()
    lakehouse.load(KEYED, many(range(5, 1_000_010), b"new"), records([0], _sdc_deleted_at=DELETED)).ok()
    old = pa.table(lakehouse.delta().scan(predicate="name <> 'new'"))
    assert (sorted(old["id"].to_pylist()), lakehouse.delta().count()) == ([1, 2, 3, 4], 1_000_009)
    assert lakehouse.last_audit("rows_inserted", "rows_updated", "rows_deleted") == (1_000_000, 5, 1)


def test_states_among_a_long_run_of_records_are_printed_behind_their_rows(lakehouse):
    runs = [[records(range(at, at + 5000), name="x" * 200), state(at + 5000)] for at in range(0, 60_000, 5000)]
    result = lakehouse.load(schema(name=TEXT), runs, records([1], name=1), batch_size_rows=20_000).failed("line 60014")
    assert (result.messages, lakehouse.ids()) == ([20_000, 40_000, 60_000], list(range(60_000)))
