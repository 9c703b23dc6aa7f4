"""The target's stream maps give the same columns on Arrow arrays as the SDK gives on records."""

from collections import Counter
from contextlib import suppress
from decimal import Decimal
from random import Random

import pyarrow as pa
from msgspec.structs import replace
from pyarrow import parquet

from lakehouse_kit import ConnectorError, json_encoder
from lakehouse_kit.config.settings import CommonSettings
from lakehouse_kit.fields.stream_maps import map_stream, pass_deletes
from lakehouse_kit.protocol import arrow_json
from lakehouse_kit.protocol.blocks import as_records, rendered
from target_lakehouse_delta.arrow.arrow_columns import ArrowRows
from target_lakehouse_delta.arrow.blocks import Records
from target_lakehouse_delta.commit.policy import RowLabel
from target_lakehouse_delta.settings import TargetSettings
from target_lakehouse_delta.singer.parallel import ParallelRecordReader
from target_lakehouse_delta.sink.context import RunContext
from target_lakehouse_delta.sink.staging import Staging
from tests.support import stream_maps


def staged(context, stream, rows):
    """Each column's kind of type and its values, or the error. `rows` gets the stream's fast reader."""
    staging = Staging(context)
    try:
        staging.set_schema(stream, ())
        for block in rows(staging.flat_reader):
            staging.add(block, RowLabel(None, None))
        staging.checkpoint()
        batches = [block.load() for block in staging.take_checkpointed().rows]
    except (ConnectorError, TypeError) as error:  # a TypeError if an expression gives a function
        return str(error)
    return [
        (
            name,
            array.null_count == len(array) or array.type.id,
            [one if one == one else "NaN" for one in array.to_pylist()],
        )
        for batch in batches
        for name, array in zip(batch.schema.names, batch.columns, strict=True)
    ]


def json_lines(random, batch):
    """As taps write them: with absent fields, and with 3 for 3.00. Long numbers would leave the fast reader out."""
    lines = []
    for record in arrow_json.records(batch):
        record |= {"e": None, "i": record["i"] and record["i"] % 1000, "f": random.choice([0.1, 2.0, 2, -1.25, None])}
        record["d"] = int(record["d"]) if record["d"] is not None and random.random() < 0.2 else record["d"]
        share = random.choice([0, 0, 0, 0, 0, 0.1, 0.95])
        lines.append(json_encoder.encode({name: record[name] for name in record if random.random() >= share}))
    return lines


def test_mapped_columns_are_those_of_the_mapped_records(tmp_path, monkeypatch):
    random, seen, context = Random(3), Counter(), RunContext(TargetSettings(uri=str(tmp_path)))
    monkeypatch.setattr("target_lakehouse_delta.singer.parallel._SMALLEST_CHUNK", 0)
    map_records, reader = Staging._map, ParallelRecordReader(keep_times=False, skips_states=False)
    monkeypatch.setattr(Staging, "_map", lambda *given: seen.update(["as records"]) or map_records(*given))
    for _ in range(250):
        settings, batch = stream_maps.settings(random), stream_maps.batch(random)
        schema, lines = arrow_json.json_schema(batch.schema), json_lines(random, batch)
        (stream,) = pass_deletes(settings, "items", schema, [], map_stream(settings, "items", schema, []), [[]])

        def messages(flat_reader, lines=lines):
            reader.stream, reader.lines = "items", 0
            chunk = b"".join(b'{"type":"RECORD","stream":"items","record":%b}\n' % line for line in lines)
            return [block.records for piece in (chunk, b"") for block in reader.read_ahead(piece, flat_reader)]

        inputs = {
            "messages": messages,
            "records": lambda _, lines=lines: [Records(b"\n".join(lines), range(len(lines)))],
            "parquet": lambda _, batch=batch: [ArrowRows(batch, 1, "file")],
        }
        for name, rows in inputs.items():
            expected, before = staged(context, replace(stream, compiled=None), rows), seen["as records"]
            assert staged(context, stream, rows) == expected, (name, settings.stream_maps)
            seen[name] += seen["as records"] == before and isinstance(expected, list)
    assert min(seen.values()) > 120


FIELDS = [
    ({"type": ["string", "null"]}, ["é", None, "", {"a": 1}]),
    ({"type": "integer"}, [1, -2, 2**70]),
    ({"type": ["number", "null"]}, [1, Decimal("2.50"), None, [1]]),
    ({"type": ["string", "null"], "format": "date-time"}, ["2026-01-02T03:04:05Z", None, "soon"]),
    ({"type": ["array", "null"]}, [[], ["é\n", Decimal("1.10"), {"a": None}], None, "text", 1]),
    ({"type": "object"}, [{"a": [True]}, {}, None]),
]


def nested_field(random, depth):
    """A field's schema, and a function that gives its values. The last of those is rare, and often invalid."""
    if depth < 3 and (not depth or random.random() < 0.4):
        fields = {name: nested_field(random, depth + 1) for name in random.sample(["a", "b", "c", "a__b"], 2)}

        def value():
            if depth and random.random() < 0.15:
                return None
            record = {name: make() for name, (_, make) in fields.items() if random.random() < 0.9}
            return record | ({"undeclared": 1} if random.random() < 0.02 else {})

        return {"type": ["object", "null"], "properties": {name: one for name, (one, _) in fields.items()}}, value
    schema, values = random.choice(FIELDS)
    return schema, lambda: values[-1] if random.random() < 0.03 else random.choice(values[:-1])


def test_flattening_while_parsing_gives_the_columns_of_the_flattened_records(tmp_path, monkeypatch):
    random, seen, context = Random(4), Counter(), RunContext(TargetSettings(uri=str(tmp_path)))
    map_records = Staging._map
    monkeypatch.setattr(Staging, "_map", lambda *given: seen.update(["as records"]) or map_records(*given))
    for _ in range(300):
        schema, make = nested_field(random, 0)
        schema["required"] = random.sample(list(schema["properties"]), random.random() < 0.1)
        settings = CommonSettings(flattening_enabled=True, flattening_max_depth=random.randint(1, 2))
        with suppress(ConnectorError):  # two fields have the same flattened name
            (stream,) = map_stream(settings, "items", schema, [])
            records = [Records(json_encoder.encode_lines([make() for _ in range(3)])[:-1], range(3))]
            expected = staged(context, replace(stream, compiled=None), lambda _, records=records: records)
            before, result = seen["as records"], staged(context, stream, lambda _, records=records: records)
            assert sorted(result) == sorted(expected), (schema, records)
            seen["as columns"] += seen["as records"] == before
    assert seen["as columns"] > 150


def test_a_second_map_sees_the_same_text_whether_the_first_sent_records_or_columns(tmp_path):
    batch = pa.record_batch({"f": [2.0, 1e12, None], "t": pa.array([0, 120_000, None], pa.timestamp("us", "UTC"))})
    schema, context = arrow_json.json_schema(batch.schema), RunContext(TargetSettings(uri=str(tmp_path)))
    first, second = (
        map_stream(CommonSettings(stream_maps={"items": rule}), "items", schema, [])[0]
        for rule in ({"secret": None}, {"f_text": "str(f)", "t_text": "str(t)"})
    )
    parquet.write_table(pa.table(columns := first.apply_to_block(batch)), tmp_path / "file")
    blocks = [ArrowRows(next(parquet.ParquetFile(tmp_path / "file").iter_batches()), 1, "file")]
    blocks += [Records(bytes(rendered(one))[:-1], range(3)) for one in (columns, first.apply(as_records(batch)))]
    results = [staged(context, second, lambda _, block=block: [block]) for block in blocks]
    assert results[0] == results[1] == results[2]
    assert [values[0] for _, _, values in results[0][2:]] == ["2.0", "1970-01-01T00:00:00.000000+00:00"]
