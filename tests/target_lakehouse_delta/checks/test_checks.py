"""What checks do to each kind of load. Most tests run the target in this process."""

import json
from unittest import mock

import pyarrow as pa
import pytest
from pyarrow import parquet

from lakehouse_kit import ConnectorError
from lakehouse_kit.config.settings import parse_settings
from lakehouse_kit.protocol.receipts import digest
from target_lakehouse_delta.arrow import parquet_file
from target_lakehouse_delta.checks import decision
from target_lakehouse_delta.delta.destination import TableDestination
from target_lakehouse_delta.settings import Checks, TargetSettings
from tests.support.programs import send
from tests.support.singer import TEXT, activate, extract, receipt, record, records, schema, state
from tests.target_lakehouse_delta.checks.loading import (
    GONE,
    KEYED,
    KEYLESS,
    NUMBER,
    changes,
    current,
    items,
    load,
    passes,
    quarantining,
    rejected,
    snapshot,
)

POSITIVE, UNIQUE = {"rows": ["qty >= 0"]}, {"unique": ["code"]}
TEN = [(number, 1, str(number)) for number in range(10)]


def test_a_bad_load_is_not_visible_prints_no_state_and_is_audited(lakehouse):
    streams = {"items": {"checks": POSITIVE | UNIQUE | {"not_null": ["code"]}}}
    lakehouse.load(changes((1, 1, "a")), streams=streams).ok()
    bad = changes(*((number, -1, str(number)) for number in range(2, 7)), (7, 1, "a"), (8, 1, None))
    result = lakehouse.load(bad, streams=streams).failed(
        "the check rows (qty >= 0) failed for 5 rows, such as id=2, id=3, id=4;",
        "not_null (code) failed for 1 row: id=8;",
        "unique (code) failed for 1 row: id=7.",
        "set on_invalid: quarantine",
    )
    assert (result.out, lakehouse.delta().version()) == (b"", 0)
    assert lakehouse.last_audit("execution_status", "rows_transferred", "proof") == ("Failed", 0, None)
    assert lakehouse.last_audit("error_kind") == "data_rejected"

    assert lakehouse.load(bad, streams=streams, on_invalid="quarantine").ok().out
    assert lakehouse.last_audit("rows_transferred", "rows_rejected", "source_rows", "proof") == (
        0,
        7,
        7,
        "source_count",
    )
    reasons = {(row["column"], row["reason"]) for row in lakehouse.rows("items_rejected", by=None)}
    assert reasons == {
        (None, "The record fails the check rows (qty >= 0)"),
        ("code", "The record fails the check not_null (code)"),
        ("code", "The record fails the check unique (code)"),
    }


def test_a_mistyped_condition_stops_the_target_before_it_reads(lakehouse):
    lakehouse.load(streams={"items": {"checks": {"rows": ["qty >"]}}}).failed("streams.items.checks", "rows (qty >)")
    assert lakehouse.last_audit("execution_status") == "Failed"


def test_each_check_comes_from_the_closest_entry_and_survives_meltanos_nesting():
    streams = {"*": {"checks": {"min_rows": 1, "max_shrink": 0.1}}, "a": {"b": {"checks": {"min_rows": 5}}}}
    assert parse_settings(TargetSettings, {"streams": streams}).of("a.b").checks == Checks(min_rows=5, max_shrink=0.1)


def test_one_streams_failure_keeps_a_plain_taps_other_streams_from_committing(lakehouse):
    assert load(
        lakehouse, schema("others", ["id"]), records([1], "others"), KEYED, items((1, -1)), checks=POSITIVE
    ).error
    assert not lakehouse.has("others")


def test_keys_are_shown_unless_they_are_masked_or_secret(lakehouse):
    declared = schema(keys=["id", "email", "api_token"], email=TEXT, api_token=TEXT, qty=NUMBER)
    row = record({"id": 7, "email": "ann@example.com", "api_token": "t0ps3cret", "qty": -1})
    maps = {"items": {"email": "md5(email)"}}
    assert "1 row: id=7. " in load(lakehouse, declared, row, checks=POSITIVE, stream_maps=maps).error
    masked = extract([row], declared=declared, masks={digest("id"): "a", digest("email"): "b"})
    assert "1 row: row 1. " in load(lakehouse, masked, checks=POSITIVE).error
    keyless = snapshot((1, 1, "a"), (2, 1, "a"), declared=KEYLESS)
    assert "1 row: (code='a', qty=1). " in load(lakehouse, keyless, checks={"unique": [["code", "qty"]]}).error


def test_an_unnested_column_is_not_shown_if_its_field_is_masked(lakehouse):
    declared, rows = schema(owner={"type": "object"}), records([1, 2], owner={"ssn": "private"})
    passes(lakehouse, declared, rows, unnest=True)
    options = {"checks": {"unique": ["owner__ssn"]}, "stream_maps": {"items": {"owner": None}}, "unnest": True}
    assert "failed for 1 row. The table has duplicates" in load(lakehouse, declared, records([3]), **options).error
    messages = [schema(keys=["code"], code=TEXT, tags={"type": "array"}), records([1], code="a", tags=[None])]
    streams = {"items": {"table": "tagged"}, "items__tags": {"checks": {"rows": ["false"]}}}
    error = load(lakehouse, messages, unnest=True, streams=streams, stream_maps={"items": {"code": "md5(code)"}}).error
    assert "1 row: _position=0. " in error


@pytest.mark.parametrize(
    ("config", "remedy"),
    [({"checks": POSITIVE}, "under 'streams'"), ({"streams": {"items": {"on_invalid": "quarantine"}}}, "top level")],
)
def test_a_setting_at_the_wrong_level_is_sent_to_the_right_one(config, remedy):
    with pytest.raises(ConnectorError, match=remedy):
        parse_settings(TargetSettings, config)


def test_a_superseded_row_and_a_delete_are_not_checked(lakehouse):
    checks = {"rows": ["10 / qty > 0"], "not_null": ["code"]} | UNIQUE
    passes(lakehouse, changes((1, 0, None), (1, 1, "a"), (2, 1, "a"), (2, GONE), (3, 1, "b")), checks=checks)
    passes(lakehouse, changes((1, 1, "b"), (3, 1, "a")), checks=checks)
    assert current(lakehouse) == [(1, 1, "b"), (3, 1, "a")]


def test_unique_compares_as_keys_do(lakehouse):
    declared = schema(code=TEXT | {"x-case-insensitive": True}, qty={"type": "number"})
    error = load(
        lakehouse, declared, items((1, 0.0, "Ann"), (2, -0.0, "ann")), checks={"unique": ["code", "qty"]}
    ).error
    assert error.count("failed for 1 row") == 2


@pytest.mark.parametrize("on_invalid", ["fail", "quarantine"])
def test_duplicates_from_before_the_check_fail_a_load_that_leaves_them(lakehouse, on_invalid):
    passes(lakehouse, changes((1, 1, "a")), checks=UNIQUE)
    passes(lakehouse, changes((2, 1, "a")))
    assert "from earlier loads" in load(lakehouse, changes((3, 1, "b")), checks=UNIQUE, on_invalid=on_invalid).error
    passes(lakehouse, changes((2, 1, "c")), checks=UNIQUE, on_invalid=on_invalid)


def test_a_snapshot_removes_duplicates_from_before_the_check(lakehouse):
    twins = snapshot((1, 1, "a"), (2, 1, "a"))
    passes(lakehouse, twins)
    quarantining(lakehouse, twins, checks=UNIQUE)
    assert (len(current(lakehouse)), len(rejected(lakehouse))) == (1, 1)


@pytest.mark.parametrize("store", ["disk", "onelake"])
def test_a_writer_that_commits_after_the_checks_is_seen(lakehouse, remote, store):
    lakehouse = lakehouse if store == "disk" else remote(store)[0]
    passes(lakehouse, KEYLESS, items((1, 1, "a")))
    prepare, rivals = TableDestination.prepare, [(3, 1, "c"), (2, 1, "b")]

    def after_a_rival(destination, request):
        prepared = prepare(destination, request)
        with mock.patch.object(TableDestination, "prepare", prepare):
            passes(lakehouse, KEYLESS, items(rivals.pop()), checks=UNIQUE)
        return prepared

    with mock.patch.object(TableDestination, "prepare", after_a_rival):
        assert "unique (code)" in load(lakehouse, KEYLESS, items((4, 1, "b")), checks=UNIQUE).error
        passes(lakehouse, KEYLESS, items((5, 1, "e")), checks=UNIQUE)
    assert lakehouse.ids() == [1, 2, 3, 5]


def in_steps(*steps):
    """Changes with a checkpoint after each step."""
    messages, count = [receipt("running", mode="changes"), KEYED], 0
    for rows in steps:
        messages += [items(*rows), receipt("running", count := count + len(rows), "changes", bookmark=count)]
    return [*messages, receipt("complete", count, "changes", bookmark="end")]


def test_a_first_load_commits_nothing_until_it_has_min_rows(lakehouse):
    printed = []
    options = {"checks": {"min_rows": 9}, "batch_size_rows": 1, "printed": printed}
    repeats = in_steps(TEN[:4], TEN[:4], TEN[:4])
    assert "min_rows (9) failed: the load would leave 4 rows" in load(lakehouse, repeats, **options).error
    assert "crashed" in load(lakehouse, repeats[:-1], **options).error
    assert (lakehouse.has(), printed) == (False, [])
    assert "crashed" in load(lakehouse, in_steps(TEN[:3], TEN[3:6], TEN[6:])[:-1], **options).error
    assert (current(lakehouse), [one["bookmarks"]["items"]["bookmark"] for one in printed]) == (TEN, [10])
    assert "leave 8 rows" in load(lakehouse, in_steps([(0, GONE)], [(1, GONE)], TEN), **options).error
    assert len(current(lakehouse)) == 9
    quarantining(lakehouse, in_steps([(10, "invalid")], [(11, 1)]), **options | {"checks": {"min_rows": 10}})


def test_a_plain_taps_streams_all_wait_for_a_child_tables_min_rows(lakehouse):
    printed, streams = [], {"items": {"unnest": True}, "items__tags": {"checks": {"min_rows": 3}}}
    options = {"streams": streams, "batch_size_rows": 1, "printed": printed}
    steps = [[records([at], "others"), records([at], tags=["a", "b"]), state({"at": at})] for at in range(3)]
    schemas = [schema("others"), schema(keys=["id"], tags={"type": "array"})]
    assert "min_rows (3)" in load(lakehouse, schemas, steps[0], **options).error
    assert (lakehouse.has(), lakehouse.has("others"), printed) == (False, False, [])
    passes(lakehouse, schemas, steps, **options)
    assert (lakehouse.ids(), lakehouse.ids("others"), printed) == ([0, 1, 2], [0, 1, 2], [{"at": 1}, {"at": 2}])


def test_max_shrink_adds_up_a_runs_commits(lakehouse):
    passes(lakehouse, changes(*TEN))
    printed, deletes = [], in_steps(*([(number, GONE)] for number in range(5)))
    error = load(lakehouse, deletes, checks={"max_shrink": 0.3}, batch_size_rows=1, printed=printed).error
    assert "max_shrink (0.3) failed: the load would remove 4 of 10 rows (40.0%)" in error
    assert (len(current(lakehouse)), printed[-1]["bookmarks"]["items"]["bookmark"]) == (7, 3)


def test_max_shrink_replaces_the_limit_of_half_and_outranks_allow_shrink(lakehouse):
    passes(lakehouse, snapshot(*TEN))
    unproven = snapshot(*TEN[:3], proof="none", source_rows=None)
    assert "allow_shrink" in load(lakehouse, unproven, checks=POSITIVE).error
    assert "max_shrink" in load(lakehouse, unproven, checks={"max_shrink": 0.6}, stream={"allow_shrink": True}).error
    passes(lakehouse, unproven, checks={"max_shrink": 0.7})
    assert "is empty" in load(lakehouse, snapshot(source_rows=None), checks={"max_shrink": 1}).error


def test_soft_deletes_and_a_closed_version_count_as_removed(lakehouse):
    def version(number, ids):
        return [schema(keys=["id"]), records(ids, version=number), activate(number)]

    options = {"checks": {"max_shrink": 0.5}, "hard_delete": False}
    for number, ids in enumerate([range(8), range(4)], 1):
        passes(lakehouse, version(number, ids), **options)
    assert "remove 3 of 4 rows" in load(lakehouse, version(3, [0]), **options).error


@pytest.mark.parametrize("options", [{}, {"load_method": "history"}, {"hard_delete": False}], ids=str)
def test_a_rejected_row_of_a_snapshot_keeps_its_stored_row(lakehouse, options):
    passes(lakehouse, snapshot((1, 1, "a"), (2, 2, "b"), (3, 3, "c")), **options)
    for _ in range(2):
        bad = snapshot((4, 4, "b"), (1, -1, "a"), (2, 9, "b"), (2, 7, "x"), (5, -5, "e"))
        audit = quarantining(lakehouse, bad, checks=POSITIVE | {"unique": ["id", "code"]}, **options)
        assert current(lakehouse) == [(1, 1, "a"), (2, 9, "b")]
        assert (audit.rows_transferred, audit.rows_rejected, audit.proof) == (1, 4, "source_count")
        assert "1 row" in audit.note
    assert lakehouse.ids().count(1) == 1


def test_an_invalid_record_does_not_close_its_key_in_a_history_table(lakehouse):
    passes(lakehouse, snapshot((1, 1, "a"), (2, 2, "b"), (3, 3, "c")), load_method="history")
    invalid = snapshot((1, "many", "a"), ("two", 2, "b"), ("\ud800", 2, "b"), ([2], 2, "b"), (3, 3, "c"))
    audit = quarantining(lakehouse, invalid, load_method="history")
    assert (current(lakehouse), lakehouse.ids(), audit.rows_rejected) == ([(1, 1, "a"), (3, 3, "c")], [1, 2, 3], 4)
    quarantining(lakehouse, snapshot((1, "many", "a"), (4, 4, "a"), (3, 3, "c")), checks=UNIQUE, load_method="history")
    assert current(lakehouse) == [(1, 1, "a"), (3, 3, "c")]


def test_a_kept_row_does_not_bring_back_a_hidden_value(lakehouse):
    passes(lakehouse, snapshot((1, 1, "private"), (2, 2, "private"), masks={}))
    masked = snapshot((1, -1, "***"), (2, 2, "***"), masks={digest("code"): "rule"})
    quarantining(lakehouse, masked, checks=POSITIVE)
    assert current(lakehouse) == [(1, 1, None), (2, 2, "***")]


def test_a_rejected_change_leaves_the_one_before_it(lakehouse):
    passes(lakehouse, changes((1, 1, "a"), (2, 2, "b")))
    rows = [(1, -1, "a"), (1, 5, "a"), (1, -2, "a"), (1, -3, "a"), *[(2, 3, "a")] * 2 * decision._MAX_ROUNDS]
    audit = quarantining(lakehouse, changes(*rows), checks=POSITIVE | UNIQUE)
    assert (current(lakehouse), audit.rows_transferred) == ([(1, 5, "a"), (2, 2, "b")], 2)


def test_a_long_chain_of_duplicates_fails_the_load(lakehouse, monkeypatch):
    passes(lakehouse, changes(*TEN))
    shifted = changes(*((number, 1, str(number + 1)) for number in range(9)))
    with monkeypatch.context() as patch:
        patch.setattr(decision, "_MAX_ROUNDS", 3)
        assert "depend on each other" in load(lakehouse, shifted, checks=UNIQUE, on_invalid="quarantine").error
    assert (quarantining(lakehouse, shifted, checks=UNIQUE).rows_rejected, current(lakehouse)) == (9, TEN)


@pytest.mark.parametrize("options", [{}, {"load_method": "history"}], ids=str)
def test_a_reread_parents_children_are_replaced_but_for_a_rejected_one(lakehouse, options):
    passes(lakehouse, changes((1, 1, "p"), (2, 2, "p"), (3, 3, "p"), (4, 4, "q")), **options)
    opening, declared, rows, closing = changes((1, -1, "p"), (5, 2, "p"))
    messages = [opening, declared, receipt("running", mode="changes", parents=[{"code": "p"}]), rows, closing]
    assert "leave 3 rows" in load(lakehouse, messages, checks={"min_rows": 4}, **options).error
    for checks in (POSITIVE | {"unique": ["qty"]}, POSITIVE):
        quarantining(lakehouse, messages, checks=checks, **options)
        assert current(lakehouse) == [(1, 1, "p"), (4, 4, "q"), (5, 2, "p")]


@pytest.mark.parametrize("mode", ["snapshot", "changes"])
def test_a_rejected_parent_keeps_its_children_and_a_rejected_child_is_left_out(lakehouse, mode):
    def orders(*rows):
        fields = ({"id": id, "qty": qty, "lines": [{"n": n} for n in lines]} for id, qty, lines in rows)
        return extract(list(map(record, fields)), mode, schema(keys=["id"], qty=NUMBER, lines={"type": "array"}))

    streams = {"items": {"unnest": True, "checks": POSITIVE}, "items__lines": {"checks": {"rows": ["n > 0"]}}}
    passes(lakehouse, orders((1, 1, [10, 20]), (2, 2, [30])), streams=streams)
    assert "child table 'items__lines'" in load(lakehouse, orders((1, 5, [-1])), streams=streams).error
    assert lakehouse.column("qty") == [1, 2]
    quarantining(lakehouse, orders((1, 5, [20, -1]), (2, -2, [99])), streams=streams)
    assert (lakehouse.column("qty"), lakehouse.column("n", "items__lines", "n")) == ([5, 2], [20, 30])
    streams["items__lines"]["checks"] = {"unique": ["n"]}
    quarantining(lakehouse, orders((1, 5, [20, 30]), (2, -2, [99])), streams=streams)
    assert lakehouse.column("_parent_id", "items__lines", "n") == [1, 2]


def test_repeated_events_are_no_duplicates_and_rejected_ones_leave_no_gap(lakehouse):
    def events(first, *codes):
        rows = [record({"id": number, "part": "0", "code": code}) for number, code in enumerate(codes, first)]
        return extract(rows, "log", schema(part=TEXT, code=TEXT), starts={"0": first})

    checks = UNIQUE | {"not_null": ["code"]}
    assert "Change the check" in load(lakehouse, events(0, None), checks=checks).error
    for rejects in (2, 0):
        assert quarantining(lakehouse, events(0, None, "a", "a"), checks=checks).rows_rejected == rejects
    passes(lakehouse, events(3, "b"), checks=checks)
    assert lakehouse.ids() == [1, 3]


def test_a_keyless_streams_repeats_are_no_duplicates(lakehouse):
    for rows in (TEN[:2], TEN[:3]):
        passes(lakehouse, changes(*rows, declared=KEYLESS, replication_key="id"), checks=UNIQUE)
    assert lakehouse.ids() == [0, 1, 2]


def test_a_follower_stops_at_its_last_good_commit(lakehouse):
    options = {"streams": {"items": {"checks": POSITIVE}}, "max_commit_interval": 0.01}
    messages = [receipt("running", mode="log"), schema(part=TEXT, qty=NUMBER)]
    with lakehouse.start(messages, records([0], part="0", qty=1), receipt("running", 1, "log"), **options) as target:
        assert json.loads(target.stdout.readline())["bookmarks"]["items"]["extract"]["rows"] == 1
        send(target, records([1], part="0", qty=-1), receipt("running", 2, "log"))
        assert (target.wait(60), target.stdout.read()) == (1, b"")
    assert (lakehouse.ids(), lakehouse.last_audit("execution_status", "rows_transferred")) == ([0], ("Failed", 1))


def test_batch_files_are_checked_and_still_copied_whole(lakehouse, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_file, "MIN_WHOLE_ROWS", 1)
    monkeypatch.setattr(parquet_file, "_PIECE_ROWS", 2)
    paths = [tmp_path / "good.parquet", tmp_path / "bad.parquet"]
    parquet.write_table(pa.table({"id": [1, 2, 3], "qty": [1, 2, 3], "code": list("abc")}), paths[0])
    parquet.write_table(pa.table({"id": [4, 5, 6, 7], "qty": [4, 5, -6, 7], "code": ["d", None, "f", "a"]}), paths[1])
    batch = {"type": "BATCH", "stream": "items", "encoding": {"format": "parquet"}, "manifest": list(map(str, paths))}
    messages, checks = [schema(qty=NUMBER, code=TEXT), batch], POSITIVE | UNIQUE | {"not_null": ["code", "qty"]}
    assert load(lakehouse, messages, checks=checks).error.count("failed for 1 row") == 3
    quarantining(lakehouse, messages, checks=checks)
    assert (lakehouse.ids(), [row[0] for row in rejected(lakehouse)]) == ([1, 2, 3, 4], [5, 6, 7])
    assert paths[0].read_bytes() in [path.read_bytes() for path in lakehouse.path.glob("Tables/items/*.parquet")]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_a_file_is_checked_and_compared_with_the_one_that_it_replaces(lakehouse, suffix):
    path = lakehouse.path / f"Files/items.{suffix}"
    options = {"checks": POSITIVE | {"max_shrink": 0.2}, "stream": {"file": f"Files/items.{suffix}"}}
    passes(lakehouse, snapshot(*TEN[:9], (9, 1, "two\nlines")), **options)
    content = path.read_bytes()
    assert "rows (qty >= 0)" in load(lakehouse, snapshot(*TEN[:9], (9, -1)), **options).error
    assert "remove 3 of 10 rows" in load(lakehouse, snapshot(*TEN[:7]), **options).error
    assert path.read_bytes() == content
    audit = quarantining(lakehouse, snapshot(*TEN[:9], (9, -1)), **options)
    assert (audit.rows_inserted, rejected(lakehouse)) == (9, [(9, -1, None)])
    assert "remove 2 of 9 rows" in load(lakehouse, snapshot(*TEN[:7]), **options).error


def test_a_files_earlier_extracts_count(lakehouse):
    both = [changes((1, 1, "a")), changes((2, 1, "a"), (3, 1, "c"), id="two")]
    quarantining(lakehouse, both, checks=UNIQUE, stream={"file": "Files/{run_id}.jsonl"})
    (path,) = lakehouse.path.glob("Files/*.jsonl")
    assert [json.loads(line)["id"] for line in path.read_text().splitlines()] == [1, 3]
