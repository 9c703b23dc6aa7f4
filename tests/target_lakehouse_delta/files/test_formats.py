import json
from datetime import UTC
from decimal import Decimal

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from target_lakehouse_delta.arrow.arrow_columns import as_json
from target_lakehouse_delta.files.formats import render_file

VALUES = {
    pa.string(): st.text(),
    pa.bool_(): st.booleans(),
    pa.int64(): st.integers(-(2**63), 2**63 - 1),
    pa.float64(): st.floats(),
    pa.decimal128(38, 10): st.decimals(-(10**15), 10**15, places=10),
    pa.date32(): st.dates(),
    pa.timestamp("us", "UTC"): st.datetimes(timezones=st.just(UTC)),
}


@given(st.lists(st.tuples(*(st.none() | one for one in VALUES.values())), min_size=1, max_size=4))
def test_json_lines_have_the_values_and_types_of_the_records(rows):
    columns = zip(VALUES, zip(*rows, strict=True), strict=True)
    batch = pa.record_batch({f'"{kind}"': pa.array(values, kind) for kind, values in columns})
    with render_file("a.jsonl", batch.schema, [batch, batch.slice(0, 0)], escape_formulas=True) as content:
        for line, expected in zip(content, as_json(batch), strict=True):
            assert repr(json.loads(line)) == repr(json.loads(expected))
            exact = (json.loads(text, parse_float=Decimal, parse_constant=str) for text in (line, expected))
            assert next(exact) == next(exact)
