"""Parsing and widening, on generated values."""

import json
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from target_lakehouse_delta.arrow.blocks import BlockParser, Records
from target_lakehouse_delta.arrow.schemas import columns_of
from target_lakehouse_delta.delta.schema_evolution import NO_COLUMNS, plan_schema
from target_lakehouse_delta.storage.spool import Spool

NUMBERS = st.one_of(
    st.integers().map(str),
    st.integers(2**53 - 2, 2**53 + 2).map(str),
    st.floats(allow_nan=False, allow_infinity=False).map(repr),
    st.from_regex(r"-?(0|[1-9][0-9]{0,41})(\.[0-9]{1,41})?([eE][-+]?[0-9]{1,3})?", fullmatch=True),
    st.from_regex(r"-?[1-9][0-9]{0,9}\.[0-9]{1,9}", fullmatch=True),
)
TOKENS = st.one_of(NUMBERS, st.text().map(json.dumps), st.sampled_from(["null", "true", "false", "[1.10]", '{"a":{}}']))


def landed(field, blocks):
    """The column that these blocks of JSON values give."""
    parser, spool, kept = BlockParser(columns_of({"properties": {"v": field}})), Spool(), []
    for tokens in blocks:
        parsed = parser.parse(Records("\n".join(f'{{"v":{token}}}' for token in tokens).encode(), range(len(tokens))))
        assert not parsed.invalid
        kept.append(spool.put(pa.record_batch(parsed.columns)))
    plan = plan_schema(kept, NO_COLUMNS)
    batches = [plan.conform(block.load()) for block in kept]
    for batch in batches:
        batch.validate(full=True)
    return [value for batch in batches for value in batch["v"].to_pylist()]


def in_blocks(values):
    return st.lists(st.lists(values, min_size=1, max_size=3), min_size=1, max_size=3)


@settings(max_examples=600)
@given(st.sampled_from([{}, {"type": "number"}, {"type": "number", "multipleOf": Decimal("0.01")}]), in_blocks(NUMBERS))
def test_no_number_is_changed(field, blocks):
    sent = [Decimal(token) for tokens in blocks for token in tokens]
    assert [Decimal(str(value)) for value in landed(field, blocks)] == sent


@given(in_blocks(TOKENS))
def test_no_value_of_a_typeless_column_is_changed(blocks):
    tokens = [token for tokens in blocks for token in tokens]
    for token, value in zip(tokens, landed({}, blocks), strict=True):
        sent = json.loads(token, parse_float=Decimal, parse_int=Decimal)
        if isinstance(sent, Decimal):
            assert Decimal(str(value)) == sent
        else:
            assert value == sent or (value == token and not isinstance(sent, str))


FIELDS = st.sampled_from(
    [
        {"type": "string"},
        {"type": ["integer", "null"]},
        {"type": "number"},
        {"type": "boolean"},
        {"type": "number", "precision": 10, "scale": 2},
        {"type": "number", "precision": 38, "scale": 20},
        {"type": "string", "format": "date-time"},
    ]
)
ODD_TOKENS = st.sampled_from(
    ['"1.5"', '"1."', '".5"', '"+1"', '""', '"2024-01-01"', "1.0", "-0", "NaN", '"\\ud800"', str(2**128 + 5)]
)


@settings(max_examples=1000)
@given(FIELDS, st.lists(ODD_TOKENS | TOKENS, min_size=1, max_size=2))
def test_fast_parsers_agree_with_the_record_by_record_one(field, tokens):
    parser = BlockParser(columns_of({"properties": {"v": field}}))
    texts = [f'{{"v": {token}}}'.encode() for token in tokens]
    fast, slow = parser.parse(Records(b"\n".join(texts), range(len(texts)))), parser._parse_each(texts)
    assert fast.invalid == slow.invalid
    assert fast.invalid or repr(fast.columns["v"].to_pylist()) == repr(slow.columns["v"].to_pylist())


ZONES = st.none() | st.integers(-14 * 60, 14 * 60).map(lambda minutes: timezone(timedelta(minutes=minutes)))
TIMESTAMPS = st.datetimes(datetime(2, 1, 1), datetime(9998, 1, 1), timezones=ZONES)  # noqa: DTZ001


@given(in_blocks(TIMESTAMPS), st.sampled_from("T "))
def test_timestamps_keep_their_instant(blocks, separator):
    texts = [[f'"{value.isoformat(separator)}"' for value in block] for block in blocks]
    sent = [value.replace(tzinfo=value.tzinfo or UTC) for block in blocks for value in block]
    assert landed({"type": "string", "format": "date-time"}, texts) == sent
