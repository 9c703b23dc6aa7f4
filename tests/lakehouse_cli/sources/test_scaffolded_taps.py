"""The commands know no tap by name: a scaffolded one works with them as ours do."""

import json
import runpy
import sys

import pytest

from lakehouse_cli.scaffold.origin import Origin
from lakehouse_cli.scaffold.package import Package


def scaffold(project, kind):
    """Add tap-shop to the project from its own definition. Its executable keeps a copy of each config."""
    package = Package("tap-shop", kind, project.folder / "shop", Origin("https://host.example/a/b.git"))
    package.write()
    assert package.define()
    definition = json.loads((package.folder / "tap-shop.json").read_text())
    tap = project.folder / "tap"
    tap.write_text(
        f'#!/bin/sh\n[ "$1" = --config ] && cp "$2" last-config.json\n'
        f'PYTHONPATH=shop/src exec {sys.executable} -m tap_shop "$@"\n'
    )
    tap.chmod(0o755)
    keys = ("name", "namespace", "capabilities", "settings")
    project.extractors.append({key: definition[key] for key in keys} | {"executable": "./tap"})
    project.jobs.append({"name": "shop", "tasks": ["tap-shop target-lakehouse"]})
    return package.folder


@pytest.mark.parametrize("kind", ["rest", "python"])
def test_a_scaffolded_tap_is_previewed_checked_run_and_reconciled(project, kind):
    folder = scaffold(project, kind)
    plugin, api = project.extractors[0], runpy.run_path(folder / "tests/api.py")
    if kind == "rest":  # only the tap can see this setting, and only its catalog says that it takes `ad_hoc`
        with (folder / "src/tap_shop/streams.yml").open("a") as file:
            file.write(f"raw_uri: {project.folder / 'raw'}\n")
        plugin["settings"] = [setting for setting in plugin["settings"] if setting["name"] != "ad_hoc"]
    with api["serve"]() as plugin["config"]:
        project.save()
        [stream] = project.call("preview", "tap-shop", "orders", "--rows", "2", "--json").ok().json["streams"]
        assert [row["id"] for row in stream["rows"]] == [1, 2] and not (project.folder / "raw").exists()
        assert "Stream 'orders': 23 rows read." in project.call("run", "shop").ok().log
        assert (project.folder / "raw").exists() == (kind == "rest")
        assert {(table["state"], table["verified"]) for table in project.status().values()} == {("ok", True)}

        api["ROWS"]["orders"][0]["product_id"] = 99  # behind the bookmark
        result = project.call("reconcile", "orders", "--json").json
        assert result["source_verified"] and [one["columns"] for one in result["differences"]] == [["product_id"]]
        config = json.loads((project.folder / "last-config.json").read_text())
        assert config["ad_hoc"] and config["batch_config"]["encoding"] == {"format": "parquet"}

        plugin["config"]["base_url"] += "/gone"
        project.save()
        checks = project.call("doctor", "--json").json["checks"]
        assert [check["subject"] for check in checks if "404" in str(check["problems"])] == ["tap-shop"]
