"""Shards on a real Dask scheduler with two workers, all on loopback."""

import threading
from collections import Counter

from lakehouse_kit import in_background
from tests.support.database import PASSWORD, closed_port
from tests.support.programs import run, wait_for
from tests.support.stores import KEY

ITEMS = "CREATE TABLE items AS SELECT n AS id, 100 AS stock, 'hidden' AS ssn FROM generate_series(1, 6000) AS n;"
SALT = "a-salt-that-is-secret"


def test_load_is_one_snapshot_and_one_commit_while_rows_change_and_a_worker_is_killed(
    database, cluster, lakehouse, remote, tmp_path
):
    def load(into, storage):
        maps = {
            "stream_maps": {"public-items": {"ssn": "md5(config['salt'] + ssn)"}},
            "stream_map_config": {"salt": SALT},
        }
        batches = {"encoding": {"format": "parquet"}, "storage": storage, "batch_size": 500}
        command = database.command(dask_scheduler=cluster.address, workers=4, batch_config=batches, **maps)
        result = run(command, env=cluster.env).ok()
        assert "4 shard(s)" in result.log
        into.load(result.out).ok()
        rows = into.rows("public_items")
        assert ([row["id"] for row in rows], {row["stock"] for row in rows}) == (list(range(1, 6001)), {100})
        assert into.last_audit("proof", "source_rows", "rows_transferred") == ("source_count", 6000, 6000)
        assert [one["operation"] for one in into.delta("public_items").history()].count("WRITE") == 1
        return result, {url.rpartition("/")[2] for one in result.messages for url in one.get("manifest", ())}

    database.sql(ITEMS)
    result, named = load(lakehouse, {"root": str(tmp_path / "shared")})
    assert (named, "WARNING" in result.log) == ({path.name for path in tmp_path.glob("shared/*")}, False)

    onelake, gateway = remote("onelake")
    uploads, is_killed = Counter(), threading.Event()

    def hold_second_files(request, forward):
        if request.method == "PUT" and "/batches/" in request.path:
            uploads[attempt := request.path.rpartition("/")[2][:25]] += 1
            if uploads[attempt] == 2:
                is_killed.wait(60)

    def kill_half_way():
        wait_for(lambda: list(uploads.values()) == [2, 2], "each worker to be in the middle of a shard")
        database.sql("UPDATE items SET stock = 0; DELETE FROM items WHERE id % 2 = 0; INSERT INTO items VALUES (0)")
        cluster.workers[0].kill()
        is_killed.set()

    gateway.hook, killing = hold_second_files, in_background(kill_half_way)
    result, named = load(onelake, {"root": f"{onelake.uri}/Files/batches", "params": onelake.storage_options})
    killing.result()
    assert (len(uploads), len({name[:25] for name in named}), "WARNING" in result.log) == (5, 4, False)
    stored = onelake.store.files.list_with_delimiter("Files/batches")["objects"]
    assert {file["path"].rpartition("/")[2] for file in stored} == named

    # A shard that fails on a worker. Dask would log its arguments.
    database.sql("ALTER TABLE items ADD n int; UPDATE items SET n = 0")
    batches = {"encoding": {"format": "parquet"}, "storage": {"root": str(tmp_path / "unused")}}
    maps = {"public-items": {"n": "1 // n"}}
    command = database.command(dask_scheduler=cluster.address, workers=2, batch_config=batches, stream_maps=maps)
    assert "a worker could not read" in run(command, env=cluster.env).failed("stream map failed").log
    assert "read_shard-" in cluster.log
    assert not [text for text in (PASSWORD, "s3cr3t", SALT, KEY, "hidden", "NOT LOOPBACK") if text in cluster.log]


def test_scheduler_needs_shared_storage_and_must_answer(database, tmp_path, monkeypatch):
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT", "200ms")
    database.sql(ITEMS)
    with closed_port() as port:
        settings = {"dask_scheduler": f"tcp://127.0.0.1:{port}", "workers": 2}
        database.run(**settings).failed("dask_scheduler", "batch_config.storage.root")
        batches = {"encoding": {"format": "parquet"}, "storage": {"root": str(tmp_path)}}
        for arguments in ([], ["--test"]):
            database.run(*arguments, **settings, batch_config=batches).failed("cannot connect to the Dask scheduler")
