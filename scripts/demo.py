"""`make demo`: loads the sandbox's API with the real `meltano run`, and prints what landed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
from deltalake import DeltaTable

from lakehouse_sandbox.api import shop
from lakehouse_sandbox.server import serve

PROJECT = Path(__file__).resolve().parent.parent
STREAMS = [{"name": "products", "path": "products", "params": {"limit": 500}, "primary_keys": ["id"]}]
SHOWN_ROWS = 5


def main() -> None:
    programs, lakehouse = Path(sys.executable).parent, PROJECT / "lakehouse"
    with serve(shop()) as url:
        # These win over meltano.yml, so the demo still works once that points at a real API and lakehouse.
        settings = {
            "TAP_REST_PAGINATED_BASE_URL": url,
            "TAP_REST_PAGINATED_STREAMS": json.dumps(STREAMS),
            "TARGET_LAKEHOUSE_URI": str(lakehouse),
            "TARGET_LAKEHOUSE_DEFAULT_TARGET_SCHEMA": "",
        }
        command = ["meltano", "run", "tap-rest-paginated", "target-lakehouse"]
        print("$", *command, flush=True)
        if code := subprocess.call([programs / command[0], *command[1:]], cwd=PROJECT, env=os.environ | settings):
            sys.exit(code)

    products = read(lakehouse / "Tables/products").sort_by("id")
    print(f"\nlakehouse/Tables/products has {len(products):,} rows. The first {SHOWN_ROWS}:\n")
    rows = [
        products.column_names,
        *(list(map(str, row.values())) for row in products[:SHOWN_ROWS].to_pylist()),
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  " + "  ".join(map(str.ljust, row, widths)).rstrip())

    audit = read(lakehouse / "Tables/pipeline_audit_log").sort_by("run_timestamp")
    print("\nThe run's row in lakehouse/Tables/pipeline_audit_log:\n")
    for name, value in audit[-1:].to_pylist()[0].items():
        print(f"  {name:<18}{'' if value is None else value}".rstrip())


def read(table: Path) -> pa.Table:
    delta = DeltaTable(table)
    return pa.table(delta.scan()).cast(pa.schema(delta.schema().to_arrow()))


if __name__ == "__main__":
    main()
