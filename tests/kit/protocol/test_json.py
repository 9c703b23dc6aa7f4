import json
import math
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lakehouse_kit import ConnectorError, decode_json, json_encoder
from lakehouse_kit.protocol import arrow_json
from lakehouse_kit.protocol.blocks import rendered

VALUES = {
    pa.string(): st.text() | st.text('a"\\\n\t'),
    pa.large_string(): st.text(),
    pa.bool_(): st.booleans(),
    pa.int64(): st.integers(-(2**63), 2**63 - 1),
    pa.float64(): st.floats(),
    pa.decimal128(38, 20): st.decimals(-1000, 1000, places=20),
    pa.date32(): st.dates(),
    pa.timestamp("us", "UTC"): st.datetimes(timezones=st.just(UTC)),
    pa.list_(pa.int64()): st.lists(st.integers(0, 9)),
}


def read_back(value, kind):
    if value is None:
        return None
    if pa.types.is_temporal(kind):
        moment = datetime.fromisoformat(value)
        return moment.date() if kind == pa.date32() else moment
    return float(value) if kind == pa.float64() else Decimal(value) if pa.types.is_decimal(kind) else value


@given(st.data(), st.lists(st.sampled_from(list(VALUES)), min_size=1, max_size=3), st.integers(2, 5))
def test_rendered_lines_hold_the_values_of_any_slice(data, kinds, rows):
    columns = [data.draw(st.lists(st.none() | VALUES[kind], min_size=rows, max_size=rows)) for kind in kinds]
    names = [f'a"{at}' for at in range(len(kinds))]
    batch = pa.record_batch(list(map(pa.array, columns, kinds)), names)[1:]
    lines = bytes(arrow_json.lines(batch)).split(b"\n")[:-1]
    assert list(map(decode_json, lines)) == decode_json(json_encoder.encode(arrow_json.records(batch)))
    for name, kind, values in zip(names, kinds, columns, strict=True):
        for line, value in zip(lines, values[1:], strict=True):
            found = read_back(json.loads(line, parse_float=Decimal)[name], kind)
            assert found == value or (found != found and value != value)


def test_record_with_a_nan_is_refused_rather_than_sent_as_null():
    assert rendered([{"a": None, "b": 0.5}], "[", "]") == b'[{"a":null,"b":0.5}]\n'
    with pytest.raises(ConnectorError, match="'b' holds nan"):
        rendered([{"b": float("nan")}])


@given(st.floats(), st.integers(0, 3), st.sampled_from([0, 2**70]))
def test_non_finite_number_never_becomes_null_at_any_depth(number, depth, other):
    value = number
    for level in range(depth):
        value = {"x": value} if level % 2 else [value]
    if math.isfinite(number):
        assert json.loads(rendered([{"a": other, "b": value, "c": None}]))["b"] == value
    else:
        with pytest.raises(ConnectorError, match="'b' holds nan"):
            rendered([{"a": other, "b": value}])
    assert b"null" not in bytes(rendered(pa.RecordBatch.from_pylist([{"b": value}])))


@given(st.integers(-(10**16), 10**16) | st.integers(-9999, 9999), st.integers(0, 17))
def test_a_decimal_becomes_a_double_only_if_that_prints_as_the_same_number(units, scale):
    number = Decimal(units).scaleb(-scale)
    batch = pa.record_batch({"a": pa.array([number, None], pa.decimal128(38, scale))})
    (value, _) = arrow_json.with_doubles(batch, ["a"])["a"].to_pylist()
    assert Decimal(str(value)) == number
    assert isinstance(value, float) == (abs(units) < 10**15 and scale <= 15)
