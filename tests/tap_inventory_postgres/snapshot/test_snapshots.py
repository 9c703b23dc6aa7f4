import hashlib
import signal
from contextlib import closing
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from lakehouse_sandbox import inventory
from lakehouse_sandbox.postgres import postgres
from tap_inventory_postgres.connection.factory import SessionFactory
from tap_inventory_postgres.settings import TapSettings
from tests.support.database import BATCH, BLOCKED, COPYING, catalog_of, closed_port, metadata
from tests.support.meltano import Meltano
from tests.support.peers import peer
from tests.support.programs import finish, json_file, run, wait_for

ITEMS = "CREATE TABLE items (id int PRIMARY KEY, ssn text, cost numeric(10,2)); INSERT INTO items VALUES (1, 'x', 1.5);"
# Larger than the pipe and the tap's buffers, so that the tap is still reading it while nobody reads the tap.
LARGE = "CREATE VIEW a_large AS SELECT n AS id, repeat('x', 1000) AS text FROM generate_series(1, 40000) AS n;"


def test_discovery_lists_every_kind_of_relation_and_all_of_them_load(database, lakehouse):
    database.sql(f"""{ITEMS}
        CREATE VIEW seen AS SELECT id FROM items; CREATE MATERIALIZED VIEW kept AS SELECT id FROM items;
        CREATE TABLE parts (id int NOT NULL UNIQUE) PARTITION BY LIST (id);
        CREATE TABLE parts_1 PARTITION OF parts DEFAULT; INSERT INTO parts VALUES (1);
        CREATE TABLE empty (id int, cost numeric(10,2));
        CREATE TABLE "a""b'; --%s" AS SELECT 1 AS id, 2 AS "x"", 3 %s";
        CREATE TABLE secret (id int); REVOKE ALL ON secret FROM {database.role};
        CREATE TABLE half AS SELECT 1 AS id, 'x' AS ssn; REVOKE ALL ON half FROM {database.role};
        GRANT SELECT (id) ON half TO {database.role}""")
    streams = {"totals": {"query": "SELECT id, cost, sum(cost) AS total FROM items GROUP BY id -- by id\n;"}}
    catalog = database.discover(streams=streams)
    entries = {entry["tap_stream_id"]: entry for entry in catalog["streams"]}
    tables = ["a\"b'; --%s", "empty", "half", "items", "kept", "parts", "seen"]
    assert list(entries) == [*(f"public-{table}" for table in tables), "totals"]
    assert [entries[f"public-{name}"]["key_properties"] for name in ("items", "parts", "seen")] == [["id"], [], []]
    assert entries["public-items"]["schema"]["properties"]["cost"].items() >= {"precision": 10, "scale": 2}.items()
    assert metadata(catalog, "public-items", "cost")["sql-datatype"] == "numeric(10,2)"
    assert metadata(catalog, "public-kept")["is-view"]

    database.load(catalog=catalog, streams=streams)
    for table in ("public_half", "public_kept", "public_parts", "public_seen"):
        assert lakehouse.rows(table) == [{"id": 1}]
    assert list(lakehouse.rows("public_a_b______s")[0].values()) == [1, 2]
    assert (lakehouse.rows("public_empty"), lakehouse.types("public_empty")["cost"]) == ([], "decimal(10,2)")
    assert lakehouse.types("totals") == {"id": "long", "cost": "decimal(10,2)", "total": "decimal(38,2)"}
    audit = lakehouse.audit()
    assert all(row["verified"] and row["source_rows"] == row["rows_transferred"] for row in audit)
    assert {"public.items", "totals"} < {row["source_table"] for row in audit}


def test_capped_run_then_filter_in_the_sources_zone_then_empty_table(database, lakehouse):
    database.sql(f"{ITEMS} INSERT INTO items SELECT generate_series(2, 9)")
    database.sql("ALTER TABLE items ADD at timestamp DEFAULT '2024-07-01 12:00'")
    database.sql("ALTER TABLE items ADD old timestamptz DEFAULT '1880-01-01Z'")
    assert database.load(max_record_count=3).receipt("public-items")["status"] == "partial"
    assert (len(lakehouse.ids("public_items")), lakehouse.last_audit("verified")) == (3, False)
    options = {"public-items": {"custom_where_clauses": ["id < 7", "id <> 2", "at = '2024-07-01 10:00Z'::timestamptz"]}}
    streams = {"public-items": {"where": "id % 2 = 0 OR id = 1 -- some"}}
    database.load(streams=streams, stream_options=options, source_timezone="Europe/Oslo")
    first = lakehouse.rows("public_items")[0]
    assert (first["at"], first["old"]) == (datetime(2024, 7, 1, 10, tzinfo=UTC), datetime(1880, 1, 1, tzinfo=UTC))
    assert (lakehouse.ids("public_items"), lakehouse.last_audit("source_rows")) == ([1, 4, 6], 3)
    database.sql("TRUNCATE items")
    database.load()
    assert (lakehouse.ids("public_items"), lakehouse.last_audit("source_rows", "verified")) == ([], (0, True))


def test_each_stream_that_cannot_be_read_says_why_and_spares_the_others(database, lakehouse):
    database.sql(f"""{ITEMS}
        CREATE TABLE secret (id int); REVOKE ALL ON secret FROM {database.role};
        CREATE TABLE guarded AS SELECT 1 AS id; ALTER TABLE guarded ENABLE ROW LEVEL SECURITY;
        CREATE TABLE filtered (id int); CREATE SEQUENCE numbers; GRANT USAGE ON numbers TO {database.role}""")
    streams = {
        "public-secret": {},
        "public-itmes": {},
        "public-filtered": {"where": "idd > 1"},
        "a_divides": {"query": "SELECT 1 / (n - 90000) AS id FROM generate_series(1, 100000) AS n"},
        "a_twice": {"query": "SELECT 1 AS id, 2 AS id"},
        "a_varies": {"query": "SELECT n FROM generate_series(1, 2 + (current_query() ^@ 'COPY')::int) AS n"},
        "a_writes": {"query": "SELECT nextval('numbers')"},
    }
    result = database.load(streams=streams, fails=True)
    result.failed("public-secret", f'GRANT SELECT ON "public"."secret" TO "{database.role}"')
    result.failed("public-itmes", "Did you mean 'public-items'").failed("public-filtered", "idd")
    result.failed("public-guarded", "BYPASSRLS").failed("a_divides", "division by zero")
    result.failed("a_twice", "AS").failed("a_varies", "counted").failed("a_writes", "only reads")
    assert [row["stream"] for row in lakehouse.audit() if row["execution_status"] == "Succeeded"] == ["public-items"]


def test_materialized_view_that_is_not_populated_is_skipped_and_its_table_stays(database, lakehouse):
    database.sql(f"{ITEMS} CREATE MATERIALIZED VIEW kept AS SELECT id FROM items")
    assert database.load().receipt("public-kept")["proof"] == "source_count"
    database.sql("REFRESH MATERIALIZED VIEW kept WITH NO DATA")
    log = database.load(catalog=catalog_of("public-items", "public-kept")).log
    assert any("WARNING" in line and "REFRESH MATERIALIZED VIEW" in line for line in log.splitlines())
    skipped = [row for row in lakehouse.audit() if row["stream"] == "public-kept"][-1]
    assert (lakehouse.ids("public_kept"), skipped["verified"], "skipped" in skipped["note"]) == ([1], False, True)


def test_timeouts_of_the_role_are_lifted_in_every_kind_of_session(owner):
    owner.sql(
        f"CREATE VIEW slow AS SELECT 1 AS id FROM pg_sleep(1.1); ALTER ROLE {owner.role} SET statement_timeout = '1s'"
    )
    assert owner.run().ok().records == [{"id": 1}]
    timeouts = "FROM pg_settings WHERE name ~ '^(statement|idle_.*session|transaction)_timeout$'"
    for (timeout,) in owner.sql(f"SELECT name {timeouts}"):
        owner.sql(f"ALTER ROLE {owner.role} SET {timeout} = '1h'")
    with closing(SessionFactory(TapSettings(**owner.config))) as sessions:
        between, inside, replication = sessions.session(), sessions.session(), sessions.replication_session()
        inside.begin()
        assert [one.value(f"SELECT max(setting) {timeouts}") for one in (between, inside, replication)] == ["0"] * 3


def test_all_tables_come_from_one_snapshot_and_cannot_be_truncated_under_it(database):
    database.sql(ITEMS + LARGE)
    process = database.start()
    database.wait_until(COPYING)
    database.sql("INSERT INTO items VALUES (2)")
    with pytest.raises(Exception, match="lock"):
        database.sql("SET LOCAL lock_timeout = 50; TRUNCATE items")
    result = finish(process).ok()
    assert (result.receipt("public-items")["rows"], result.receipt("public-items")["source_rows"]) == (1, 1)


@pytest.mark.parametrize(
    "reload",
    [
        "TRUNCATE items; INSERT INTO items VALUES (7)",
        "ALTER TABLE items RENAME TO old; ALTER TABLE staged RENAME TO items; INSERT INTO items VALUES (7)",
    ],
)
def test_table_that_is_reloaded_as_the_run_starts_does_not_look_empty(database, reload):
    database.sql(f"{ITEMS} CREATE TABLE staged (LIKE items)")
    writer = database.session()
    writer(f"BEGIN; {reload}")
    process = database.start(catalog=catalog_of("public-items"))
    database.wait_until(BLOCKED)
    writer("COMMIT")
    assert [record["id"] for record in finish(process).ok().records] == [7]


def test_broken_run_leaves_the_table(database, lakehouse):
    database.sql(LARGE)
    database.load(streams={"public-a_large": {"where": "id < 3"}})
    for cause in ("connection to the server was lost", "SIGTERM"):
        process = database.start()
        backend = database.wait_until(COPYING)
        start = process.stdout.read(1000)
        process.terminate() if cause == "SIGTERM" else database.sql("SELECT pg_terminate_backend(%s)", backend)
        lakehouse.load(start + finish(process).failed(cause).out).failed(cause)
        assert (lakehouse.ids("public_a_large"), lakehouse.last_audit("execution_status")) == ([1, 2], "Failed")


def test_signal_is_heard_while_the_server_makes_the_tap_wait(database):
    database.sql(ITEMS)
    database.session()("BEGIN; LOCK items")
    process = database.start()
    backend = database.wait_until(BLOCKED)
    process.terminate()
    result = finish(process)
    assert (result.code, result.receipt("public-items")["status"]) == (128 + signal.SIGTERM, "failed")
    wait_for(lambda: not database.sql("SELECT FROM pg_locks WHERE pid = %s", backend), "the query to be cancelled")


def test_old_catalog_follows_the_columns_and_never_reads_a_deselected_one(database, lakehouse):
    database.sql(ITEMS)
    catalog = database.discover()
    metadata(catalog, "public-items", "ssn")["selected"] = False
    database.sql("ALTER TABLE items DROP cost, ADD note text DEFAULT 'new'")
    database.load(catalog=catalog)
    assert lakehouse.rows("public_items") == [{"id": 1, "note": "new"}]
    database.sql(f"REVOKE ALL ON items FROM {database.role}; GRANT SELECT (id, note) ON items TO {database.role}")
    assert database.run(catalog=catalog).ok().records == [{"id": 1, "note": "new"}]
    database.sql(f"ALTER TABLE items RENAME ssn TO tax_id; GRANT SELECT ON items TO {database.role}")
    assert b"tax_id" not in database.run(catalog=catalog).ok().out


def test_deselected_column_stays_hidden_in_a_test_and_under_a_new_name(database, lakehouse, monkeypatch):
    database.sql("CREATE TABLE items (id int, ssn text NOT NULL UNIQUE, _sdc_deleted_at date)")
    database.sql("INSERT INTO items VALUES (1, 'hidden', '2024-01-01')")
    catalog = database.discover()
    metadata(catalog, "public-items", "ssn")["selected"] = False
    assert "hidden" not in repr(database.run("--test").ok())
    database.load(catalog=catalog)
    database.sql("ALTER TABLE items RENAME ssn TO tax_id")
    assert "'tax_id' is withheld" in database.load().log
    assert b"hidden" not in database.run().ok().out
    assert lakehouse.rows("public_items") == [{"id": 1, "_sdc_deleted_at": date(2024, 1, 1)}]
    metadata(catalog, "public-items", "ssn")["selected"] = "false"
    database.run(catalog=catalog).failed("catalog", "selected")
    monkeypatch.setenv("MELTANO_EXTRACT__SELECT", '["*.*", "!public-items.Tax_ID"]')
    database.run().failed("'tax_id'", "case")


def test_select_hides_a_column_also_with_no_catalog(database, monkeypatch):
    database.sql(ITEMS)
    monkeypatch.setenv("MELTANO_EXTRACT__SELECT", '["*.*", "!public-items.ssn"]')
    assert [list(record) for record in database.run().ok().records] == [["id", "cost"]]


def test_stream_maps_hold_in_batch_files(database, lakehouse):
    database.sql(f"{ITEMS} INSERT INTO items VALUES (2, 'y', 2)")
    maps = {
        "public-items": {
            "__alias__": "masked",
            "__filter__": "id == 1",
            "ssn": "md5(ssn)",
            "price": "cost",
            "cost": None,
        }
    }
    result = database.load(stream_maps=maps, target={"delete_batch_files": True}, **BATCH)
    assert ([message["type"] for message in result.messages].count("BATCH"), result.records) == (1, [])
    assert lakehouse.rows("masked") == [{"id": 1, "ssn": hashlib.md5(b"x").hexdigest(), "price": Decimal("1.5")}]
    assert (lakehouse.types("masked")["price"], lakehouse.last_audit("verified")) == ("decimal(10,2)", True)
    assert not list(database.folder.glob("lakehouse-batch-*"))


def test_records_load_into_meltanolabs_target_postgres(database, tmp_path):
    database.sql(f"""{ITEMS} ALTER TABLE items ADD at timestamptz DEFAULT '2024-01-01 01:02:03.5Z',
        ADD day date DEFAULT '2024-02-29', ADD tags jsonb DEFAULT '{{"a": 1}}', ADD total numeric DEFAULT 1e30 + 0.1;
        INSERT INTO items (id, ssn) VALUES (2, ''), (3, NULL)""")
    config = {"sqlalchemy_url": database.server.url.replace("postgresql", "postgresql+psycopg", 1)}
    target = [peer("meltanolabs-target-postgres") / "target-postgres", "--config"]
    run([*target, json_file(tmp_path, config | {"default_target_schema": "copy"})], database.run().ok().out).ok()
    query = "SELECT id, ssn, cost, at::timestamptz, day, tags::jsonb, total::numeric FROM {}.items ORDER BY id"
    assert database.sql(query.format("copy")) == database.sql(query.format("public"))


def test_inventory_job_under_meltano_with_a_cached_catalog_and_then_a_dead_server(lakehouse, tmp_path):
    meltano, table = Meltano(tmp_path), "inventory_InventorySnapshot"
    project, line = tmp_path / "meltano.yml", "- name: tap-inventory-postgres\n"
    project.write_text(project.read_text().replace(line, f"{line}      pip_url: unused\n"))  # or nothing is cached
    with postgres(packaged=True) as server:  # as on a machine that has no PostgreSQL
        inventory.seed(server, 120)
        env = {
            "TAP_INVENTORY_POSTGRES_PORT": str(server.port),
            "TAP_INVENTORY_BATCH__USE_CACHED_CATALOG": "true",
            "TAP_INVENTORY_BATCH__SELECT": '["inventory-*.*", "!*.*_cost"]',
        }
        meltano.run("run", "--no-install", "inventory", **env).ok()
        server.sql(f"ALTER TABLE {inventory.TABLE} DROP product_name, ADD bin int, ADD landed_cost int")
        assert "Running catalog discovery" not in meltano.run("run", "--no-install", "inventory", **env).ok().log
    assert list(lakehouse.types(table)) == ["sku_id", "warehouse_code", "stock_on_hand", "last_updated", "bin"]
    columns = ("source_table", "source_rows", "rows_transferred", "verified")
    assert lakehouse.last_audit(*columns) == ("inventory.InventorySnapshot", 120, 120, True)

    with closed_port() as port:
        env["TAP_INVENTORY_POSTGRES_PORT"] = str(port)
        assert meltano.run("run", "--no-install", "--refresh-catalog", "inventory", **env).code != 0
    assert lakehouse.last_audit("error").startswith("Network: ")
    assert lakehouse.delta(table).version() == 1
