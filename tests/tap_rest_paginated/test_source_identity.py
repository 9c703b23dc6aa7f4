"""Which settings make another source, whose rows a table refuses and whose bookmark does not hold."""

import msgspec
import pytest

from lakehouse_sandbox.server import Reply
from tap_rest_paginated.settings import TapSettings
from tap_rest_paginated.source_identity import source_identity
from tap_rest_paginated.tap import TapRestPaginated
from tests.support.apis import items, scripted
from tests.support.programs import json_file

INCREMENTAL = {"primary_keys": ["id"], "replication_key": "at", "replication_param": "since"}


def identity(base_url="https://api.test/v1", stream=None, **settings):
    config = {"base_url": base_url, "streams": [{"name": "orders", **(stream or {})}], **settings}
    api = msgspec.convert(config, TapSettings)
    return source_identity(api, api.streams[0])


def basic(username, password):
    return {"auth": {"type": "basic", "username": username, "password": password}}


def oauth(token_url, client):
    return {"auth": {"type": "oauth2_client_credentials", "token_url": token_url, "client_id": client}}


def path_key(key):
    return {"base_url": "https://api.test/{api_key}", "auth": {"type": "api_key", "location": "path", "key": key}}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({}, {"base_url": "http://API.test:80/v1/"}),
        ({}, {"base_url": "https://api.test", "stream": {"name": "renamed", "path": "/v1/orders/"}}),
        ({"base_url": "http://localhost:81"}, {"base_url": "http://127.0.0.1:81"}),
        ({}, {"stream": {"params": {"limit": 5, "status": "all", "api_key": "key-one"}, "body": {"size": 5}}}),
        ({}, {"headers": {"User-Agent": "etl/2", "Accept": "*/*", "X-Page-Size": 5, "Stripe-Version": "2026"}}),
        ({}, {"headers": {"Authorization": "Bearer key-one", "X-Api-Key": "key-two", "Cookie": "s=key-three"}}),
        ({}, {"auth": {"type": "bearer", "token": "key-one"}}),
        ({"headers": {"X-Shop": "north"}}, {"stream": {"headers": {"x-shop": "north"}}}),
        ({"base_url": "https://api.test/v1?tenant=a"}, {"stream": {"params": {"tenant": "a"}}}),
        (basic("ann", "key-one"), basic("ann", "key-two")),
        (basic("key-one", "X"), basic("key-two", "X")),
        (basic("ck_" + "1" * 30, "key-one"), basic("ck_" + "2" * 30, "key-two")),
        (oauth("https://id.test/a/token", "one"), oauth("https://id.test/a/token", "two")),
        (path_key("key-one"), path_key("key-two")),
    ],
)
def test_same_source(one, other):
    assert identity(**one) == identity(**other)


def test_other_sources():
    sources = [{}, *({"base_url": f"https://{rest}"} for rest in ("b.test/v1", "api.test:8443/v1", "api.test/v2"))]
    for name in ("tenant-north", "tenant-south"):
        sources += [
            {"base_url": f"https://api.test/{name}", "headers": {"X-Api-Key": name}},
            {"headers": {"X-Anything": name}},
            {"headers": {"X-Auth-Org-Id": name}},
            {"stream": {"headers": {"X-Tenant-Key": name}}},
            {"stream": {"params": {"accountId": name}}},
            {"stream": {"body": {"variables": {"org": name}}}},
            basic(name, "key-one"),
            oauth(f"https://id.test/{name}/token", "one"),
            {"auth": {"type": "azure_cli", "resource": "api://x", "tenant_id": name}},
        ]
    assert len({identity(**source) for source in sources}) == len(sources)


def test_identity_is_the_one_that_tables_have_stored():
    assert identity(headers={"X-Shop": "north"}, stream={"params": {"org": 7}}) == "54adaf95e88692a6b1cac5995f5f"


def test_bookmark_that_an_earlier_release_wrote_still_holds():
    parent = INCREMENTAL | {"name": "items", "params": {"state": "all"}}
    child = {"name": "lines", "parent": "items", "path": "lines/{id}", "primary_keys": ["id"]}
    tap = TapRestPaginated(config={"base_url": "https://api.test/v1", "streams": [parent, child]})
    assert {name: stream._fingerprint.settings_hash for name, stream in tap.streams.items()} == {
        "items": "e11b243c9bbada9abc94d24522f4",
        "lines": "16ff5b93a1257e856b6093e81730",
    }


def test_table_refuses_another_tenant_also_in_a_replay(tap, host, lakehouse, tmp_path):
    url = host(lambda request: Reply(items(1, 1 if request.headers["X-Shop"] == "shop-north" else 2)))
    streams = [{"name": "items"}, {"name": "lines", "parent": "items", "path": "lines/{id}"}]

    def load(shop, url=url, **settings):
        extracted = tap.run(url, streams=streams, headers={"X-Shop": shop}, raw_uri=str(tmp_path / "raw"), **settings)
        assert shop not in repr(extracted.ok())
        return lakehouse.load(extracted.out)

    load("shop-north").ok()
    load("shop-north", url.replace("127.0.0.1", "localhost")).ok()
    load("shop-south").failed("'items'", "allow_new_source").failed("'lines'", "allow_new_source")
    load("shop-north", replay="latest").failed("'items'", "allow_new_source")
    assert (lakehouse.ids(), lakehouse.ids("lines")) == ([1], [1])


def test_bookmark_holds_for_its_own_tenant_only(tap, host, tmp_path):
    url = host(api := scripted([{"id": 1, "at": 5}]))

    def run(shop, state):
        args = ["--state", json_file(tmp_path, state)]
        result = tap.run(f"{url}/{shop}", INCREMENTAL, headers={"X-Shop": shop}, args=args).ok()
        return result.state, "since" in api.requests[-1].params

    state, _ = run("shop-north", {})
    assert (run("shop-north", state)[1], run("shop-south", state)[1]) == (True, False)
    del state["bookmarks"]["items"]["source_id"]  # as an earlier release wrote it
    assert run("shop-north", state)[1]
