import csv
import gzip
import io
import json
import os
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lakehouse_kit import EPOCH
from lakehouse_kit.config.settings import parse_settings
from tap_eventhub import UndecodableError
from tap_eventhub.bodies.decoder import BodyDecoder
from tap_eventhub.rows import as_time
from tap_eventhub.settings import TapSettings
from tests.tap_eventhub.bodies.samples import HUB, avro

TWO = [{"id": 1}, {"id": 2}]
CSV = {"body_format": "csv"}
AVRO = {"body_format": "avro"}
DECIMAL = {"type": "bytes", "logicalType": "decimal", "precision": 3, "scale": 2}


def rows(body, **settings):
    return BodyDecoder(parse_settings(TapSettings, HUB | settings)).rows(body)


def doubled(levels):
    """A record of 2 ** levels nulls."""
    first, second = (doubled(levels - 1), f"R{levels - 1}") if levels > 1 else ("null", "null")
    return {
        "type": "record",
        "name": f"R{levels}",
        "fields": [{"name": "a", "type": first}, {"name": "b", "type": second}],
    }


@pytest.mark.parametrize(
    ("body", "settings", "expected"),
    [
        (b'\xef\xbb\xbf{"price": 0.10000000000000000001}', {}, [{"price": Decimal("0.10000000000000000001")}]),
        (b'[{"id": 1},\n{"id": 2}]', {}, TWO),
        (b'{"id": 1}\r\n\r\n{"id": 2}\r\n', {}, TWO),
        (b"[]", {}, []),
        ('{"id": "é"}'.encode("utf-16"), {"encoding": "utf-16"}, [{"id": "é"}]),
        (gzip.compress(b'{"id": 1}\n') + gzip.compress(b'{"id": 2}'), {}, TWO),
        (b'{"records": [{"id": 1}, {"id": 2}]}', {"records_path": "$.records[*]"}, TWO),
        (b'{"records": [{"id": 1}]}\n{"records": [{"id": 2}]}', {"records_path": "records"}, TWO),
        (b'{"records": []}', {"records_path": "$.records[*]"}, []),
        (b'{"records": [{"id": 1}]}', {"records_path": "$.records[?@.id > 1]"}, []),
        (b'{"text": "%b"}' % (b"[" * 200), {}, [{"text": "[" * 200}]),
        (b'\xef\xbb\xbfid, name\r\n007,"a,\nb"\r\n\r\n', CSV, [{"id": "007", "name": "a,\nb"}]),
        (b"id,name,\n1,,\n  \n", CSV, [{"id": "1", "name": ""}]),
        ("id;name\r\n1;é, b".encode("utf-16"), CSV | {"encoding": "utf-16"}, [{"id": "1", "name": "é, b"}]),
        ("id\tname\n1\té".encode("cp1252"), CSV | {"encoding": "cp1252"}, [{"id": "1", "name": "é"}]),
        (b"1;a", CSV | {"csv_columns": ["id", "name"]}, [{"id": "1", "name": "a"}]),
        (b"1;a", CSV | {"csv_columns": ["id", "name"], "csv_delimiter": ";"}, [{"id": "1", "name": "a"}]),
        (b"id\n1\nid", CSV | {"csv_columns": ["id"]}, [{"id": "1"}, {"id": "id"}]),
        (gzip.compress(b"a\nb"), {"body_format": "text"}, [{"body": "a\nb"}]),
        (b"\x1f\x8b\xff", {"body_format": "binary"}, [{"body": "H4v/"}]),
        (avro(TWO), AVRO, TWO),
        (avro([{"id": (-12345).to_bytes(2, signed=True)}], id=DECIMAL), AVRO, [{"id": Decimal("-123.45")}]),
        (gzip.compress(avro(TWO, "deflate")), AVRO, TWO),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_body_gives_its_rows(body, settings, expected):
    assert rows(body, **settings) == expected


@pytest.mark.parametrize(
    ("body", "settings", "words"),
    [
        (b'{"id": 1}\n{"secret": ', {}, "line 2"),
        (b'[{"id": 1}, "secret"]', {}, "not an object"),
        (rb'{"secret": "\ud800"}', {}, "."),
        (b'{"secret": 1e99999999999999999999}', {}, "cannot read"),
        (b'{"a":' * 101 + b"1" + b"}" * 101, {}, "100 levels"),
        (json.dumps(dict.fromkeys(range(1001))).encode(), {}, "1,000 fields"),
        (b"{}\n" * 100_001, {}, "100,000 rows"),
        (b'{"other": []}', {"records_path": "$.records[*]"}, "matches nothing"),
        (b'{"records": [{"id": 1}]}', {"records_path": "$.records[*].data"}, "matches nothing"),
        (gzip.compress(b" " * (2 << 20)), {"max_body_mb": 1}, "max_body_mb"),
        (gzip.compress(b"{}")[:-1], {}, "cut short"),
        (b"id,name\n1,secret,3", CSV, "line 2 has 3 fields"),
        (b"a,secret", CSV, "set csv_columns"),
        (b"1,secret\n2,secret", CSV, "be no header"),
        (b"id;price, net\n1;2,5", CSV, "csv_delimiter"),
        (b"S-1;secret\nS-2;secret2", CSV, "no header"),
        ("id\nsecret é\n".encode("cp1252"), CSV, "line 2 is not UTF-8. Set encoding"),
        (b"id,id\n1,2", CSV, "twice"),
        (b'id\n"secret', CSV, "inside a quoted value"),
        (b"{}", AVRO, "not an Avro container"),
        (avro(TWO)[:-1], AVRO, "cut short"),
        (avro([{"id": []}], id={"type": "array", "items": "null"}), AVRO, "hold nothing"),
        (avro([], id=doubled(40)), AVRO, "hold nothing"),
        (avro([], id={"type": "map", "values": ["null", doubled(5)]}), AVRO, "hold nothing"),
        (avro([{"id": b"\1" * 1001}], id=DECIMAL), AVRO, "1,000 bytes"),
        (avro([{"id": 77}]).replace(b"\x02\x04\x9a\x01", b"\x00\x04\x9a\x01"), AVRO, "more bytes"),
        (avro(TWO, "bzip2"), AVRO, "codec"),
        (avro([{"text": " " * 600_000}] * 2, "deflate", text="string"), AVRO | {"max_body_mb": 1}, "max_body_mb"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_reason_names_the_cause_and_quotes_no_value(body, settings, words):
    with pytest.raises(UndecodableError, match=words) as caught:
        rows(body, **settings)
    assert "secret" not in str(caught.value)


VALUES = st.recursive(st.none() | st.booleans() | st.integers() | st.text(), lambda inner: st.lists(inner, max_size=3))


@given(st.lists(st.dictionaries(st.text(), VALUES, max_size=4), min_size=1, max_size=4), st.booleans())
def test_json_rows_come_back_in_any_layout(records, is_packed):
    pack = gzip.compress if is_packed else bytes
    lines = "\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    assert rows(pack(lines.encode())) == rows(pack(json.dumps(records, indent=1).encode())) == records


@given(
    st.lists(
        st.tuples(st.text(), st.text()).filter(lambda line: any(line) and line != ("a", "b")), min_size=1, max_size=4
    )
)
def test_csv_values_come_back(lines):
    file = io.StringIO()
    csv.writer(file).writerows([("a", "b"), *lines])
    assert rows(file.getvalue().encode(), **CSV) == [{"a": a, "b": b} for a, b in lines]


@given(st.integers(10**9 * 1000, 4 * 10**9 * 1000))
def test_event_time_is_the_same_in_any_unit(milliseconds):
    moment = EPOCH + timedelta(milliseconds=milliseconds)
    counts = [Decimal(milliseconds) / 1000, milliseconds, str(milliseconds), milliseconds * 1000, milliseconds * 10**6]
    texts = [moment.isoformat(), f"{moment:%Y-%m-%d %H:%M:%S.%f}0z", moment.replace(tzinfo=None).isoformat()]
    assert {as_time(value) for value in counts + texts} == {moment}


@pytest.mark.parametrize("value", [None, True, 5, "01/02/2026", "0001-01-01T00:00+01:00", {}, 10**30])
def test_what_is_no_time_gives_none(value):
    assert as_time(value) is None


def test_avro_values_land_with_their_types(hub, pipeline):
    at = datetime(2026, 5, 1, 8, tzinfo=UTC)
    types = {
        "at": {"type": "long", "logicalType": "timestamp-millis"},
        "day": {"type": "int", "logicalType": "date"},
        "price": {"type": "bytes", "logicalType": "decimal", "precision": 30, "scale": 2},
        "raw": "bytes",
        "ratio": "double",
    }
    sale = {"at": at, "day": date(2026, 5, 1), "price": Decimal("12345678901234567890.12")}
    hub.add(0, [avro([sale | {"raw": b"\xff", "ratio": float("inf")}], "deflate", **types)])
    pipeline.load(event_time_path="at", **AVRO)
    [row] = pipeline.rows()
    assert row.items() >= (sale | {"raw": "/w==", "ratio": "Infinity", "_eh_event_time": at}).items()


def test_another_package_adds_a_body_format(hub, pipeline, tmp_path):
    (tmp_path / "pairs_format.py").write_text(
        "from tap_eventhub import BodyFormat\n"
        "class Pairs(BodyFormat):\n"
        "    def decode(self, body):\n"
        "        yield dict(pair.split('=') for pair in body.decode().split(self.settings.body_options['between']))\n"
    )
    installed = tmp_path / "pairs_format-1.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: pairs-format\nVersion: 1\n")
    (installed / "entry_points.txt").write_text("[lakehouse.body_formats]\npairs = pairs_format:Pairs\n")
    hub.add(0, [b"id=a&size=9", b"nonsense", gzip.compress(b"id=b")])
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    pipeline.load(body_format="pairs", body_options={"between": "&"}, env={"PYTHONPATH": path})
    assert [(row["id"], row["size"]) for row in pipeline.rows()] == [("a", "9"), ("b", None)]
    assert [row["_eh_sequence_number"] for row in pipeline.rows("sales_undecodable")] == [1]
