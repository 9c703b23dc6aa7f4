import json
import sys

import pytest
from deltalake import write_deltalake

from lakehouse_sandbox.server import Reply
from target_lakehouse_delta.storage.store import Store
from tests.support.entra import SECRET, stand_in_az
from tests.support.peers import peer
from tests.support.programs import PROJECT, Lakehouse, run
from tests.support.singer import TEXT, record, records, schema, snapshot, state
from tests.support.stores import KEY

KEYED = schema(keys=["id"], name=TEXT)


def commits(count, first=0, declared=None):
    return [declared or schema(), *([records([number]), state(number)] for number in range(first, first + count))]


@pytest.mark.parametrize("kind", ["onelake", "adls", "s3"])
def test_each_load_method_on_a_schema_enabled_lakehouse(remote, kind):
    lakehouse, _ = remote(kind)
    for messages in (
        snapshot([7]),
        snapshot([1, 2]),
        [KEYED, records([2, 3], name="b")],
        [schema(), records([4], name=1.5)],
    ):
        assert KEY not in lakehouse.load(messages, default_target_schema="dbo").ok().log
    assert lakehouse.column("name", "dbo/items") == [None, "b", "b", "1.5"]
    assert [row["table_version"] for row in lakehouse.audit("dbo/pipeline_audit_log")] == [0, 1, 2, 3]


@pytest.mark.parametrize("way", ["secret", "pfx", "managed identity", "workload identity"])
def test_entra_sign_ins_refresh_their_tokens(remote, entra, tmp_path, way):
    reader, gateway = remote("onelake")
    entra.expires_in = 1
    options = entra.storage_options(way, reader.storage_options) | {"azure_msi_endpoint": entra.plain_url}
    if way != "pfx":  # the storage clients sign in by themselves, and do not trust the stand-in's certificate
        options["azure_authority_host"] = entra.plain_url
    result = Lakehouse(tmp_path, reader.uri, options).load(commits(3), env=entra.env, batch_size_rows=1).ok()
    assert reader.ids() == [0, 1, 2]
    assert set(gateway.tokens) <= set(entra.tokens)
    assert gateway.tokens[0] != gateway.tokens[-1] or way == "pfx"  # the tests of the kit wait for that renewal
    assert {request.get("client_secret") for request in entra.requests} == {SECRET if way == "secret" else None}
    assert (set(entra.scopes), SECRET in result.log) == ({"https://storage.azure.com/.default"}, False)


def test_azure_cli_refreshes_its_tokens(remote, tmp_path):
    reader, gateway = remote("onelake")
    soon = "import time; print(time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(time.time() + 3)))"
    token = '{"accessToken": "%s", "tokenType": "Bearer", "expiresOn": "%s.000000"}'
    env = stand_in_az(tmp_path, f"""printf '{token}' $$ "$('{sys.executable}' -Sc "{soon}")" """)
    options = {name: value for name, value in reader.storage_options.items() if not name.endswith("key")}
    options |= {"azure_use_azure_cli": True, "azure_msi_endpoint": options["azure_storage_endpoint"]}
    Lakehouse(tmp_path, reader.uri, options).load(commits(3), env=env, batch_size_rows=1).ok()
    assert reader.ids() == [0, 1, 2]
    assert gateway.tokens[0] != gateway.tokens[-1]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"azure_storage_acount_key": KEY}, ["azure_storage_acount_key", "'azure_storage_account_key'"]),
        ({}, ["exactly one way to sign in", "azure_use_managed_identity"]),
        ({"azure_client_id": "a", "azure_client_secret": KEY}, ["exactly one way", "tenant_id"]),
        ({"account_key": KEY, "use_azure_cli": True}, ["exactly one way"]),
    ],
)
def test_sign_in_is_never_left_to_a_fallback(tmp_path, host, change, words):
    asked = []
    url = host(asked.append)
    options = {"azure_storage_endpoint": url, "azure_msi_endpoint": url, "allow_http": True} | change
    result = Lakehouse(tmp_path, "az://container/lake", options).load(snapshot([1])).failed(*words)
    assert not asked
    assert KEY not in result.log


def test_wrong_key_is_one_line_without_the_key(remote):
    lakehouse, _ = remote("adls")
    lakehouse.storage_options["azure_storage_account_key"] = "d3Jvbmcga2V5"
    result = lakehouse.load(snapshot([1])).failed("Cannot reach the lakehouse", "403", "storage_options")
    assert "d3Jvbmcga2V5" not in result.log


def test_store_that_rejects_batch_delete(remote):
    lakehouse, gateway = remote("onelake")
    lakehouse.load(commits(1)).ok()
    retention = {"delta.logRetentionDuration": "interval 0 seconds", "delta.enableExpiredLogCleanup": "true"}
    lakehouse.delta().alter.set_table_properties(retention | {"delta.checkpointInterval": "2"})
    gateway.hook = lambda request, _: request.params.get("comp") == "batch" and Reply(b"UnsupportedQueryParameter", 400)
    files = Store(lakehouse.uri, lakehouse.storage_options).files
    for first in (1, 3, 5):
        log = lakehouse.load(commits(2, first), batch_size_rows=1).ok().log
        assert [line for line in log.splitlines() if "WARNING" in line and "has no key" not in line] == []
        files.put("Tables/items/_delta_log/_last_checkpoint", b'{"version":2,"size":3}' if first == 3 else b"")
    assert (lakehouse.ids(), len(lakehouse.audit())) == (list(range(7)), 4)
    assert [note["size"] for note in files.list("Files").collect()] == [0]


def test_stale_checkpoint_hint_is_discarded(lakehouse):
    lakehouse.load(commits(3), batch_size_rows=1).ok()
    (lakehouse.path / "Tables/items/_delta_log/_last_checkpoint").write_text('{"version":1,"size":3}')
    lakehouse.load(commits(1, first=3)).ok()
    assert lakehouse.ids() == [0, 1, 2, 3]


@pytest.mark.parametrize("declared", [schema(), KEYED], ids=["append", "upsert"])
def test_small_files_are_compacted_as_the_load_goes(lakehouse, declared):
    lakehouse.load(commits(60, declared=declared), batch_size_rows=1).ok()
    assert lakehouse.ids() == list(range(60))
    assert len(lakehouse.delta().file_uris()) < 20


def test_audit_log_is_compacted(lakehouse):
    lakehouse.load(snapshot([1])).ok()
    audit = lakehouse.delta("pipeline_audit_log")
    for row in [audit.scan().read_all()] * 47:
        write_deltalake(audit, row, mode="append")
    lakehouse.load(snapshot([1])).ok()
    assert (len(lakehouse.audit()), len(lakehouse.delta("pipeline_audit_log").file_uris())) == (49, 1)


def test_folder_with_odd_characters(tmp_path):
    lakehouse = Lakehouse(tmp_path, str(tmp_path / "my läke #1 100%?"))
    for ids in ([1], [2]):
        lakehouse.load(schema("größe"), records(ids, "größe")).ok()
    assert len(list((tmp_path / "my läke #1 100%?/Tables/größe/_delta_log").glob("*.json"))) == 2
    Lakehouse(tmp_path, str(tmp_path / "a%20b")).load(schema()).failed("misreads the %")


def test_second_delta_implementation_reads_our_tables(lakehouse):
    declared = schema(
        keys=["id"], at={"type": "string", "format": "date-time"}, cost={"type": "number", "multipleOf": 0.01}, none={}
    )
    fields = {"at": "2024-01-01T01:00:00+01:00", "cost": 1.5, "tags": [1], "unit price": 1}
    lakehouse.load(declared, [[records([number], **fields), state(1)] for number in range(25)], batch_size_rows=1).ok()
    lakehouse.load(declared, record({"id": 0, "unit price": "free"})).ok()
    tables = [lakehouse.path / "Tables" / name for name in ("items", "pipeline_audit_log")]
    items, audit = run([peer("sail") / "python", "-P", PROJECT / "tests/support/sail_reader.py", *tables]).ok().messages
    assert sorted(items, key=lambda row: row["id"]) == json.loads(json.dumps(lakehouse.rows(), default=str))
    assert (len(items), [row["execution_status"] for row in audit]) == (25, ["Succeeded"] * 2)


def test_certificate_signs_the_single_deletes(remote, entra, monkeypatch):
    lakehouse, gateway = remote("onelake")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", entra.certificate.pem)
    store = Store(lakehouse.uri, entra.storage_options("pem", lakehouse.storage_options))
    gateway.hook = lambda request, _: request.params.get("comp") == "batch" and Reply(b"UnsupportedQueryParameter", 400)
    for name in "abc":
        store.put(name, b"1")
    store.delete(["a", "b"])
    assert ([name for name in "abc" if store.open(name)], set(gateway.tokens)) == (["c"], set(entra.tokens))
