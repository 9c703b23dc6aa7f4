"""DuckDB copies the inventory into Parquet, which then becomes a Delta table. It has no count, state or audit log."""

import os
import sys
from importlib.resources import files
from pathlib import Path

import duckdb
from deltalake import convert_to_deltalake

os.environ["RUST_LOG"] = "error"
folder, url = sys.argv[1:]
Path(folder).mkdir()
database = duckdb.connect(config={"autoinstall_known_extensions": False, "autoload_known_extensions": False})
extension = files("duckdb_extension_postgres_scanner") / f"extensions/v{duckdb.__version__}"
database.load_extension(str(extension / "postgres_scanner.duckdb_extension"))
database.execute(f"ATTACH '{url}' AS source (TYPE postgres, READ_ONLY)")
# A file for each thread is its fastest way.
database.execute(f"""COPY source.inventory."InventorySnapshot" TO '{folder}' (FORMAT parquet, PER_THREAD_OUTPUT)""")
convert_to_deltalake(folder)
