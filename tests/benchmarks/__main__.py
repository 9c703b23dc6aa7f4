"""`make bench`, or `make bench ONLY=name`. A workload is a module with `run(folder, report)`."""

import sys
import tempfile
from pathlib import Path

from tests.benchmarks import records_to_delta
from tests.benchmarks.measure import Report

WORKLOADS = {"records_to_delta": records_to_delta}

report = Report()
for name in sys.argv[1:] or WORKLOADS:
    if name not in WORKLOADS:
        sys.exit(f"There is no workload {name!r}. Choose from: {', '.join(WORKLOADS)}.")
    with tempfile.TemporaryDirectory() as folder:
        WORKLOADS[name].run(Path(folder), report)
sys.exit(bool(report.missed))
