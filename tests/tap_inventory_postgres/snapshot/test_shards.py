"""Parallel reads. `workers` is set, so that small tables are split too."""

import re
import signal
from concurrent.futures import wait
from pathlib import Path

import psutil
import pytest
from pyarrow import parquet

from lakehouse_kit import in_background
from tests.support.database import BATCH, COPYING, metadata
from tests.support.programs import finish, wait_for

ITEMS = """
CREATE TABLE items (id int PRIMARY KEY, ssn text, email text, cost numeric(10,2), day date, ratio float8);
INSERT INTO items SELECT n, 'hidden' || n, 'masked' || n, n / 4.0, date '2024-01-01' + n, n
    FROM generate_series(1, 3000) AS n;
"""
# A filter that has no function in its text, and yet makes each worker wait.
STALLING = """
CREATE FUNCTION stall(int, int) RETURNS bool LANGUAGE plpgsql AS $$ BEGIN
    IF $1 % 1000 = 900 AND current_setting('application_name') ~ 'worker' THEN PERFORM pg_sleep(300); END IF;
    RETURN true; END $$;
CREATE OPERATOR ### (LEFTARG = int, RIGHTARG = int, FUNCTION = stall);
"""
STALLED = {"streams": {"public-items": {"where": "id ### 0"}}, "workers": 2}
FALLBACK = "the tap reads it itself"


def wide(name, rows=1500):
    """Over 1 MB, so that it is worth a worker."""
    return f"CREATE TABLE {name} AS SELECT n AS id, repeat('x', 900) AS text FROM generate_series(1, {rows}) AS n;"


def shards(result):
    """How many shards each table was read in."""
    return {name: int(count) for name, count in re.findall(r"'public-(\w+)': it is read in (\d+)", result.log)}


def backends(database):
    return database.sql("SELECT pid, wait_event FROM pg_stat_activity WHERE usename = %s", database.role)


def files_of(result):
    return [url.removeprefix("file://") for one in result.messages for url in one.get("manifest", ())]


def test_shards_give_the_same_output_as_one_reader_and_no_hidden_value_reaches_a_file(database, lakehouse):
    database.sql(f"{ITEMS} UPDATE items SET ratio = 'NaN' WHERE id = 2900")
    catalog = database.discover()
    metadata(catalog, "public-items", "ssn")["selected"] = False
    catalog["streams"][0]["schema"]["properties"]["cost"] = {"type": ["string", "null"]}
    maps = {
        "public-items": {"__filter__": "id % 3 > 0", "email": "md5(email)", "late": "id if id > 2500 else None"},
        "costs": {"__source__": "public-items", "price": "cost", "__else__": None},
    }
    settings = {"catalog": catalog, "stream_maps": maps}

    one, three = (database.run(workers=workers, **settings).ok() for workers in (1, 3))
    assert (shards(one), shards(three), FALLBACK in three.log) == ({}, {"items": 3}, False)
    for stream in ("public-items", "costs"):
        records = [
            [m["record"] for m in run.messages if "record" in m and m["stream"] == stream] for run in (one, three)
        ]
        schemas = [[m for m in run.messages if "schema" in m and m["stream"] == stream][-1] for run in (one, three)]
        receipts = [run.receipt(stream) | {"id": None, "stamp": None} for run in (one, three)]
        assert records[0] == records[1] and schemas[0] == schemas[1] and receipts[0] == receipts[1]
    assert len({message["version"] for message in three.messages if "version" in message}) == 1
    assert [three.receipt("public-items")[name] for name in ("rows", "filtered", "source_rows")] == [2000, 1000, 3000]

    assert three.records[0]["cost"] == "0.25"

    lakehouse.load(one.out).ok()
    expected = [(lakehouse.rows(table), lakehouse.types(table)) for table in ("public_items", "costs")]
    result = database.load(workers=3, **settings, **BATCH)
    assert repr([(lakehouse.rows(table), lakehouse.types(table)) for table in ("public_items", "costs")]) == repr(
        expected
    )
    assert sorted(files_of(result)) == sorted(map(str, database.folder.glob("lakehouse-batch-*")))
    for path in files_of(result):
        content = str(parquet.read_table(path).to_pydict()) if path.endswith(".parquet") else Path(path).read_text()
        assert "hidden" not in content and "masked" not in content


def test_value_that_widens_its_column_in_one_shard_widens_it_for_all(database, lakehouse):
    database.sql(ITEMS.replace("n / 4.0", "CASE n WHEN 1500 THEN 'NaN' ELSE n / 4.0 END"))
    result = database.load(workers=3, **BATCH)
    assert lakehouse.column("cost", "public_items") == [one for (one,) in database.sql("SELECT cost::text FROM items")]
    assert (shards(result), FALLBACK in result.log) == ({"items": 3}, False)
    assert sorted(files_of(result)) == sorted(map(str, database.folder.glob("lakehouse-batch-*")))


def test_which_tables_workers_read(database, lakehouse):
    role, parts = database.role, "(id int, text text) PARTITION BY RANGE (id)"
    tables = "".join(map(wide, ("plain", "filtered", "by_clock", "by_index", "guarded", "parent")))
    database.sql(f"""{tables}
        CREATE TABLE tiny AS SELECT 1 AS id; CREATE VIEW seen AS TABLE plain;
        CREATE MATERIALIZED VIEW kept AS TABLE plain;
        CREATE INDEX ON by_index (id); ANALYZE by_index; CREATE TABLE child () INHERITS (parent);
        ALTER TABLE guarded ENABLE ROW LEVEL SECURITY; CREATE POLICY odd ON guarded USING (id % 2 = 1);
        CREATE TABLE toasted (id int, text text); ALTER TABLE toasted ALTER text SET STORAGE EXTERNAL;
        INSERT INTO toasted SELECT n, repeat('x', 5000) FROM generate_series(1, 1500) AS n;""")
    for name in ("leaves", "parent_only"):
        database.sql(f"""CREATE TABLE {name} {parts};
            CREATE TABLE {name}_1 PARTITION OF {name} FOR VALUES FROM (0) TO (9);
            CREATE TABLE {name}_2 (text text, id int); ALTER TABLE {name} ATTACH PARTITION {name}_2 DEFAULT;
            CREATE TABLE {name}_3 PARTITION OF {name} FOR VALUES FROM (-9) TO (0);
            INSERT INTO {name} SELECT n, repeat('x', 1900) FROM generate_series(1, 1500) AS n""")
    database.sql(f"REVOKE ALL ON parent_only_2 FROM {role}")
    filters = {"filtered": "id <> 7 AND (id NOT IN (8, 9))", "by_clock": "now() > '2000-01-01'", "by_index": "id = 7"}
    streams = {f"public-{name}": {"where": text} for name, text in filters.items()}
    result = database.run(workers=8, streams=streams, allow_row_security=True, **BATCH).ok()
    assert shards(result) == {"filtered": 1, "kept": 1, "leaves": 2, "parent_only": 2, "plain": 1, "toasted": 4}
    assert FALLBACK not in result.log
    counts = {"tiny": 1, "child": 0, "guarded": 750, "filtered": 1497, "by_index": 1}
    for name, entry in result.state["bookmarks"].items():
        count, receipt = counts.get(name.removeprefix("public-"), 1500), entry["extract"]
        assert (receipt["rows"], receipt["source_rows"], receipt["proof"]) == (count, count, "source_count")
    for name in ("leaves", "parent_only", "toasted"):
        urls = [
            one["manifest"][0] for one in result.messages if "manifest" in one and one["stream"] == f"public-{name}"
        ]
        assert sorted(id for url in urls for id in parquet.read_table(url)["id"].to_pylist()) == list(range(1, 1501))


def test_first_copy_of_incremental_and_log_based_streams_is_sharded(owner, lakehouse):
    owner.sql(f"{ITEMS} CREATE TABLE logged (LIKE items INCLUDING ALL); INSERT INTO logged TABLE items")
    streams = {"public-items": {"replication_key": "day"}, "public-logged": {"replication_method": "LOG_BASED"}}
    settings = {"streams": streams, "workers": 2, "start_date": "2024-01-03"} | BATCH
    owner.sql("UPDATE items SET day = date '2024-01-01' + id % 300")
    first = owner.load(**settings)
    assert (shards(first), FALLBACK in first.log) == ({"items": 2, "logged": 2}, False)
    assert {row["proof"] for row in lakehouse.audit()} == {"source_count"}
    owner.sql("INSERT INTO items VALUES (3001); DELETE FROM logged WHERE id > 10")
    assert shards(owner.load(**settings)) == {}
    assert lakehouse.ids("public_items") == [id for id in range(1, 3002) if id % 300 > 1 or id == 3001]
    assert lakehouse.ids("public_logged") == list(range(1, 11))


@pytest.mark.parametrize(
    "limit", ["ALTER ROLE {} CONNECTION LIMIT 3", "REVOKE EXECUTE ON FUNCTION pg_table_size FROM PUBLIC -- {}"]
)
def test_role_with_few_connections_or_rights_gets_one_reader(database, limit):
    database.sql(ITEMS + limit.format(database.role))
    result = database.run(workers=4).ok()
    assert (shards(result), len(result.records), "WARNING" in result.log) == ({}, 3000, False)


def test_stream_map_that_may_call_faker_gets_one_reader(database):
    database.sql(ITEMS)
    result = database.run(workers=2, stream_maps={"public-items": {"ssn": "'fake' + ssn"}}).ok()
    assert (shards(result), len(result.records)) == ({}, 3000)


def test_workers_see_the_taps_snapshot_and_do_not_wait_behind_an_alter_table(database):
    large = "CREATE VIEW a_large AS SELECT repeat('x', 1000) AS text FROM generate_series(1, 30000);"
    database.sql(large + "".join(map(wide, "bcde")))
    process = database.start(workers=2)
    database.wait_until(f"{COPYING} AND query ~ 'a_large'")  # the workers have been given b and c
    database.sql("DELETE FROM d WHERE id > 10; UPDATE e SET id = -id")
    altering = in_background(lambda: database.session()("ALTER TABLE e ADD note text"))
    wait_for(lambda: database.sql("SELECT FROM pg_locks WHERE NOT granted"), "ALTER TABLE to wait")
    result = finish(process).ok()
    assert shards(result) == dict.fromkeys("bcde", 1)
    assert re.findall(rf"'public-(\w)'.*{FALLBACK}.*lock timeout", result.log) == ["e"]
    assert [record["id"] for record in result.records if "id" in record] == list(range(1, 1501)) * 4
    assert wait([altering], 60).done


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL, "a worker"])
def test_stopped_run_leaves_no_process_and_a_killed_worker_costs_no_row(database, lakehouse, tmp_path, stop):
    database.sql(ITEMS + STALLING)
    batches = {"encoding": {"format": "parquet"}, "storage": {"root": str(tmp_path / "files")}}
    process = database.start(**STALLED, batch_config=batches)
    wait_for(lambda: [event for _, event in backends(database)].count("PgSleep") == 2, "both workers")
    workers = psutil.Process(process.pid).children(recursive=True)
    workers[0].kill() if stop == "a worker" else process.send_signal(stop)
    result = finish(process)
    wait_for(lambda: not any(one.is_running() and one.status() != "zombie" for one in workers), "the workers to end")
    if stop == "a worker":
        lakehouse.load(result.ok().out).ok()
        assert (lakehouse.ids("public_items"), FALLBACK in result.log) == (list(range(1, 3001)), True)
    elif stop == signal.SIGTERM:
        assert result.failed("SIGTERM").receipt("public-items")["status"] == "failed"
        assert not list(tmp_path.glob("files/*"))
    if stop != signal.SIGKILL:  # then the server notices once it has a row to send
        wait_for(lambda: not backends(database), "its connections to end", 10)


def test_grants_on_columns_only_and_a_partitions_own_generated_column_do_not_fail_the_load(database):
    database.sql(f"""{wide("columns")} {wide("plain")}
        REVOKE ALL ON columns FROM {database.role}; GRANT SELECT (id) ON columns TO {database.role};
        CREATE TABLE parted (id int, twice int) PARTITION BY RANGE (id);
        CREATE TABLE parted_1 PARTITION OF parted DEFAULT; INSERT INTO parted SELECT generate_series(1, 50000)""")
    if int(database.sql("SHOW server_version_num")[0][0]) < 160000:  # later versions refuse such a partition
        database.sql("""CREATE TABLE parted_2 (id int, twice int GENERATED ALWAYS AS (id * 2) STORED);
            ALTER TABLE parted ATTACH PARTITION parted_2 FOR VALUES FROM (-9) TO (0)""")
    result = database.run(workers=8, **BATCH).ok()
    assert (set(shards(result)), FALLBACK in result.log) == ({"parted", "plain"}, False)
    assert [result.receipt(f"public-{name}")["rows"] for name in ("columns", "parted")] == [1500, 50000]


def test_child_table_or_partition_that_is_attached_during_the_run_is_not_read_in_part(database):
    large = "CREATE VIEW a_large AS SELECT repeat('x', 1000) AS text FROM generate_series(1, 30000);"
    database.sql(f"""{large} {"".join(map(wide, "bcde"))} {wide("parent", 9000)} {wide("parted_1", 9000)}
        CREATE TABLE parted (LIKE parted_1) PARTITION BY RANGE (id);
        ALTER TABLE parted ATTACH PARTITION parted_1 FOR VALUES FROM (1) TO (9001);
        REVOKE ALL ON parted_1 FROM {database.role}; CREATE SCHEMA staging;
        CREATE TABLE staging.child AS TABLE parent; CREATE TABLE staging.part AS SELECT -id AS id, text FROM parent""")
    process = database.start(workers=4)
    database.wait_until(f"{COPYING} AND query ~ 'a_large'")  # the workers have been given b to e
    database.sql("ALTER TABLE staging.child INHERIT parent; ALTER TABLE parted ATTACH PARTITION staging.part DEFAULT")
    result = finish(process).ok()
    assert min(shards(result)["parent"], shards(result)["parted"]) > 1
    assert [result.receipt(f"public-{name}")["rows"] for name in ("parent", "parted")] == [9000, 9000]


def test_machine_without_shared_memory_gets_one_reader(database, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import multiprocessing.synchronize\n"
        "def refuse(*_, **__): raise OSError(38, 'Function not implemented')\n"
        "multiprocessing.synchronize.SemLock.__init__ = refuse\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    database.sql(ITEMS)
    result = database.run(workers=2).ok()
    assert (shards(result), len(result.records), "workers cannot be started" in result.log) == ({}, 3000, True)


def test_shards_read_only_their_own_pages_whatever_the_roles_planner_settings(database):
    database.sql(f"{ITEMS} ALTER ROLE {database.role} SET enable_tidscan = off")
    assert shards(database.run(workers=3).ok()) == {"items": 3}
    wait_for(lambda: not backends(database), "its connections to end, and report their statistics", 10)
    assert database.sql("SELECT seq_tup_read FROM pg_stat_user_tables")[0][0] <= 3000
