"""Two Meltano extractors of one tap, whose settings we cannot read, must not replace each other's rows."""

import sys

import pytest

from tests.support.programs import BIN, json_file, run

TAP = """
from singer_sdk import Stream
from {module} import {base} as Tap

class Items(Stream):
    name, primary_keys, schema = "items", ["id"], {{"properties": {{"id": {{"type": "integer"}}}}}}

    def get_records(self, context):
        return [{{"id": self.config["account"]}}]

class Shop(Tap):
    name, config_jsonschema = "tap-shop", {{"properties": {{}}}}

    def discover_streams(self):
        return [Items(self)]

Shop.cli()
"""


@pytest.mark.parametrize(
    ("wrapper", "module", "base"),
    [([BIN / "with-receipts"], "singer_sdk", "Tap"), ([], "lakehouse_kit", "LakehouseTap")],
)
def test_second_extractor_is_refused(lakehouse, tmp_path, wrapper, module, base):
    (script := tmp_path / "tap-shop").write_text(TAP.format(module=module, base=base))

    def load(account, **env):
        command = [*wrapper, sys.executable, script, "--config", json_file(tmp_path, {"account": account})]
        return lakehouse.load(run(command, env=env).ok().out)

    load(1).ok()
    load(2, MELTANO_EXTRACTOR_NAME="tap-shop").ok()
    load(3, MELTANO_EXTRACTOR_NAME="tap-shop-eu").failed("another table")
    assert lakehouse.ids() == [2]
