"""No conversion changes a value: one that does not fit widens its column."""

import math
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lakehouse_kit import ConnectorError
from tap_sql import types
from tap_sql.types import Converter

KINDS = [types.TEXT, types.INTEGER, types.FLOAT, types.BOOLEAN, types.DATE, types.DECIMAL_TEXT, types.INFERRED]
KINDS += [types.decimal(10, 2), types.timestamp("UTC"), types.timestamp("Europe/Oslo")]
NUMBERS = st.integers(-(2**64), 2**64) | st.integers(0, 2) | st.floats(allow_nan=False)
NUMBERS |= st.decimals(-(10**9), 10**9, places=3)
VALUES = st.none() | NUMBERS | st.text("abc 12.-") | st.binary(max_size=4)


def is_same(given, landed):
    if given is None or isinstance(given, str):
        return landed == given
    if isinstance(given, bytes):
        return landed == "\\x" + given.hex()
    landed = {"true": 1, "false": 0, True: 1, False: 0}.get(landed, landed)
    if isinstance(given, float):
        return float(landed) == given and (math.isinf(given) or Decimal(str(landed)) == Decimal(repr(given)))
    return Decimal(str(landed)) == given


@settings(max_examples=1500)
@given(st.sampled_from(KINDS), st.lists(st.lists(VALUES, min_size=1, max_size=3), max_size=3))
@example(types.decimal(10, 2), [[0.0, 1e-41]])
@example(types.decimal(10, 2), [[1.7917799082998487e-299]])
@example(types.decimal(38, 0), [[-3.4e38]])
@example(types.decimal(38, 37), [[35]])
def test_any_value_in_any_column_stays_what_it_is(kind, blocks):
    converter = Converter({"a": kind})
    for values in blocks:
        landed = converter.convert([values])["a"].to_pylist()
        assert all(map(is_same, values, landed)), (values, landed)


def test_a_drivers_offset_is_kept_and_a_lost_one_is_not_guessed():
    noon = datetime.fromisoformat("2026-01-01 12:00")
    in_utc = noon.replace(tzinfo=UTC)
    for values, hours in (([in_utc], [12]), ([noon], [11]), ([noon, in_utc], [11, 12])):
        assert [one.hour for one in types.timestamp("Europe/Oslo").convert(values).to_pylist()] == hours
    with pytest.raises(ConnectorError, match="Cast that column"):
        types.Converter({"seen": types.timestamp(None)}).convert([[noon]])
