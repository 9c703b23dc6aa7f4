"""Inferred columns of ISO 8601 text land as dates and timestamps. Most cases run in process."""

import tempfile
from datetime import UTC, date, datetime, timedelta, timezone
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from target_lakehouse_delta.arrow import iso_text
from target_lakehouse_delta.arrow.timestamps import TIMESTAMP
from target_lakehouse_delta.delta.schema_evolution import NO_COLUMNS, plan_schema
from target_lakehouse_delta.settings import StreamSettings
from target_lakehouse_delta.storage.spool import Spool
from tests.support.apis import Api
from tests.support.programs import Lakehouse
from tests.support.singer import TEXT, extract, record, schema
from tests.target_lakehouse_delta.singer.whole_files import batch, is_copied, load

INFERRED = TEXT | {"x-inferred": True}
PLAIN, KEYED, BY_TIME = (schema(keys=keys, at=INFERRED) for keys in ([], ["id"], ["at"]))
WINTER, SUMMER = "2024-01-01T10:00:00+01:00", "2024-07-01T10:00:00+02:00"


def rows(*values, start=0):
    return [record({"id": number, "at": value}) for number, value in enumerate(values, start)]


def landed(*blocks):
    kept = [Spool().put(pa.record_batch({"at": pa.array(block, pa.string())})) for block in blocks]
    plan = plan_schema(kept, NO_COLUMNS, settings=StreamSettings(infer_dates=True))
    return pa.concat_arrays([plan.conform(block.load())[0] for block in kept])


@pytest.mark.parametrize(
    "values",
    [
        ["01234"],
        ["20240101"],
        ["2024-01"],
        ["2024-W01-1"],
        ["2024-02-30"],
        ["0000-00-00"],
        ["0000-01-01"],
        ["10:00:00"],
        ["٢٠٢٤-01-01"],
        ["2024-01-01\n"],
        ["2024-01-01T10"],
        ["2016-12-31T23:59:60Z"],
        ["0001-01-01T00:00:00+01:00"],
        ["2024-01-01", ""],
        ["2024-01-01", "2024-01-01T00:00:00"],
        ["2024-01-01T10:00:00", "2024-01-01T10:00:00Z"],
        ["2024-01-01T10:00:00.1234560Z", "2024-01-01T10:00:00.1234567Z"],
    ],
    ids=repr,
)
def test_text_that_would_lose_something_stays_as_it_is(values):
    assert landed(values).to_pylist() == landed(*([one] for one in values)).to_pylist() == values


STYLES = [
    lambda time: time.isoformat(),
    lambda time: time.isoformat(" ", "milliseconds"),
    lambda time: time.isoformat(timespec="minutes"),
    lambda time: time.isoformat(timespec="microseconds") + "0",
    lambda time: time.isoformat(timespec="microseconds").rstrip("0").rstrip("."),
]
ZONES = ["", "Z", "+00:00", "-00:00", "+05:30", "-0800", "+02"]
TIMES = st.builds(
    lambda time, digits: time.replace(microsecond=time.microsecond // 10**digits * 10**digits),
    st.datetimes(datetime(2, 1, 1), datetime(9998, 1, 1)),  # noqa: DTZ001
    st.integers(0, 6),
)


def instant(text):
    time = datetime.fromisoformat(text)
    return time.replace(tzinfo=time.tzinfo or UTC)


@given(st.lists(TIMES, min_size=1, max_size=5), st.sampled_from(STYLES), st.sampled_from(ZONES))
def test_timestamps_of_one_style_get_their_text_back(times, style, zone):
    text = pa.array([None, "x", *(style(time) + zone for time in times), None])[2:]
    array, written = iso_text.parse(text)
    assert array.to_pylist() == [one and instant(one) for one in text.to_pylist()]
    assert iso_text.render(array, written).equals(text)


MIXED = st.builds(lambda time, style, zone: style(time) + zone, TIMES, *map(st.sampled_from, (STYLES, ZONES[1:])))


@given(st.lists(MIXED, min_size=1, max_size=5), MIXED)
def test_timestamps_of_any_style_keep_their_instant(values, other):
    array, written = iso_text.parse(pa.array(values))
    for one in (written, iso_text.parse(pa.array([other]))[1]):
        rendered = iso_text.render(array, one)
        assert list(map(instant, rendered.to_pylist())) == list(map(instant, values))
        assert iso_text.normalized(rendered, one).equals(iso_text.normalized(pa.array(values), one))


def test_year_keeps_four_digits_under_an_offset():
    ends = pa.array([datetime.max.replace(tzinfo=UTC), datetime(2024, 1, 1, tzinfo=UTC)], TIMESTAMP)
    rendered = iso_text.render(ends, iso_text.parse(pa.array([WINTER]))[1])
    assert rendered.to_pylist() == ["9999-12-31T23:59:59.999999Z", "2024-01-01T01:00:00+01:00"]


@given(st.lists(MIXED | st.dates().map(str) | st.sampled_from([None, "soon", "2024-01-01 10:00"]), min_size=1))
def test_blocks_make_no_difference(values):
    assert landed(values).equals(landed(*([one] for one in values)))


def test_only_inferred_columns_are_typed_and_a_later_value_widens_them(lakehouse):
    declared = schema(keys=["id"], day=INFERRED, at=INFERRED, code=INFERRED, text=TEXT)
    first = {"day": "2024-02-29", "at": "2024-01-01 10:00:00.120", "code": "20240101", "text": "2024-02-29"}
    lakehouse.load(declared, record({"id": 1, "extra": WINTER} | first)).ok()
    types = {"day": "date", "at": "timestamp", "code": "string", "text": "string", "extra": "timestamp"}
    assert lakehouse.types() == {"id": "long"} | types
    assert lakehouse.column("day") == [date(2024, 2, 29)]
    assert lakehouse.column("extra") == [datetime(2024, 1, 1, 10, tzinfo=timezone(timedelta(hours=1)))]
    second = {"id": 2, "day": WINTER, "at": SUMMER, "code": None, "text": None, "extra": "soon"}
    lakehouse.load(declared, record(second)).ok()
    assert lakehouse.rows() == [{"id": 1, "extra": WINTER} | first, second]
    assert "changed day (date to string); changed at (timestamp to string)" in lakehouse.last_audit("schema_changes")
    assert lakehouse.delta().protocol()[:2] == (1, 2)


@pytest.mark.parametrize("method", ["append-only", "upsert", "overwrite"])
def test_stored_text_stays_text_and_stored_dates_stay_dates(tmp_path, method):
    def after(name, *runs, **options):
        lakehouse = Lakehouse(tmp_path, str(tmp_path / name))
        for declared, value in runs:
            load(lakehouse, declared, rows(value), load_method=method, **options)
        return lakehouse.types()["at"]

    day, as_text = "2024-01-01", schema(keys=["id"], at=TEXT)
    assert after("text", (KEYED, "soon"), (KEYED, None), (KEYED, day)) == "string"
    assert after("declared", (as_text, None), (KEYED, day)) == "string"
    assert after("now declared", (KEYED, day), (as_text, day)) == "string"
    assert after("null between", (KEYED, day), (KEYED, None), (KEYED, day)) == "date"
    assert after("null first", (KEYED, None), (KEYED, None), (KEYED, day)) == "date"
    assert after("null, text", (KEYED, None), (KEYED, "soon"), (KEYED, day)) == "string"
    assert after("number", (KEYED, None), (schema(keys=["id"]), 5)) == "long"
    assert after("off", (KEYED, day), infer_dates=False) == "string"


def test_column_that_an_upsert_adds_is_typed_and_can_widen(lakehouse):
    load(lakehouse, schema(keys=["id"]), record({"id": 0}))
    load(lakehouse, KEYED, rows(WINTER, start=1))
    assert lakehouse.types()["at"] == "timestamp"
    load(lakehouse, KEYED, rows("soon", start=2))
    assert lakehouse.column("at") == [None, WINTER, "soon"]


def test_overwrite_records_the_new_format(lakehouse):
    for value in (WINTER, "2024-01-01 10:00"):
        load(lakehouse, extract(rows(value), declared=PLAIN))
    load(lakehouse, KEYED, rows("soon", start=1))
    assert lakehouse.column("at") == ["2024-01-01 10:00", "soon"]


@pytest.mark.parametrize("first", [WINTER, "2024-01-01"])
def test_overwrite_that_widens_the_bookmark_still_may_not_drop_earlier_rows(lakehouse, first):
    declared = PLAIN | {"bookmark_properties": ["at"]}
    load(lakehouse, declared, rows(first), load_method="overwrite")
    later = lakehouse.load(declared, rows("2024-02-01T10:00:00.1234567Z"), load_method="overwrite")
    later.failed("rows with an earlier 'at'")


KEYS = [WINTER, SUMMER, "2024-01-01T09:00:00Z", "2024-01-01T09:00:00.000Z", "2024-01-02T10:00:00+01:00", "2024-01-01"]


@settings(max_examples=20)
@given(st.lists(st.lists(st.sampled_from(KEYS), min_size=1, max_size=2), min_size=2, max_size=4))
def test_keys_match_just_as_their_text_does(runs):
    with tempfile.TemporaryDirectory() as folder:
        lakehouse, model = Lakehouse(Path(folder)), {}
        for number, keys in enumerate([*runs, ["soon"], runs[0]]):
            load(lakehouse, BY_TIME, rows(*keys, start=10 * number))
            model |= {key: at for at, key in enumerate(keys, 10 * number)}
            assert lakehouse.ids() == sorted(model.values())
        assert {row["at"]: row["id"] for row in lakehouse.rows()} == model


def test_timestamp_key_of_one_style_is_a_timestamp(lakehouse):
    for start in (0, 2):
        load(lakehouse, BY_TIME, rows(WINTER, "2024-01-02T10:00:00+01:00", start=start))
    assert (lakehouse.types()["at"], lakehouse.ids()) == ("timestamp", [2, 3])


def test_column_that_becomes_a_key_still_matches_after_it_widens(lakehouse):
    load(lakehouse, extract(rows(WINTER, SUMMER), declared=PLAIN))
    load(lakehouse, BY_TIME, rows(WINTER, "soon", start=2))
    assert lakehouse.column("at") == ["2024-07-01T08:00:00Z", WINTER, "soon"]
    load(lakehouse, BY_TIME, rows(SUMMER, start=4))
    assert lakehouse.column("at") == [WINTER, "soon", SUMMER]


@pytest.mark.parametrize("bookmark", ["at", "id"])
def test_keyless_append_knows_its_repeats_before_and_after_widening(lakehouse, bookmark):
    for values in ([WINTER, SUMMER], [WINTER, SUMMER], [WINTER, SUMMER, "soon"], [WINTER, SUMMER, "soon"]):
        load(lakehouse, extract(rows(*values), "changes", PLAIN, replication_key=bookmark))
        assert lakehouse.ids() == list(range(len(values)))


def test_batch_file_gives_the_same_types_and_is_copied_only_if_its_text_stays(tmp_path):
    for name, values, kind in (("dates", ["2024-01-01"] * 9, "date"), ("text", ["2024-01-01"] * 8 + ["x"], "string")):
        lakehouse = Lakehouse(tmp_path, str(tmp_path / name))
        load(lakehouse, PLAIN, file := batch(tmp_path, pa.table({"id": range(9), "at": values})))
        assert (lakehouse.types()["at"], is_copied(lakehouse, file)) == (kind, kind == "string")
        assert list(map(str, lakehouse.column("at"))) == values


def test_api_lands_the_same_as_records_or_files_and_wherever_it_is_flattened(tap, host, tmp_path):
    inner = [{"on": "2024-01-01", "at": WINTER}, None, {"on": None, "at": SUMMER}]
    sent = [{"id": n, "day": "2024-02-29", "zip": "01234", "ship": one} for n, one in enumerate(inner)]
    url, flat = host(Api("offset", sent)), {"flattening_enabled": True, "flattening_max_depth": 1}
    files = {"batch_config": {"encoding": {"format": "parquet"}, "storage": {"root": str(tmp_path / "batches")}}}
    expected = {"id": "long", "day": "date", "zip": "string", "ship__on": "date", "ship__at": "timestamp"}
    # The target flattens only an object whose SCHEMA lists its fields, or that the SCHEMA lacks.
    runs = [(tap.run(url, **settings).ok().out, {}) for settings in (flat, flat | files)]
    runs.append(([schema(day=INFERRED), *map(record, sent)], flat))
    for number, (messages, in_target) in enumerate(runs):
        lakehouse = Lakehouse(tmp_path, str(tmp_path / str(number)))
        load(lakehouse, messages, **in_target)
        assert lakehouse.types() == expected | {"ship": "string"}
        assert lakehouse.column("ship__at") == [instant(WINTER), None, instant(SUMMER)]


def test_history_opens_no_version_for_a_column_that_only_widens(lakehouse):
    for values in ([WINTER, SUMMER], [WINTER, SUMMER, "soon"], [WINTER, SUMMER, "soon"]):
        load(lakehouse, extract(rows(*values), declared=KEYED), load_method="history")
        assert lakehouse.ids() == list(range(len(values)))


def test_history_matches_a_timestamp_key_after_it_widens(lakehouse):
    for values in ([WINTER], [WINTER, SUMMER], [WINTER, SUMMER, "soon"]):
        load(lakehouse, extract(rows(*values), declared=BY_TIME), load_method="history")
        assert lakehouse.column("_is_current") == [True] * len(values)


def test_child_table_follows_its_parents_timestamp_key_when_that_widens(lakehouse):
    for number, keys in enumerate(([WINTER], [SUMMER], [WINTER])):
        sent = [record({"id": number, "at": key, "lines": [number]}) for key in keys]
        load(lakehouse, BY_TIME, sent, unnest=True)
        assert lakehouse.column("_parent_at", "items__lines", by="value") == lakehouse.column("at")
    assert lakehouse.column("at") == [SUMMER, WINTER]


def test_inferred_date_can_partition_a_table(lakehouse):
    for start, value in enumerate(["2024-01-01", "2024-01-02", "soon"]):
        load(lakehouse, KEYED, rows(value, start=start), streams={"items": {"partition_by": ["at"]}})
    assert lakehouse.column("at") == ["2024-01-01", "2024-01-02", "soon"]


def test_file_holds_the_text_as_it_came(lakehouse):
    load(lakehouse, PLAIN, rows(WINTER), streams={"items": {"file": "Files/items.csv"}})
    assert WINTER in (lakehouse.path / "Files/items.csv").read_text()
