"""The kit's README names its whole API, and its example is a right tap."""

import inspect
import re
import sys

import lakehouse_kit
from lakehouse_kit import LakehouseStream, LogStream
from tests.support.programs import PROJECT, json_file, run

README = (PROJECT / "plugins/lakehouse-kit/README.md").read_text()
#: These serve the kit and the SDK.
INTERNAL = {
    "get_starting_replication_key_value",
    "has_ignored_start_date",
    "infers_schema",
    "metadata",
    "partial",
    "state_holders",
    "stream_maps",
}


def test_it_names_all_that_is_public():
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", README))))
    members = {name for name in vars(LakehouseStream) | vars(LogStream) if not name.startswith("_")} - INTERNAL
    exported = re.findall(r"^ *from .* as (\w+)$", inspect.getsource(lakehouse_kit), re.M)
    assert len(exported) > 50 and all(hasattr(lakehouse_kit, name) for name in exported)  # some load on first use
    assert {*exported, *members} - named == set()


def test_its_example_loads_verified(tmp_path, lakehouse):
    (tmp_path / "tap.py").write_text(re.search(r"```python\n(.*?)```", README, re.S)[1])
    sent = run([sys.executable, tmp_path / "tap.py", "--config", json_file(tmp_path, {"token": "t0ken"})]).ok().out
    lakehouse.load(sent).ok()
    assert (lakehouse.ids("orders"), lakehouse.last_audit("verified")) == ([1, 2], True)
