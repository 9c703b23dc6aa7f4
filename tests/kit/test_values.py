"""Bookmarks, inference and redaction, on generated values."""

import json
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from urllib.parse import quote, quote_plus

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from singer_sdk import plugin_base

from lakehouse_kit import ConnectorError, secrets
from lakehouse_kit.bookmarks import HighWatermark
from lakehouse_kit.errors import describe, excerpt
from lakehouse_kit.protocol.messages import json_encoder
from lakehouse_kit.protocol.schema_inference import Inference, decode_json

NOW = datetime(2030, 1, 1, tzinfo=UTC)
ZONES = st.integers(-12 * 60, 14 * 60).map(lambda minutes: timezone(timedelta(minutes=minutes)))
SCALARS = st.none() | st.booleans() | st.integers() | st.decimals(allow_nan=False, allow_infinity=False) | st.text()
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2)
)


def advance(bookmark, values, started):
    watermark = HighWatermark(started, bookmark)
    watermark.observe(values)
    return watermark.highest


@given(st.lists(st.integers(0), min_size=1))
def test_numeric_text_bookmarks_order_as_numbers(numbers):
    assert advance(None, map(str, numbers), NOW) == str(max(numbers))


@given(st.lists(st.datetimes(datetime(2000, 1, 1), datetime(2040, 1, 1), timezones=ZONES), min_size=1))  # noqa: DTZ001
def test_timestamp_bookmarks_order_as_moments_and_never_pass_the_run(moments):
    bookmark = advance(None, [moment.isoformat() for moment in moments], NOW)
    past = [moment for moment in moments if moment <= NOW]
    assert (bookmark and datetime.fromisoformat(bookmark)) == max(past, default=None)


def test_fraction_is_stored_as_text_and_mixed_kinds_are_refused():
    assert advance("1.25", [1.5, 1], NOW) == "1.5"
    with pytest.raises(ConnectorError, match="mixes"):
        advance(5, ["2024-01-01T00:00:00Z"], NOW)


@given(st.lists(st.lists(st.dictionaries(st.sampled_from("abc"), VALUES), max_size=3), max_size=4))
def test_inferred_schema_fits_every_record_so_far_and_keeps_its_order(blocks):
    inference, seen, names = Inference(), [], []
    for block in blocks:
        inference.add(block)
        seen += block
        schema = inference.schema()
        assert list(schema["properties"])[: len(names)] == names
        names = list(schema["properties"])
        assert set(names) == {name for record in seen for name in record}
        assert all(map(jsonschema.Draft4Validator(schema).is_valid, seen))


FIELD_VALUES = st.sampled_from(
    [None, True, 1, 2**53 + 1, 2**70, 1.5, Decimal(1), "1", {}, [], (), NOW, NOW.date(), b"a"]
)


@given(st.lists(st.lists(st.dictionaries(st.sampled_from(["a", "b", 'q"']), FIELD_VALUES), max_size=2), max_size=4))
def test_quick_check_of_a_block_misses_nothing_new(blocks):
    in_turn, at_once = Inference(), Inference()
    for block in blocks:
        in_turn.add(block)
        assert not in_turn.add(block)  # it makes the quick check for the next block
    at_once.add([record for block in blocks for record in block])
    assert in_turn.schema() == at_once.schema()
    for name, kinds in at_once.types().items():
        assert "big-integer" not in kinds or kinds == in_turn.types()[name]


@given(st.from_regex(r"-?(0|[1-9][0-9]{0,40})\.[1-9][0-9]{0,40}", fullmatch=True))
def test_numbers_keep_their_digits(text):
    assert json_encoder.encode(decode_json(text)).decode() == text


@given(st.text(min_size=8).filter(lambda text: len(set(text.strip()) - set("* .")) > 3), st.integers(0, 30))
def test_secret_is_masked_in_each_spelling_and_before_a_cut(secret, padding):
    secrets.add_secret(secret)
    try:
        for spelling in (secret, quote(secret, safe=""), quote_plus(secret), json.dumps(secret)[1:-1]):
            assert secrets.redact(spelling) == "***"
            assert set(excerpt("." * padding + spelling, 20)) <= set(".*")
    finally:
        secrets._spellings.clear()


@pytest.mark.parametrize("name", ["_validate_config", "_handle_termination"])
def test_sdk_still_has_the_private_names_that_the_kit_uses(name):
    assert callable(getattr(plugin_base.PluginBase, name))
    assert name in plugin_base.PluginBase.__init__.__code__.co_names + (
        plugin_base.PluginBase._setup_signal_handlers.__code__.co_names
    )
    assert "_config" in plugin_base.PluginBase.__init__.__code__.co_names
    assert plugin_base._ConfigInput({}, parse_env=True).config == {}


@given(st.integers(0, 2000), st.integers(1, 300))
def test_stored_error_has_its_sql_whole_or_says_where_it_is(length, tables):
    sql = f"GRANT SELECT ON {', '.join(f'table_{number}' for number in range(tables))} TO reader;"
    line = describe(ConnectorError("x" * length, sql=sql))
    assert len(line) < 1200
    assert line.endswith(sql) or ("GRANT" not in line and "The tap's log" in line)
