"""`lakehouse-sandbox`: keeps the sources up until Ctrl-C."""

import argparse
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from lakehouse_sandbox.sources import sources

PORTS = {"api": 8765, "postgres": 8766, "hub": 8767}
_UP = """The sandbox is up, until Ctrl-C. In another terminal, run a job:

  .venv/bin/meltano run products       # {api}/products
  .venv/bin/meltano run inventory      # psql {postgres}
  .venv/bin/meltano run sales-events   # a sale each second"""


def main() -> None:
    parser = argparse.ArgumentParser(description="Serve the sandbox's sources on loopback until Ctrl-C.")
    for name, port in PORTS.items():
        parser.add_argument(f"--{name}-port", type=int, default=port)
    ports = vars(parser.parse_args())
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or PostgreSQL would outlive it
    try:
        with suppress(KeyboardInterrupt), sources(Path.cwd(), **ports) as up:
            print(_UP.format(api=up.api, postgres=up.postgres.url), flush=True)
            while True:
                time.sleep(1)
                up.sell(1)
    except (OSError, OverflowError, subprocess.CalledProcessError) as error:
        sys.exit(f"Cannot start the sandbox ({error}). If a port is taken, see --help, and edit meltano.yml to match.")
