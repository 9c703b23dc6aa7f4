"""`lakehouse-sandbox`: keeps the sources up until Ctrl-C."""

import argparse
import sys
import time

from lakehouse_sandbox.api import shop
from lakehouse_sandbox.server import serve

API_PORT = 8765


def main() -> None:
    parser = argparse.ArgumentParser(description="Serve the sandbox's sources on loopback until Ctrl-C.")
    parser.add_argument("--api-port", type=int, default=API_PORT)
    port = parser.parse_args().api_port
    try:
        with serve(shop(), port) as url:
            print(f"The API is at {url}/products. Ctrl-C stops it. In another terminal, run:")
            print("  .venv/bin/meltano run tap-rest-paginated target-lakehouse", flush=True)
            while True:
                time.sleep(3600)
    except KeyboardInterrupt:
        pass
    except (OSError, OverflowError) as error:
        sys.exit(f"Cannot listen on port {port} ({error}). Pass --api-port, and set base_url to match.")
