"""Loads with a stream map or with flattening, in the tap and in the target, beside the same loads without."""

import functools
import hashlib
import shutil
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_kit.protocol.schema_inference import decode_json, nested_schema
from lakehouse_sandbox import inventory
from lakehouse_sandbox.postgres import postgres
from lakehouse_sandbox.server import Reply, serve
from tests.benchmarks.measure import measure, typical
from tests.benchmarks.records_to_delta import write_pipe
from tests.support.database import BATCH
from tests.support.programs import BIN, Lakehouse, Tap, json_file
from tests.support.singer import as_bytes, record, schema

MAPS = {
    "a dropped column": {"product_name": None},
    "a filter": {"__filter__": "stock_on_hand > 99 and unit_cost > 5"},
    "computed columns": {"worth": "stock_on_hand * unit_cost", "place": "warehouse_code.lower() + '/' + sku_id"},
    "a hash": {"product_name": "md5(product_name)"},
}
FLATTENING = {"flattening_enabled": True, "flattening_max_depth": 2}
ORDERS = 200_000
ORDER = (
    b'{"id":%d,"status":"shipped","total":%d.%02d,"tags":["gift","group %d"],"customer":{"id":%d,"name":"Customer %d",'
    b'"address":{"city":"City %d","zip":"%05d"}},"shipping":{"carrier":"post","days":%d}}'
)


def run(folder, report):
    lakehouse = Lakehouse(folder)

    def compare(title, table, loads, check, stdin=None):
        """`loads` has each load's commands, and the plain load comes first."""
        costs, tables = {name: [] for name in loads}, {}
        for _ in range(3):
            for name, commands in loads.items():
                shutil.rmtree(lakehouse.path, ignore_errors=True)
                costs[name].append(measure(*commands, stdin=stdin))
                if name not in tables:
                    tables[name] = contents(lakehouse, table)
        plain, *others = loads
        report.cost(f"{title}, {plain}", typical(costs[plain]))
        for name in others:
            check(name, tables[plain], tables[name])
            report.cost(f"{title}, {name}", typical(costs[name]))
            if name != "a hash":
                report.goal("time", typical(costs[name]).seconds / typical(costs[plain]).seconds, "x", at_most=1.5)

    maps = {"no map": {}} | {name: {"stream_maps": {"inventory*": rule}} for name, rule in MAPS.items()}
    with postgres() as server:
        inventory.seed(server)
        source = {"host": server.host, "port": server.port, **inventory.READER, **BATCH}
        tap, target = [BIN / "tap-inventory-postgres", "--config"], lakehouse.command(delete_batch_files=True)
        loads = {name: [[*tap, json_file(folder, source | one)], target] for name, one in maps.items()}
        compare("The tap's map, BATCH", "inventory_InventorySnapshot", loads, check_map)

    loads = {name: [lakehouse.command(**one)] for name, one in maps.items()}
    compare("The target's map, RECORD", "inventory0", loads, check_map, write_pipe(folder / "pipe", inventory.ROWS))

    with serve(orders_api) as url:
        stream = {"primary_keys": ["id"], "pagination": {"type": "offset", "page_size": 500}}
        tap = functools.partial(Tap(folder, None).command, url, stream)
        loads = {"plain": [tap(), lakehouse.command()], "flattened": [tap(**FLATTENING), lakehouse.command()]}
        compare("Nested REST records, in the tap", "items", loads, check_flattening)

    loads = {"plain": [lakehouse.command()], "flattened": [lakehouse.command(**FLATTENING)]}
    compare("Nested RECORD lines, in the target", "items", loads, check_flattening, write_orders(folder / "pipe"))


def contents(lakehouse, name):
    delta = lakehouse.delta(name)
    table = pa.table(delta.scan()).cast(pa.schema(delta.schema().to_arrow()))
    return table.sort_by(
        [(key, "ascending") for key in ("id", "sku_id", "warehouse_code") if key in table.schema.names]
    )


def check_map(name, plain, mapped):
    if name == "a dropped column":
        assert mapped == plain.drop_columns("product_name")
    elif name == "a filter":
        assert mapped == plain.filter((pc.field("stock_on_hand") > 99) & (pc.field("unit_cost") > Decimal("5.00")))
    else:
        assert len(mapped) == len(plain)
        every = list(range(0, len(plain), 97))
        for old, new in zip(plain.take(every).to_pylist(), mapped.take(every).to_pylist(), strict=True):
            place = f"{old['warehouse_code'].lower()}/{old['sku_id']}"
            computed = {"worth": float(old["stock_on_hand"] * old["unit_cost"]), "place": place}
            hashed = {"product_name": hashlib.md5(old["product_name"].encode()).hexdigest()}
            assert new == old | (hashed if name == "a hash" else computed)


def check_flattening(_, plain, flattened):
    assert flattened["id"] == plain["id"] and flattened["tags"] == plain["tags"]
    assert flattened["customer__address__zip"].to_pylist() == [f"{n % 90_000:05}" for n in range(ORDERS)]


def order(n):
    return ORDER % (n, n % 900, n % 100, n % 40, n // 3, n // 3, n % 300, n % 90_000, n % 9)


def write_orders(path):
    declared = schema(**nested_schema([decode_json(order(1))])["properties"])
    path.write_bytes(as_bytes([declared, *(record(order(n).decode()) for n in range(ORDERS))]))
    return path


def orders_api(request):
    return orders_page(int(request.params["offset"]), int(request.params["limit"]))


@functools.cache  # so that the server takes little from the cores that it shares
def orders_page(offset, limit):
    orders = map(order, range(offset, min(offset + limit, ORDERS)))
    return Reply(b'{"count":%d,"results":[%b]}' % (ORDERS, b",".join(orders)))
