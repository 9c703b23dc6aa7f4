"""What the target remembers of a table's log must equal what the Delta library reads from the store."""

import io
import json
import random

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from deltalake import CommitProperties, Transaction, write_deltalake
from pyarrow import parquet

from lakehouse_kit import ConnectorError
from lakehouse_sandbox.server import Reply
from target_lakehouse_delta.delta import table, transaction
from target_lakehouse_delta.delta.destination import TableDestination
from target_lakehouse_delta.delta.metadata import Txn
from target_lakehouse_delta.delta.request import CommitRequest
from target_lakehouse_delta.settings import StreamSettings
from target_lakehouse_delta.storage.spool import Spool
from tests.support.stores import is_commit

LOG = "Tables/items/_delta_log"


class Writers:
    """One long run of the target, and the other engines that change its table meanwhile."""

    def __init__(self, lakehouse):
        self.lakehouse, self.files, self.spool = lakehouse, lakehouse.store.files, Spool()
        self.table = TableDestination(lakehouse.store, "Tables/items", self.spool)
        self.ids, self.next_id = [], 0

    def new_row(self):
        self.next_id += 1
        self.ids.append(self.next_id)
        return pa.record_batch({"id": [self.next_id]})

    def commit(self, batch, method="append-only", **request):
        blocks = [self.spool.put(batch)]
        return self.table.commit(CommitRequest(method=method, blocks=blocks, declared=batch.schema, **request))

    def append(self):
        self.commit(self.new_row(), version=self.next_id)

    def upsert(self):
        self.commit(self.new_row(), "upsert", keys=("id",), version=self.next_id)

    def rival_appends(self):
        batch, options = self.new_row(), self.lakehouse.storage_options
        properties = CommitProperties(app_transactions=[Transaction("lakehouse.version", self.next_id)])
        uri = f"{self.lakehouse.uri}/Tables/items"
        write_deltalake(uri, batch, mode="append", commit_properties=properties, storage_options=options)

    def optimize(self):
        self.lakehouse.delta().optimize.compact()

    def checkpoint(self):
        (delta := self.lakehouse.delta()).create_checkpoint()
        return delta.version()

    def clean_log(self):
        self.rival_appends()
        newest = f"{LOG}/{self.checkpoint():020}"
        self.delete(path for path in self.paths(LOG) if path < newest)

    def recreate(self):
        """Another table takes its place, and reaches the same version."""
        commits, self.ids = min(4, self.lakehouse.delta().version() + 1), []
        self.delete(self.paths("Tables/items"))
        for _ in range(commits):
            self.rival_appends()

    def split_checkpoint(self):
        self.rival_appends()
        name, actions = self.take_checkpoint()
        for number, part in enumerate((actions.slice(0, 2), actions.slice(2)), 1):
            self.put_parquet(f"{name}.{number:010}.{2:010}.parquet", part)
        self.put_hint(name, size=len(actions), parts=2)

    def take_checkpoint(self):
        name = f"{LOG}/{self.checkpoint():020}.checkpoint"
        actions = parquet.read_table(io.BytesIO(bytes(self.files.get(f"{name}.parquet").bytes())))
        self.delete([f"{name}.parquet"])
        return name, actions

    def put_parquet(self, path, rows):
        parquet.write_table(rows, content := io.BytesIO())
        self.files.put(path, content.getvalue())
        return len(content.getvalue())

    def put_hint(self, name, **hint):
        version = int(name.rpartition("/")[2][:20])
        self.files.put(f"{LOG}/_last_checkpoint", json.dumps({"version": version} | hint).encode())

    def paths(self, folder):
        return [item["path"] for item in self.files.list(folder).collect()]

    def delete(self, paths):
        self.lakehouse.store.delete(list(paths))

    def check(self):
        ours, theirs = self.table.open(), self.lakehouse.delta()
        assert ours.version == theirs.version()
        assert ours.metadata.get(Txn.VERSION) == theirs.transaction_version("lakehouse.version") == self.next_id
        assert next(ours.history()).operation == next(theirs.history(1))["operation"]
        assert sorted(number for values in ours.values("id") for number in values.to_pylist()) == self.ids
        assert sorted(pa.table(theirs.scan())["id"].to_pylist()) == self.ids
        return ours


@pytest.mark.parametrize("kind", ["local", "onelake"])
def test_cache_follows_whatever_happens_to_the_table(lakehouse, remote, kind):
    writers = Writers(lakehouse if kind == "local" else remote(kind)[0])
    steps = ["append", "upsert", "rival_appends", "optimize", "checkpoint", "clean_log", "recreate", "split_checkpoint"]
    steps = ["append", "append", "recreate", *random.Random(1).sample(steps * 2, 2 * len(steps)), "upsert"]
    for step in steps:
        getattr(writers, step)()
        assert writers.check().is_copy == (kind != "local"), step


def test_large_loads_and_upserts_into_large_tables_go_to_the_store_itself(remote, monkeypatch):
    monkeypatch.setattr(table, "_COPIED_BYTES", 0)
    writers = Writers(remote("onelake")[0])
    for step in (writers.append, writers.upsert, writers.append):
        step()
        assert not writers.check().with_data().is_copy
    monkeypatch.setattr(transaction, "_UPLOADED_BYTES", 0)
    writers.append()
    writers.check()


def test_v2_checkpoint_with_sidecar_files(remote):
    writers = Writers(remote("onelake")[0])
    writers.append()
    features = ["v2Checkpoint"]
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7, "readerFeatures": features, "writerFeatures": features}
    writers.files.put(f"{LOG}/{1:020}.json", json.dumps({"protocol": protocol}).encode())
    first = map(json.loads, bytes(writers.files.get(f"{LOG}/{0:020}.json").bytes()).splitlines())
    kept = [action for action in first if action.keys() & {"metaData", "txn"}]
    name, actions = writers.take_checkpoint()
    size = writers.put_parquet(f"{LOG}/_sidecars/a.parquet", actions.filter(pc.field("add").is_valid()).select(["add"]))
    sidecar = {"path": "a.parquet", "sizeInBytes": size, "modificationTime": 0}
    lines = [{"checkpointMetadata": {"version": 1}}, {"protocol": protocol}, *kept, {"sidecar": sidecar}]
    writers.files.put(f"{name}.80a083e8-7026-4e79-81be-64bd76c43a11.json", "\n".join(map(json.dumps, lines)).encode())
    writers.put_hint(name, size=len(lines))
    writers.delete([f"{LOG}/{0:020}.json"])
    for step in (writers.append, writers.upsert):
        step()
        writers.check()


@pytest.mark.parametrize("state", ["lacks a part", "is empty"])
def test_unfinished_checkpoint_hides_no_rows(remote, state):
    writers = Writers(lakehouse := remote("onelake")[0])
    writers.append()
    writers.append()
    lakehouse.delta().alter.add_constraint({"positive": "id > 0"})  # this entry alone would open as an empty table
    name, actions = writers.take_checkpoint()
    writers.delete([f"{LOG}/_last_checkpoint"])
    if state == "is empty":
        writers.files.put(f"{name}.parquet", b"")
    else:
        writers.put_parquet(f"{name}.{1:010}.{2:010}.parquet", actions.slice(0, 2))
    assert writers.commit(pa.record_batch({"id": [1]}), "upsert", keys=("id",)).updated == 1
    assert writers.check().is_copy


@pytest.mark.parametrize("is_recreated", [False, True], ids=["dropped", "recreated"])
def test_table_that_goes_during_the_write_gets_no_commit(remote, is_recreated):
    writers = Writers(lakehouse := remote("onelake")[0])
    writers.append()
    batch = pa.record_batch({"id": [-1]})
    request = CommitRequest(method="append-only", blocks=[writers.spool.put(batch)], declared=batch.schema)
    _, commit = writers.table.prepare(request)
    writers.recreate() if is_recreated else writers.delete(writers.paths("Tables/items"))
    log = writers.paths(LOG)
    with pytest.raises(ConnectorError, match="dropped or replaced"):
        commit()
    assert writers.paths(LOG) == log
    assert not is_recreated or lakehouse.ids() == writers.ids


def test_no_rows_or_partition_values_stay_in_the_copy_after_a_commit(remote):
    writers = Writers(remote("onelake")[0])
    folder = writers.table.open().log_copy.folder
    for day in range(3):
        batch = pa.record_batch({"id": [1], "day": [day]})
        writers.commit(batch, "upsert", keys=("id",), settings=StreamSettings(partition_by=["day"]))
    assert [path.name for path in folder.iterdir()] == ["_delta_log"]


def test_commit_that_the_store_refused_is_forgotten(remote):
    lakehouse, gateway = remote("onelake")
    (writers := Writers(lakehouse)).append()
    gateway.hook = lambda request, _: is_commit(request) and Reply(b"", 403)
    with pytest.raises(ConnectorError, match="permissions"):
        writers.commit(pa.record_batch({"id": [-1]}), version=-1)
    assert writers.check().version == 0


@pytest.mark.parametrize("fault", ["a rival is first", "no reply", "no upload", "no checkpoint"])
def test_append_lands_once(remote, fault):
    lakehouse, gateway = remote("onelake")
    (writers := Writers(lakehouse)).append()
    lakehouse.delta().alter.set_table_properties({"delta.checkpointInterval": "1"})

    def hook(request, forward):
        is_data = request.method == "PUT" and "/part-" in request.path
        is_checkpoint = request.method == "PUT" and ".checkpoint." in request.path
        if not {"no upload": is_data, "no checkpoint": is_checkpoint}.get(fault, is_commit(request)):
            return None
        gateway.hook = None
        if fault == "a rival is first":
            write_deltalake(lakehouse.delta(), pa.table({"id": [0]}), mode="append")
            writers.ids.insert(0, 0)
            return None
        return Reply(b"cut off", 201, cut_after=0) if fault == "no reply" and forward() else Reply(b"", 403)

    gateway.hook = hook
    writers.append()
    assert gateway.hook is None
    writers.check()


@pytest.mark.parametrize("values", [["a b", "A b", "50%", "%20", "x/y", "ä:#?=", None], ["long" * 100]])
def test_partition_folders_have_the_same_names_as_the_library_gives_them(remote, values):
    writers = Writers(lakehouse := remote("onelake")[0])
    batch = pa.record_batch({"id": range(len(values)), "part": values})
    for _ in range(2):  # the library creates the table in the store itself
        writers.commit(batch, settings=StreamSettings(partition_by=["part"]))
    assert len({path.rpartition("/")[0] for path in writers.paths("Tables/items") if "part=" in path}) == len(values)
    writers.commit(batch, "upsert", keys=("id",))
    assert set(lakehouse.column("part")) == set(values)
