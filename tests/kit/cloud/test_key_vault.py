"""Azure's own SDK reads references from a stand-in for Key Vault."""

import socket
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lakehouse_kit import ConnectorError, ErrorKind, describe, redact
from lakehouse_kit.cloud import key_vault_client
from lakehouse_kit.cloud.key_vault import Reference, resolve_secret
from lakehouse_sandbox.server import Reply
from tests.support.entra import SECRET, WAYS
from tests.support.key_vault import refusal
from tests.support.key_vault import vault as vault

VERSION = "0123456789abcdef" * 2


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setitem(key_vault_client._HTTP, "retry_backoff_factor", 0)


def failure(reference, kind, *words):
    with pytest.raises(ConnectorError) as caught:
        resolve_secret(reference)
    line = describe(caught.value)
    assert caught.value.kind is kind and caught.value.remedy and all(word in line for word in words), line
    return line


@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_sign_in_reads_a_secret(vault, monkeypatch, way):
    for name in vault.sign_in():
        monkeypatch.delenv(name)
    for name, value in vault.sign_in(way).items():
        monkeypatch.setenv(name, value)
    key_vault_client._token_cache.cache_clear()
    assert resolve_secret(vault.add("db", "hunter2")) == "hunter2"
    assert vault.entra.scopes == ["https://vault.azure.net/.default"]


def test_a_secret_is_fetched_once_and_redacted_with_its_parts(vault):
    url, other = "postgresql://ada:hunter2@db/shop", vault.add("other", "swordfish")
    reference = vault.add("url", url)
    assert resolve_secret(reference) == resolve_secret(f" {reference.upper()}/\n") == url
    assert resolve_secret(other) == "swordfish"
    assert vault.reads == ["url", "other"] and len(vault.entra.tokens) == 1
    assert redact(f"{url} hunter2 swordfish {reference}") == f"*** *** *** {reference}"


def test_a_version_is_kept_after_a_rotation(vault):
    vault.add("db", "older")
    reference = vault.add("db", "newer")
    assert [resolve_secret(reference), resolve_secret(f"{reference}/{vault.version_of('older')}")] == ["newer", "older"]


def test_a_challenge_cannot_choose_the_audience_of_the_token(vault):
    vault.resource = "https://other.example"
    resolve_secret(vault.add("db", "hunter2"))
    assert vault.entra.scopes == ["https://vault.azure.net/.default"]


def test_a_redirect_is_not_followed(vault, host):
    seen = []
    vault.failures = [Reply({}, 307, {"Location": host(lambda request: seen.append(request) or Reply({}))})]
    failure(vault.add("db", "hunter2"), ErrorKind.SOURCE_UNAVAILABLE, "not one that Key Vault gives")
    assert seen == []


def test_a_busy_vault_is_asked_again_and_a_failure_is_not_remembered(vault):
    reference = vault.add("db", "hunter2")
    vault.failures = [refusal(503, "ServiceUnavailable", "Down.")] * 5 + [refusal(429, "Throttled", "Slow down.")]
    failure(reference, ErrorKind.SOURCE_UNAVAILABLE, "503", "again later")
    assert resolve_secret(reference) == "hunter2"


@pytest.mark.parametrize(
    ("reply", "kind", "words"),
    [
        (refusal(404, "SecretNotFound", "No."), ErrorKind.CONFIGURATION, "no such secret"),
        (refusal(403, "Forbidden", "No.", "SecretDisabled"), ErrorKind.CONFIGURATION, "Enable it"),
        (refusal(403, "Forbidden", "No\nrole.", "ForbiddenByRbac"), ErrorKind.ACCESS_DENIED, "Key Vault Secrets User"),
        (refusal(403, "Forbidden", "No.", "ForbiddenByFirewall"), ErrorKind.ACCESS_DENIED, "network settings"),
        (refusal(401, "Unauthorized", "AKV10032: Invalid issuer."), ErrorKind.ACCESS_DENIED, "vault's tenant"),
        (Reply(b"<h1>No</h1>", 403, {"Content-Type": "text/html"}), ErrorKind.ACCESS_DENIED, "403"),
        (Reply({"value": " "}), ErrorKind.CONFIGURATION, "empty"),
        (Reply(b'{"value": "hunter2'), ErrorKind.SOURCE_UNAVAILABLE, "not one that Key Vault gives"),
    ],
)
def test_a_refusal_is_one_line_with_a_remedy(vault, reply, kind, words):
    vault.failures = [reply] * 4
    assert "hunter2" not in failure(vault.add("db", "hunter2"), kind, "'db'", words)


def test_a_vault_that_is_down_or_silent_is_a_passing_failure(vault, monkeypatch):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        reference = f"keyvault://127.0.0.1:{port.getsockname()[1]}/db"
        failure(reference, ErrorKind.SOURCE_UNAVAILABLE, "refused", "can reach it")
        port.listen()
        monkeypatch.setattr(key_vault_client, "_DEADLINE_SECONDS", 0.1)
        failure(reference, ErrorKind.SOURCE_UNAVAILABLE, "no answer")


@pytest.mark.parametrize(
    ("name", "value", "kind", "words"),
    [
        ("TYPE", "", ErrorKind.CONFIGURATION, "Set the variable KEY_VAULT_AUTH_TYPE"),
        ("TYPE", "principal", ErrorKind.CONFIGURATION, "must be one of: service_principal"),
        ("TENANT", "shop", ErrorKind.CONFIGURATION, "Did you mean 'tenant_id'?"),
        ("CLIENT_ID", "", ErrorKind.CONFIGURATION, "client_id"),
        ("CLIENT_SECRET", f"{SECRET}-old", ErrorKind.ACCESS_DENIED, "Check the variables KEY_VAULT_AUTH_*"),
    ],
)
def test_a_wrong_sign_in_falls_back_to_no_other(vault, monkeypatch, name, value, kind, words):
    monkeypatch.setenv(f"KEY_VAULT_AUTH_{name}", value)
    assert SECRET not in failure(vault.add("db", "hunter2"), kind, words)
    assert vault.entra.tokens == []


def test_a_tap_without_the_extra_is_told_what_to_install(vault, monkeypatch):
    monkeypatch.setitem(sys.modules, "azure.keyvault.secrets", None)
    failure(vault.add("db", "hunter2"), ErrorKind.CONFIGURATION, "extra 'azure'", "azure-keyvault-secrets")


@pytest.mark.parametrize(
    ("text", "host", "name", "version"),
    [
        ("shop/db", "shop.vault.azure.net", "db", None),
        (f"Shop/DB/{VERSION}", "shop.vault.azure.net", "db", VERSION),
        (f"shop.vault.azure.net/secrets/db/{VERSION}", "shop.vault.azure.net", "db", VERSION),
        (f"shop/secrets/{VERSION}", "shop.vault.azure.net", "secrets", VERSION),
        ("shop.vault.azure.cn/db", "shop.vault.azure.cn", "db", None),
        ("shop.vault.usgovcloudapi.net/secrets/db/", "shop.vault.usgovcloudapi.net", "db", None),
    ],
)
def test_a_reference_names_its_cloud(text, host, name, version):
    assert Reference.parse(f"keyvault://{text}") == (host, f"https://{host[5:]}/.default", name, version)


@given(st.lists(st.sampled_from(["shop", ".vault.azure.net", ".example", *"/.@:?#\\_ ", "..", "80"]), max_size=7))
def test_no_reference_names_a_host_outside_key_vault(parts):
    try:
        reference = Reference.parse(f"keyvault://{''.join(parts)}/db")
    except ConnectorError as error:
        assert error.kind is ErrorKind.CONFIGURATION
    else:
        label, _, domain = reference.host.partition(".")
        assert label.isalnum() and domain == "vault.azure.net" and reference.name.isalnum()


@given(st.text())
def test_other_text_is_returned_unchanged(text):
    assert resolve_secret(text) == text
