"""Which server a table and a state belong to."""

from contextlib import closing, suppress
from dataclasses import replace

import psycopg2
import pytest

from lakehouse_sandbox.postgres import postgres
from tests.support.database import LOG, catalog_of
from tests.support.programs import wait_for

ITEMS = "CREATE TABLE items (id int PRIMARY KEY); INSERT INTO items VALUES (1), (2)"
RISING = {"streams": {"public-items": {"replication_key": "id", "lookback": 0}}}


def ids(result, stream="public-items"):
    return set(result.receipt(stream)["source_ids"])


@pytest.fixture
def start(tmp_path):
    """Servers that share a system identifier, as a backup's copies do. `recovered` starts a new timeline."""

    def started(port=0, *, recovered=False):
        (signal := tmp_path / "recovery.signal").touch()
        recovery = {"restore_command": "false", "hot_standby": "off"} if recovered else {}
        return postgres(port, recovery, [signal] if recovered else [], template=tmp_path / "template")

    return started


def test_same_server_passes_under_any_name_and_another_one_is_refused(database, lakehouse, start):
    database.sql(ITEMS)
    database.load(**RISING)
    database.load(host="localhost", **RISING)
    with start() as other:
        other.sql(f"CREATE DATABASE {database.name}")
        replace(other, database=database.name).sql(f"{ITEMS}, (0), (3)")
        result = database.run(port=other.port, user=other.user, password=other.password, **RISING).ok()
    assert (len(result.records), "its bookmark is from another server" in result.log) == (4, True)
    lakehouse.load(result.out).failed("public_items holds", "allow_new_source")
    assert lakehouse.ids("public_items") == [1, 2]


def test_failover_passes_but_a_recovered_clone_elsewhere_does_not(database, start):
    def read(server, **settings):
        wait_for(lambda: is_primary(server), "the recovery to end")
        server.sql(ITEMS)
        return database.run(sqlalchemy_url=server.url, **settings).ok()

    with start() as first:
        original = read(first, **RISING)
        logged = database.run(sqlalchemy_url=first.url, **LOG).ok().state
        with start(recovered=True) as clone:
            assert not ids(read(clone)) & ids(original)
            database.state = logged
            database.run(sqlalchemy_url=clone.url, **LOG).failed("the log of another server", "--full-refresh")
            assert clone.sql("SELECT count(*) FROM pg_replication_slots") == "0\n"
    database.state = original.state
    with start(first.port, recovered=True) as promoted:
        after = read(promoted, **RISING)
    assert len(ids(after) & ids(original)) == 1
    assert len(after.records) == 2  # the failover may have lost commits, so the bookmark is not trusted


def is_primary(server):
    with suppress(psycopg2.OperationalError), closing(psycopg2.connect(server.url)):
        return True


def test_address_stands_alone_where_the_role_may_not_read_the_system_identifier(database):
    database.sql(f"{ITEMS}; REVOKE EXECUTE ON FUNCTION pg_control_system FROM PUBLIC")
    result = database.run(catalog=catalog_of("public-items")).ok()
    assert "source_ids" not in result.messages[0]["value"]["bookmarks"]["public-items"]["extract"]
    assert len(ids(result)) == 1
    assert ids(result) == ids(database.run(host="localhost").ok())


def test_query_is_known_by_the_tables_that_it_reads(database):
    database.sql(f"{ITEMS}; CREATE TABLE others (LIKE items)")
    queries = {"first": "TABLE items", "edited": "SELECT id FROM items JOIN others USING (id)", "apart": "TABLE others"}
    result = database.run(streams={name: {"query": query} for name, query in queries.items()}).ok()
    assert ids(result, "public-items") == ids(result, "first") < ids(result, "edited")
    assert not ids(result, "first") & ids(result, "apart")
