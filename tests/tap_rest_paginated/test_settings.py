import pytest

from lakehouse_kit import ConnectorError
from tap_rest_paginated.stream_settings import StreamSettings
from tests.support.apis import scripted


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"base_urll": "x"}, ["'base_urll'", "'base_url'"]),
        ({"stream": {"primary_key": ["id"]}}, ["'streams[0].primary_key'", "'primary_keys'"]),
        ({"stream": {"pagination": {"type": "offset", "pagesize": 5}}}, ["'page_size'"]),
        ({"stream": {"pagination": {"type": "offsets"}}}, ["pagination.type", "next_url, link_header, offset"]),
        ({"stream": {"records_path": "results"}}, ["records_path", "not a JSONPath"]),
        ({"auth": {"type": "bearer", "token": ["s3cr3t"]}}, ["'auth.token'", "str"]),
        ({"stream_maps": {"item": {"ssn": None}}}, ["'item'", "'items'"]),
        ({"headers": {"X Key": "s3cr3t"}}, ["'X Key'", "header"]),
        ({"base_url": "http://127.0.0.1:port"}, ["base_url"]),
        ({"base_url": "pokeapi.co"}, ["base_url", "https://"]),
        ({"base_url": "http://ann:s3cr3t@127.0.0.1"}, ["base_url", "auth"]),
    ],
)
def test_bad_setting_gets_one_line(tap, settings, words):
    result = tap.run(scripted([]), **settings).failed(*words)
    assert len(result.log.splitlines()) == 1
    assert "s3cr3t" not in result.log


def test_error_in_a_streams_settings_keeps_its_stream_and_remedy_as_fields():
    with pytest.raises(ConnectorError) as raised:
        StreamSettings(name="orders", method="DELETE")
    assert (raised.value.stream, raised.value.remedy) == ("orders", "Use GET or POST.")
