"""tap-eventhub, with clocks that are a minute ahead for each byte in the file that the first argument names.

A short `timeout_seconds` would also run out where a busy machine has only held the tap up.
"""

import sys
import time
from pathlib import Path

from tap_eventhub.tap import TapEventhub

skipped, monotonic, wall = Path(sys.argv.pop(1)), time.monotonic, time.time
time.monotonic = lambda: monotonic() + 60 * skipped.stat().st_size
time.time = lambda: wall() + 60 * skipped.stat().st_size
TapEventhub.cli()
