"""The target's less usual paths, each beside its usual one: a JSONL file, frequent STATEs, and a small upsert."""

import json
import shutil

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
from pyarrow import csv, parquet

from tests.benchmarks.measure import measure, typical
from tests.benchmarks.records_to_delta import ROWS, write_pipe
from tests.support.programs import BIN, Lakehouse
from tests.support.singer import TEXT, as_bytes, records, schema

STATES = 300_000
STATE = b'{"type":"STATE","value":{"bookmarks":{"inventory0":{"last_id":%d}},"currently_syncing":"inventory0"}}\n'
ENVELOPE = b',"version":1767225600000,"time_extracted":"2026-01-01T00:00:00.000000Z"}\n'
UPSERTED_ROWS = 10_000_000


def run(folder, report):
    lakehouse = Lakehouse(folder)
    for workload in (files, states, upserts):
        workload(lakehouse, report)


def in_turn(lakehouse, report, runs, check):
    """`runs` has the commands and the input of each load. Return the second one's time over the first one's."""
    costs = {name: [] for name in runs}
    for _ in range(3):
        for name, (commands, pipe) in runs.items():
            shutil.rmtree(lakehouse.path, ignore_errors=True)
            costs[name].append(measure(*commands, stdin=pipe, output=lakehouse.folder / "output"))
            check(name)
    for name in runs:
        report.cost(name, typical(costs[name]))
    first, second = (typical(one).seconds for one in costs.values())
    return second / first


def files(lakehouse, report):
    pipe = write_pipe(lakehouse.folder / "pipe.jsonl", ROWS)
    runs = {
        f"{ROWS:,} records into a {kind} file": ([lakehouse.command(streams={"*": {"file": f"Files/a.{kind}"}})], pipe)
        for kind in ("csv", "jsonl")
    }
    sums = set()

    def check(_):
        (path,) = lakehouse.path.glob("Files/a.*")
        table = csv.read_csv(path) if path.suffix == ".csv" else pa.json.read_json(path)
        sums.add((len(table), pc.sum(table["stock_on_hand"]).as_py()))
        assert [count for count, _ in sums] == [ROWS]

    report.goal("JSONL against CSV", in_turn(lakehouse, report, runs, check), "x", at_most=1.5)


def states(lakehouse, report):
    none, each = lakehouse.folder / "none.jsonl", lakehouse.folder / "each.jsonl"
    head, *plain = write_pipe(none, STATES).read_bytes().splitlines(keepends=True)

    def check(name):
        assert lakehouse.delta("inventory0").count() == STATES
        if "each" in name:
            last = json.loads((lakehouse.folder / "output").read_bytes().splitlines()[-1])
            assert last["bookmarks"] == {"inventory0": {"last_id": STATES}}

    versioned = [line[:-2] + ENVELOPE for line in plain]
    for name, lines in (("", plain), (", versions", versioned), (", with-receipts", plain)):
        none.write_bytes(b"".join([head, *lines]))
        each.write_bytes(b"".join([head, *(line + STATE % number for number, line in enumerate(lines, 1))]))
        runs = {
            f"{STATES:,} records{name}, {how}": (
                ([[BIN / "with-receipts", "cat", pipe], lakehouse.command()], None)
                if "receipts" in name
                else ([lakehouse.command()], pipe)
            )
            for how, pipe in {"no STATE": none, "a STATE after each": each}.items()
        }
        report.goal("time", in_turn(lakehouse, report, runs, check), "x", at_most=2)


def upserts(lakehouse, report):
    """The first load comes as two BATCH files, as from two shards, or as ten."""
    declared, pipe = schema(keys=["id"], name=TEXT), lakehouse.folder / "pipe.jsonl"

    def stored():
        actions = pa.table(lakehouse.delta().get_add_actions())
        return dict(zip(actions["path"].to_pylist(), actions["size_bytes"].to_pylist(), strict=True))

    for count in (2, 10):
        shutil.rmtree(lakehouse.path, ignore_errors=True)
        paths, step = [str(lakehouse.folder / f"{at}.parquet") for at in range(count)], UPSERTED_ROWS // count
        for at, path in enumerate(paths):
            rows = {"id": pa.arange(at * step, (at + 1) * step), "name": pc.random(step).cast(pa.string())}
            parquet.write_table(pa.table(rows), path, row_group_size=2 << 20)
        batch = {"type": "BATCH", "stream": "items", "encoding": {"format": "parquet"}, "manifest": paths}
        pipe.write_bytes(as_bytes([declared, batch]))
        command = lakehouse.command(delete_batch_files=True)
        report.cost(f"{UPSERTED_ROWS:,} rows with a key, from {count} BATCH files", measure(command, stdin=pipe))
        before, newest = stored(), range(UPSERTED_ROWS - 100, UPSERTED_ROWS)
        pipe.write_bytes(as_bytes([declared, records(newest, name="new")]))
        report.cost("An upsert of the newest 100", measure(command, stdin=pipe))
        changed = pa.table(lakehouse.delta().scan(["id"], "name = 'new'"))["id"].to_pylist()
        assert (sorted(changed), lakehouse.delta().count()) == (list(newest), UPSERTED_ROWS)
        rewritten = sum(before[path] for path in before.keys() - stored().keys())
        report.goal("bytes rewritten", 100 * rewritten / sum(before.values()), "%", at_most=10)
