"""`make demo`: loads the sandbox's three sources with the real `meltano run`, and shows what landed."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from lakehouse_sandbox.cli import PORTS
from lakehouse_sandbox.inventory import READER
from lakehouse_sandbox.sources import Sources, sources

PROJECT = Path(__file__).resolve().parent.parent
PRODUCTS = {"name": "products", "path": "products", "params": {"limit": 500}, "primary_keys": ["id"]}
JOBS = ("products", "inventory", "sales-events")
QUERIES = (
    "SELECT * FROM products ORDER BY id LIMIT 3",
    "SELECT warehouse_code, count(*) AS products, sum(stock_on_hand * unit_cost) AS stock_value "
    "FROM inventory_InventorySnapshot GROUP BY 1 ORDER BY 1 LIMIT 3",
    "SELECT store, count(*) AS sales FROM sales_events GROUP BY 1 ORDER BY 1",
    "SELECT source_table, execution_status, rows_transferred, source_rows, verified "
    "FROM pipeline_audit_log ORDER BY run_timestamp DESC LIMIT 4",
)


def main() -> None:
    with ExitStack() as stack:
        try:  # on the ports that meltano.yml names, so that its jobs later read the same sources
            up = stack.enter_context(sources(PROJECT, *PORTS.values()))
        except OSError as error:
            sys.exit(f"Cannot start the demo's sources ({error}). If `make sandbox` is running, stop it first.")
        env = os.environ | variables(up)
        # The usual state belongs to whatever meltano.yml names.
        run(env, "meltano", "run", "--full-refresh", "--state-id-suffix", "demo", *JOBS)
    for query in QUERIES:
        run(env, "lakehouse", "query", query)
    run(env, "lakehouse", "status")
    print("\nTo open the page, run `.venv/bin/lakehouse serve` and follow its link.")
    print("Its Run now buttons need the sources: keep `make sandbox` running in another terminal.")


def variables(up: Sources) -> dict[str, str]:
    """These win over meltano.yml, so the demo stays on loopback once that points at real sources and a lakehouse."""
    reader = replace(up.postgres, user=READER["user"], password=READER["password"])
    return {
        "TAP_REST_PAGINATED_BASE_URL": up.api,
        "TAP_REST_PAGINATED_STREAMS": json.dumps([PRODUCTS]),
        "TAP_INVENTORY_BATCH_SQLALCHEMY_URL": reader.url,
        "TAP_INVENTORY_BATCH_SSH_TUNNEL_ENABLE": "false",
        "TAP_EVENTHUB_CONNECTION_STRING": up.hub.connection_string,
        "TAP_EVENTHUB_FOLLOW": "false",
        "TARGET_LAKEHOUSE_URI": str(PROJECT / "lakehouse"),
        "TARGET_LAKEHOUSE_DEFAULT_TARGET_SCHEMA": "",
    }


def run(env: dict[str, str], program: str, *arguments: str) -> None:
    print("\n$", program, *(f'"{word}"' if " " in word else word for word in arguments), flush=True)
    if code := subprocess.call([Path(sys.executable).with_name(program), *arguments], cwd=PROJECT, env=env):
        sys.exit(code)


if __name__ == "__main__":
    main()
