"""A table of uuid, jsonb, arrays, unbounded numeric, bytea and interval into Delta, beside one bare COPY."""

import json
import shutil
from decimal import Decimal

import pyarrow as pa

from lakehouse_sandbox.postgres import postgres
from tests.benchmarks.measure import measure, typical
from tests.support.database import BATCH
from tests.support.programs import BIN, Lakehouse, json_file

ROWS = 300_000
SEED = f"""
CREATE TABLE rich AS SELECT n AS id, md5(n::text)::uuid AS token,
    jsonb_build_object('kind', 'order', 'number', n, 'tags', jsonb_build_array('a', n % 7), 'note', md5((-n)::text))
        AS document,
    ARRAY[n, n % 100, n % 7] AS numbers,
    ARRAY['red', 'size ' || n % 50, CASE WHEN n % 9 > 0 THEN 'label' || n % 1000 END] AS labels,
    abs(hashint4(n)) * 0.001 AS amount, sha256(n::text::bytea) AS digest,
    n % 40 * interval '1 day' + n % 86400 * interval '1 second' AS duration,
    timestamptz '2026-01-01' + n * interval '1 second' AS created
FROM generate_series(1, {ROWS}) AS n;
VACUUM ANALYZE rich;
"""


def run(folder, report):
    lakehouse, ours, bare = Lakehouse(folder), [], []
    with postgres() as server:
        server.sql(SEED)
        source = {name: getattr(server, name) for name in ("host", "port", "user", "password", "database")}
        tap = [BIN / "tap-inventory-postgres", "--config", json_file(folder, source | BATCH)]
        for _ in range(5):
            shutil.rmtree(lakehouse.path, ignore_errors=True)
            ours.append(measure(tap, lakehouse.command(delete_batch_files=True)))
            bare.append(measure([server.programs / "psql", "-X", server.url, "-c", "COPY rich TO STDOUT"]))
        check(server, pa.table(lakehouse.delta("public_rich").scan()))
    report.cost(f"{ROWS:,} rows of rich types, BATCH", typical(ours))
    report.cost("One bare COPY", typical(bare))
    report.goal("time", typical(ours).seconds / typical(bare).seconds, "x", at_most=2)


def check(server, table):
    """The table has all rows, and every hundredth has the values that the server gives as JSON."""
    assert len(table) == ROWS
    landed = [row for row in table.to_pylist() if row["id"] % 100 == 0]
    lines = server.sql("SELECT to_json(rich) FROM rich WHERE id % 100 = 0 ORDER BY id").splitlines()
    for row, line in zip(sorted(landed, key=lambda row: row["id"]), lines, strict=True):
        expected = json.loads(line, parse_float=Decimal)
        assert all(row[name] == expected[name] for name in ("id", "token", "amount", "digest"))
        assert all(json.loads(row[name]) == expected[name] for name in ("document", "numbers", "labels"))
