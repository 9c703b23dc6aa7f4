"""LOG_BASED. After each load, the Delta table must equal the source."""

import contextlib
import json
import random
import re
import struct
import subprocess
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lakehouse_cli.project.log_parsing import errors_in
from lakehouse_kit import DELETED_AT, ConnectorError
from lakehouse_sandbox.postgres import postgres
from tap_inventory_postgres.change_log import pgoutput
from tests.support.database import BATCH, BLOCKED, COPYING, LOG, Database, catalog_of
from tests.support.programs import PIPES, finish

TOASTED = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 400) AS n)"


def sql_in(log, start):
    return re.search(f"{start} .*", log)[0]


def assert_mirrored(database, *tables):
    for table in tables:
        expected = [row for (row,) in database.sql(f"SELECT to_json(t) FROM {table} t ORDER BY id")]
        assert (table, database.lakehouse.rows(f"public_{table}")) == (table, expected)


def modes(result):
    return {stream[7:]: one["extract"]["mode"] for stream, one in result.state["bookmarks"].items() if "extract" in one}


def slot(database, column="confirmed_flush_lsn::text"):
    return database.sql(f"SELECT {column} FROM pg_replication_slots WHERE slot_name = %s", database.name)[0][0]


def test_every_kind_of_change_in_every_kind_of_table(owner, lakehouse):
    tables = {
        "plain": "(id int PRIMARY KEY, n int, body text)",
        "whole": "(id int PRIMARY KEY, n int, body text); ALTER TABLE whole REPLICA IDENTITY FULL",
        "keyless": "(id int, n int, body text); ALTER TABLE keyless REPLICA IDENTITY FULL",
        "computed": "(id int PRIMARY KEY, n int, body text, twice int GENERATED ALWAYS AS (2 * n) STORED)",
        "parted": "(id int PRIMARY KEY, n int, body text) PARTITION BY RANGE (id);"
        "CREATE TABLE low PARTITION OF parted FOR VALUES FROM (0) TO (10);"
        "CREATE TABLE high (body text, n int, id int NOT NULL); ALTER TABLE parted ATTACH PARTITION high DEFAULT",
    }
    settings = LOG | {"streams": {"public-keyless": {"primary_keys": ["id"]}}}
    for table, shape in tables.items():
        owner.sql(
            f"CREATE TABLE {table} {shape}; INSERT INTO {table} SELECT id, 0, {TOASTED} FROM generate_series(1, 5) id"
        )
    assert set(modes(owner.load(**settings)).values()) == {"snapshot"}
    assert_mirrored(owner, *tables)
    for table in tables:
        owner.sql(f"""
            DELETE FROM {table} WHERE id = 1; UPDATE {table} SET n = 1 WHERE id = 2;
            UPDATE {table} SET id = 30 WHERE id = 3;
            UPDATE {table} SET body = NULL WHERE id = 4; UPDATE {table} SET n = 2 WHERE id = 5;
            DELETE FROM {table} WHERE id = 5;
            INSERT INTO {table} VALUES (6, 0, ''); UPDATE {table} SET n = 1 WHERE id = 6;
            DELETE FROM {table} WHERE id = 6;
            INSERT INTO {table} VALUES (6, 3, 'again'), (7, 0, {TOASTED}); UPDATE {table} SET n = 4 WHERE id = 7""")
        owner.sql(f"BEGIN; DELETE FROM {table}; ROLLBACK")
    owner.sql("UPDATE keyless SET id = id + 1")  # briefly, two rows share a key
    assert set(modes(owner.load(**settings)).values()) == {"changes"}
    assert_mirrored(owner, *tables)
    assert all(row["verified"] for row in lakehouse.audit())


def test_what_the_log_cannot_say_takes_a_new_snapshot_of_that_table_only(owner):
    tables = ["steady", "emptied", "grown", "shrunk", "rewritten", "republished"]
    for table in tables:
        owner.sql(f"CREATE TABLE {table} (id int PRIMARY KEY, n int); INSERT INTO {table} VALUES (1, 1), (2, 2)")
    for table in ("parted", "detached", "fleeting"):
        owner.sql(f"""CREATE TABLE {table} (id int PRIMARY KEY) PARTITION BY LIST (id);
            CREATE TABLE {table}_1 PARTITION OF {table} FOR VALUES IN (1);
            CREATE TABLE {table}_rest PARTITION OF {table} DEFAULT; INSERT INTO {table} VALUES (1), (2)""")
    owner.sql("CREATE TYPE mood AS ENUM ('a'); CREATE TABLE labelled (id int PRIMARY KEY, mood mood DEFAULT 'a')")
    owner.sql("INSERT INTO labelled VALUES (1)")
    owner.load(**LOG)
    owner.sql("""TRUNCATE emptied; ALTER TABLE grown ADD more int DEFAULT 7; ALTER TABLE shrunk DROP n;
        ALTER TABLE rewritten ALTER n TYPE int USING n * 10; CREATE TABLE added AS SELECT 1 AS id;
        ALTER TABLE added ADD PRIMARY KEY (id); ALTER PUBLICATION lakehouse DROP TABLE republished""")
    owner.sql("""UPDATE republished SET n = 9; DROP TABLE parted_1; ALTER TYPE mood RENAME VALUE 'a' TO 'z';
        ALTER TABLE detached DETACH PARTITION detached_1; DELETE FROM detached_1;
        ALTER TABLE detached ATTACH PARTITION detached_1 FOR VALUES IN (1);
        CREATE TABLE gone PARTITION OF fleeting FOR VALUES IN (9); INSERT INTO fleeting VALUES (9); DROP TABLE gone""")
    tables += ["parted", "detached", "fleeting", "labelled", "added"]
    for step, expected in ((3, "snapshot"), (4, "changes")):
        for table in tables:
            owner.sql(f"INSERT INTO {table} VALUES ({step})")
        assert modes(owner.load(**LOG)) == dict.fromkeys(tables, expected) | {"steady": "changes"}
        assert_mirrored(owner, *tables)


def test_slot_is_confirmed_only_as_far_as_the_stored_state(owner):
    owner.sql("CREATE TABLE items (id int PRIMARY KEY); CREATE TABLE other (id int PRIMARY KEY)")
    catalog = catalog_of("public-items")
    owner.load(**LOG)
    first = owner.state
    owner.sql("INSERT INTO items VALUES (1); INSERT INTO other VALUES (1)")
    assert "retains" in owner.run(**LOG).ok().log  # and its output is lost
    assert slot(owner) == first["bookmarks"]["public-items"]["lsn"]
    owner.load(catalog=catalog, **LOG)
    assert_mirrored(owner, "items")

    owner.sql("INSERT INTO other VALUES (2)")  # `items` is idle, and must not hold the slot back
    owner.load(catalog=catalog, **LOG)
    stored = owner.state["bookmarks"]["public-items"]["lsn"]
    owner.run(catalog=catalog, **LOG).ok()
    assert slot(owner) == stored != first["bookmarks"]["public-items"]["lsn"]
    assert modes(owner.load(**LOG)) == {"items": "changes", "other": "snapshot"}
    assert_mirrored(owner, "items", "other")

    latest, owner.state = owner.state, first
    owner.run(**LOG).failed("the state is an old one", "--full-refresh")
    owner.sql("SELECT pg_drop_replication_slot(%s)", owner.name)
    owner.state = latest
    owner.load(fails=True, **LOG).failed("is gone", "--full-refresh")
    assert owner.lakehouse.last_audit("error_kind") == "reload_required"


def test_full_refresh_alone_replaces_a_slot_that_the_server_has_invalidated(tmp_path, lakehouse):
    settings = {"wal_level": "logical", "max_slot_wal_keep_size": "0"}
    with postgres(settings=settings) as server, Database(server, tmp_path, lakehouse) as database:
        database.sql(f"ALTER ROLE {database.role} SUPERUSER; CREATE TABLE items (id int PRIMARY KEY)")
        database.load(**LOG)
        for number in range(3):
            database.sql(f"INSERT INTO items VALUES ({number}); SELECT pg_switch_wal()")
        database.sql("CHECKPOINT")
        assert '"value":0,' in database.load(fails=True, **LOG).failed("has removed log", "--full-refresh").log
        assert (lakehouse.last_audit("error_kind"), slot(database, "wal_status")) == ("reload_required", "lost")
        database.state = None
        database.load(**LOG)
        database.sql("INSERT INTO items VALUES (3)")
        assert modes(database.load(**LOG)) == {"items": "changes"}
        assert_mirrored(database, "items")


def test_log_that_the_slot_retains_is_a_metric_of_each_run_and_test_even_if_it_fails(owner):
    def lag(result):
        points = [json.loads(text) for text in re.findall("METRIC: (.*replication_slot.*)", result.log)]
        values = [point.pop("value") for point in points]
        gauge = {"type": "gauge", "metric": "replication_slot_lag_bytes", "tags": {"slot": owner.name}}
        assert all(point == gauge for point in points)
        return values

    owner.sql("CREATE TABLE items (id int PRIMARY KEY)")
    owner.sql(f"ALTER TABLE items OWNER TO {owner.role}")
    assert lag(owner.run("--test", **LOG).ok()) == []
    [_] = lag(owner.load(**LOG))
    owner.sql("INSERT INTO items SELECT generate_series(1, 10000)")
    wrong = LOG | {"streams": {"public-items": {"where": "id > 0"}}}
    for arguments, settings in (["--test"], LOG), (["--test"], wrong), ([], wrong):
        result = owner.run(*arguments, **settings)
        [retained] = lag(result)
        assert 500_000 < retained <= slot(owner, "pg_current_wal_lsn() - restart_lsn")
        assert result.code == (settings is wrong)


def test_refusals_publish_nothing_and_print_the_sql(database):
    database.sql(f"""ALTER ROLE {database.role} REPLICATION;
        CREATE TABLE items (id int PRIMARY KEY); CREATE TABLE keyless (id int); CREATE VIEW seen AS SELECT 1 AS id;
        CREATE TABLE named (id int); CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE)""")
    result = database.run(streams={"public-named": {"primary_keys": ["id"]}}, **LOG)
    result.failed("'public-keyless': it has no primary key")
    result.failed("ALTER TABLE named REPLICA IDENTITY FULL;").failed("ALTER TABLE deferred REPLICA IDENTITY FULL;")
    assert not database.sql(
        "SELECT FROM pg_publication UNION ALL SELECT FROM pg_replication_slots WHERE database = %s", database.name
    )

    database.sql("DROP TABLE keyless, named, deferred; DROP VIEW seen")
    database.sql(sql_in(result.log, "CREATE PUBLICATION"))
    database.load(**LOG)
    database.sql("ALTER PUBLICATION lakehouse SET (publish = 'insert')")
    database.run(**LOG).failed("leaves changes out")


def test_problem_with_the_server_is_reported_also_when_every_table_has_failed(database):
    database.sql("CREATE TABLE items (id int PRIMARY KEY)")
    database.run("--test", **LOG).failed("cannot publish it").failed("REPLICATION;")


def test_slot_is_confirmed_also_when_every_table_fails(owner):
    owner.sql("CREATE TABLE items (id int); ALTER TABLE items REPLICA IDENTITY FULL")
    settings = LOG | {"streams": {"public-items": {"primary_keys": ["id"]}}}
    for _ in range(2):
        owner.state = owner.run(**settings).ok().state
        owner.sql("INSERT INTO items VALUES (1)")
    owner.run(**settings).failed("share one value")
    assert slot(owner) == owner.state["bookmarks"]["public-items"]["lsn"]


def test_sql_for_many_tables_is_whole_in_the_log_and_the_receipts_point_there(database):
    tables = [f"a_table_with_quite_a_long_name_{number}" for number in range(60)]
    database.sql(f"ALTER ROLE {database.role} REPLICATION")
    database.sql("; ".join(f"CREATE TABLE {table} (id int PRIMARY KEY)" for table in tables))
    result = database.run(**LOG).failed("cannot publish 60 tables")
    stored = result.receipt(f"public-{tables[0]}")["error"]
    assert ("PUBLICATION" in stored, "The tap's log" in stored) == (False, True)
    (as_doctor_shows_it,) = errors_in(result.log)
    database.sql(sql_in(as_doctor_shows_it, "CREATE PUBLICATION"))
    assert database.sql("SELECT count(*) FROM pg_publication_tables") == [(60,)]


def test_table_that_the_log_cannot_take_fails_alone_and_what_has_no_log_is_a_snapshot(owner, lakehouse):
    owner.sql("""CREATE TABLE items (id int PRIMARY KEY); INSERT INTO items VALUES (1), (2);
        CREATE TABLE doubled (id int); ALTER TABLE doubled REPLICA IDENTITY FULL;
        CREATE TABLE replaced (id int PRIMARY KEY); CREATE UNLOGGED TABLE unlogged AS TABLE items;
        CREATE VIEW seen AS TABLE items; CREATE MATERIALIZED VIEW unfilled AS TABLE items WITH NO DATA""")
    settings = LOG | {"streams": {"public-doubled": {"primary_keys": ["id"]}, "named": {"query": "TABLE items"}}}
    assert "'public-unfilled': skipped" in owner.load(**settings).log
    owner.sql("""DELETE FROM items WHERE id = 1; INSERT INTO doubled VALUES (1), (1); CREATE TABLE keyless (id int);
        DROP TABLE replaced; CREATE VIEW replaced AS TABLE items; CREATE VIEW broken AS SELECT 1 / 0 AS id;
        CREATE TABLE added (id int PRIMARY KEY); INSERT INTO added VALUES (5);
        RESET ROLE; CREATE TABLE theirs (id int PRIMARY KEY)""")
    result = owner.load(fails=True, **settings).failed("'public-keyless'", "primary key").failed("'public-broken'")
    result.failed("'public-theirs'", 'ADD TABLE "public"."theirs";').failed("'public-doubled'", "share one value")
    assert_mirrored(owner, "items", "added", "seen", "replaced", "unlogged")
    assert lakehouse.ids("named") == [2]
    proofs = {name: result.receipt(f"public-{name}").get("proof") for name in ("items", "added", "seen", "keyless")}
    assert proofs == {"items": "end_signal", "added": "source_count", "seen": "source_count", "keyless": None}
    assert "lsn" not in owner.state["bookmarks"]["public-replaced"]

    stored = owner.state["bookmarks"]["public-items"]["lsn"]
    assert owner.run(**settings).receipt("public-items")["mode"] == "changes"
    assert slot(owner) == stored  # the table that keeps failing does not hold it back


def test_deleted_row_keeps_its_last_values_through_a_later_snapshot(owner, lakehouse):
    owner.sql("CREATE TABLE items (id int PRIMARY KEY, name text, n int)")
    owner.sql("INSERT INTO items VALUES (1, 'ann', 10), (2, 'bob', 20), (3, 'cy', 30)")
    settings = LOG | {"target": {"hard_delete": False}}

    def rows():
        return [(*map(row.get, ("id", "name", "n")), bool(row[DELETED_AT])) for row in lakehouse.rows("public_items")]

    owner.load(**settings)
    owner.sql("UPDATE items SET n = 31 WHERE id = 3; INSERT INTO items VALUES (4, 'di', 40)")
    owner.sql("DELETE FROM items WHERE id > 1")
    owner.load(**settings)
    expected = [(1, "ann", 10, False), (2, "bob", 20, True), (3, "cy", 31, True), (4, "di", 40, True)]
    assert rows() == expected
    deleted_at = lakehouse.column(DELETED_AT, "public_items")
    owner.sql("VACUUM FULL items")
    assert modes(owner.load(**settings)) == {"items": "snapshot"}
    assert (rows(), lakehouse.column(DELETED_AT, "public_items")) == (expected, deleted_at)


def test_stream_maps_mask_changes_and_let_deletes_through(owner, lakehouse):
    owner.sql("CREATE TABLE items (id int PRIMARY KEY, ssn text, n int); INSERT INTO items VALUES (1, 'a', 1)")
    owner.sql("CREATE TABLE later (id int)")
    streams = {"public-later": {"replication_method": "FULL_TABLE"}}
    maps = {"public-items": {"id": "id * 10", "ssn": "ssn.upper()", "__else__": "__NULL__"}}
    log = owner.load(stream_maps=maps, streams=streams, **LOG).log
    assert log.index("'public-later': read") < log.index("Taking a snapshot")  # which would wait for its lock
    owner.sql("DROP TABLE later; INSERT INTO items VALUES (2, 'b', 2); DELETE FROM items WHERE id = 1")
    owner.load(stream_maps=maps, **LOG)
    assert lakehouse.rows("public_items") == [{"id": 20, "ssn": "B"}]
    owner.run(stream_maps={"public-items": {"__filter__": "n > 1"}}, **LOG).failed("__filter__")


def test_bookmarks_fall_only_on_the_ends_of_transactions(owner):
    owner.sql("CREATE TABLE items (id int PRIMARY KEY, body text)")
    owner.load(**LOG)
    for start in (0, 30_000):  # each larger than the tap's buffer
        owner.sql(f"INSERT INTO items SELECT n, repeat('x', 200) FROM generate_series({start}, {start + 29_999}) AS n")
    owner.sql("DELETE FROM items WHERE id = 1; UPDATE items SET id = -2, body = NULL WHERE id = 2")
    result = owner.load(**LOG, **BATCH)
    states = [
        message["value"]["bookmarks"]["public-items"] for message in result.messages if message["type"] == "STATE"
    ]
    assert sorted({state["extract"]["rows"] for state in states}) == [0, 30_000, 60_000, 60_003]
    assert_mirrored(owner, "items")


def test_column_that_is_dropped_while_the_log_is_read_takes_a_new_snapshot(owner):
    owner.sql("CREATE TABLE items (id int PRIMARY KEY, n int, twice int GENERATED ALWAYS AS (2 * id) STORED)")
    owner.state = owner.run(**LOG).ok().state
    owner.sql("INSERT INTO items VALUES (1, 1)")
    migration = owner.session()
    migration("BEGIN; ALTER TABLE items DROP n")
    process = owner.start(**LOG)
    owner.wait_until(f"{COPYING} AND {BLOCKED}")  # it reads the row by its key
    migration("COMMIT")
    result = finish(process).ok()
    assert (modes(result), result.records) == ({"items": "snapshot"}, [{"id": 1, "twice": 2}])


def random_transactions(sql, pick, stop):
    while not stop.wait(0.01):
        statements = []
        for _ in range(pick.randint(1, 6)):
            table, id, other = pick.choice(["plain", "keyless"]), pick.randrange(40), pick.randrange(40)
            is_free = f"NOT EXISTS (SELECT FROM {table} WHERE id = {other})"
            choices = {
                f"INSERT INTO {table} SELECT {other}, 0, {pick.choice([TOASTED, 'NULL'])} WHERE {is_free}": 60,
                f"UPDATE {table} SET n = n + 1 WHERE id % 5 = {id % 5}": 40,
                f"UPDATE {table} SET id = {other} WHERE id = {id} AND {is_free}": 30,
                f"UPDATE {table} SET body = {TOASTED} || n WHERE id = {id}": 20,
                f"DELETE FROM {table} WHERE id = {id}": 30,
                "TRUNCATE keyless": 0.05,
            }
            statements += pick.choices(list(choices), list(choices.values()))
        sql(f"BEGIN; {'; '.join(statements)}; {pick.choice(['COMMIT'] * 9 + ['ROLLBACK'])}")


def test_random_transactions_and_kills_end_in_an_equal_table(owner, lakehouse):
    owner.sql("""CREATE TABLE plain (id int PRIMARY KEY, n int, body text);
        CREATE TABLE keyless (LIKE plain); ALTER TABLE keyless REPLICA IDENTITY FULL;
        INSERT INTO plain VALUES (100, 0)""")
    settings = LOG | {"streams": {"public-keyless": {"primary_keys": ["id"]}}}
    pick, stop = random.Random(7), threading.Event()
    writer = threading.Thread(target=random_transactions, args=(owner.session(), random.Random(8), stop))
    writer.start()
    try:
        for victim in ["tap", None, "target", "tap", None, "both"]:
            tap = owner.start(**settings)
            target = subprocess.Popen(lakehouse.command(max_commit_interval=0.01), **PIPES | {"stdin": tap.stdout})
            tap.stdout.close()
            tap.stderr.readline()  # it has connected
            time.sleep(pick.uniform(0, 0.25))
            for process in {"tap": [tap], "target": [target], "both": [tap, target], None: []}[victim]:
                process.kill()
            loaded = finish(target)
            owner.keep_state(loaded.out)
            with tap.stderr:
                log = tap.stderr.read()
            codes = (tap.wait(), loaded.code)
            assert victim or codes == (0, 0), (log, loaded.log)
    finally:
        stop.set(), writer.join()
    owner.sql("UPDATE plain SET n = n + 1 WHERE id = 100")
    owner.load(**settings)
    assert_mirrored(owner, "plain", "keyless")
    assert any(row["rows_updated"] for row in lakehouse.audit())


def encoded(row):
    symbols = {None: b"n", pgoutput.Absent.UNCHANGED: b"u"}
    return struct.pack(">H", len(row)) + b"".join(
        symbols.get(one) or b"t" + struct.pack(">I", len(one)) + one for one in row
    )


ROWS = st.lists(st.none() | st.just(pgoutput.Absent.UNCHANGED) | st.binary(max_size=6), max_size=4)
LAYOUT = b"R\0\0\0\x07public\0items\0d\0\x01\x01id\0\0\0\0\x17\xff\xff\xff\xff"


@given(ROWS, ROWS, st.data())
def test_decoder_takes_whole_messages_only_and_fails_clearly_on_any_bytes(old, new, data):
    update = b"U\0\0\0\x07O" + encoded(old) + b"N" + encoded(new)
    assert pgoutput.decode(update) == (7, old, new)
    assert pgoutput.decode(LAYOUT) == (7, [(b"id", 23, -1, True)])
    whole = data.draw(st.sampled_from([update, LAYOUT, b"B" + bytes(20), b"C" + bytes(25), b"T\0\0\0\1\0\0\0\0\7"]))
    at = data.draw(st.integers(0, len(whole) - 1))
    for broken in (whole[:at], whole + b"\0"):
        with pytest.raises(ConnectorError, match="not pgoutput's"):
            pgoutput.decode(broken)
    with contextlib.suppress(ConnectorError):  # any other error fails the test
        pgoutput.decode(whole[:at] + data.draw(st.binary(min_size=1)) + whole[at + 1 :])
