"""Hundreds of small PostgreSQL tables in one run: how much of the tap's output is STATE."""

from lakehouse_sandbox.postgres import postgres
from tests.benchmarks.measure import measure
from tests.support.programs import BIN, Lakehouse, json_file

ROWS = 100


def run(folder, report):
    lakehouse, output, sizes = Lakehouse(folder), folder / "output", {}
    with postgres() as server:
        source = {name: getattr(server, name) for name in ("host", "port", "user", "password", "database")}
        tap = [BIN / "tap-inventory-postgres", "--config", json_file(folder, source)]
        rows = f"SELECT n AS id, 'name ' || n AS name FROM generate_series(1, {ROWS}) AS n"
        for tables in (100, 300):
            server.sql("".join(f"CREATE TABLE t{n} AS {rows};" for n in range(max(sizes, default=0), tables)))
            report.cost(f"{tables} tables of {ROWS} rows, the tap", measure(tap, output=output))
            lines = output.read_bytes().splitlines()
            sizes[tables] = sum(len(line) for line in lines if line.startswith(b'{"type":"STATE"'))
    report.cost(f"300 tables of {ROWS} rows, the target", measure(lakehouse.command(), stdin=output))
    assert [(row["execution_status"], row["rows_inserted"]) for row in lakehouse.audit()] == [("Succeeded", ROWS)] * 300
    assert lakehouse.ids("public_t299") == list(range(1, ROWS + 1))
    report.goal("STATE", sizes[300] / 1e6, " MB", at_most=1.5)
    report.goal("against 100 tables", sizes[300] / sizes[100], "x", at_most=4)
