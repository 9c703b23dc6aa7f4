"""Values of 100 KB: memory must follow neither their size nor the table's."""

import hashlib
import json
import random
import shutil
import sys

import pyarrow as pa

from tests.benchmarks.measure import measure
from tests.support.programs import Lakehouse
from tests.support.singer import as_bytes, record, schema

VALUE_BYTES = 100_000
DECLARED = schema(keys=["id"], id={"type": "string"}, body={"type": "string"}, round={"type": "integer"})


def key(row):
    """As scattered as a UUID, so that no file can be skipped by its statistics."""
    return hashlib.md5(str(row).encode()).hexdigest()


def write_records(rows, round):
    noise = random.Random(round).randbytes(4 * VALUE_BYTES).hex()
    sys.stdout.buffer.write(as_bytes([DECLARED]))
    for row in rows:
        start = row * 7919 % (len(noise) - VALUE_BYTES)
        fields = {"id": key(row), "body": noise[start : start + VALUE_BYTES], "round": round}
        sys.stdout.buffer.write(as_bytes([record(fields)]))


def run(folder, report):
    lakehouse = Lakehouse(folder)

    def load(name, rows, round):
        cost = measure([sys.executable, "-m", __name__, json.dumps([rows, round])], lakehouse.command())
        report.cost(name, cost)
        report.goal("memory", cost.megabytes, " MB", at_most=900)
        rounds = pa.table(lakehouse.delta().scan(["round"]))["round"].to_pylist()
        assert (len(rounds), rounds.count(round)) == (count, len(range(*rows)))

    for gigabytes in (1, 10):
        count = gigabytes * 10**9 // VALUE_BYTES
        load(f"{gigabytes} GB in values of 100 KB", [count], 0)
        load("  1 row upserted", [count // 2, count // 2 + 1], 1)
        load("  20 scattered rows upserted", [0, count, count // 20], 2)
        shutil.rmtree(lakehouse.path)


if __name__ == "__main__":
    rows, round = json.loads(sys.argv[1])
    write_records(range(*rows), round)
