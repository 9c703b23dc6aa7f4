"""Delta tables as other engines make and change them."""

import json
import uuid

from tests.support.peers import peer
from tests.support.programs import PROJECT, run

_READER_FEATURES = ("columnMapping", "deletionVectors", "typeWidening")


def create_table(lakehouse, columns, properties=None, features=(), required=(), metadata=None, name="items"):
    """An empty table with the protocol and properties that Spark would give it. `columns` are {name: Delta type}."""
    properties, metadata = dict(properties or {}), metadata or {}
    fields = [
        {"name": column, "type": kind, "nullable": column not in required, "metadata": dict(metadata.get(column, {}))}
        for column, kind in columns.items()
    ]
    if "columnMapping" in features:
        properties |= {"delta.columnMapping.mode": "name", "delta.columnMapping.maxColumnId": str(len(fields))}
        for number, field in enumerate(fields, 1):
            field["metadata"] |= {"delta.columnMapping.id": number, "delta.columnMapping.physicalName": f"col-{number}"}
    readers = [feature for feature in features if feature in _READER_FEATURES]
    protocol = {
        "minReaderVersion": 3 if readers else 1,
        "minWriterVersion": 7,
        "writerFeatures": ["invariants", *features],
    }
    definition = {
        "id": str(uuid.uuid4()),
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json.dumps({"type": "struct", "fields": fields}),
        "partitionColumns": [],
        "configuration": properties,
    }
    actions = [
        {"commitInfo": {"timestamp": 0, "operation": "CREATE TABLE"}},
        {"protocol": protocol | ({"readerFeatures": readers} if readers else {})},
        {"metaData": definition},
    ]
    (log := lakehouse.path / "Tables" / name / "_delta_log").mkdir(parents=True)
    (log / f"{0:020}.json").write_text("\n".join(map(json.dumps, actions)))


def spark_sql(table, *statements):
    """Run SQL in Sail, with `t` for the table's folder. Return the last statement's rows."""
    program = [peer("sail") / "python", "-P", PROJECT / "tests/support/sail_sql.py"]
    return run([*program, table, *statements]).ok().messages[-1]


def clean_log(lakehouse, name="items"):
    """As another engine does once the log's retention has passed: only the newest commit stays."""
    delta = lakehouse.delta(name)
    delta.alter.set_table_description("Any later commit")
    delta.create_checkpoint()
    for file in (lakehouse.path / "Tables" / name / "_delta_log").glob("0*"):
        if int(file.name[:20]) < delta.version():
            file.unlink()
