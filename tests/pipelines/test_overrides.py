"""Meltano's `schema`, `metadata` and `start_date`, through Meltano itself, with the tables read back."""

import json
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
import yaml

from lakehouse_sandbox.hub import Hub, serve_hub
from lakehouse_sandbox.server import Reply
from tests.support.meltano import Meltano

TEXT = {"type": ["string", "null"]}
JANUARY_31 = datetime(2026, 1, 31, 8, tzinfo=UTC)


@pytest.fixture
def run(tmp_path):
    """Runs an extractor that has these keys in meltano.yml, into a loader that quarantines."""
    meltano, path = Meltano(tmp_path), tmp_path / "meltano.yml"

    def run(name, **keys):
        project = yaml.safe_load(path.read_text())
        next(one for one in project["plugins"]["extractors"] if one["name"] == name).update(keys)
        project["plugins"]["loaders"][0]["config"]["on_invalid"] = "quarantine"
        path.write_text(yaml.safe_dump(project, sort_keys=False))
        return meltano.run("run", name, "target-lakehouse")

    return run


def rejected(lakehouse, table):
    return sorted(json.loads(row["record"])["id"] for row in lakehouse.rows(f"{table}_rejected", by="line"))


def test_rest(run, host, lakehouse):
    order = {
        "qty": 1,
        "freight": "32.38",
        "zip": 150,
        "to": {"seen_at": "2026-01-31"},
        "paid_at": "2026-01-31T08:00:00",
    }
    pages = {
        "orders": [order | {"id": 1}, order | {"id": 2, "qty": -1}, order | {"id": 3, "freight": "n/a"}],
        "more": [order | {"id": 4, "late field": "12"}],
    }
    asked = []

    def api(request):
        name = request.path.split("/")[-1]
        asked.append(request.params.get("since"))
        if name == "lines":
            return Reply([{"line": "1", "id": 1}, {"line": "2", "id": 1}])
        return Reply({"results": pages[name], "next": f"{url}/more" if name == "orders" else None})

    url = host(api)
    streams = [
        {"name": "orders", "primary_keys": ["id"], "replication_key": "paid_at", "replication_param": "since"},
        {"name": "lines", "parent": "orders", "path": "orders/{id}/lines", "parent_fields": {"order_id": "id"}},
    ]
    schema = {
        "*": {"*_at": {"format": "date-time"}},
        "orders": {
            "qty": {"minimum": 0},
            "freight": {"type": ["number", None], "precision": 8, "scale": 2},
            "zip": TEXT,
            "late field": {"type": ["integer", "null"]},
        },
        "lines": {"line": {"type": "integer"}, "order_id": TEXT},
    }
    config = {"base_url": url, "streams": streams, "start_date": date(2026, 1, 1)}
    metadata = {"lines": {"table-key-properties": ["order_id", "line"]}}
    run("tap-rest-paginated", config=config, schema=schema, metadata=metadata).ok()
    landed = {"qty": 1, "freight": Decimal("32.38"), "zip": "150", "paid_at": JANUARY_31}
    first, last = lakehouse.rows("orders")
    assert first.items() >= landed.items() and (last["id"], last["late_field"]) == (4, 12)
    assert json.loads(first["to"]) == {"seen_at": "2026-01-31T00:00:00+00:00"}
    assert rejected(lakehouse, "orders") == [2, 3]
    lines = {(row["order_id"], row["line"]) for row in lakehouse.rows("lines")}
    assert lines == {(order, line) for order in "1234" for line in (1, 2)}
    assert asked[0] == "2026-01-01T00:00:00Z"


def test_postgres(run, database, lakehouse):
    tables = ("whole", "changed", "logged")
    for table in tables:
        database.sql(
            f"CREATE TABLE {table} (id int PRIMARY KEY, price numeric(6,2), free numeric, code int, qty text, at date);"
            f"INSERT INTO {table} VALUES (1, 1.5, 1.25, 7, '12', '2026-01-31'), (2, -1, 1, 7, '1', '2026-01-31'), "
            "(3, 1, -1, 7, '1', '2026-01-31'), (4, 1, 1, 7, '007', '2026-01-31'), (5, 1, 1, 7, '1', '2020-01-01');"
        )
    database.sql(f"ALTER ROLE {database.role} REPLICATION; CREATE PUBLICATION lakehouse FOR TABLE logged")
    rules = {"price": {"minimum": 0}, "free": {"minimum": 0}, "code": {"type": "string"}, "qty": {"type": "integer"}}
    metadata = {
        "public-changed": {"replication-method": "INCREMENTAL", "replication-key": "at"},
        "public-logged": {"replication-method": "LOG_BASED"},
    }
    config = database.config | {"start_date": datetime(2026, 1, 1, tzinfo=UTC)}
    batches = config | {"batch_config": {"encoding": {"format": "parquet"}}}
    run("tap-inventory-postgres", config=batches, schema={"public-*": rules}, metadata=metadata).ok()
    row = {"id": 1, "price": Decimal("1.50"), "free": Decimal("1.25"), "code": "7", "qty": 12, "at": date(2026, 1, 31)}
    for table in tables:
        assert lakehouse.rows(f"public_{table}")[0].items() >= row.items()
        assert rejected(lakehouse, f"public_{table}") == [2, 3, 4]
    assert [lakehouse.ids(f"public_{table}") for table in tables] == [[1, 5], [1], [1, 5]]

    # A delete has only its key, and still passes types that admit no null.
    for table in tables:
        database.sql(f"DELETE FROM {table} WHERE id > 1; INSERT INTO {table} VALUES (6, 2, 2, 8, '3', '2026-02-01')")
    run("tap-inventory-postgres", config=config).ok()
    for table in tables:
        assert [(one["code"], one["qty"]) for one in lakehouse.rows(f"public_{table}")] == [("7", 12), ("8", 3)]


def test_event_hubs(run, lakehouse):
    with serve_hub(Hub(partitions=1)) as hub:
        sale = {"id": 1, "total": "9.50", "state": "paid", "sold_at": "2026-01-31T09:00:00+01:00"}
        hub.add(0, [json.dumps(one).encode() for one in (sale, sale | {"id": 2, "state": "lost"})])
        config = {"connection_string": hub.connection_string, "start_date": "3 days ago"}
        rules = {"total": {"type": "number"}, "state": {"enum": ["paid"]}, "sold_at": {"format": "date-time"}}
        run("tap-eventhub", config=config, schema={"sales": rules | {"_eh_*": {"description": "Position"}}}).ok()
    (row,) = lakehouse.rows("sales")
    assert (row["total"], row["sold_at"], rejected(lakehouse, "sales")) == (9.5, JANUARY_31, [2])
