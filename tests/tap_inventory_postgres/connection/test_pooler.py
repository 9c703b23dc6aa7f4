"""Through a real PgBouncer in transaction mode, whose server connections the tap shares with the application."""

import os
import re
import shutil
import subprocess
from contextlib import ExitStack, closing

import psycopg2
import pytest

from lakehouse_kit import in_background
from tap_inventory_postgres.connection.factory import SessionFactory
from tap_inventory_postgres.settings import TapSettings
from tests.support.database import BLOCKED, LOG, PASSWORD, closed_port
from tests.support.programs import missing, wait_for

SETTINGS = "SELECT pg_backend_pid(), array_agg(name || '=' || setting ORDER BY name) FROM pg_settings"


@pytest.fixture
def pooler(database, tmp_path):
    """Starts one with a pool of `size`, and returns its port."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin") or missing("PgBouncer")

    def start(size, *more):
        with closed_port() as port:
            pass
        (tmp_path / "users.txt").write_text(f'"{database.role}" "{PASSWORD}"')
        lines = ["[databases]", f"* = host=127.0.0.1 port={database.server.port}", "[pgbouncer]"]
        lines += ["listen_addr = 127.0.0.1", f"listen_port = {port}", "unix_socket_dir =", "auth_file = users.txt"]
        # With round robin, two transactions in a row never get the same server connection.
        lines += ["pool_mode = transaction", f"default_pool_size = {size}", "server_round_robin = 1", *more]
        (tmp_path / "pgbouncer.ini").write_text("\n".join(lines) + "\n")
        command = [program, *(["--user", "nobody"] if os.geteuid() == 0 else []), "pgbouncer.ini"]
        tmp_path.chmod(0o755)
        log = stack.enter_context((tmp_path / "pgbouncer.log").open("w"))
        stack.callback(stack.enter_context(subprocess.Popen(command, cwd=tmp_path, stderr=log)).kill)
        wait_for(lambda: "process up" in (tmp_path / "pgbouncer.log").read_text(), "PgBouncer")
        return port

    with ExitStack() as stack:
        yield start


def application(database, port):
    return database.session(port=port, user=database.role, password=PASSWORD)


def pooled_settings(database, port, size):
    """Of each server connection, as the application finds them."""
    clients = [application(database, port) for _ in range(size)]
    found = dict(client(f"BEGIN; {SETTINGS}")[0] for client in clients)
    for client in clients:
        client("COMMIT")
    return found


def test_every_load_is_right_and_leaves_nothing_on_the_pooled_connections(database, lakehouse, pooler):
    database.sql(f"""
        CREATE TABLE items (id int PRIMARY KEY, at timestamptz, span interval DEFAULT '1 day', n float8 DEFAULT pi());
        INSERT INTO items VALUES (1, '2024-01-02Z'); GRANT INSERT ON items TO {database.role};
        CREATE TABLE guarded AS SELECT generate_series(1, 3) AS id; ALTER TABLE guarded ENABLE ROW LEVEL SECURITY;
        CREATE POLICY one ON guarded USING (id = 1); ALTER ROLE {database.role} SET extra_float_digits = -9;
        ALTER ROLE {database.role} SET DateStyle = 'German'; ALTER ROLE {database.role} SET statement_timeout = '1h'""")
    port = pooler(3)
    before = pooled_settings(database, port, 3)
    rising = {"replication_key": "at", "primary_keys": ["id"], "where": "set_config('work_mem', '7MB', false) > ''"}
    streams = {"rising": rising | {"query": "TABLE items"}}
    settings = {"port": port, "streams": streams, "source_timezone": "Asia/Tokyo", "workers": 2}

    assert len(database.discover(**settings)["streams"]) == 3
    database.run("--test", **settings).failed("public-guarded", "BYPASSRLS")
    database.load(fails=True, **settings).failed("public-guarded", "BYPASSRLS")
    application(database, port)("INSERT INTO items VALUES (2, '2024-01-03Z')")
    result = database.load(fails=True, **settings)
    assert [result.receipt(name)["proof"] for name in ("public-items", "rising")] == ["source_count", "end_signal"]
    assert "shard" not in result.log
    for table in ("public_items", "rising"):
        landed = [(row["at"].day, row["span"], row["n"]) for row in lakehouse.rows(table)]
        assert landed == [(day, "P1D", 3.141592653589793) for day in (2, 3)]
    assert not lakehouse.has("public_guarded")
    direct, pooled = (set(one.receipt("public-items")["source_ids"]) for one in (database.run(), result))
    assert direct & pooled
    assert pooled_settings(database, port, 3) == before


@pytest.mark.parametrize("more", [[], ["ignore_startup_parameters = replication"]])
def test_log_based_asks_for_a_direct_connection_and_changes_nothing(owner, pooler, more):
    owner.sql("CREATE TABLE items (id int PRIMARY KEY)")
    port = pooler(1, *more)
    before = pooled_settings(owner, port, 1)
    result = owner.run(port=port, **LOG)
    version = re.search(r"PgBouncer (\d+)\.(\d+)", (owner.folder / "pgbouncer.log").read_text()).groups()
    if tuple(map(int, version)) < (1, 23):  # later ones pass replication connections on
        result.failed("LOG_BASED needs a direct connection")
        assert not owner.sql("SELECT FROM pg_publication")
    assert pooled_settings(owner, port, 1) == before


def test_pool_in_statement_mode_is_refused(database, pooler):
    database.sql("CREATE TABLE items (id int)")
    database.run(port=pooler(1, "pool_mode = statement")).failed("not in statement mode")


def test_full_pool_is_no_silent_link(database, pooler, monkeypatch):
    port = pooler(1)
    monkeypatch.setattr("tap_inventory_postgres.connection.session.PROBE_SECONDS", 1)
    with closing(SessionFactory(TapSettings(**database.config | {"port": port}))) as sessions:
        session = sessions.session()
        database.sql("SELECT pg_advisory_lock(1)")
        waiting = in_background(lambda: session.value("SELECT 'done' FROM pg_advisory_xact_lock(1)"))
        database.wait_until(BLOCKED)
        wait_for(session.may_be_working, "the pooler to let a second client in")
        database.sql("SELECT pg_advisory_unlock(1)")
        assert waiting.result() == "done"


def test_tap_cancels_its_own_query_and_never_the_applications(database, pooler):
    port = pooler(3)
    with closing(SessionFactory(TapSettings(**database.config | {"port": port}))) as sessions:
        session, app = sessions.session(), application(database, port)
        database.sql("SELECT pg_advisory_lock(1)")
        theirs = in_background(lambda: app("SELECT 'done' FROM pg_advisory_xact_lock(1)"))
        database.wait_until(BLOCKED)  # on the one server connection so far, which the tap has just used
        ours = in_background(lambda: session.value("SELECT 'ours' FROM pg_advisory_xact_lock(1)"))
        database.wait_until(f"{BLOCKED} AND query ~ 'ours'")
        wait_for(lambda: session.cancel() or ours.done(), "the cancel")
        assert isinstance(ours.exception().__cause__, psycopg2.errors.QueryCanceled)
        database.sql("SELECT pg_advisory_unlock(1)")
        assert theirs.result() == [("done",)]
