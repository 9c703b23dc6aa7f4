import json
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from deltalake import write_deltalake

from tests.support.programs import run
from tests.support.singer import TEXT, as_bytes, record, records, schema, state

INTEGER, NUMBER, ANY = {"type": ["integer", "null"]}, {"type": ["number", "null"]}, {}
MOMENT = {"type": "string", "format": "date-time"}
MONEY = {"type": "number", "multipleOf": 0.01, "exclusiveMaximum": 10**8}
NOON = datetime(2024, 2, 29, 12, 0, 0, 123456, tzinfo=UTC)

# The declared type, the values as JSON text, the column's type, and the values that are read back.
COLUMNS = {
    "money": (MONEY, ["12345678.99", "0.1"], "decimal(10,2)", [Decimal("12345678.99"), Decimal("0.10")]),
    "too_much_money": (MONEY, ["123456789", "0.125"], "decimal(38,3)", [Decimal(123456789), Decimal("0.125")]),
    "singer_decimal": (
        {"type": "string", "format": "singer.decimal"},
        ['"0.10000000000000000001"', '"-5"'],
        "decimal(38,20)",
        [Decimal("0.10000000000000000001"), Decimal(-5)],
    ),
    "decimal_nan": ({"type": "string", "format": "singer.decimal"}, ['"NaN"', '"1.50"'], "string", ["NaN", "1.50"]),
    "double": (NUMBER, ["0.30000000000000004", "1e300"], "double", [0.30000000000000004, 1e300]),
    "infinite": (NUMBER, ["-Infinity", "1"], "double", [float("-inf"), 1]),
    "past_double": (NUMBER, ["9007199254740993", "0.5"], "decimal(38,1)", [Decimal(2**53 + 1), Decimal("0.5")]),
    "past_decimal": (NUMBER, ["1E+400", "1.10"], "string", ["1E+400", "1.10"]),
    "whole": (INTEGER, ["1.0", "2e2"], "long", [1, 200]),
    "past_long": (INTEGER, [str(2**63), "1"], "decimal(38,0)", [Decimal(2**63), Decimal(1)]),
    "huge": (INTEGER, ["9" * 39, "1"], "string", ["9" * 39, "1"]),
    "offsets": (
        MOMENT,
        ['"2024-02-29T17:30:00.123456+05:30"', '"2024-02-29 12:00:00.123456"'],
        "timestamp",
        [NOON] * 2,
    ),
    "dotnet": (MOMENT, ['"2024-02-29T12:00:00.1234567Z"', '"2024-02-29T04:00:00.1234561-08"'], "timestamp", [NOON] * 2),
    "year_zero": (MOMENT, ['"0001-01-01T00:00:00+01:00"'] * 2, "string", ["0001-01-01T00:00:00+01:00"] * 2),
    "day": ({"type": "string", "format": "date"}, ['"2024-02-29"'] * 2, "date", [date(2024, 2, 29)] * 2),
    "maybe_moment": ({"anyOf": [MOMENT, TEXT]}, ['"2024-02-29T12:00:00.123456Z"', "null"], "timestamp", [NOON, None]),
    "no_moment": ({"anyOf": [MOMENT, TEXT]}, ['"2024-02-29"', '"never"'], "string", ["2024-02-29", "never"]),
    "either": ({"anyOf": [INTEGER, TEXT]}, ["7", '"007"'], "string", ["7", "007"]),
    "typeless": (ANY, ["true", "null"], "boolean", [True, None]),
    "mixed": (ANY, ["true", '{"a":1.10}'], "string", ["true", '{"a":1.10}']),
    "nothing": (ANY, ["null", "null"], "string", [None, None]),
    "nested": ({"type": ["object", "array"]}, ["{}", '[1,"é"]'], "string", ["{}", '[1,"é"]']),
    "empty": (TEXT, ['""', "null"], "string", ["", None]),
}


def test_each_kind_of_value_lands_unchanged(lakehouse):
    rows = [",".join(f'"{name}":{column[1][at]}' for name, column in COLUMNS.items()) for at in range(2)]
    declared = schema(**{name: column[0] for name, column in COLUMNS.items()})
    lakehouse.load(declared, [record(f'{{"id":{at},{row}}}') for at, row in enumerate(rows)]).ok()
    landed = {name: (lakehouse.types()[name], lakehouse.column(name)) for name in COLUMNS}
    assert landed == {name: column[2:] for name, column in COLUMNS.items()}


@pytest.mark.parametrize("keys", [[], ["id"]], ids=["append", "upsert"])
def test_column_widens_in_one_commit_that_is_noted(lakehouse, keys):
    stored = {"to_double": 2, "to_decimal": 2**53 + 1, "to_text": 7, "flag": True, "fits": 1.5, "text": "a"}
    lakehouse.load(schema(keys=keys, at=MOMENT), records([1, 2], **stored, at="2024-01-01T01:00:00+01:00")).ok()
    sent = {"to_double": 1.9, "to_decimal": 0.5, "to_text": "007", "flag": 5, "fits": 3, "text": 4, "at": "soon"}
    lakehouse.load(schema(keys=keys), records([2 if keys else 3], **sent, new=1)).ok()
    rows = lakehouse.rows()
    assert rows[0] == {"id": 1, "at": "2024-01-01T00:00:00Z", **stored, "to_text": "7", "flag": "true", "new": None}
    assert rows[-1] == {"id": len(rows), **sent, "flag": "5", "text": "4", "new": 1}
    assert lakehouse.delta().version() == 1
    assert lakehouse.last_audit("rows_inserted", "rows_updated") == ((0, 1) if keys else (1, 0))
    assert lakehouse.last_audit("schema_changes").split("; ") == [
        "added new (long)",
        "changed at (timestamp to string)",
        "changed to_double (long to double)",
        "changed to_decimal (long to decimal(38,1))",
        "changed to_text (long to string)",
        "changed flag (boolean to string)",
    ]


def test_table_that_another_writer_made(lakehouse):
    theirs = pa.table({"id": pa.array([1], pa.int32()), "ratio": pa.array([0.1], pa.float32()), "tags": [[1]]})
    write_deltalake(lakehouse.path / "Tables/items", theirs)
    lakehouse.load(schema(keys=["id"]), record({"id": 2, "ratio": 0.5})).ok()
    assert (lakehouse.types()["id"], lakehouse.types()["ratio"]) == ("integer", "float")
    lakehouse.load(schema(keys=["id"]), record({"id": 2**40, "ratio": 0.123456789})).ok()
    assert [tuple(row.values()) for row in lakehouse.rows()] == [
        (1, 0.1, [1]),
        (2, 0.5, None),
        (2**40, 0.123456789, None),
    ]
    lakehouse.load(schema(), record({"id": 3, "tags": [2]})).failed("'tags'", "does not write")


def test_column_names_are_safe_and_stable(lakehouse):
    fields = {"unit price": 1, "unit_price": 2, "Name": 3, "name": 4, "a`b": 5, 'x"(y);\n': 6, "": 7}
    lakehouse.load(schema(keys=["unit price"]), records([1], **fields)).ok()
    lakehouse.load(schema(keys=["unit price"]), records([1], NAME=8, **dict(reversed(fields.items())))).ok()
    columns = {
        field.metadata.get("original_name", field.name): field.name for field in lakehouse.delta().schema().fields
    }
    assert {field: lakehouse.column(column)[0] for field, column in columns.items()} == {"id": 1, "NAME": 8, **fields}
    assert (columns["unit_price"], columns["Name"], columns["a`b"]) == ("unit_price", "Name", "a_b")
    assert len({column.lower() for column in columns.values()}) == len(columns)
    assert not set("".join(columns.values())) & set(" ,;{}()=\t\n`")


@pytest.mark.parametrize("streams", [["a-b", "a.b"], ["orders", "Orders"], ["Pipeline-Audit-Log"]])
def test_streams_that_map_to_one_table_or_to_the_audit_log_are_refused(lakehouse, streams):
    lakehouse.load([[schema(name), records([1], name)] for name in streams]).failed("would hold both", "table")
    assert [table.name for table in (lakehouse.path / "Tables").iterdir()] == ["pipeline_audit_log"]
    assert {row["execution_status"] for row in lakehouse.audit()} == {"Failed"}


def test_no_name_reaches_outside_the_lakehouse(lakehouse):
    settings = {"default_target_schema": "..", "streams": {"b": {"table": "/etc/x"}}}
    lakehouse.load(schema("../../up"), schema("b"), **settings).ok()
    tables = sorted(str(log.parent.relative_to(lakehouse.path)) for log in lakehouse.folder.rglob("_delta_log"))
    assert tables == ["Tables/__/______up", "Tables/__/_etc_x", "Tables/__/pipeline_audit_log"]


INVALID = [
    (INTEGER, '"12"', "asks for integer"),
    (INTEGER, "1.5", "asks for integer"),
    ({"type": "boolean"}, "null", "asks for boolean"),
    (TEXT, '{"a":1}', "asks for null or string"),
    (MOMENT, '"2023-02-29T00:00:00Z"', "not an ISO 8601"),
    ({"type": "string", "format": "singer.decimal"}, '"1,5"', "not a decimal"),
    ({"type": "string", "enum": ["a"]}, '"b"', "enum"),
    ({"type": "string", "maxLength": 2}, '"abc"', "maxLength"),
    ({"type": "integer", "maximum": 5, "exclusiveMaximum": True}, "5", "exclusiveMaximum"),
    ({"type": "number", "precision": 5, "scale": 2, "minimum": 0}, "-0.01", "minimum"),
    ({"type": "number", "precision": 5, "scale": 2, "exclusiveMaximum": 10}, "10", "exclusiveMaximum"),
    ({"type": "number", "multipleOf": 0.01, "maximum": 100}, "100.01", "maximum"),
    (MONEY | {"minimum": 0}, "-1", "minimum"),
    ({"type": "object", "properties": {"n": INTEGER}}, '{"n":"x"}', "type at n"),
    (TEXT, '"\\ud83d"', "not valid Unicode"),
    (ANY, "[" * 201 + "]" * 201, "deeper than 200"),
]


def test_invalid_record_fails_the_load_with_stream_line_and_column(lakehouse):
    messages = [schema(qty=INTEGER), records(range(40_000), qty=1), "", record({"id": 1, "qty": "many"})]
    lakehouse.load(messages).failed("Stream 'items'", "line 40003", "column 'qty'", '"many"', "on_invalid")
    assert not lakehouse.has()


def test_quarantine_keeps_each_invalid_record_with_its_reason(lakehouse):
    declared = schema(keys=["id"], **{f"c{at}": field for at, (field, _, _) in enumerate(INVALID)})
    invalid = [f'{{"id":{at},"c{at}":{value}}}' for at, (_, value, _) in enumerate(INVALID)]
    bad_bytes = b'{"type":"RECORD","stream":"items","record":{"id":99,"c3":"caf\xe9"}}\n'
    lakehouse.load(declared, list(map(record, invalid)), bad_bytes, records([100], c0=1), on_invalid="quarantine").ok()
    assert (lakehouse.ids(), lakehouse.types()["c0"]) == ([100], "long")
    *rejected, last = lakehouse.rows("items_rejected", by="line")
    assert [(row["line"], row["column"], row["record"]) for row in rejected] == [
        (at + 2, f"c{at}", text) for at, text in enumerate(invalid)
    ]
    assert all(words in row["reason"] for row, (_, _, words) in zip(rejected, INVALID, strict=True))
    assert (last["column"], last["record"]) == ("c3", '{"id":99,"c3":"caf\\xe9"}')
    assert lakehouse.last_audit("execution_status", "rows_transferred", "rows_rejected") == ("Succeeded", 1, 17)


def test_without_validation_a_value_of_another_type_widens(lakehouse):
    lakehouse.load(schema(qty=INTEGER), records([1], qty=1), records([2], qty="many"), validate_records=False).ok()
    assert lakehouse.column("qty") == ["1", "many"]


def test_schema_reference_is_never_fetched(lakehouse, host):
    asked = []
    url = host(asked.append)
    lakehouse.load(schema(other={"$ref": f"{url}/schema.json"}), records([1], other=1)).failed("'other'", "schema")
    assert not asked


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (lambda: '{"id":1,"a":"' + "x" * (64 << 20) + '"}', ["longer than 64 MiB"]),
        (lambda: '{"id":1,"a":' + "[" * 100_000 + "]" * 100_000 + "}", ["deeper than 200"]),
        (lambda: {f"c{number}": 1 for number in range(2001)}, ["more than 2,000 columns"]),
    ],
    ids=["line", "nesting", "columns"],
)
def test_input_past_a_limit_is_refused(lakehouse, fields, words):
    lakehouse.load(schema(), record(fields())).failed(*words)
    assert lakehouse.last_audit("execution_status") == "Failed"


@pytest.mark.parametrize("source", ["pipe", "file"])
def test_long_run_of_one_stream_with_surprises_in_it(lakehouse, source):
    declared = schema(keys=["id"], id=INTEGER, cost=MONEY, ratio=NUMBER, note=TEXT)
    surprises = [
        record({"id": None}),
        record({"id": -1, "extra": True}),
        record('{"id":-2,"ratio":0.10000000000000000001,"cost":123456789}'),
        ["", state({"at": 1}), records([-4], note="STATE"), state({"at": 2})],
        schema(keys=["id"], id=INTEGER, cost=MONEY, ratio=NUMBER, note={"type": "string", "enum": ["x" * 400]}),
        record({"id": -3, "note": "y"}),
    ]
    plain = {"cost": 1.25, "ratio": 0.5, "note": "x" * 400}
    runs = [[records(range(at * 20_000, (at + 1) * 20_000), **plain), odd] for at, odd in enumerate(surprises)]
    (path := lakehouse.folder / "pipe").write_bytes(data := as_bytes([declared, runs]))
    command = lakehouse.command(on_invalid="quarantine")
    (run(command, data) if source == "pipe" else run([*command, "--input", path])).ok()
    named_state, *rows = lakehouse.rows()
    assert named_state["note"] == "STATE"
    assert [row["id"] for row in rows] == list(range(-2, 120_000))
    assert (rows[0]["ratio"], rows[0]["cost"], rows[1]["extra"]) == (Decimal("0.10000000000000000001"), 123456789, True)
    assert all(row | {"id": 0} == plain | {"id": 0, "extra": None} for row in rows[2:])
    assert lakehouse.column("line", "items_rejected", by="line") == [20_002, 120_010]


def test_object_that_comes_as_json_text_is_stored_as_that_object(lakehouse):
    declared = schema(doc={"type": ["null", "object", "array"], "properties": {"a": {"type": "integer"}}})
    docs = ['{"a": 1}', {"a": 2}, "[1,\n2]", "null"]
    lakehouse.load(declared, [record({"id": number, "doc": doc}) for number, doc in enumerate(docs)]).ok()
    assert lakehouse.column("doc") == ['{"a": 1}', '{"a": 2}', "[1,\n2]", None]
    lakehouse.load(declared, record({"id": 4, "doc": "{a: 1}"})).failed("'doc'", "asks for array or null or object")
    lakehouse.load(declared, record({"id": 4, "doc": '{"a": "x"}'})).failed("'doc'", "breaks the schema's type at a")


def test_nested_number_may_miss_its_step_by_rounding(lakehouse):
    steps = {"fine": {"type": "number", "multipleOf": 1e-10}, "cents": {"anyOf": [{"multipleOf": 0.01}]}}
    declared = schema(doc={"type": "object", "properties": steps})
    docs = [{"fine": 0.1 + 0.2, "cents": 0.1 + 0.2}, {"fine": 1 / 3, "cents": 123456789.07}, {"fine": 1e300}]
    lakehouse.load(declared, [record({"id": number, "doc": doc}) for number, doc in enumerate(docs)]).ok()
    assert list(map(json.loads, lakehouse.column("doc"))) == docs
    lakehouse.load(declared, record({"id": 3, "doc": {"cents": 0.015}})).failed("'doc'", "at cents")
