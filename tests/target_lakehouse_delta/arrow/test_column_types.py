"""The `column_types` setting."""

from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lakehouse_kit import ConnectorError
from lakehouse_kit.config.settings import parse_settings
from target_lakehouse_delta.arrow import column_types
from target_lakehouse_delta.settings import TargetSettings
from tests.support.programs import Lakehouse
from tests.support.singer import TEXT, extract, record, schema
from tests.target_lakehouse_delta.singer.whole_files import batch, is_copied, load

MONEY, KEYED = "decimal(10,2)", schema(keys=["id"])


def typed(**types):
    return {"streams": {"items": {"column_types": types}}}


def rows(*tokens, start=0):
    return [record(f'{{"id":{number},"v":{token}}}') for number, token in enumerate(tokens, start)]


def types_for(streams):
    return parse_settings(TargetSettings, {"streams": streams}).of("a.b").column_types


def test_names_are_read_as_people_and_meltano_write_them():
    own = {"column_types": {"x": {"y": "NUMERIC (10, 2)"}, "n": "BigInt", "unset": None}}
    streams = {"*": {"column_types": {"n": "int", "d": "decimal(5)"}}, "a": {"b": own}}
    assert types_for(streams) == {"x.y": MONEY, "n": "long", "d": "decimal(5,0)"}


@pytest.mark.parametrize(
    ("types", "words"),
    [
        ({"v": "decimal(10", "2)": None}, "in quotes"),
        ({"v": "decimal"}, "Give a precision"),
        ({"v": "decimal(39,2)"}, "Give a precision"),
        ({"v": "varchar(10)"}, "Use one of string"),
    ],
)
def test_unknown_type_is_refused(types, words):
    with pytest.raises(ConnectorError, match=f"gives 'v' the unknown type.*{words}"):
        types_for({"other": {"column_types": types}})


TEN = datetime(2024, 1, 1, 10, tzinfo=UTC)
CASES = [
    (MONEY, {'"32.38"': Decimal("32.38"), "1.500": Decimal("1.5"), '"1e2"': 100}, ['"1.005"', "1e8", '""', '"1,5"']),
    ("long", {'"12"': 12, "12.0": 12}, ['"007"', "1.5", "true", str(2**63), "[1]"]),
    ("integer", {'"-2147483648"': -(2**31)}, [str(2**31)]),
    ("double", {'"0.1"': 0.1, '"-Infinity"': float("-inf")}, ['"0.12345678901234567891"', '"1e999"', '"inf"']),
    ("float", {"1.5": 1.5}, ["16777217"]),
    ("boolean", {'"TRUE"': True, "0": False, "true": True}, ['"yes"', "2"]),
    ("string", {"1.50": "1.50", '"2024-01-01"': "2024-01-01", '{"a":1}': '{"a":1}', "null": None}, []),
    ("date", {'"20240101"': date(2024, 1, 1), '"2024-01-01T00:00:00Z"': date(2024, 1, 1)}, ['"2024-01-01T10:00"']),
    (
        "timestamp",
        {'"2024-01-01 10:00"': TEN, '"2024-01-01T11:00:00+01:00"': TEN, '"2024-01-01"': TEN.replace(hour=0)},
        ['"2024-01-01T10:00:00.1234567Z"', "1704103200", '"0001-01-01T00:00:00+01:00"'],
    ),
]


@pytest.mark.parametrize(("name", "fits", "misfits"), CASES, ids=[case[0] for case in CASES])
def test_value_is_converted_exactly_or_rejected(lakehouse, name, fits, misfits):
    for _ in range(2):
        row = load(lakehouse, KEYED, rows(*fits, *misfits), on_invalid="quarantine", **typed(v=name))
        assert (lakehouse.types()["v"], lakehouse.column("v")) == (name, list(fits.values()))
        assert row.rows_rejected == len(misfits)


@pytest.mark.parametrize("settings", [{}, typed(v="timestamp")], ids=["schema", "column_types"])
def test_offset_of_a_date_is_no_time_of_day_and_only_seconds_have_fractions(lakehouse, settings):
    fits = ['"2024-01-01-10:00"', '"2024-01-02+14:00"', '"20240101T100000.0"']
    sent = rows(*fits, '"2024-01-01 10.30"', '"2024-01-01T10:30.5"')
    row = load(lakehouse, schema(v=TEXT | {"format": "date-time"}), sent, on_invalid="quarantine", **settings)
    assert (lakehouse.column("v"), row.rows_rejected) == ([TEN] * 3, 2)


NUMBERS = st.from_regex(r"-?(0|[1-9][0-9]{0,20})(\.[0-9]{1,3}0{0,30})?(e-?[0-9])?", fullmatch=True)
KINDS = [pa.decimal128(10, 2), pa.decimal128(38, 18), pa.decimal128(3, 3), pa.int64(), pa.int8(), pa.float64()]


@given(st.lists(NUMBERS, min_size=1, max_size=3), st.sampled_from([*KINDS, pa.float32()]))
def test_number_is_unchanged_whatever_else_its_block_holds(values, kind):
    array, problems = column_types.convert(pa.array(values), kind)
    array.validate(full=True)
    beside_text, more = column_types.convert(pa.array([*values, "x"]), kind)
    assert (array.to_pylist(), [*problems, len(values)]) == (beside_text.to_pylist()[:-1], list(more))
    for row, (sent, kept) in enumerate(zip(values, array.cast(pa.string()).to_pylist(), strict=True)):
        assert kept is None if row in problems else Decimal(kept) == Decimal(sent)


def test_misfit_fails_the_load_and_a_typo_gets_a_warning(lakehouse):
    declared, settings = schema(**{"Unit Price": TEXT}), typed(unit_price=MONEY, unit_prize="long", token=MONEY)
    log = lakehouse.load(declared, record({"id": 1, "Unit Price": "32.38"}), **settings).ok().log
    assert "names 'unit_prize', but this run had no such column. Did you mean 'Unit Price'?" in log
    assert "names 'unit_price'" not in log
    result = lakehouse.load(declared, record({"id": 2, "Unit Price": "32.385"}), **settings)
    result.failed("line 2", "'Unit Price' holds '32.385'", MONEY, "Correct the source or column_types")
    assert lakehouse.column("Unit_Price") == [Decimal("32.38")]


@pytest.mark.parametrize(
    ("field", "token", "name", "value"),
    [
        ({"type": "number"}, "32.38", MONEY, Decimal("32.38")),
        ({"type": "number"}, "1.50", "string", "1.50"),
        ({"type": "string", "format": "date-time"}, '"2024-01-01 10:00"', "string", "2024-01-01 10:00"),
        ({"type": "integer"}, "1", "boolean", True),
    ],
)
def test_it_overrules_the_schema(lakehouse, field, token, name, value):
    load(lakehouse, schema(v=field), rows(token), **typed(v=name))
    assert lakehouse.column("v") == [value]


@pytest.mark.parametrize("method", ["upsert", "append-only"])
def test_stored_values_are_converted_if_all_fit(lakehouse, method):
    load(lakehouse, KEYED, rows('"32.38"', '"7"', "null"), load_method=method)
    refused = lakehouse.load(KEYED, rows("1", start=3), load_method=method, **typed(v="long"))
    refused.failed("'v' cannot change from string to long", "new table")
    assert "32.38" not in refused.log  # the field could be masked by now
    row = load(lakehouse, KEYED, rows("1", start=3), load_method=method, **typed(v=MONEY))
    assert lakehouse.column("v") == [Decimal("32.38"), 7, None, 1]
    assert row.schema_changes == f"changed v (string to {MONEY})"


@pytest.mark.parametrize("method", ["upsert", "history"])
def test_values_that_a_new_mask_clears_need_not_fit(lakehouse, method):
    def run(sent, **settings):
        load(lakehouse, extract(sent, "changes", schema(keys=["id"], v=TEXT), masks={}), load_method=method, **settings)

    run(rows('"secret"', '"other"'))
    run(rows('"other"', start=1), stream_maps={"items": {"v": "1 if v else 0"}}, **typed(v="integer"))
    assert (lakehouse.types()["v"], lakehouse.column("v")) == ("integer", [None, 1])


def test_snapshot_replaces_stored_values_that_do_not_fit(lakehouse):
    load(lakehouse, extract(rows('"soon"')))
    load(lakehouse, extract(rows('"2024-01-01"')), **typed(v="date"))
    assert lakehouse.column("v") == [date(2024, 1, 1)]


def test_converted_key_matches_its_stored_rows_unless_two_would_become_one(lakehouse):
    by_value = schema(keys=["v"], v=TEXT)
    load(lakehouse, by_value, rows('"1"', '"1.0"', '"2"'))
    lakehouse.load(by_value, rows('"2"'), **typed(v="long")).failed("two of its stored keys would become one")
    load(lakehouse, extract(rows('"1"', '"2"'), declared=by_value))
    load(lakehouse, by_value, rows('"2"', start=5), **typed(v="integer"))
    load(lakehouse, by_value, rows('"1"', start=6), **typed(v="integer"))
    assert lakehouse.rows() == [{"id": 5, "v": 2}, {"id": 6, "v": 1}]


@pytest.mark.parametrize("settings", [{}, typed(v="string")], ids=["unset", "string"])
def test_converted_date_key_becomes_text_only_if_it_still_matches(lakehouse, settings):
    by_value, midnight = schema(keys=["v"]), '"2024-01-01T00:00:00Z"'
    load(lakehouse, by_value, rows(midnight), **typed(v="date"))
    lakehouse.load(by_value, rows(midnight, '"soon"'), **settings).failed("both as text and as a date", "column_types")
    load(lakehouse, by_value, rows('"2024-01-01"', '"20240102"'), **settings)
    assert lakehouse.column("v") == ["2024-01-01", "20240102"]


@pytest.mark.parametrize("min_rows", [1, 100])
def test_batch_file_is_converted_and_not_copied(lakehouse, tmp_path, min_rows):
    file = batch(tmp_path, pa.table({"id": [0, 1, 2], "v": ["1.5", "2.555", "3"]}))
    row = load(lakehouse, schema(v=TEXT), file, min_rows=min_rows, on_invalid="quarantine", **typed(v=MONEY))
    assert (lakehouse.column("v"), row.rows_rejected, is_copied(lakehouse, file)) == ([Decimal("1.5"), 3], 1, False)


def test_nanoseconds_in_a_batch_file_are_not_cut(lakehouse, tmp_path):
    file = batch(tmp_path, pa.table({"id": [0, 1], "v": pa.array([1000, 1001], pa.timestamp("ns", "UTC"))}))
    declared = schema(v=TEXT | {"format": "date-time"})
    row = load(lakehouse, declared, file, on_invalid="quarantine", **typed(v="timestamp"))
    assert (lakehouse.column("v"), row.rows_rejected) == ([datetime(1970, 1, 1, microsecond=1, tzinfo=UTC)], 1)


def test_it_names_fields_as_the_stream_maps_leave_them(tmp_path):
    lakehouse, maps = Lakehouse(tmp_path), {"items": {"total": "v", "v": None}}
    load(lakehouse, schema(v=TEXT), rows('"1.5"'), stream_maps=maps, **typed(total=MONEY))
    assert lakehouse.rows() == [{"id": 0, "total": Decimal("1.5")}]
