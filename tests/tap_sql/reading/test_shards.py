"""Workers show the tap's own moment, or are not used."""

import subprocess

import pytest

from tests.support.database import BATCH
from tests.support.programs import PIPES, finish

ROWS, SHARDED = 3000, "shard(s), by up to 2 workers"


def fill(source, *tables, width=1000):
    """Tables of a few megabytes, whose keys run from -9."""
    for table in tables:
        source.sql(f"CREATE TABLE {{s}}.{table} (id BIGINT PRIMARY KEY, qty INTEGER, born DATE, pad TEXT)")
        source.insert(table, [(number - 9, 1, "2026-01-31", f"{number:x>{width}}") for number in range(ROWS)])
    if source.schema == "main":
        source.sql("PRAGMA journal_mode = wal")
    else:
        source.sql(*(f"ANALYZE {'' if source.schema == 'public' else 'TABLE'} {{s}}.{table}" for table in tables))


def shardable(source):
    if type(source).__name__ == "AnyServer" or not getattr(source, "is_mariadb", True):
        pytest.skip("it may have no shards")
    return source


def test_shards_land_the_same_rows_as_records_as_batches_and_in_a_first_incremental_run(source):
    fill(shardable(source), "items")
    expected = source.sql("SELECT id, pad FROM {s}.items ORDER BY id")
    for settings in ({}, BATCH, {"streams": source.streams(items={"replication_key": "id"})}):
        source.state = None
        log = source.load(workers=2, **settings).log
        assert f"2 {SHARDED}" in log and "itself" not in log
        assert [(row[0], row[3]) for row in source.rows("items")] == expected
        assert source.lakehouse.last_audit("proof") == "source_count"
    assert SHARDED not in source.run(workers=2, streams=source.streams(items={"where": "qty = 1"})).ok().log


def test_writes_during_the_run_reach_no_shard(source):
    """Workers read only four shards ahead, so those of the last tables start after the writes."""
    tables = [f"t{number}" for number in range(7)]
    fill(shardable(source), *tables, width=500)
    tap = subprocess.Popen(source.command(workers=2), **PIPES, bufsize=0)
    while b'"RECORD"' not in (line := tap.stdout.readline()):
        assert line, finish(tap).log
    source.sql(*(f"UPDATE {{s}}.{table} SET qty = 2" for table in tables))
    if source.schema == "main":
        source.sql("PRAGMA wal_checkpoint")
    result = finish(tap).ok()
    assert SHARDED in result.log and "WARNING" not in result.log
    assert ("the tap reads the rest itself" in result.log) == hasattr(source, "is_mariadb")
    assert [record["qty"] for record in result.records] == [1] * (len(tables) * ROWS - 1)


def test_sqlite_with_commits_in_its_log_has_one_reader(sqlite):
    fill(sqlite, "items")
    sqlite.sql("UPDATE items SET qty = 2")
    result = sqlite.run(workers=2).ok()
    assert "One reader is used" in result.log and {record["qty"] for record in result.records} == {2}


def test_mariadb_has_one_reader_while_a_statement_runs(mariadb):
    fill(shardable(mariadb), "items")
    with mariadb.connect() as other:
        other.query("SELECT REPEAT('x', 100000) FROM seq_1_to_10000", unbuffered=True)  # it waits for its reader
        assert "One reader is used" in mariadb.run(workers=2).ok().log
        other._result.unbuffered_active = False


def test_a_value_that_widens_its_column_in_one_shard_on_dask(mariadb, cluster, tmp_path):
    fill(shardable(mariadb), "items")
    mariadb.sql("SET sql_mode = ''", "UPDATE items SET born = '0000-00-00' WHERE id = 2500", "ANALYZE TABLE items")
    batches = BATCH["batch_config"] | {"storage": {"root": str(tmp_path / "batches")}}
    log = mariadb.load(workers=2, dask_scheduler=cluster.address, batch_config=batches).log
    assert SHARDED in log and "WARNING" not in log
    assert sorted(row[2] for row in mariadb.rows("items")) == ["0000-00-00", *["2026-01-31"] * (ROWS - 1)]
