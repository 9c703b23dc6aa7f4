"""`lakehouse run` beside the `meltano run` that it wraps."""

from lakehouse_sandbox.inventory import ROWS
from lakehouse_sandbox.postgres import postgres
from tests.benchmarks.measure import measure, typical
from tests.benchmarks.reconcile import load_inventory
from tests.support.programs import BIN, Lakehouse


def run(folder, report):
    with postgres() as server:
        load_inventory(folder, server)
        commands = {"meltano": "--cwd", "lakehouse": "--project"}
        turns = [
            [measure([BIN / name, at, folder, "run", "inventory"]) for name, at in commands.items()] for _ in range(5)
        ]
    assert [row["rows_transferred"] for row in Lakehouse(folder).audit()] == [ROWS] * 11
    plain, wrapped = map(typical, zip(*turns, strict=True))
    report.cost("meltano run inventory", plain)
    report.cost("lakehouse run inventory", wrapped)
    report.goal("added", wrapped.seconds - plain.seconds, " s", at_most=0.3)
