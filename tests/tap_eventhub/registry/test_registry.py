import json
import logging
import subprocess
from datetime import UTC, date, datetime, time
from decimal import Decimal
from pathlib import Path
from time import sleep
from types import SimpleNamespace

import pytest
from azure.eventhub import EventData
from hypothesis import given, settings
from hypothesis import strategies as st

from lakehouse_kit import ConnectorError, decode_json
from lakehouse_kit.config.settings import parse_settings
from lakehouse_sandbox.server import Reply, listen, serve
from tap_eventhub import UndecodableError
from tap_eventhub.bodies.decoder import BodyDecoder
from tap_eventhub.events import Event
from tap_eventhub.settings import TapSettings
from tests.support.peers import peer
from tests.tap_eventhub.bodies.samples import HUB, avro
from tests.tap_eventhub.pipeline import produce
from tests.tap_eventhub.registry.stand_in import PASSWORD, SALE, USER, Registry, bare, framed

TOKEN = {"type": "bearer", "token": "s3cr3t-access"}
TEXT = {"type": "record", "name": "Note", "fields": [{"name": "text", "type": "string"}]}


def confluent(url, **more):
    registry = {"type": "confluent", "url": url, "username": USER, "password": PASSWORD}
    return {"body_format": "avro", "schema_registry": registry | more}


def azure(url, **more):
    return {"body_format": "avro", "schema_registry": {"type": "azure", "url": url, "auth": TOKEN} | more}


def reader(config):
    """Gives an event's rows, in process."""
    stream = SimpleNamespace(limit=None, stopping=False, logger=logging.getLogger())
    decoder = BodyDecoder(parse_settings(TapSettings, HUB | {"max_retries": 0} | config), stream)

    def read(body, content_type=None, **properties):
        system = {"content_type": content_type} if content_type else {}
        return decoder.rows_of(Event(0, datetime.now(UTC), body, None, properties, system))

    return read


@pytest.fixture(scope="module")
def serialized(certificate):
    """A registry, its URL, and the events that each maker's serializer has made with it."""
    registry, script = Registry(), Path(__file__).with_name("serializers.py")
    with serve(registry, tls=certificate.context) as url:
        arguments = [url, certificate.pem, TOKEN["token"], f"{USER}:{PASSWORD}"]
        output = subprocess.check_output([peer("avro-serializers") / "python", "-P", script, *arguments])
        yield registry, url, json.loads(output)


@pytest.mark.parametrize("maker", ["azure", "confluent"])
def test_events_of_the_makers_own_serializers_land_with_their_types(maker, serialized, hub, pipeline, entra):
    registry, url, events = serialized
    sent = [EventData(bytes.fromhex(body)) for body, _ in events[maker]]
    for event, (_, content_type) in zip(sent, events[maker], strict=True):
        event.content_type = content_type
    produce(hub, sent)
    registry.requests.clear()
    trusted = {"ca_bundle": entra.certificate.pem}
    config = azure(url, auth=entra.auth("secret"), **trusted) if maker == "azure" else confluent(url, **trusted)
    assert "s3cr3t" not in pipeline.load(env=entra.env, **config).log
    sale = {"at": datetime(2026, 5, 1, 8, tzinfo=UTC), "day": date(2026, 5, 1), "note": None}
    assert pipeline.ids() == [0, 1, 2]
    for row in pipeline.rows():
        assert row.items() >= (sale | {"key": "00000000-0000-0000-0000-000000000007"}).items()
        assert decode_json(row["price"]) == {"amount": Decimal("12.50")}
    assert entra.scopes == ["https://eventhubs.azure.net/.default"] * (maker == "azure")
    assert len(registry.requests) == {"azure": 1, "confluent": 2}[maker]  # the second is the reference


def test_registry_that_fails_ends_the_run_and_the_next_one_loses_nothing(hub, pipeline, host):
    registry = Registry(SALE, SALE)
    config = confluent(host(registry))
    hub.add(0, [framed(1, {"id": 0})])
    registry.failures = [Reply(b"", 429, {"Retry-After": "0"})]
    pipeline.load(**config)
    hub.add(0, [framed(1, {"id": 1}), framed(2, {"id": 2}), framed(2, {"id": 3})[:-1]])
    registry.failures = [Reply({"schema": json.dumps(SALE)}), *[Reply(b"Down", 503)] * 2]
    pipeline.fail("schema registry", "after 2 tries", "503", max_retries=1, **config)
    assert (pipeline.ids(), pipeline.rows("sales_undecodable")) == ([0], [])
    pipeline.load(**config)
    assert pipeline.ids() == [0, 1, 2]
    assert ["does not fit the Avro schema 2" in row["reason"] for row in pipeline.rows("sales_undecodable")] == [True]


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (Reply(b"", 403), "username and password"),
        (Reply(b"<html>Sign in</html>"), "sent no JSON"),
        (Reply({"status": "up"}), "something other than a schema"),
        (Reply(b"", 302, {"Location": "/login"}), "302"),
        (Reply(b"{}" * 9, cut_after=3), "cannot reach"),
        (Reply(b" " * (9 << 20)), "more than 8 MB"),
        (Reply(b"", 404), 'does not know the schema 1.*add "1" to schema_registry.undecodable_ids'),
        (Reply({"schema": "message A {}", "schemaType": "PROTOBUF"}), "not Avro"),
        (Reply({"schema": '"Other"'}), "no valid Avro schema"),
        (Reply({"schema": "{}", "references": [{"subject": "gone", "version": 1}]}), "its reference 'gone'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_fault_of_the_registry_marks_no_event_undecodable(host, reply, words):
    registry = Registry(SALE)
    registry.failures = [reply]
    with pytest.raises(ConnectorError, match=words):
        reader(confluent(host(registry)))(framed(1, {"id": 1}))


def test_refusal_quotes_no_credential(host):
    with pytest.raises(ConnectorError, match="401") as caught:
        reader(confluent(host(Registry(SALE)), password="s3cr3t-other"))(framed(1, {"id": 1}))
    assert "Basic ***" in str(caught.value)


def test_unknown_id_is_undecodable_once_the_user_says_so(host):
    registry = Registry(SALE)
    read = reader(confluent(host(registry), undecodable_ids=[9, "1"]))
    for _ in range(2):
        with pytest.raises(UndecodableError, match="does not know the schema 9"):
            read(framed(9, {"id": 1}))
    assert len(registry.requests) == 1
    registry.failures = [Reply(b"", 503)]
    with pytest.raises(ConnectorError, match="503"):
        read(framed(1, {"id": 1}))
    assert read(framed(1, {"id": 1})) == [{"id": 1}]


@pytest.mark.parametrize(
    ("config", "words"), [(confluent, "and none does"), (lambda _: {"body_format": "avro"}, "type: confluent")]
)
def test_wrong_or_missing_registry_ends_the_run(host, config, words):
    read, body = reader(config(host(Registry(SALE)))), framed(1, {"text": "abc"}, TEXT)
    for _ in range(9):
        with pytest.raises(UndecodableError):
            read(body)
    with pytest.raises(ConnectorError, match=words):
        read(body)


def test_event_cannot_choose_the_registry_or_the_path(host):
    registry = Registry()
    url, registry.azure["ab12"] = host(registry), json.dumps(SALE).encode()
    for config in confluent(url), {"body_format": "avro"}:
        with pytest.raises(ConnectorError, match="type: azure"):
            reader(config)(bare({"id": 1}), "avro/binary+ab12")
    read = reader(azure(url))
    for schema_id in "..", "../../other", "a?b=c", "%2e%2e", "":
        with pytest.raises(UndecodableError, match="no valid schema id"):
            read(bare({"id": 1}), f"avro/binary+{schema_id}")
    assert not registry.requests
    assert read(bare({"id": 0}), **{"content-type": "avro/binary+ab12"}) == read(avro([{"id": 0}])) == [{"id": 0}]


@pytest.mark.parametrize(
    ("kind", "value", "row"),
    [
        ("string", "a", {"value": "a"}),
        ("double", float("nan"), {"value": "NaN"}),
        ({"type": "int", "logicalType": "time-millis"}, time(8), {"value": "08:00:00"}),
        ({"type": "map", "values": "bytes"}, {"a": b"\xff"}, {"a": "/w=="}),
        (["null", SALE, TEXT], {"text": "a"}, {"text": "a"}),
    ],
)
def test_schema_that_is_no_record(host, kind, value, row):
    assert reader(confluent(host(Registry(kind))))(framed(1, value, kind)) == [row]


def test_confluent_s_plain_bytes_have_no_length(host):
    assert reader(confluent(host(Registry("bytes"))))(b"\0\0\0\0\1\2a") == [{"value": "AmE="}]


def test_registry_that_trickles_its_response_times_out():
    def trickle(connection, *_):
        connection.recv(65536)
        connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 100000\r\n\r\n")
        while True:
            connection.sendall(b" ")
            sleep(0.05)

    with listen(trickle, 0) as port, pytest.raises(ConnectorError, match="timed out"):
        reader(confluent(f"http://127.0.0.1:{port}") | {"timeout_seconds": 1})(framed(1, {"id": 1}))


def test_any_bytes_give_a_row_or_an_undecodable_event(host):
    fields = [{"name": "next", "type": ["null", "Node"]}, {"name": "tags", "type": {"type": "array", "items": "bytes"}}]
    read = reader(confluent(host(Registry({"type": "record", "name": "Node", "fields": fields}))))
    assert read(b"\0\0\0\0\1\0\0") == [{"next": None, "tags": []}]
    for depth in 101, 100_000:
        with pytest.raises(UndecodableError):
            read(b"\0\0\0\0\1" + b"\2" * depth + b"\0" * (depth + 2))

    @settings(max_examples=200)
    @given(st.binary(max_size=12))
    def check(payload):
        try:
            [row] = read(b"\0\0\0\0\1" + payload)
        except UndecodableError:
            return
        assert json.loads(json.dumps(row)) == row

    check()


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (confluent("https://a:s3cr3t@registry.example"), "credentials in it"),
        (confluent("ftp://registry.example"), "must look like"),
        (confluent(None), "needs a url"),
        (confluent("registry.example", token="abcdefgh"), "either"),
        (confluent("registry.example") | {"body_format": "json"}, "for avro bodies"),
        (azure("http://registry.example"), "clear text"),
        (azure(None, auth=None), "Set schema_registry.auth"),
    ],
)
def test_settings_that_cannot_work(config, words):
    with pytest.raises(ConnectorError, match=words) as caught:
        parse_settings(TapSettings, HUB | config)
    assert "s3cr3t" not in str(caught.value)
