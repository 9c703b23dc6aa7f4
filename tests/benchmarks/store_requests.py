"""What runs ask of OneLake, with Azurite in its place behind a gateway that counts and delays each request."""

import time
from collections import Counter

from lakehouse_sandbox.server import serve
from tests.benchmarks.measure import measure, typical
from tests.support import stores
from tests.support.programs import Lakehouse
from tests.support.singer import as_bytes
from tests.support.workloads import follower, nightly_run

NIGHTS, COMMITS, TABLES, LATENCY = 24, 100, 20, 0.03
CU_SECONDS = {"reads": 104 / 10_000, "writes": 1626 / 10_000}


def run(folder, report):
    with stores.azurite(folder) as upstream, serve(gateway := stores.Gateway(upstream)) as endpoint:

        def new_lakehouse():
            return Lakehouse(folder, *stores.new_lakehouse("onelake", upstream, endpoint))

        def count(name, lakehouse, inputs, per, at_most, **settings):
            with gateway.counting() as requests:
                for messages in inputs:
                    lakehouse.load(messages, **settings).ok()
            kinds = Counter("reads" if stores.is_read(request) else "writes" for request in requests)
            cost = sum(CU_SECONDS[kind] * number for kind, number in kinds.items()) / per
            print(f"{name}: {kinds['reads'] / per:.1f} reads, {kinds['writes'] / per:.1f} others, {cost:.2f} CU-s")
            report.goal("requests", len(requests) / per, "", at_most=at_most)

        for mode, rows in (("snapshot", 100), ("changes", 100 * NIGHTS)):
            nights = [nightly_run(night, mode) for night in range(NIGHTS)]
            count(f"a run of one table, {mode}", lakehouse := new_lakehouse(), nights, NIGHTS, 50)
            assert (lakehouse.ids(), len(lakehouse.audit())) == (list(range(rows)), NIGHTS)
        count("a follower's commit", lakehouse := new_lakehouse(), [follower(COMMITS)], COMMITS, 30, batch_size_rows=1)
        assert lakehouse.ids() == sorted(list(range(COMMITS)) * 32)

        gateway.hook = lambda *_: time.sleep(LATENCY)
        ratio = compare_with_one_table(new_lakehouse(), new_lakehouse(), report, "at 30 ms")
        report.goal("against one table", ratio, "x", at_most=2.5)
    compare_with_one_table(*(Lakehouse(folder, str(folder / name)) for name in ("one", "many")), report, "on disk")


def compare_with_one_table(one, many, report, where):
    """Time the first five nights. The two lakehouses take turns, since the machine's speed varies."""
    streams = {one: ["items"], many: [f"table{number}" for number in range(TABLES)]}
    costs = {one: [], many: []}
    for night in range(5):
        for lakehouse, names in streams.items():
            (file := lakehouse.folder / "input").write_bytes(as_bytes(nightly_run(night, streams=names)))
            costs[lakehouse].append(measure(lakehouse.command(), stdin=file))
    for lakehouse, names in streams.items():
        assert all(lakehouse.column("night", name) == [4] * 100 for name in names)
        assert [row["execution_status"] for row in lakehouse.audit()] == ["Succeeded"] * 5 * len(names)
        report.cost(f"{len(names)} table(s) of 100 rows {where}", typical(costs[lakehouse]))
    return typical(costs[many]).seconds / typical(costs[one]).seconds
