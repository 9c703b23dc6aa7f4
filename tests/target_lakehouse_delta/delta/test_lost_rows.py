"""A tap's state may be ahead of the table. Its stamp lets the target see that."""

import shutil
import sys

from tests.support.programs import PROJECT, json_file, run
from tests.support.singer import extract, receipt, record, records
from tests.target_lakehouse_delta.delta.stamps import changes


def test_older_copy_of_a_table_is_refused_until_the_tap_reads_all(lakehouse, tmp_path):
    def load(ids, state=None):
        config = {"blocks": {"items": [[{"id": number} for number in ids]]}, "replication_key": "id"}
        options = ["--config", json_file(tmp_path, config), "--state", json_file(tmp_path, state or {})]
        return lakehouse.load(run([sys.executable, PROJECT / "tests/kit/example_tap.py", *options]).ok().out)

    table, copy = lakehouse.path / "Tables/items", tmp_path / "copy"
    state = load([1]).ok().messages[-1]
    shutil.copytree(table, copy)
    state = load([2], state).ok().messages[-1]
    state = load([], state).ok().messages[-1]  # a run with no rows hands the stamp on
    shutil.rmtree(table)
    copy.rename(table)
    assert load([3], state).failed("Tables/items", "older copy", "--full-refresh", "allow_gap").out == b""
    assert (lakehouse.ids(), lakehouse.last_audit("execution_status", "error_kind")) == (
        [1],
        ("Failed", "reload_required"),
    )
    load([4], load([1, 2, 3]).ok().messages[-1]).ok()
    assert lakehouse.ids() == [1, 2, 3, 4]


def test_restored_table_is_refused_unless_the_restore_kept_the_last_load(lakehouse):
    lakehouse.load(changes(records([1]), at=1)).ok()
    lakehouse.load(changes(records([2]), at=2, after=1)).ok()
    lakehouse.delta().delete("id = 1")
    lakehouse.delta().restore(1)
    lakehouse.load(changes(records([3]), at=3, after=2)).ok()
    lakehouse.delta().restore(1)
    for number in range(9):  # more than the first pages of the history hold
        lakehouse.delta().alter.set_table_description(str(number))
    lakehouse.load(changes(records([4]), at=4, after=3)).failed("restored", "--full-refresh")
    assert lakehouse.ids() == [1, 2]
    lakehouse.load(changes([], at=3, after=3), streams={"items": {"allow_gap": True}}).ok()
    assert lakehouse.last_audit("note").startswith("Accepted that Tables/items was restored")
    lakehouse.load(changes(records([4]), at=4, after=3)).ok()
    assert lakehouse.ids() == [1, 2, 4]

    lakehouse.delta().restore(1)  # and the state with it
    lakehouse.load(changes(records([5]), at=5, after=2)).ok()
    assert lakehouse.ids() == [1, 2, 5]


def test_another_states_later_load_does_not_vouch_for_this_one(lakehouse):
    lakehouse.load(changes(records([1]), at=1)).ok()
    lakehouse.load(changes(records([3]), at=9, chain=8)).ok()
    lakehouse.load(changes(records([4]), at=10, after=2)).failed("lacks rows")
    assert lakehouse.ids() == [1, 3]


def test_rows_that_change_nothing_still_leave_their_stamp(lakehouse):
    """A delete of an absent row, and a row that the target's map drops before the tap dies."""
    settings = {"stream_maps": {"items": {"__filter__": "id != 5"}}, "streams": {"items": {"partition_by": ["id"]}}}
    lakehouse.load(changes(records([1]), at=1), **settings).failed("partition_by names every column")
    lakehouse.load(changes(records([1], name="a"), at=1), **settings).ok()
    absent = record({"id": 9, "_sdc_deleted_at": "2024-01-01T00:00:00Z"})
    lakehouse.load(changes([absent], at=2, after=1), **settings).ok()
    checkpoint = receipt("running", 1, "changes", resumes=True, stamp={"chain": 7, "at": 3})
    assert lakehouse.load(changes(records([5]), at=3, after=2)[:-1], checkpoint, **settings).failed("still open").out
    lakehouse.load(changes(records([2]), at=4, after=3), **settings).ok()
    assert lakehouse.ids() == [1, 2]


def test_events_that_are_all_repeats_still_leave_their_stamp(lakehouse):
    lakehouse.load(extract(records([0], part="0"), "log")).ok()
    lakehouse.load(changes(records([0], part="0"), at=1, mode="log")).ok()
    lakehouse.load(changes(records([1], part="0"), at=2, after=1, mode="log")).ok()
    lakehouse.load(changes(records([3], part="0"), at=4, after=3, mode="log")).failed("lacks rows")
    assert (lakehouse.ids(), lakehouse.last_audit("error_kind")) == ([0, 1], "reload_required")


def test_full_refresh_is_not_the_remedy_for_events_that_another_engine_has_restored(lakehouse):
    lakehouse.load(changes(records([0], part="0"), at=1, mode="log")).ok()
    lakehouse.load(changes(records([1], part="0"), at=2, after=1, mode="log")).ok()
    lakehouse.delta().restore(0)
    lakehouse.load(changes(records([2], part="0"), at=3, after=2, mode="log")).failed("restored", "a new table")
    lakehouse.load(extract(records([0, 1, 2], part="0"), "log")).failed("restored", "a new table")
    assert [row["error_kind"] for row in lakehouse.audit()] == [None, None, "configuration", "configuration"]
