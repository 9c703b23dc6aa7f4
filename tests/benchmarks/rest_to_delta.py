"""A paginated API into a local Delta table, as a whole pipe, beside dlt."""

import functools
import shutil
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from deltalake import DeltaTable

from lakehouse_sandbox.server import Reply, serve
from tests.benchmarks.measure import measure, typical
from tests.support.peers import peer
from tests.support.programs import Lakehouse, Tap

ROWS = 200_000
STREAM = {"primary_keys": ["id"], "pagination": {"type": "offset", "page_size": 500}}
# Nothing overlaps, and no run of whole numbers vouches for the seams, so each page is read twice.
RECHECKED = {"primary_keys": ["sku"], "pagination": {"type": "page", "page_size": 500}}
RECORD = (
    b'{"id":%d,"sku":"SKU-%07d","name":"Product %d","category":"group %d","warehouse":"WH-%02d","stock":%d,'
    b'"price":%d.%02d,"active":%b,"updated_at":"2026-01-%02dT%02d:00:00Z","note":"A short remark on this product"}'
)


def record(n):
    active = b"true" if n % 7 else b"false"
    return RECORD % (n, n, n // 12, n % 40, n % 12, n * 31 % 5000, n % 900, n % 100, active, n % 28 + 1, n % 24)


def api(rows, latency=0):
    @functools.lru_cache(1000)  # so that the server takes little from the cores that it shares
    def page(offset, limit):
        records = b",".join(map(record, range(offset, min(offset + limit, rows))))
        return Reply(b'{"count":%d,"results":[%b]}' % (rows, records))

    def answer(request):
        time.sleep(latency)
        params = request.params
        if "page" in params:
            return page((int(params["page"]) - 1) * 500, 500)
        return page(int(params["offset"]), int(params["limit"]))

    for offset in (*range(0, ROWS, 499), *range(0, ROWS, 500)):  # our pages overlap by a row
        page(offset, 500)
    return answer


def check(table, rows):
    landed = pa.table(DeltaTable(table).scan(["id", "stock"]))
    assert landed.num_rows == pc.count_distinct(landed["id"]).as_py() == rows
    assert pc.sum(landed["stock"]).as_py() == sum(n * 31 % 5000 for n in range(rows))


def run(folder, report):
    tap, ours, theirs = Tap(folder, None), Lakehouse(folder), folder / "theirs"

    def pipe(url, concurrency, stream=STREAM):
        return [tap.command(url, stream, max_concurrency=concurrency), ours.command()]

    def load(name, commands, home, table, times):
        costs = []
        for _ in range(times):
            shutil.rmtree(home, ignore_errors=True)
            costs.append(measure(*commands))
            check(home / table, ROWS)
        report.cost(name, typical(costs))
        return typical(costs).seconds

    for latency, concurrency, goal in ((0, 1, 4), (0.05, 8, 8)):
        name = f"{ROWS:,} REST records at {latency * 1000:.0f} ms"
        with serve(api(ROWS, latency)) as url:
            dlt = [peer("dlt") / "python", "-P", Path(__file__).with_name("rest_dlt.py"), url, theirs]
            fast = load(f"{name}, ours, {concurrency} at a time", pipe(url, concurrency), ours.path, "Tables/items", 5)
            load(f"{name}, ours, each page twice", pipe(url, concurrency, RECHECKED), ours.path, "Tables/items", 3)
            slow = load(f"{name}, dlt", [dlt], theirs, "tables/items", 1)
        report.goal("faster", slow / fast, "x", at_least=goal)

    shutil.rmtree(ours.path)  # the next server is another source
    with serve(api(10 * ROWS)) as url:
        alone = measure(tap.command(url, STREAM, max_concurrency=8))
        report.cost(f"{10 * ROWS:,} REST records, the tap alone", alone)
        report.cost(f"{10 * ROWS:,} REST records, ours", measure(*pipe(url, 8)))
    check(ours.path / "Tables/items", 10 * ROWS)
    report.goal("the tap's memory", alone.megabytes, " MB", at_most=400)
