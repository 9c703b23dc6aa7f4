"""Which settings take a Key Vault reference, and what the connectors do with its value."""

import json
import sys

import pytest

from lakehouse_kit import ConnectorError, ErrorKind, LakehouseTap, redact
from lakehouse_kit.config.settings import parse_settings
from lakehouse_sandbox.server import Reply
from tap_eventhub.tap import TapEventhub
from tap_inventory_postgres.tap import TapInventoryPostgres
from tap_rest_paginated.settings import TapSettings
from tap_sql.tap import TapSql
from target_lakehouse_delta.settings import TargetSettings
from tests.support.key_vault import refusal
from tests.support.key_vault import vault as vault
from tests.support.programs import BIN, Lakehouse, json_file, run
from tests.support.singer import snapshot

REFERENCE = "keyvault://shop/key"


def rest(stream=None, **settings):
    return {"base_url": "http://127.0.0.1", "streams": [{"name": "items"} | (stream or {})]} | settings


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        (TapSettings, rest(auth={"type": "bearer", "token": REFERENCE})),
        (TapSettings, rest(auth={"type": "basic", "username": REFERENCE, "password": "X"})),
        (TapSettings, rest(headers={"X-Anything": REFERENCE, "Authorization": f"Bearer {REFERENCE}"})),
        (TapSettings, rest({"headers": {"X-Anything": REFERENCE}, "params": {"api_key": REFERENCE}})),
        (TapSettings, rest({"body": {"login": {"password": REFERENCE}}})),
        (TapSettings, rest(stream_map_config={"salts": [REFERENCE]})),
        (TargetSettings, {"storage_options": {"azure_client_id": REFERENCE}}),
    ],
)
def test_a_secret_setting_is_the_same_with_a_reference_as_with_its_value(kind, config):
    plain = json.loads(json.dumps(config).replace(REFERENCE, "hunter2"))
    assert parse_settings(kind, config, {REFERENCE: "hunter2"}.get) == parse_settings(kind, plain)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (rest(base_url=REFERENCE), "'base_url' has a Key Vault reference, but is not secret"),
        (rest({"path": f"items?key={REFERENCE}"}), "'streams[0].path'"),
        (rest({"params": {"region": " KeyVault://shop/key"}}), "'streams[0].params.region'"),
        (rest({"replication_key": REFERENCE}), "not secret"),
        (rest(auth={"type": "basic", "username": REFERENCE, "password": "hunter2"}), "not secret"),
        (rest(proxy_url=f"http://me:{REFERENCE}@127.0.0.1"), "inside other text"),
    ],
)
def test_a_reference_is_never_passed_on_as_text(config, words):
    with pytest.raises(ConnectorError) as caught:
        parse_settings(TapSettings, config, pytest.fail)
    assert words in str(caught.value) and caught.value.kind is ErrorKind.CONFIGURATION


@pytest.mark.parametrize(
    ("tap", "name", "value"),
    [
        (TapInventoryPostgres, "sqlalchemy_url", "postgresql://ada:hunter2@127.0.0.1/shop"),
        (TapSql, "sqlalchemy_url", "mysql+pymysql://ada:hunter2@127.0.0.1/shop"),
        (
            TapEventhub,
            "connection_string",
            "Endpoint=sb://127.0.0.1/;SharedAccessKeyName=me;SharedAccessKey=hunter2;EntityPath=sales",
        ),
    ],
)
def test_a_whole_connection_comes_from_the_vault(vault, tap, name, value):
    assert tap.read_settings({name: vault.add("connection", value)}) == tap.read_settings({name: value})


def test_a_tap_with_the_sdks_kind_of_settings_gets_the_values(vault):
    class Tap(LakehouseTap):
        name = "tap-shop"
        config_jsonschema = {"properties": {"pin": {"secret": True, "pattern": "^[0-9]+$"}, "api_key": {}, "host": {}}}

        def discover_streams(self):
            return []

    config = Tap(config={"pin": vault.add("pin", "8642"), "api_key": vault.add("key", "hunter2")}).config
    assert (config["pin"], config["api_key"], redact("8642 hunter2")) == ("8642", "hunter2", "*** ***")
    with pytest.raises(ConnectorError, match="'host' has a Key Vault reference"):
        Tap(config={"host": vault.reference("key")})


def test_a_rotated_secret_keeps_the_bookmark_and_the_table_and_is_stored_nowhere(vault, tap, lakehouse, host, tmp_path):
    seen = []

    def app(request):
        seen.append((request.headers["Authorization"], request.params["api_key"], request.params.get("since")))
        return Reply({"items": [{"id": 1}], "next": None, "echo": request.params["api_key"]})

    url, state = host(app), {}
    stream = {"params": {"api_key": vault.reference("key")}, "records_path": "$.items[*]", "primary_keys": ["id"]}
    stream |= {"replication_key": "id", "replication_param": "since"}
    settings = {"headers": {"Authorization": f"Bearer {vault.reference('key')}"}, "raw_uri": str(tmp_path / "raw")}
    for key in ("hunter2-old", "hunter2-new"):
        vault.add("key", key)
        result = tap.run(url, stream, args=["--state", json_file(tmp_path, state)], **settings).ok()
        state = lakehouse.load(result.out).ok().messages[-1]
        assert "hunter2" not in result.log + result.out.decode()
    assert seen[-1] == ("Bearer hunter2-new", "hunter2-new", "1") and vault.reads == ["key"] * 2
    stored = [path.read_bytes() for path in (tmp_path / "raw").rglob("*") if path.is_file()]
    assert any(b"echo" in page for page in stored) and not any(b"hunter2" in page for page in stored)


def test_the_target_signs_in_to_its_store_from_the_vault(vault, remote, tmp_path):
    lakehouse, _ = remote("s3")
    options = dict(lakehouse.storage_options)
    options["aws_endpoint"] = vault.add("endpoint", options["aws_endpoint"])  # the stand-in would take any key
    Lakehouse(tmp_path, lakehouse.uri, options).load(snapshot([1])).ok()
    assert lakehouse.ids() == [1]


def test_the_target_audits_a_secret_that_it_cannot_read(vault, lakehouse):
    vault.failures = [refusal(403, "Forbidden", "No role.")]
    result = lakehouse.load(snapshot([1]), stream_map_config={"salt": vault.add("salt", "hunter2")})
    result.failed("'stream_map_config.salt'", "Key Vault Secrets User")
    assert "Key Vault Secrets User" in lakehouse.last_audit("error") and not lakehouse.has()


def test_about_reads_no_secret_and_a_tap_without_references_imports_no_sdk(vault, tmp_path):
    config = json_file(tmp_path, rest(auth={"type": "bearer", "token": vault.add("key", "hunter2")}))
    run([BIN / "tap-rest-paginated", "--config", config, "--about"]).ok()
    assert vault.reads == vault.entra.requests == []
    script = f"import sys, tap_rest_paginated.tap as t; t.TapRestPaginated(config={rest()}); print(*sys.modules)"
    assert not {b"azure", b"lakehouse_kit.cloud.key_vault_client"} & set(
        run([sys.executable, "-c", script]).ok().out.split()
    )
