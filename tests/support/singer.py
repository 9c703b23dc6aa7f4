"""Singer messages, for tests to pipe into the target."""

import json

ID = {"id": {"type": "integer"}}
TEXT = {"type": ["string", "null"]}


def as_bytes(messages):
    """Lists are flattened, and bytes go out as they are."""
    parts = []
    for message in messages:
        if isinstance(message, list):
            parts.append(as_bytes(message))
        elif isinstance(message, bytes):
            parts.append(message)
        else:
            parts.append((message if isinstance(message, str) else json.dumps(message)).encode() + b"\n")
    return b"".join(parts)


def schema(stream="items", keys=(), **properties):
    body = {"type": "object", "properties": ID | properties}
    return {"type": "SCHEMA", "stream": stream, "schema": body, "key_properties": list(keys)}


def record(fields, stream="items", **extra):
    """`fields` may be JSON text, so that numbers keep their spelling."""
    if isinstance(fields, str):
        return f'{{"type":"RECORD","stream":"{stream}","record":{fields}}}'
    return {"type": "RECORD", "stream": stream, "record": fields, **extra}


def records(ids, stream="items", version=None, **fields):
    extra = {} if version is None else {"version": version}
    return [record({"id": number, **fields}, stream, **extra) for number in ids]


def state(value):
    return {"type": "STATE", "value": value}


def activate(version, stream="items"):
    return {"type": "ACTIVATE_VERSION", "stream": stream, "version": version}


def receipt(status, rows=None, mode="snapshot", stream="items", id="one", bookmark=None, **fields):
    extract = {"id": id, "mode": mode, "source": stream, "status": status, **fields}
    if rows is not None:
        extract["rows"] = rows
    if mode == "log":
        extract = {"partition_column": "part", "sequence_column": "id", "epoch": "first"} | extract
    return state({"bookmarks": {stream: {"extract": extract, "bookmark": bookmark}}})


def extract(rows, mode="snapshot", declared=None, status="complete", **fields):
    """One whole extract of `items`."""
    closing = {"source_rows": len(rows)} | fields
    fields.pop("source_rows", None)
    return [
        receipt("running", mode=mode, **fields),
        declared or schema(keys=["id"] if mode == "changes" else []),
        rows,
        receipt(status, len(rows), mode, **closing),
    ]


def snapshot(ids, **fields):
    return extract(records(ids), **fields)
