"""What `with-receipts` adds to the time of two stock PostgreSQL taps, in a small run and in a large one."""

import json
import subprocess
import sys

from lakehouse_sandbox.postgres import postgres
from tests.benchmarks.measure import measure, typical
from tests.support.database import select_all
from tests.support.peers import peer
from tests.support.programs import BIN, json_file

TABLE = """
SET client_min_messages = warning;
DROP TABLE IF EXISTS items;
CREATE TABLE items AS
SELECT n AS id, md5(n::text) AS name, (n / 7.0)::numeric(10, 2) AS cost, now() AS seen FROM generate_series(1, {}) n
"""


def run(folder, report):
    with postgres() as server:
        login = {name: getattr(server, name) for name in ("host", "port", "user", "password")}
        configs = {"meltanolabs": {"database": server.database, "filter_schemas": ["public"]}}
        if sys.version_info < (3, 12):  # it has no wheels for later ones
            configs["pipelinewise"] = {"dbname": server.database, "filter_schemas": "public"}
        for rows, repeats in ((100, 21), (50_000, 3)):
            server.sql(TABLE.format(rows))
            for name, config in configs.items():
                tap = [peer(f"{name}-tap-postgres") / "tap-postgres", "--config", json_file(folder, login | config)]
                compare(folder, report, f"{name}-tap-postgres, {rows:,} rows", tap, rows, repeats)


def compare(folder, report, name, tap, rows, repeats):
    catalog = json.loads(subprocess.run([*tap, "--discover"], capture_output=True, check=True).stdout)
    tap = [*tap, "--catalog", json_file(folder, select_all(catalog, {}))]
    output, state, costs = folder / "output.jsonl", {}, ([], [])
    for _ in range(repeats):
        command = [*tap, "--state", json_file(folder, state)]
        costs[0].append(measure(command, ["cat"], output=output))
        costs[1].append(measure([BIN / "with-receipts", *command], ["cat"], output=output))
        state = json.loads(output.read_bytes().splitlines()[-1])["value"]
        (receipt,) = state["with_receipts"]["extracts"].values()
        assert (receipt["mode"], receipt["status"], receipt["rows"]) == ("snapshot", "complete", rows), receipt
    bare, wrapped = map(typical, costs)
    report.cost(name, bare)
    report.cost("  under with-receipts", wrapped)
    report.goal("time added", 100 * (wrapped.seconds / bare.seconds - 1), "%", at_most=15)
