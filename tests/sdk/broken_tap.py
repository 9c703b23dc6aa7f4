"""A tap with no library under it. It is right, except in the way that its `fault` setting names."""

import argparse
import base64
import json
import os
import signal
import sys
import time
import uuid
from pathlib import Path
from urllib.parse import quote

parser = argparse.ArgumentParser()
for option in ("--config", "--catalog", "--state"):
    parser.add_argument(option, type=lambda path: json.loads(Path(path).read_text()), default={})
parser.add_argument("--discover", action="store_true")
args = parser.parse_args()
fault, password = args.config.get("fault"), args.config.get("password", "")

FIELDS = {"id": {"type": "integer"}, "day": {"type": "string", "format": "date"}, "note": {"type": "string"}}
# Rows 2 and 3 share a day, and a STATE falls between them.
ROWS = [{"id": at, "day": f"2026-01-0{day}", "note": "n"} for at, day in enumerate((1, 2, 2, 3, 4, 5), 1)]
KEYS = {"orders": ["id"], "notes": []}
has_receipts = fault not in ("no receipts", "version of the changes")
marks = {name: dict(mark) for name, mark in args.state.get("bookmarks", {}).items()}


def send(kind, **fields):
    print(json.dumps({"type": kind, **fields}), flush=True)


def send_state(stream=None, **receipt):
    if stream and has_receipts:
        marks[stream]["extract"] |= receipt
    send("STATE", value={"bookmarks": marks})


def is_selected(stream, *breadcrumb):
    (entry,) = (entry for entry in args.catalog["streams"] if entry["tap_stream_id"] == stream)
    if fault == "looks in the schema" and not breadcrumb:
        return entry["schema"].get("selected")
    found = (item["metadata"] for item in entry["metadata"] if item["breadcrumb"] == list(breadcrumb))
    return next(found, {}).get("selected", True)


def rows_of(stream):
    since = marks[stream].get("day", "")
    rows = [row for row in ROWS if row["day"] > since or (row["day"] == since and fault != "skips ties")]
    if stream == "notes" and fault == "keyless twins":
        rows = [ROWS[0]] * (1 if args.state else 2)
    if stream == "orders" and fault == "loses an update":
        rows = [row | {"id": 1} for row in rows[: 1 if args.state else None]]
    if stream == "notes" and fault in ("snapshot of the changes", "version of the changes") and since:
        rows = rows[-1:]
    changes = {
        "wrong type": {"note": 5},
        "wrong date": {"day": "2026-13-01"},
        "undeclared field": {"extra": 1},
        "null key": {"id": None},
        "secret in a row": {"note": password},
        "unsteady": {"note": uuid.uuid4().hex},
    }
    wanted = [name for name in FIELDS if is_selected(stream, "properties", name) or fault == "sends every field"]
    rows = [*rows[:-1], *(row | changes.get(fault, {}) for row in rows[-1:])]
    return [{name: value for name, value in row.items() if name in wanted or name not in FIELDS} for row in rows]


def sync(stream):
    schema = {"type": "objekt" if fault == "bad schema" else "object", "properties": FIELDS}
    if fault == "remote schema":
        schema["properties"] = FIELDS | {"note": {"$ref": args.config["url"]}}
    if fault == "circular schema":
        schema["properties"] = FIELDS | {"note": {"$ref": "#/properties/note"}}
    if fault != "late schema":
        send("SCHEMA", stream=stream, schema=schema, key_properties=KEYS[stream])
    rows = rows_of(stream)
    if fault == "early bookmark" and stream == "orders":
        marks[stream]["day"] = ROWS[-1]["day"]
        send_state()
    for sent, row in enumerate(rows, 1):
        if stopping and fault == "bookmark ahead on SIGTERM":
            marks["orders"]["day"] = marks["notes"]["day"] = "2027-01-01"
            send_state()
            sys.exit(1)
        if stopping and fault == "activates on SIGTERM" and sent > 1:
            send("ACTIVATE_VERSION", stream=stream, version=os.getpid())
            sys.exit(1)
        if stopping and fault != "activates on SIGTERM":
            return send_state(stream, status="complete", rows=sent - 1)
        send("RECORD", stream=stream, record=row, version=os.getpid())
        if sent == 2 and (stream == "orders" or fault == "resumes a snapshot") and "day" in row:
            marks[stream]["day"] = row["day"]
            send_state(stream, rows=sent)
    if fault == "late schema":
        send("SCHEMA", stream=stream, schema=schema, key_properties=KEYS[stream])
    if stream == "notes" and fault in ("snapshot of the changes", "version of the changes"):
        marks[stream]["day"] = ROWS[-1]["day"]
    if stream == "notes" and fault == "version of the changes":
        send("ACTIVATE_VERSION", stream=stream, version=os.getpid())
    if fault == "activates another version":
        send("ACTIVATE_VERSION", stream=stream, version=os.getpid() + 1)
    closing = {"status": "complete", "rows": len(rows) + (fault == "miscounts")}
    if fault == "short snapshot":
        closing["source_rows"] = 7
    return send_state(stream, **{"rows": len(rows)} if fault == "never closes" else closing)


if args.discover:
    streams = [{"tap_stream_id": name, "schema": {"properties": FIELDS}, "key_properties": KEYS[name]} for name in KEYS]
    print(json.dumps({"streams": streams * (2 if fault == "twin streams" else 1)}))
    sys.exit()

stopping = []
handlers = {
    "exits with 0": lambda *_: os._exit(0),
    "closes as complete": lambda *_: stopping.append(True),
    "bookmark ahead on SIGTERM": lambda *_: stopping.append(True),
    "activates on SIGTERM": lambda *_: stopping.append(True),
    "hangs on SIGTERM": lambda *_: time.sleep(600),
    "finishes first": signal.SIG_IGN,
}
signal.signal(signal.SIGTERM, handlers.get(fault, signal.SIG_DFL))
leaks = {
    "secret in the log": f"GET /?password={quote(password, safe='')}",
    "secret in a header": base64.b64encode(f"me:{password}".encode()).decode(),
    "secret at debug level": password * (os.environ.get("LOGLEVEL") == "DEBUG"),
}
print(leaks.get(fault, "Starting"), file=sys.stderr)
if fault == "crashes" or (fault == "secret in an error" and password != "s3cr3t/p@ss word"):
    sys.exit(f"ERROR {password} was refused")
if fault == "hides a refusal" and password != "s3cr3t/p@ss word":
    sys.exit()
if fault == "refuses its state" and args.state:
    sys.exit("ERROR no such bookmark")
if fault == "never ends":
    time.sleep(600)
if fault == "logs to stdout":
    print("Starting")

selected = [name for name in KEYS if is_selected(name) or fault == "sends every stream"] * (fault != "no rows")
for name in selected:
    mark = marks.setdefault(name, {})
    if has_receipts and not (fault == "keeps old receipts" and "extract" in mark):
        mode = "changes" if name == "orders" else "snapshot"
        mark["extract"] = {"id": uuid.uuid4().hex, "mode": mode, "status": "running"}
    if fault == "opens late":
        send_state()
send_state()
for name in selected:
    sync(name)
if fault == "half a line":
    print(json.dumps({"type": "STATE", "value": {"bookmarks": marks}}), end="")
