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
    for _ in range(2):
        lakehouse.load(events([0], epoch="second")).ok()
    assert lakehouse.ids() == [0, 0, 1]


def test_event_without_a_position_fails(lakehouse):
    lakehouse.load(extract(records([1]), "log")).failed("'part'", "null or missing")
