"""`add-receipts`, and what `doctor` says of extractors that lack it."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from lakehouse_cli.project.yaml_edit import set_executable
from lakehouse_kit import ConnectorError
from tests.lakehouse_cli.conftest import Project
from tests.support.database import PASSWORD
from tests.support.peers import PEERS
from tests.support.programs import BIN, PIPES, finish
from tests.support.singer import as_bytes, records, schema

#: As `meltano add` would lock it from the Hub.
LOCK = {
    "plugin_type": "extractors",
    "name": "tap-postgres",
    "namespace": "tap_postgres",
    "variant": "meltanolabs",
    "pip_url": " ".join(PEERS["meltanolabs-tap-postgres"]),
    "capabilities": ["about", "catalog", "discover", "state"],
    "settings": [{"name": "password", "sensitive": True}],
}
SOURCES = """\
# The shop's database.
plugins:
    extractors:
      - name: tap-postgres   # from the Hub
        variant: meltanolabs
        config: {config}

      - name: tap-shop
        inherit_from: tap-postgres
        select: [public-items.*, '!public-items.pin', public-sales.*]
        metadata:
            public-sales: {{replication-method: INCREMENTAL, replication-key: id}}
"""
TABLES = """
CREATE TABLE items (id int PRIMARY KEY, name text, pin text);
INSERT INTO items VALUES (1, 'a', 'x'), (2, 'b', 'y'), (3, 'c', 'z');
CREATE TABLE sales (id int PRIMARY KEY);
INSERT INTO sales VALUES (1), (2), (3);
"""
# The tap reads `items` whole, and then fails on `sales`.
BREAK = """
DELETE FROM items WHERE id = 1;
ALTER TABLE sales ENABLE ROW LEVEL SECURITY;
CREATE POLICY broken ON sales USING (1 / (id - id) = 0);
"""


def meltano(project, *args):
    env = os.environ | {"UV_COMPILE_BYTECODE": "1"}
    return finish(subprocess.Popen([BIN / "meltano", *args], **PIPES, cwd=project.folder, env=env))


def warned(project):
    """The commands that `doctor` advises, by extractor."""
    checks = project.call("doctor", "--json").json["checks"]
    return {check["subject"]: warning.partition("Run: ")[2] for check in checks for warning in check["warnings"]}


def test_a_published_tap_keeps_its_settings_and_state_and_gains_receipts_in_a_fresh_clone(tmp_path, database):
    database.sql(TABLES)
    (first := tmp_path / "first").mkdir()
    origin = Project(first)
    origin.more = {"include_paths": ["sources.yml"]}
    origin.jobs.append({"name": "shop", "tasks": ["tap-shop target-lakehouse"]})
    origin.save()
    config = {name: database.config[name] for name in ("host", "port", "user", "database")}
    sources = SOURCES.format(config=json.dumps(config | {"filter_schemas": ["public"]}))
    (first / "sources.yml").write_text(sources)
    (first / "plugins/extractors/tap-postgres--meltanolabs.lock").write_text(json.dumps(LOCK))
    (first / ".env").write_text(f"TAP_POSTGRES_PASSWORD='{PASSWORD}'\n")

    assert "on for tap-postgres, tap-shop." in origin.run("add-receipts", "tap-postgres").ok().text
    assert "already on" in origin.call("add-receipts", "tap-postgres", "tap-shop").ok().text
    line = "        executable: ../../../../../plugins/with-receipts/tap-postgres.sh\n"
    assert (first / "sources.yml").read_text() == sources.replace("Hub\n", f"Hub\n{line}")

    (second := tmp_path / "a clone").mkdir()
    project = Project(second)
    shutil.copytree(first, second, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".meltano"))
    shutil.rmtree(first)
    lakehouse = project.lakehouse
    saved = {"singer_state": {"bookmarks": {"public-sales": {"replication_key": "id", "replication_key_value": 2}}}}
    meltano(project, "state", "set", "--force", "dev:tap-shop-to-target-lakehouse", json.dumps(saved)).ok()
    meltano(project, "run", "shop").ok()  # which installs the tap
    assert (lakehouse.ids("public_items"), lakehouse.ids("public_sales")) == ([1, 2, 3], [2, 3])
    assert not list(second.glob(".meltano/extractors/*/venv/lib/*/site-packages/lakehouse_kit*"))

    database.sql(
        "DELETE FROM items WHERE id = 2; UPDATE items SET name = 'C' WHERE id = 3; INSERT INTO sales VALUES (4)"
    )
    project.call("run", "shop").ok()
    loaded = [{"id": 1, "name": "a"}, {"id": 3, "name": "C"}]
    assert (lakehouse.rows("public_items"), lakehouse.ids("public_sales")) == (loaded, [2, 3, 4])
    assert {(table["state"], table["proof"]) for table in project.status().values()} == {("ok", "exit_code")}
    project.call("reconcile", "public_items").ok()

    database.sql(BREAK)
    assert meltano(project, "run", "shop").code == 1
    assert lakehouse.rows("public_items") == loaded
    assert {table["state"] for table in project.status().values()} == {"failed"}

    project.call("add-receipts", "--remove", "tap-shop").refused("inherits", "--remove tap-postgres")
    project.call("add-receipts", "--remove", "tap-postgres").ok()
    assert (second / "sources.yml").read_text() == sources and not list(second.glob("plugins/with-receipts/*"))


def add_script(project, name, script, **entry):
    (path := project.folder / f"my taps/{name}'s").parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    project.extractors.append({"name": name, "namespace": "a", "executable": f"my taps/{name}'s", **entry})
    project.save()


def test_doctor_names_each_extractor_without_receipts_until_its_command_is_run(project):
    (project.folder / "messages").write_bytes(as_bytes([schema(keys=["id"]), records([1, 2, 3])]))
    add_script(project, "tap-own", "case $* in *--discover*) exit; esac; cat messages; exec sleep 600")
    project.extractors.append({"name": "tap-own copy", "inherit_from": "tap-own"})
    project.extractors.append({"name": "tap-absent", "namespace": "b", "pip_url": "./absent"})
    # A tap that has moved to the kit, with a definition that does not show it.
    add_script(project, "tap-ported", f'exec {BIN / "tap-rest-paginated"} "$@"', capabilities=["about"])
    project.add_api("kit", "http://127.0.0.1:1")
    before = (project.folder / "meltano.yml").read_text()
    assert warned(project) == {
        "tap-own": "lakehouse add-receipts tap-own",
        "tap-own copy": "lakehouse add-receipts 'tap-own copy'",
        "tap-absent": "lakehouse add-receipts tap-absent",
    }
    assert "its own receipts" in project.call("add-receipts", "tap-own copy", "tap-kit").ok().text
    checked = project.call("doctor", "tap-own", "tap-own copy").ok().text
    assert checked.count("add-receipts") == 1 and "Run: lakehouse add-receipts tap-own\n" in checked

    [stream] = project.call("preview", "tap-own copy", "--rows", "2", "--json").ok().json["streams"]
    assert stream["rows"] == [{"id": 1}, {"id": 2}] and not project.processes("sleep 600")

    [launcher] = project.folder.glob("plugins/with-receipts/*")
    launcher.chmod(0o644)  # as after a download
    assert "Meltano cannot start" in project.call("doctor", "tap-own copy").text
    project.call("add-receipts", "tap-own copy").ok()
    project.call("doctor", "tap-own copy").ok()
    project.call("add-receipts", "--remove", "tap-own copy", "tap-own").ok()
    assert (project.folder / "meltano.yml").read_text() == before

    project.call("add-receipts", "tap-own").ok()
    project.save()  # the entry is written anew, as by `meltano add`
    lost = project.call("doctor", "tap-own")
    assert lost.code == 1 and "or run: lakehouse add-receipts tap-own\n" in lost.text


def test_what_cannot_be_wrapped_is_refused_and_nothing_is_written(project):
    add_script(project, "tap-own", "")
    project.extractors.append({"name": "tap-new", "inherit_from": "tap-own", "pip_url": "./new"})
    project.save()
    before = (project.folder / "meltano.yml").read_text()
    project.call("add-receipts", "tap-own").refused("tap-new inherits", "Add `executable:")
    project.call("add-receipts", "tap-new", "tap-onw").refused("Did you mean 'tap-own'")
    assert (project.folder / "meltano.yml").read_text() == before
    assert not (project.folder / "plugins/with-receipts").exists()


def test_a_launcher_prefers_the_loaders_with_receipts_and_says_when_there_is_none(project):
    add_script(project, "tap-own", "echo tap")
    project.call("add-receipts", "tap-own").ok()

    def launch(*args):
        env = {"PATH": os.defpath, "MELTANO_PROJECT_ROOT": project.folder, "MELTANO_SYS_DIR_ROOT": project.folder / "s"}
        return finish(subprocess.Popen([project.folder / "plugins/with-receipts/tap-own.sh", *args], **PIPES, env=env))

    assert launch("--discover").ok().out == b"tap\n"
    assert launch().code == 127 and "meltano install" in launch().log
    (program := project.folder / "s/loaders/target/venv/bin/with-receipts").parent.mkdir(parents=True)
    program.write_text(f"#!{sys.executable}\nimport sys; print(sys.argv[2:])")
    program.chmod(0o755)
    assert launch("--config", "a b").ok().out == b"['--config', 'a b']\n"


ENTRIES = [
    "- name: {name}\n  config:\n    executable: deep\n",
    "- name: '{name}' # größe\n\n  # why\n  executable: {old} # mine\n  pip_url: x\n",
    "-   executable: '{old}'\n    name: {name}\n",
    "- notes: |\n    name: tap-1\n  name: {name}\n",
    "- {{name: {name}, pip_url: x}}\n",
    '- {{\n    pip_url: x,\n    executable: "{old}", name: {name}\n  }}\n',
]


@given(
    st.lists(st.sampled_from(ENTRIES), min_size=2, max_size=3),
    st.sampled_from(["", "  ", "    "]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["", "\ufeff", "# 🙂\n---\n"]),
    st.sampled_from(["../a/b.sh", "a b#: 'c", "null", "2027-01-02"]),
    st.booleans(),
)
def test_an_edit_changes_one_executable_and_can_be_undone(entries, indent, newline, start, new, ends_line):
    lines = "".join(entry.format(name=f"tap-{at}", old="tap-old") for at, entry in enumerate(entries)).splitlines()
    text = f"{start}plugins:\n  extractors:\n" + "\n".join(f"  {indent}{line}" for line in lines) + "\n" * ends_line
    text = text.replace("\n", newline)
    before = yaml.safe_load(text)["plugins"]["extractors"]
    edited = set_executable(text, "tap-1", new)
    assert yaml.safe_load(edited)["plugins"]["extractors"] == [before[0], before[1] | {"executable": new}, *before[2:]]
    assert set_executable(edited, "tap-1", new) == edited and set_executable(text, "tap-9", new) is None
    if new.endswith(".sh"):
        assert set_executable(edited, "tap-1", before[1].get("executable")) == text
    assert "executable" not in yaml.safe_load(set_executable(edited, "tap-1", None))["plugins"]["extractors"][1]


def test_an_entry_that_another_merges_is_refused_but_the_other_is_not():
    text = "plugins:\n  extractors:\n  - &a\n    name: tap-a\n  - <<: *a\n    name: tap-b\n"
    with pytest.raises(ConnectorError, match="anchors"):
        set_executable(text, "tap-a", "./b")
    assert set_executable(text, "tap-b", "./b") == f"{text}    executable: ./b\n"
