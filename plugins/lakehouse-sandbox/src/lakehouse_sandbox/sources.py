"""Starts and fills all three sources."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from lakehouse_sandbox import inventory
from lakehouse_sandbox.api import shop
from lakehouse_sandbox.hub import Hub, serve_hub
from lakehouse_sandbox.postgres import Postgres, postgres
from lakehouse_sandbox.sales import SALES, send_sales
from lakehouse_sandbox.server import serve


class Sources(NamedTuple):
    api: str
    postgres: Postgres
    hub: Hub
    hub_file: Path

    def sell(self, count: int) -> None:
        send_sales(self.hub.connection_string, count)
        with self.hub.lock:
            content = pickle.dumps((self.hub.created, self.hub.partitions))
        self.hub_file.parent.mkdir(parents=True, exist_ok=True)
        (written := self.hub_file.with_suffix(".new")).write_bytes(content)
        written.replace(self.hub_file)


@contextmanager
def sources(project: Path, api_port: int = 0, postgres_port: int = 0, hub_port: int = 0) -> Iterator[Sources]:
    """The project keeps the hub's events and PostgreSQL's empty cluster, or each start would be a new source."""
    hub, hub_file = Hub(), project / ".meltano/sandbox-hub.pickle"
    if hub_file.exists():
        hub.created, hub.partitions = pickle.loads(hub_file.read_bytes())
    database = postgres(postgres_port, template=project / ".meltano/sandbox-postgres")
    with serve(shop(), api_port) as api, serve_hub(hub, hub_port), database as server:
        inventory.seed(server)
        up = Sources(api, server, hub, hub_file)
        up.sell(SALES)
        yield up
