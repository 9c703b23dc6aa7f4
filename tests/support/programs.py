"""Runs the installed executables, and reads back what they made."""

import json
import os
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pytest
from deltalake import DeltaTable

from target_lakehouse_delta.storage.store import Store
from tests.support.singer import as_bytes

BIN = Path(sys.executable).parent
PROJECT = Path(__file__).resolve().parents[2]
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def json_file(folder, value):
    path = folder / f"{uuid.uuid4().hex}.json"
    path.write_text(json.dumps(value))
    return path


def wait_for(condition, what, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def missing(service):
    """A developer's machine may lack a service. CI may not."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{service} is not installed")


@dataclass
class Result:
    code: int
    out: bytes
    log: str

    @property
    def messages(self):
        return [json.loads(line, parse_float=Decimal) for line in self.out.splitlines()]

    @property
    def records(self):
        return [message["record"] for message in self.messages if message["type"] == "RECORD"]

    @property
    def state(self):
        return [message["value"] for message in self.messages if message["type"] == "STATE"][-1]

    def receipt(self, stream="items"):
        return self.state["bookmarks"][stream]["extract"]

    def ok(self):
        assert self.code == 0, self.log
        return self

    def failed(self, *words):
        """It exited non-zero, and one error line has all the words."""
        assert self.code != 0, self.log
        assert "Traceback" not in self.log
        errors = [line for line in self.log.splitlines() if "| ERROR" in line]
        assert any(all(word in line for word in words) for line in errors), self.log
        return self


def finish(process, data=None):
    try:
        out, log = process.communicate(data, timeout=120)
    finally:
        process.kill()
    return Result(process.returncode, out or b"", log.decode())


def run(command, data=b"", env=None, **options):
    return finish(subprocess.Popen(command, **PIPES, env=os.environ | (env or {}), **options), data)


class Tap:
    """tap-rest-paginated, with one stream named `items` unless `streams` is given."""

    def __init__(self, folder, host):
        self.folder, self.host = folder, host

    def command(self, api, stream=None, **settings):
        url = api if isinstance(api, str) else self.host(api)
        streams = [{"name": "items", "path": "items", **(stream or {})}]
        config = {"base_url": url, "backoff_seconds": 0.01, "streams": streams} | settings
        return [BIN / "tap-rest-paginated", "--config", json_file(self.folder, config)]

    def run(self, api, stream=None, *, args=(), env=None, **settings):
        return run([*self.command(api, stream, **settings), *args], env=env)


class Lakehouse:
    """target-lakehouse-delta, and the tables that it writes."""

    def __init__(self, folder, uri=None, storage_options=None):
        self.folder, self.path = folder, folder / "lakehouse"
        self.uri, self.storage_options = uri or str(self.path), storage_options or {}

    def command(self, **settings):
        config = {"uri": self.uri, "storage_options": self.storage_options} | settings
        return [BIN / "target-lakehouse-delta", "--config", json_file(self.folder, config)]

    def load(self, *messages, env=None, **settings):
        return run(self.command(**settings), as_bytes(messages), env)

    def start(self, *messages, env=None, **settings):
        """The target, with its input still open."""
        process = subprocess.Popen(self.command(**settings), **PIPES, env=os.environ | (env or {}))
        send(process, *messages)
        return process

    @property
    def store(self):
        return Store(self.uri, self.storage_options)

    def delta(self, table="items"):
        return DeltaTable(f"{self.uri}/Tables/{table}", storage_options=self.storage_options)

    def has(self, table="items"):
        return DeltaTable.is_deltatable(f"{self.uri}/Tables/{table}", storage_options=self.storage_options)

    def rows(self, table="items", by="id"):
        rows = pa.table(self.delta(table).scan()).to_pylist()
        return sorted(rows, key=lambda row: row[by]) if by else rows

    def column(self, name, table="items", by="id"):
        return [row[name] for row in self.rows(table, by)]

    def ids(self, table="items"):
        return self.column("id", table)

    def types(self, table="items"):
        return {field["name"]: field["type"] for field in json.loads(self.delta(table).schema().to_json())["fields"]}

    def audit(self, table="pipeline_audit_log"):
        return sorted(self.rows(table, by=None), key=lambda row: (row["run_timestamp"], row["stream"] or ""))

    def last_audit(self, *columns):
        row = self.audit()[-1]
        return tuple(row[name] for name in columns) if len(columns) > 1 else row[columns[0]]


def send(process, *messages):
    process.stdin.write(as_bytes(messages))
    process.stdin.flush()
