import json
import os
import sys
import time
from urllib.parse import parse_qs

import pytest
from deltalake import write_deltalake

from lakehouse_sandbox.server import Reply
from target_lakehouse_delta.storage.store import Store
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


@pytest.mark.parametrize("way", ["service principal", "managed identity", "azure cli"])
def test_entra_sign_ins_refresh_their_tokens(remote, host, tmp_path, way):
    reader, gateway = remote("onelake")
    asked = []

    def issuer(request):
        asked.append(request.params | {name: value[0] for name, value in parse_qs(request.body.decode()).items()})
        return Reply({"access_token": f"token-{len(asked)}", "expires_in": 1, "expires_on": str(int(time.time()) + 1)})

    az = tmp_path / "az"
    az.write_text(
        f'#!/bin/sh\nexec "{sys.executable}" - <<"END"\n'
        "import datetime, json, uuid\n"
        "soon = datetime.datetime.now() + datetime.timedelta(seconds=2)\n"
        'print(json.dumps({"accessToken": uuid.uuid4().hex, "tokenType": "Bearer", '
        '"expiresOn": soon.strftime("%Y-%m-%d %H:%M:%S.%f")}))\nEND\n'
    )
    az.chmod(0o755)
    url = host(issuer)
    options = {name: value for name, value in reader.storage_options.items() if not name.endswith("key")}
    options |= {"azure_msi_endpoint": url} | {
        "service principal": {
            "azure_tenant_id": "tenant",
            "azure_client_id": "client",
            "azure_client_secret": "s3cr3t",
            "azure_authority_host": url,
        },
        "managed identity": {"azure_use_managed_identity": True},
        "azure cli": {"azure_use_azure_cli": True},
    }[way]
    env = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    Lakehouse(tmp_path, reader.uri, options).load(commits(3), env=env, batch_size_rows=1).ok()
    assert reader.ids() == [0, 1, 2]
    assert gateway.tokens[0] != gateway.tokens[-1]
    expected = {"service principal": {"s3cr3t"}, "managed identity": {None}, "azure cli": set()}[way]
    assert {request.get("client_secret") for request in asked} == expected
    assert all("storage.azure.com" in (request.get("scope") or request["resource"]) for request in asked)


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
        assert "WARNING" not in lakehouse.load(commits(2, first), batch_size_rows=1).ok().log
        files.put("Tables/items/_delta_log/_last_checkpoint", b'{"version":2,"size":3}' if first == 3 else b"")
    assert (lakehouse.ids(), len(lakehouse.audit())) == (list(range(7)), 4)
    assert [note["size"] for note in files.list("Files").collect()] == [0]


def test_stale_checkpoint_hint_is_mended(lakehouse):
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
