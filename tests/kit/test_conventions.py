"""`start_date` in the kit's streams, and the kinds of settings in a Meltano definition."""

from datetime import UTC, date, datetime

import pytest

from lakehouse_kit import ConnectorError, LakehouseStream, LakehouseTap
from lakehouse_kit.config.settings import settings_schema
from lakehouse_kit.definitions import meltano_definition
from tap_rest_paginated.settings import TapSettings

START = datetime(2026, 1, 31, tzinfo=UTC)


def stream(start_date, key="at", schema=None, bookmark=None):
    state = {"bookmarks": {"orders": {"replication_key": key, "replication_key_value": bookmark}}}
    tap = type("Shop", (LakehouseTap,), {"name": "tap-shop"})(config={"start_date": start_date}, state=state)
    tap.replace_streams([orders := LakehouseStream(tap, schema, "orders")])
    orders.replication_key = key
    return orders


@pytest.mark.parametrize(
    "given",
    ["2026-01-31", " 2026-01-31t00:00:00z", "2026-01-31 02:00:00+02:00", 20260131, date(2026, 1, 31), START],
)
def test_start_date_is_a_date_or_a_time_in_any_form_that_yaml_gives(given):
    orders = stream(given)
    assert orders.get_starting_timestamp(None) == START
    assert datetime.fromisoformat(orders.get_starting_replication_key_value(None)) == START


def test_a_bookmark_wins_even_if_it_is_earlier():
    assert stream(START, bookmark="2020-01-01").get_starting_timestamp(None) == datetime(2020, 1, 1, tzinfo=UTC)


def test_a_snapshot_a_numeric_key_and_an_empty_variable_have_no_start():
    numeric = {"type": "object", "properties": {"at": {"type": ["integer", "null"]}}}
    streams = stream(START, key=None), stream(START, schema=numeric), stream("")
    assert [one.get_starting_replication_key_value(None) for one in streams] == [None] * 3


def test_a_start_date_that_is_no_date_is_refused():
    with pytest.raises(ConnectorError, match=r"'start_date' is no ISO 8601 date or time\. Write it like"):
        stream("01/02/2026")


def test_a_definition_gives_each_setting_the_closest_kind_that_meltano_can_run():
    settings = settings_schema(TapSettings)
    settings["properties"]["page_size"] = {"type": ["integer", "null"]}  # as singer-sdk declares it
    about = {"name": "tap-shop", "description": "", "capabilities": ["discover"], "settings": settings}
    kinds = {one["name"]: one["kind"] for one in meltano_definition(about, "original")["settings"]}
    names = ("max_retries", "timeout_seconds", "page_size", "backoff_seconds", "start_date")
    assert [kinds[name] for name in names] == ["integer", "string", "integer", "string", "date_iso8601"]
