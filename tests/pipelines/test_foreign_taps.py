"""Other people's published taps, under `with-receipts` and on a bare pipe."""

import json
import os
import subprocess
import sys
from datetime import UTC, datetime
from decimal import Decimal

import psutil
import pytest

from lakehouse_sandbox.server import Reply
from tests.support.database import select_all
from tests.support.peers import peer
from tests.support.programs import BIN, PIPES, finish, json_file, run, wait_for

TABLES = """
CREATE TABLE items (id integer PRIMARY KEY, name varchar(20), cost numeric(10,2), seen timestamptz, tags jsonb);
INSERT INTO items VALUES
    (1, '', 12345678.91, '2024-01-01 01:00+01', '{"a": [1]}'), (2, NULL, NULL, '2024-01-02 00:00Z', NULL),
    (3, 'größe', 0.10, '2024-01-03 00:00Z', NULL);
CREATE TABLE orders (LIKE items INCLUDING ALL);
INSERT INTO orders TABLE items;
CREATE TABLE events AS SELECT id, seen FROM items;
CREATE TABLE notes AS SELECT id FROM items;
CREATE TABLE queue AS SELECT id FROM items;
CREATE VIEW waits AS SELECT id, pg_advisory_xact_lock_shared(1)::text AS lock FROM items;
"""
CHANGES = """
DELETE FROM {0} WHERE id = 2;
UPDATE {0} SET cost = 0.20, seen = '2024-02-01 00:00Z' WHERE id = 3;
INSERT INTO {0} VALUES (4, 'new', 4, '2024-02-02 00:00Z', NULL);
"""
KEYLESS_CHANGES = """
INSERT INTO events VALUES (4, '2024-02-02 00:00Z'), (4, '2024-02-02 00:00Z');
DELETE FROM notes WHERE id > 1;
DELETE FROM queue;
"""


class Pipeline:
    """A tap, and the state that Meltano would keep for it. With `replication_keys` it also gets a catalog."""

    def __init__(self, lakehouse, executable, config, replication_keys=None):
        self.lakehouse, self.folder, self.executable, self.config = lakehouse, lakehouse.folder, executable, config
        self.state = self.catalog = None
        if replication_keys is not None:
            self.catalog = select_all(json.loads(run([*self.command(), "--discover"]).ok().out), replication_keys)

    def command(self, *, bare=False, **settings):
        files = {"--config": self.config | settings, "--catalog": self.catalog, "--state": self.state}
        options = [one for name, value in files.items() if value for one in (name, json_file(self.folder, value))]
        return [BIN / "with-receipts", self.executable, *options][bare:]

    def load(self, result):
        loaded = self.lakehouse.load(result.out)
        self.state = json.loads(loaded.out.splitlines()[-1]) if loaded.out else self.state
        return loaded

    def run(self, **options):
        return self.load(run(self.command(**options)).ok()).ok()

    def audit(self, *columns):
        """The last run's audit rows, by stream."""
        rows = self.lakehouse.audit()
        last = [row for row in rows if row["pipeline_run_id"] == rows[-1]["pipeline_run_id"]]
        return {row["stream"]: tuple(row[name] for name in columns) for row in last}


@pytest.mark.parametrize("name", ["meltanolabs", "pipelinewise"])
def test_a_database_tap_before_with_and_after_the_wrapper(database, lakehouse, tmp_path, name):
    if name == "pipelinewise" and sys.version_info >= (3, 12):
        pytest.skip("pipelinewise-tap-postgres has no wheels for this Python")
    database.sql(TABLES)
    config = {name: getattr(database.server, name) for name in ("host", "port", "user", "password")}
    batches = {}
    if name == "meltanolabs":
        config |= {"database": database.name, "filter_schemas": ["public"]}
        batches = {"batch_config": {"encoding": {"format": "parquet"}, "storage": {"root": tmp_path.as_uri()}}}
    else:
        config |= {"dbname": database.name, "filter_schemas": "public"}
    keys = {"public-orders": "seen", "public-events": "seen"}
    pipeline = Pipeline(lakehouse, peer(f"{name}-tap-postgres") / "tap-postgres", config, keys)

    def ids(*tables):
        return [lakehouse.ids(f"public_{table}") for table in tables]

    pipeline.run(bare=True)
    assert set(pipeline.audit("execution_status", "proof").values()) == {("Succeeded", "none")}
    database.sql(CHANGES.format("items") + CHANGES.format("orders") + KEYLESS_CHANGES)

    # The tap alone gets SIGTERM in its last stream. meltanolabs' then exits with 0.
    database.sql("SELECT pg_advisory_lock(1)")
    process = subprocess.Popen(pipeline.command(), **PIPES)
    wait_for(lambda: database.sql("SELECT 1 FROM pg_locks WHERE NOT granted"), "the tap to reach its last stream")
    psutil.Process(process.pid).children()[0].terminate()
    database.sql("SELECT pg_advisory_unlock(1)")
    cause = "did not finish" if name == "meltanolabs" else "killed by signal 15"
    pipeline.load(finish(process).failed(cause)).failed(cause)
    assert set(pipeline.audit("execution_status", "proof").values()) == {("Failed", None)}
    assert ids("items", "notes", "queue", "waits") == [[1, 2, 3]] * 4

    for settings in ({}, batches):
        pipeline.run(**settings)
        assert ids("items", "notes", "queue") == [[1, 3, 4], [1], []]
        assert ids("orders", "events") == [[1, 2, 3, 4], [1, 2, 3, 4, 4]]
        methods = dict.fromkeys(("items", "notes", "queue", "waits"), "overwrite")
        methods |= {"orders": "upsert", "events": "append-only"}
        assert pipeline.audit("load_method", "proof", "verified") == {
            f"public-{table}": (method, "exit_code", False) for table, method in methods.items()
        }

    database.sql("INSERT INTO orders VALUES (5, 'last', 5, '2024-03-01 00:00Z'); INSERT INTO queue VALUES (5)")
    pipeline.run(bare=True)
    assert pipeline.audit("rows_transferred")["public-orders"] == (2,)  # it resumed at the wrapped run's bookmark
    assert ids("items", "orders") == [[1, 3, 4], [1, 2, 3, 4, 5]]
    for table in ("public_items", "public_orders"):
        rows = {row["id"]: row for row in lakehouse.rows(table)}
        assert [(rows[key]["name"], Decimal(str(rows[key]["cost"]))) for key in (1, 3, 4)] == [
            ("", Decimal("12345678.91")),
            ("größe", Decimal("0.2")),
            ("new", 4),
        ]
        assert (rows[1]["seen"], json.loads(rows[1]["tags"])) == (datetime(2024, 1, 1, tzinfo=UTC), {"a": [1]})
        assert name != "pipelinewise" or lakehouse.types(table)["cost"] == "decimal(10,2)"


def test_a_tap_that_remembers_modification_times_keeps_the_rows_of_older_files(lakehouse, tmp_path):
    def write(name, day, text):
        (tmp_path / "source" / name).write_text("id,name\n" + text)
        os.utime(tmp_path / "source" / name, (day * 86_400, day * 86_400))

    def names():
        return lakehouse.column("name", by="name")

    (tmp_path / "source").mkdir()
    write("old.csv", 1, "1,a\n2,b\n")
    config = {"path": str(tmp_path / "source"), "read_mode": "merge", "stream_name": "items"}
    pipeline = Pipeline(lakehouse, peer("tap-csv-folder") / "tap-csv-folder", config)  # it fails on any catalog
    pipeline.run()

    (tmp_path / "source/old.csv").unlink()
    write("new.csv", 2, "3,c\n4," + "x" * 200_000)  # longer than Python's csv module allows
    pipeline.load(run(pipeline.command())).failed("exit code 1")
    assert names() == ["a", "b"]

    write("new.csv", 3, "3,new\n")
    result = run(pipeline.command()).ok()
    pipeline.load(result).ok()
    assert names() == ["a", "b", "new"]
    assert pipeline.audit("load_method", "proof") == {"items": ("upsert", "exit_code")}

    # The same output suits another target.
    other = [peer("target-jsonl") / "target-jsonl", "--config", json_file(tmp_path, {"destination_path": "other"})]
    printed = run(other, result.out, cwd=tmp_path).ok().out
    assert [json.loads(file.read_text())["name"] for file in (tmp_path / "other").iterdir()] == ["new"]
    assert json.loads(printed) == pipeline.state


def test_a_full_table_tap_that_skips_unchanged_files_keeps_their_rows(lakehouse, tmp_path):
    def write(name, *ids):
        (tmp_path / f"{name}.jsonl").write_text("".join(f'{{"id": {number}}}\n' for number in ids))

    write("a", 1, 2), write("b", 3)
    config = {"stream_name": "items", "paths": [str(tmp_path / "*.jsonl")]}
    pipeline = Pipeline(lakehouse, peer("tap-jsonfile") / "tap-jsonfile", config, {})
    pipeline.run()
    write("b", 3, 4), write("c", 4)  # the tap sends the 3 again
    pipeline.run()
    assert lakehouse.ids() == [1, 2, 3, 4, 4]

    (tmp_path / "a.jsonl").unlink()
    write("d", 5)
    pipeline.state = None  # the tap sends every file that is left
    pipeline.run()
    assert lakehouse.ids() == [1, 2, 3, 4, 4, 5]
    assert pipeline.audit("load_method", "proof") == {"items": ("append-only", "exit_code")}


@pytest.mark.parametrize("replication_keys", [{}, {"articles": "edited_at"}])
def test_a_child_replaces_its_table_only_if_its_parent_is_read_in_full(lakehouse, host, replication_keys):
    comments = {1: ["a", "b"], 2: ["c"]}

    def api(request):
        if request.path == "/comments":
            codes = comments[int(request.params["a_id"])]
            return Reply([{"id_code": code} for code in codes]) if codes else Reply(status=403)
        articles = [{"id": id, "comments_count": 1, "edited_at": f"2026-01-0{id}T00:00:00Z"} for id in comments]
        return Reply(articles if request.params["page"] == "1" else [])

    def tables():
        return lakehouse.ids("articles"), lakehouse.column("id_code", "comments", by="id_code")

    config = {"api_url": host(api), "api_key": "key", "tag": "data"}
    pipeline = Pipeline(lakehouse, peer("tap-forem") / "tap-forem", config, replication_keys)
    pipeline.run()
    comments = {1: ["a"], 3: []}
    pipeline.load(run(pipeline.command())).failed("exit code 1")
    assert tables() == ([1, 2], ["a", "b", "c"])

    comments = {3: ["d"]}
    pipeline.run()
    assert tables() == (([1, 2, 3], ["a", "b", "c", "d"]) if replication_keys else ([3], ["d"]))
    (note,) = pipeline.audit("note")["comments"]
    assert "the bookmark 'articles'" in note if replication_keys else note is None
