"""Times whole processes, and reports their figures against the goals."""

import os
import statistics
import subprocess
import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float


# A child's peak memory starts from its parent's, so a small process stands between this one and the command.
_LAUNCHER = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss / (1024**2 if sys.platform == "darwin" else 1024))
sys.exit(os.waitstatus_to_exitcode(status))
"""


def measure(command, stdin):
    os.sync()  # or writing out the input file would take a core from the command
    with stdin.open("rb") as source:
        done = subprocess.run([sys.executable, "-c", _LAUNCHER, *command], stdin=source, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return Cost(*map(float, done.stdout.split()))


def typical(costs):
    """The median time and the highest memory."""
    return Cost(statistics.median(cost.seconds for cost in costs), max(cost.megabytes for cost in costs))


class Report:
    def __init__(self):
        self.missed = 0

    def cost(self, name, cost):
        print(f"{name:<58}{cost.seconds:>8.2f} s{cost.megabytes:>7.0f} MB", flush=True)

    def goal(self, name, value, unit, at_least=0, at_most=float("inf")):
        met = at_least <= value <= at_most
        self.missed += not met
        bound = f"at least {at_least}" if at_least else f"at most {at_most}"
        print(f"  {name}: {value:.1f}{unit} ({bound}: {'met' if met else 'MISSED'})", flush=True)
