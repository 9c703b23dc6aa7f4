"""The examples in docs/rest-extending.md, and a tap that is installed without its extras."""

import hmac
import json
import re
import sys
import tomllib

from lakehouse_sandbox.server import Reply
from tests.support.apis import items, scripted
from tests.support.programs import PROJECT, json_file, run

DECLARATIVE, ENTRY_POINTS, PLUGINS = re.findall(
    r"```\w+\n(.*?)```", (PROJECT / "docs/rest-extending.md").read_text(), re.S
)


def test_another_package_adds_a_paginator_and_an_authenticator(tap, tmp_path):
    groups = tomllib.loads(ENTRY_POINTS)["project"]["entry-points"]
    groups["lakehouse.paginators"]["broken"] = "nowhere:Nothing"
    (tmp_path / "shop_plugins.py").write_text(PLUGINS)
    (info := tmp_path / "shop_plugins-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: shop-plugins\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "".join(f"[{group}]\n" + "".join(map("%s = %s\n".__mod__, one.items())) for group, one in groups.items())
    )

    def api(request):
        if (
            request.headers["X-Signature"]
            != hmac.digest(b"k3y", f"{request.origin}{request.target}".encode(), "sha256").hex()
        ):
            return Reply({}, 403)
        return Reply(items(25)[int(request.params.get("from", 1)) - 1 :][:10])

    stream, auth = {"pagination": {"type": "after_id", "param": "from"}}, {"type": "signed", "signing_key": "k3y"}
    result = tap.run(api, stream, auth=auth, env={"PYTHONPATH": str(tmp_path)}).ok()
    assert result.records == items(25)
    assert "Left out nowhere:Nothing" in result.log


def test_declarative_tap_puts_the_users_config_over_its_file(host, tmp_path):
    api = scripted(items(2))
    (tmp_path / "tap_shop.py").write_text(DECLARATIVE + "TapShop.cli()\n")
    (tmp_path / "streams.yml").write_text(
        f"base_url: {host(api)}\nauth: {{type: api_key, name: X-Shop}}\nheaders: {{A: a, B: b}}\n"
        "streams:\n- {name: items, params: {from: 2026-01-31}}\n"
    )
    config = {"base_url": None, "auth": {"type": None, "key": "k3y", "token": None}, "headers": {"B": "c"}}
    command = [sys.executable, tmp_path / "tap_shop.py"]
    assert run([*command, "--config", json_file(tmp_path, config)]).ok().records == items(2)
    (request,) = api.requests
    assert (request.target, *map(request.headers.get, ("X-Shop", "A", "B"))) == ("/items?from=2026-01-31", "k3y", *"ac")
    about = json.loads(run([*command, "--about", "--format", "json"]).ok().out)
    assert (about["name"], about["settings"]["required"]) == ("tap-shop", [])
    listed = about["settings"]["properties"]
    assert {"base_url", "start_date", "stream_maps"} <= listed.keys()
    assert listed.keys().isdisjoint({"streams", "headers", "raw_uri", "replay", "backoff_seconds"})
    assert "key" in listed["auth"]["properties"]
    assert listed["auth"]["properties"].keys().isdisjoint({"type", "name", "token", "client_secret"})


def test_only_the_settings_that_need_an_extra_ask_for_it(tap, host, tmp_path):
    absent = ("azure", "obstore", "deltalake", "pyarrow")
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({absent}))\n")
    url, env = host(scripted(items(2))), {"PYTHONPATH": str(tmp_path)}
    assert tap.run(url, env=env, raw_uri=str(tmp_path / "raw")).ok().records == items(2)
    tap.run(url, env=env, auth={"type": "azure_cli", "resource": "x"}).failed("'azure'", "Install azure-identity")
    options = {"aws_access_key_id": "test", "aws_secret_access_key": "test", "aws_region": "x", "aws_endpoint": url}
    tap.run(url, env=env, raw_uri="s3://raw", raw_storage_options=options).failed("'stores'", "Install obstore")
