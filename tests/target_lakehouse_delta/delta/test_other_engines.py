"""Other engines delete, update, compact, restore and clean our tables."""

from datetime import UTC, datetime

import pytest

from tests.support.foreign_tables import clean_log, spark_sql
from tests.support.singer import extract, records
from tests.target_lakehouse_delta.delta.stamps import changes


def events(**partitions):
    rows = [row for name, ids in partitions.items() for row in records(ids, part=name, value=0)]
    return extract(rows, "log", reached={name: max(ids) for name, ids in partitions.items()})


def stored(lakehouse):
    return sorted(f"{row['part']}{row['id']}" for row in lakehouse.rows())


@pytest.mark.parametrize("is_cleaned", [False, True])
def test_retention_delete_stops_no_log_and_brings_no_event_back(lakehouse, is_cleaned):
    lakehouse.load(events(quiet=[0, 1], busy=[0])).ok()
    lakehouse.load(events(busy=[1])).ok()
    spark_sql(lakehouse.path / "Tables/items", "DELETE FROM t WHERE part = 'quiet'", "UPDATE t SET value = 1")
    lakehouse.delta().optimize.compact()
    if is_cleaned:
        clean_log(lakehouse)
    lakehouse.load(events(quiet=[0, 1], busy=[0, 1, 2])).ok()
    lakehouse.load(events(quiet=[1, 2])).ok()
    assert stored(lakehouse) == ["busy0", "busy1", "busy2", "quiet2"]


def test_log_goes_on_after_all_its_events_were_deleted_and_after_that_was_undone(lakehouse):
    lakehouse.load(events(a=[0])).ok()
    lakehouse.delta().delete()
    lakehouse.load(events(a=[0, 1])).ok()
    lakehouse.delta().delete()
    lakehouse.delta().restore(2)
    lakehouse.load(events(a=[0, 1, 2])).ok()
    assert stored(lakehouse) == ["a1", "a2"]


@pytest.mark.parametrize("then", ["nothing", "clean", "rewrite and clean"])
def test_restored_log_is_refused(lakehouse, then):
    lakehouse.load(events(a=[0], b=[0])).ok()
    lakehouse.load(events(a=[1])).ok()
    lakehouse.delta().restore(0)
    if "rewrite" in then:
        lakehouse.delta().update({"value": "1"})
    if "clean" in then:
        clean_log(lakehouse)
    lakehouse.load(events(a=[2], b=[1])).failed("restored")
    assert stored(lakehouse) == ["a0", "b0"]


@pytest.mark.parametrize("change", ["restore", "delete", "optimize"])
def test_upsert_after_a_cleaned_log_tells_a_restore_from_other_changes(lakehouse, change):
    lakehouse.load(changes(records([1]), at=1)).ok()
    lakehouse.load(changes(records([2]), at=2, after=1)).ok()
    delta = lakehouse.delta()
    {"restore": lambda: delta.restore(0), "delete": lambda: delta.delete("id = 1"), "optimize": delta.optimize.compact}[
        change
    ]()
    clean_log(lakehouse)
    result = lakehouse.load(changes(records([3]), at=3, after=2))
    result.failed("restored", "--full-refresh") if change == "restore" else result.ok()
    assert lakehouse.ids() == {"restore": [1], "delete": [2, 3], "optimize": [1, 2, 3]}[change]


def test_restore_to_a_time_counts_as_the_version_of_that_time(lakehouse):
    times = []
    for number in range(2):
        lakehouse.load(events(a=[number])).ok()
        times.append(datetime.now(UTC))
    lakehouse.load(extract([], "log", reached={"a": 1, "b": 0})).ok()  # a commit with no rows, some time later
    lakehouse.delta().delete()
    lakehouse.delta().restore(times[1])
    lakehouse.load(events(a=[2])).ok()
    loaded = lakehouse.delta().version()
    lakehouse.delta().restore(times[0])
    lakehouse.load(extract(records([0], part="new"), "log")).failed("restored", "Restore it to its last load")
    lakehouse.delta().restore(loaded)
    lakehouse.load(events(a=[3])).ok()
    assert stored(lakehouse) == ["a0", "a1", "a2", "a3"]


def test_load_that_widened_a_column_is_no_overwrite(lakehouse):
    lakehouse.load(events(quiet=[0])).ok()
    lakehouse.load(extract(records([0], part="busy", value="text"), "log")).ok()
    lakehouse.delta().delete("part = 'quiet'")
    lakehouse.load(events(quiet=[0, 1])).ok()
    assert stored(lakehouse) == ["busy0", "quiet1"]
