"""`lakehouse reconcile` over the whole inventory, with one cent changed at the source."""

import json
import subprocess
import time

from lakehouse_sandbox.inventory import READER, ROWS, TABLE, seed
from lakehouse_sandbox.postgres import postgres
from tests.benchmarks.measure import measure, typical
from tests.support.meltano import Meltano
from tests.support.programs import BIN


def load_inventory(folder, server):
    """Make a Meltano project in `folder`, and run its inventory job once."""
    seed(server)
    meltano = Meltano(folder)
    settings = {"host": server.host, "port": server.port} | READER
    variables = [f"TAP_INVENTORY_POSTGRES_{name.upper()}={value}\n" for name, value in settings.items()]
    (folder / ".env").write_text("".join(variables))
    meltano.run("run", "inventory").ok()


def run(folder, report):
    with postgres() as server:
        load_inventory(folder, server)
        command = [BIN / "lakehouse", "--project", folder, "reconcile", "inventory_InventorySnapshot", "--json"]
        report.cost(f"reconcile, {ROWS:,} equal rows", typical([measure(command) for _ in range(3)]))

        server.sql(f"UPDATE {TABLE} SET unit_cost = unit_cost + 0.01 WHERE ctid = (SELECT max(ctid) FROM {TABLE})")
        start = time.perf_counter()
        found = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
        report.goal("to find one changed cent", time.perf_counter() - start, " s", at_most=10)
        assert [difference["columns"] for difference in found["differences"]] == [["unit_cost"]]
