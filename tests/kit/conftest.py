import sys
from pathlib import Path

import pytest

from tests.support.programs import json_file


@pytest.fixture
def command(tmp_path):
    def make(blocks, state=None, catalog=None, **settings):
        blocks = blocks if isinstance(blocks, dict) else {"items": blocks}
        files = {"--config": {"blocks": blocks, **settings}, "--state": state, "--catalog": catalog}
        options = [part for name, value in files.items() if value for part in (name, json_file(tmp_path, value))]
        return [sys.executable, Path(__file__).with_name("example_tap.py"), *options]

    return make
