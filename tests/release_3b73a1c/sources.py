"""The sources as the release saw them, and the pipelines that read them. Both the writer and the tests use these."""

import json
from contextlib import contextmanager
from unittest import mock

from lakehouse_sandbox.api import products
from lakehouse_sandbox.hub import Hub, serve_hub
from lakehouse_sandbox.postgres import postgres
from lakehouse_sandbox.server import Reply
from tests.support.programs import json_file, run
from tests.support.singer import TEXT, activate, as_bytes, records, schema

HUB_CREATED_NS = 1_767_225_600 * 10**9
MASKS = {"public-customers": {"email": "md5(email)", "phone": None}}

# A new server gives its first tables the same OIDs each time. Servers of different versions start at different
# transaction ids, so the last statement brings them to the same one.
_TABLES = """
CREATE TABLE stock (id int PRIMARY KEY, on_hand int, unit_cost numeric(10, 2), changed timestamptz);
CREATE TABLE customers (id int PRIMARY KEY, name text, email text, phone text, changed timestamptz);
INSERT INTO stock SELECT n, 10 * n, n + 0.25, timestamptz '2026-01-01 00:00Z' + n * interval '1 h'
FROM generate_series(1, 4) AS n;
INSERT INTO customers SELECT id, 'Customer ' || id, id || '@shop.example', '555-010' || id, changed FROM stock;
DO $$ BEGIN WHILE txid_current() < 2000 LOOP COMMIT; END LOOP; END $$;
"""


class Shop:
    """An API with products, and with orders that have lines."""

    def __init__(self):
        self.products = products(5)
        self.lines = {1: [11, 12], 2: [21], 3: [31]}
        self.changed = {1: 100, 2: 200, 3: 300}
        self.paths = []

    def __call__(self, request):
        self.paths.append(request.path)
        match request.path.split("/")[1:]:
            case ["products"]:
                rows = self.products
            case ["orders"]:
                since = int(request.params.get("since", 0))
                rows = [{"id": order, "changed": at} for order, at in self.changed.items() if at > since]
            case ["orders", order, "lines"]:
                rows = [{"id": line} for line in self.lines[int(order)]]
        return Reply({"count": len(rows), "next": None, "results": rows})


@contextmanager
def database():
    with postgres() as server:
        server.sql(_TABLES)
        yield server


@contextmanager
def event_hub():
    with mock.patch("time.time_ns", lambda: HUB_CREATED_NS):
        hub = Hub(partitions=2)
        hub.add(0, sales([1, 2]))
        hub.add(1, sales([3]))
    with serve_hub(hub):
        yield hub


def sales(ids):
    return [b'{"id": %d}' % number for number in ids]


def plain_singer(version, ids):
    """A full table from a tap that sends no receipts."""
    return [schema("notes", ["id"], text=TEXT), records(ids, "notes", version, text="a"), activate(version, "notes")]


class Pipelines:
    """Runs the executables in `programs`. `folder` holds `lakehouse`, `raw` and `state`."""

    def __init__(self, programs, folder, scratch):
        self.programs, self.folder, self.scratch = programs, folder, scratch

    def target_command(self, **settings):
        config = json_file(self.scratch, {"uri": str(self.folder / "lakehouse")} | settings)
        return [self.programs / "target-lakehouse-delta", "--config", config]

    def load(self, *messages):
        return run(self.target_command(), as_bytes(messages))

    def extract(self, tap, config, *, with_state=True):
        state = self.folder / "state" / f"{tap}.json"
        arguments = ["--state", state] if with_state and state.exists() else []
        return run([self.programs / tap, "--config", json_file(self.scratch, config), *arguments]).ok()

    def sync(self, tap, config):
        """Extract, load and keep the state. Return the tap's result."""
        extracted = self.extract(tap, config)
        state = self.load(extracted.out).ok().out.splitlines()[-1]
        (self.folder / "state").mkdir(exist_ok=True)
        (self.folder / "state" / f"{tap}.json").write_text(json.dumps(json.loads(state), indent=1) + "\n")
        return extracted

    def rest_config(self, url):
        """A bookmark holds only for one address. So that is fixed, and the server at `url` responds as its proxy."""
        incremental = {"replication_key": "changed", "replication_param": "since", "lookback_seconds": 0}
        streams = [
            {"name": "products", "path": "products", "primary_keys": ["id"]},
            {"name": "orders", "path": "orders", "primary_keys": ["id"], **incremental},
            {"name": "lines", "parent": "orders", "path": "orders/{id}/lines", "primary_keys": ["id"]},
        ]
        return {
            "base_url": "http://shop.test",
            "proxy_url": url,
            "streams": streams,
            "raw_uri": str(self.folder / "raw"),
        }

    def sync_api(self, url):
        return self.sync("tap-rest-paginated", self.rest_config(url))

    def sync_database(self, server, stream_maps=MASKS):
        streams = {name: {"replication_key": "changed"} for name in ("public-stock", "public-customers")}
        config = {"sqlalchemy_url": server.url, "streams": streams, "stream_maps": stream_maps}
        return self.sync("tap-inventory-postgres", config)

    def sync_hub(self, hub):
        return self.sync("tap-eventhub", {"connection_string": hub.connection_string})
