"""Two published singer-sdk taps, moved to the kit by changing one line of a copy."""

import json
import os
import shutil
import signal
import subprocess
from datetime import UTC, datetime

from lakehouse_sandbox.server import Reply
from tests.support.database import PASSWORD
from tests.support.peers import peer
from tests.support.programs import PIPES, PROJECT, finish, json_file, run

KIT = PROJECT / "plugins/lakehouse-kit/src"


class PublishedTap:
    """Runs the installed tap, or its ported copy, into the lakehouse, and keeps the state between runs."""

    def __init__(self, name, folder, lakehouse, config, old, new):
        self.folder, self.lakehouse, self.config, self.state = folder, lakehouse, config, {}
        self.program = peer(f"ported-{name}") / name
        (package,) = self.program.parents[1].glob(f"lib/*/site-packages/{name.replace('-', '_')}")
        source = shutil.copytree(package, folder / "ported" / package.name) / "tap.py"
        assert source.read_text().count(old) == 1
        source.write_text(source.read_text().replace(old, new))
        # With a GITHUB_ variable, tap-github would check it against the real GitHub.
        self.stock = {name: value for name, value in os.environ.items() if not name.startswith("GITHUB_")}
        self.ported = self.stock | {"PYTHONPATH": f"{folder / 'ported'}{os.pathsep}{KIT}"}

    def select(self, methods):
        self.catalog = json.loads(finish(self.start(self.ported, "--discover")).ok().out)
        for stream in self.catalog["streams"]:
            root = next(entry for entry in stream["metadata"] if not entry["breadcrumb"])
            root["metadata"]["selected"] = stream["tap_stream_id"] in methods
            stream |= methods.get(stream["tap_stream_id"], {})

    def start(self, env, *options):
        files = {"--config": self.config} | ({} if options else {"--catalog": self.catalog, "--state": self.state})
        given = [part for option, value in files.items() for part in (option, json_file(self.folder, value))]
        return subprocess.Popen([self.program, *given, *options], **PIPES, env=env, cwd=self.folder)

    def load(self, extracted):
        loaded = self.lakehouse.load(extracted.out)
        self.state = json.loads(loaded.out.splitlines()[-1]) if loaded.out else self.state
        return loaded

    def outcomes(self):
        rows = self.lakehouse.audit()
        latest = (row for row in rows if row["pipeline_run_id"] == rows[-1]["pipeline_run_id"])
        return {row["stream"]: (row["execution_status"], row["rows_transferred"], row["proof"]) for row in latest}


def test_tap_postgres_keeps_its_rows_and_state_and_gains_deletes_and_an_exit_code(database, lakehouse, tmp_path):
    database.sql("""
        CREATE TABLE items (id int PRIMARY KEY, cost numeric(10,2), seen timestamptz, day date, tags jsonb, raw bytea);
        INSERT INTO items SELECT n, n / 4.0, '2024-01-01Z'::timestamptz + n * interval '1 day', '2024-01-01',
            '{"a": [1.10]}', '\\x01ff' FROM generate_series(1, 3) n;
        CREATE TABLE orders AS SELECT id, seen FROM items; ALTER TABLE orders ADD PRIMARY KEY (id);
        CREATE TABLE tags AS SELECT n AS id, gen_random_uuid() AS tag FROM generate_series(1, 3) n;
    """)
    config = {"host": database.server.host, "port": database.server.port, "database": database.name}
    config |= {"user": database.role, "password": PASSWORD, "filter_schemas": ["public"]}
    new = "from lakehouse_kit import LakehouseTap\nclass TapPostgres(LakehouseTap, SQLTap):"
    tap = PublishedTap("tap-postgres", tmp_path, lakehouse, config, "class TapPostgres(SQLTap):", new)
    incremental = {"replication_method": "INCREMENTAL", "replication_key": "seen"}
    tap.select({"public-items": {}, "public-tags": {}, "public-orders": incremental})

    stock, ported = (finish(tap.start(env)).ok() for env in (tap.stock, tap.ported))
    assert ported.records == stock.records
    tap.load(stock).ok()
    database.sql("""
        DELETE FROM items WHERE id = 2; DELETE FROM tags WHERE id = 1; UPDATE items SET cost = 9.99 WHERE id = 3;
        INSERT INTO orders VALUES (4, '2024-02-01Z');
    """)
    tap.load(finish(tap.start(tap.ported)).ok()).ok()
    assert [lakehouse.ids(f"public_{name}") for name in ("items", "orders", "tags")] == [[1, 3], [1, 2, 3, 4], [2, 3]]
    assert lakehouse.column("cost", "public_items") == [0.25, 9.99]
    assert tap.outcomes() == dict.fromkeys(
        ("public-items", "public-orders", "public-tags"), ("Succeeded", 2, "end_signal")
    )

    lock = database.session()
    lock("BEGIN; LOCK tags")
    process = tap.start(tap.ported)
    database.wait_until("wait_event_type = 'Lock'")
    process.send_signal(signal.SIGTERM)
    lock("COMMIT")  # psycopg2 hears a signal only when its query returns
    stopped = finish(process)
    assert stopped.code == 128 + signal.SIGTERM
    tap.load(stopped).failed("SIGTERM")
    assert (tap.outcomes()["public-tags"][0], lakehouse.ids("public_tags")) == ("Failed", [2, 3])
    assert tap.outcomes()["public-orders"] == ("Succeeded", 1, "end_signal")


class GitHub:
    """Two repositories, with issues and labels over REST, and stargazers over GraphQL."""

    def __init__(self):
        self.issues = {1: "2023-01-01", 2: "2024-01-02", 3: "2024-01-03", 12: "2024-03-01"}
        self.labels, self.stars, self.broken = [1, 2, 11], {5: "2024-01-05"}, None

    def __call__(self, request):
        if request.path == self.broken:
            return Reply({"message": "Bad credentials"}, 401)
        if request.path == "/graphql":
            query = json.loads(request.body)
            if "stargazers" not in query["query"]:
                found = {f"repo{n}": {"nameWithOwner": f"acme/r{n}", "databaseId": 100 + n} for n in (0, 1)}
                return Reply({"data": found})
            stars = self.stars.items() if query["variables"]["repo"] == "r0" else ()
            edges = [{"user": {"id": user}, "starred_at": f"{day}T00:00:00Z"} for user, day in stars]
            return Reply({"data": {"repository": {"stargazers": {"edges": edges}}}})
        name, _, kind = request.path.removeprefix("/repos/acme/").partition("/")
        repo, since = int(name[1]), request.params.get("since", "")[:10]
        if kind == "labels":
            return Reply([{"id": n, "default": n == 1, "undeclared": 1} for n in self.labels if n // 10 == repo])
        if kind == "issues":
            days = {n: day for n, day in self.issues.items() if n // 10 == repo and day >= since}
            blank = {"type": None, "body": None, "title": None}
            return Reply([{"id": n, "updated_at": f"{day}T00:00:00Z", **blank} for n, day in days.items()])
        return Reply({"id": 100 + repo, "name": name, "owner": {"login": "acme"}, "updated_at": "2024-01-01T00:00:00Z"})


def test_tap_github_keeps_its_partitions_children_start_date_and_state(host, lakehouse, tmp_path):
    github = GitHub()
    config = {
        "api_url_base": host(github),
        "repositories": ["acme/r0", "acme/r1"],
        "start_date": "2024-01-01T00:00:00Z",
    }
    old, new = "from singer_sdk import Stream, Tap", "from lakehouse_kit import LakehouseTap as Tap"
    tap = PublishedTap("tap-github", tmp_path, lakehouse, config, old, new)
    tap.select({name: {} for name in ("repositories", "issues", "labels", "stargazers")})

    stock, ported = (finish(tap.start(env)).ok() for env in (tap.stock, tap.ported))
    assert sorted(map(repr, ported.records)) == sorted(map(repr, stock.records))
    tap.load(stock).ok()
    assert lakehouse.ids("issues") == [2, 3, 12]

    github.issues[4], github.stars[6], github.labels = "2024-02-01", "2024-02-02", [1, 11]
    tap.load(finish(tap.start(tap.ported)).ok()).ok()
    assert (lakehouse.ids("issues"), lakehouse.ids("labels")) == ([2, 3, 4, 12], [1, 11])
    assert lakehouse.column("starred_at", "stargazers", by="user_id")[1] == datetime(2024, 2, 2, tzinfo=UTC)
    counts = {"repositories": 2, "issues": 3, "labels": 2, "stargazers": 2}  # each repository resumes at its last issue
    assert tap.outcomes() == {name: ("Succeeded", rows, "end_signal") for name, rows in counts.items()}

    github.issues[5], github.labels, github.broken = "2024-02-03", [11], "/repos/acme/r1/labels"
    tap.load(finish(tap.start(tap.ported)).failed("401")).failed("401")
    assert (lakehouse.ids("labels"), lakehouse.ids("repositories")) == ([1, 11], [100, 101])
    github.broken = None
    tap.load(finish(tap.start(tap.ported)).ok()).ok()
    assert (lakehouse.ids("issues"), lakehouse.ids("labels")) == ([2, 3, 4, 5, 12], [11])

    about = json.loads(run([tap.program, "--about", "--format", "json"], env=tap.ported).ok().out)
    assert {"repositories", "start_date", "batch_config"} <= about["settings"]["properties"].keys()
