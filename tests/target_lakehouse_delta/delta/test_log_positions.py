import subprocess
import sys

import pyarrow as pa
from deltalake import write_deltalake

from tests.support.programs import PIPES, finish, send, wait_for
from tests.support.singer import extract, receipt, records, schema


def events(*partitions, **fields):
    return extract(
        [row for part, ids in enumerate(partitions) for row in records(ids, part=str(part))], "log", **fields
    )


def stored(lakehouse):
    return sorted((row["part"], row["id"]) for row in lakehouse.rows())


def test_events_land_once_even_when_the_state_was_lost(lakehouse):
    lakehouse.load(events([0, 1, 1], [5])).ok()
    lakehouse.delta().create_checkpoint()
    lakehouse.delta().optimize.compact()
    lakehouse.load(events([0, 1, 1, 2, 2], [5], [0])).ok()
    assert stored(lakehouse) == [("0", 0), ("0", 1), ("0", 1), ("0", 2), ("0", 2), ("1", 5), ("2", 0)]
    assert lakehouse.last_audit("load_method", "rows_transferred", "rows_inserted") == ("append-only", 7, 3)


def test_events_that_come_again_within_a_run_land_once(lakehouse):
    first, again = records([0, 1], part="0"), records([1, 2], part="0")
    checkpoint = receipt("running", 2, "log")
    lakehouse.load(
        receipt("running", mode="log"), schema(), first, checkpoint, again, receipt("complete", 4, "log")
    ).ok()
    assert lakehouse.ids() == [0, 1, 2]


def test_rows_of_one_event_never_straddle_a_crash(lakehouse):
    start = [receipt("running", mode="log"), schema(), records([0], part="0"), receipt("running", 1, "log")]
    lakehouse.load(start, records([1], part="0")).failed("still open")
    lakehouse.load(events([0, 1, 1])).ok()
    assert lakehouse.ids() == [0, 1, 1]


def test_new_epoch_counts_from_its_own_start(lakehouse):
    lakehouse.load(events([0, 1])).ok()
    unmarked = events([0], epoch="second", starts={"0": 0})  # the tap has no bookmark that would tell it
    lakehouse.load(unmarked).failed("recreated", "allow_gap")
    lakehouse.load(events([0], epoch="second")).ok()
    lakehouse.load(unmarked).ok()
    assert lakehouse.ids() == [0, 0, 1]


def test_event_without_a_position_fails(lakehouse):
    lakehouse.load(extract(records([1]), "log")).failed("'part'", "null or missing")


def test_rows_count_in_the_epoch_of_their_checkpoint(lakehouse):
    def until(rows, status, epoch):
        return [records([0], part="0"), receipt(status, rows, "log", epoch=epoch)]

    opening = [receipt("running", mode="log", epoch=None), schema()]
    lakehouse.load(opening, until(1, "running", "first"), until(2, "complete", "second")).ok()
    for epoch in ("first", "second"):
        lakehouse.load(events([0], epoch=epoch)).ok()
    assert lakehouse.ids() == [0, 0]


def test_tap_with_no_bookmark_must_start_where_the_table_stops(lakehouse):
    lakehouse.load(events([0, 1])).ok()
    lakehouse.load(events([2], [7], starts={"0": 2, "1": 7})).ok()
    late = [receipt("running", mode="log"), receipt("running", 0, "log", starts={"0": 5})]
    assert lakehouse.load(late).failed("partition 0, 3 to 4", "allow_gap").out == b""


def test_partition_with_no_rows_must_go_on_where_a_run_left_it(lakehouse):
    lakehouse.load(events([0], reached={"0": 0, "1": 4})).ok()
    for _ in range(2):
        lakehouse.load(events(starts={"1": 5}, reached={"0": 0, "1": 4, "2": -1})).ok()
    assert lakehouse.delta().version() == 1
    lakehouse.load(events(starts={"1": 7, "2": 1})).failed("partition 1, 5 to 6", "partition 2, 0 to 0", "allow_gap")


def test_trial_stores_no_position(lakehouse):
    lakehouse.load(events([8, 9], status="partial")).ok()
    assert lakehouse.last_audit("rows_inserted", "note") == (
        0,
        "A capped read of a log is not stored: left out 2 rows.",
    )
    lakehouse.load(events([0, 8, 9, 9])).ok()
    assert lakehouse.ids() == [0, 8, 9, 9]


def test_audit_log_with_no_note_column_gains_one(lakehouse):
    lakehouse.load(events([0])).ok()
    log = lakehouse.delta("pipeline_audit_log")
    older = pa.table(log.scan()).drop_columns("note")
    write_deltalake(log, older, mode="overwrite", schema_mode="overwrite")
    lakehouse.load(events([1], note="Accepted a gap.")).ok()
    assert [(row["rows_inserted"], row["note"]) for row in lakehouse.audit()] == [(1, None), (1, "Accepted a gap.")]


def test_follower_writes_running_rows_and_its_kill_is_still_audited_with_its_note(lakehouse):
    program = (
        "from target_lakehouse_delta import __main__; from target_lakehouse_delta import run;"
        "run.RUNNING_ROW_SECONDS = 0.3; __main__.main()"
    )
    process = subprocess.Popen([sys.executable, "-c", program, *lakehouse.command(batch_size_rows=1)[1:]], **PIPES)
    opening = [receipt("running", mode="log"), schema()]
    send(
        process,
        opening,
        records([0], part="0"),
        receipt("running", 1, "log"),
        receipt("running", 1, "log", note="Gap."),
    )
    wait_for(lambda: lakehouse.has("pipeline_audit_log") and any(row["note"] for row in lakehouse.audit()), "a row")
    process.kill()
    finish(process)
    lakehouse.load(events([0])).ok()
    found = {(row["execution_status"], row["rows_inserted"], row["note"]) for row in lakehouse.audit()}
    assert found >= {("Running", 1, "Gap."), ("Failed", 1, "Gap."), ("Succeeded", 0, None)}
