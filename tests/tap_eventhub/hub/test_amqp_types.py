"""AMQP's types, in properties, system properties and value bodies."""

import base64
import json
import threading
import uuid
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from itertools import chain, islice

from azure.eventhub import EventData
from azure.eventhub.amqp import AmqpAnnotatedMessage, AmqpMessageProperties
from hypothesis import given
from hypothesis import strategies as st

from lakehouse_kit import EPOCH
from lakehouse_sandbox.hub.amqp import Code, Described, Encoded, Long, Symbol, Timestamp, encode
from tap_eventhub.hub.amqp_types import from_amqp
from tap_eventhub.hub.client import _decode_message, _patch_library
from tests.tap_eventhub.pipeline import client_of, numbered, produce

AT, AT_TEXT = datetime(2026, 5, 1, 8, 0, 0, 123000, UTC), "2026-05-01T08:00:00.123000Z"
MILLISECONDS, TICKS = 1_777_622_400_123, 639_132_192_001_230_000
ID = uuid.UUID("0f8fad5b-d9cb-469f-a165-70867728950e")


def encoded(digits):
    return Encoded(bytes.fromhex(digits))


def message(**sections):
    return b"".join(encode(Described(Code[name.upper()], value)) for name, value in sections.items()), {}


def nested(levels):
    """Lists within lists. The client does not read their sizes."""
    return encoded("c0 00 01" * levels + "40")


VALUES = [
    (Timestamp(MILLISECONDS), AT),
    (Timestamp(-1), EPOCH - timedelta(milliseconds=1)),
    (Timestamp(2**63 - 1), 2**63 - 1),
    (Long(MILLISECONDS), MILLISECONDS),
    (encoded("80 ffffffffffffffff"), 2**64 - 1),
    (Described("com.microsoft:datetime-offset", Long(TICKS + 7)), AT),
    (Described("com.microsoft:timespan", Long(-900_000_001)), "-PT90.0000001S"),
    (Described("com.microsoft:uri", "https://shop.example/"), "https://shop.example/"),
    (ID, str(ID)),
    (encoded("94 303e000000000000000000000000000f"), Decimal("1.5")),
    (encoded("84 b1800000000002ee"), Decimal("-7.50")),
    (encoded("74 6cb8967f"), Decimal(9999999)),
    (encoded("74 f8000000"), "-Infinity"),
    (encoded("73 000000e9"), "é"),
    (Symbol("sale"), "sale"),
    (b"a Kafka header", "a Kafka header"),
    (b"\xff", "/w=="),
    (float("nan"), "NaN"),
    ([encoded("e0 02 00 a1"), encoded("f0 00000005 00000000 a1"), encoded("e0 01 00"), 1], [[], [], [], 1]),
    (encoded(f"e0 0a 01 83 {MILLISECONDS:016x}"), [AT]),
    (encoded("e0 09 02 00 a30178 a1 0161 00"), ["a", ""]),
    ({ID: [{Timestamp(MILLISECONDS): Timestamp(MILLISECONDS)}], 1: None}, {str(ID): [{AT_TEXT: AT}], "1": None}),
]


def test_each_type_is_the_same_value_wherever_it_is(hub):
    for sent, _ in VALUES:
        hub.append("0", [(message(application_properties={"p": sent}, value={"p": sent})[0], {"p": sent})])
    events = islice(chain.from_iterable(client_of(hub).read("0", None, threading.Event())), len(VALUES))
    for event, (_, expected) in zip(events, VALUES, strict=True):
        assert event.properties == event.system_properties == event.value == {"p": expected}


def pairs_of(inner):
    lists = st.lists(inner, max_size=3).map(lambda pairs: ([one for one, _ in pairs], [one for _, one in pairs]))
    return lists | inner.map(lambda pair: ({"key": pair[0]}, {"key": pair[1]}))


SENT_AND_READ = st.recursive(
    st.integers(-(10**13), 10**14).map(lambda count: (Timestamp(count), EPOCH + timedelta(milliseconds=count)))
    | st.integers(-(2**63), 2**63 - 1).map(lambda number: (Long(number), number))
    | st.uuids().map(lambda value: (value, str(value)))
    | (st.none() | st.booleans() | st.text() | st.floats(-1e9, 1e9)).map(lambda value: (value, value)),
    pairs_of,
    max_leaves=6,
)


@given(SENT_AND_READ)
def test_nested_values_come_back(pair):
    _patch_library()
    assert from_amqp(_decode_message(memoryview(message(value=pair[0])[0])).value) == pair[1]


def test_timestamps_land_as_timestamps(hub, pipeline, lakehouse):
    described = EventData(b'{"id": 0}')
    described.properties = {"sent": AT, "order": ID}
    fields = {"id": 1, "at": AT, "lines": [{"at": AT}], "order": ID, "ratio": 0.1}
    properties = AmqpMessageProperties(creation_time=MILLISECONDS, message_id=ID)
    valued = AmqpAnnotatedMessage(value_body=fields, properties=properties, annotations={"iothub-enqueuedtime": AT})
    produce(hub, [described, valued])
    price = encoded("84 b1800000000002ee")
    hub.append("0", [message(sequence=[{"id": 2, "at": Timestamp(MILLISECONDS), "price": price}])])
    pipeline.load(event_time_path="at")
    first, second, third = pipeline.rows()
    assert json.loads(first["_eh_properties"]) == {"sent": AT_TEXT, "order": str(ID)}
    system = {"iothub-enqueuedtime": AT_TEXT, "creation_time": AT_TEXT, "message_id": str(ID)}
    assert json.loads(second["_eh_system_properties"]) == system
    assert lakehouse.types("sales")["at"] == "timestamp"
    assert (second["at"], second["_eh_event_time"], second["order"], second["ratio"]) == (AT, AT, str(ID), 0.1)
    assert json.loads(second["lines"]) == [{"at": AT_TEXT}]
    assert (third["at"], third["price"]) == (AT, -7.5)


def test_column_that_holds_timestamps_as_numbers_keeps_them_and_takes_new_ones(hub, pipeline):
    hub.append("0", [message(value={"id": 0, "at": Long(MILLISECONDS)})])
    pipeline.load()
    hub.append("0", [message(value={"id": 1, "at": Timestamp(MILLISECONDS)})])
    pipeline.load()
    assert [row["at"] for row in pipeline.rows()] == [str(MILLISECONDS), AT_TEXT]


def test_message_that_cannot_be_read_is_kept_whole_and_stops_no_partition(hub, pipeline):
    unreadable = [
        message(application_properties={"p": nested(101)}, data=b"{}"),
        message(value=nested(5000)),
        message(value=encoded("c1 03 02 45 40")),  # a list as a map's key
        message(value=encoded("f0 00000005 ffffffff 40")),  # four billion nulls
    ]
    hub.append("0", unreadable)
    hub.add(0, numbered([0]))
    pipeline.load()
    assert pipeline.ids() == [0]
    kept = pipeline.rows("sales_undecodable")
    assert ["100 levels" in row["reason"] for row in kept] == [True, True, False, False]
    assert all(base64.b64decode(row["body"]).endswith(sent) for row, (sent, _) in zip(kept, unreadable, strict=True))
