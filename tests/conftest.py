import os
from contextlib import ExitStack

import pytest
from hypothesis import settings

from lakehouse_sandbox.server import serve
from tests.support.programs import Lakehouse, Tap

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")

# Nothing of the developer's own set-up may steer a test, least of all to a real cloud.
for name in list(os.environ):
    if name.startswith(("AWS_", "AZURE_", "MELTANO_", "TAP_", "TARGET_", "IDENTITY_")):
        del os.environ[name]
os.environ.update(
    NO_PROXY="127.0.0.1,localhost",
    AWS_EC2_METADATA_DISABLED="true",
    MELTANO_SEND_ANONYMOUS_USAGE_STATS="false",
    MELTANO_CLI_DISABLE_VERSION_CHECK="true",
)


@pytest.fixture
def host():
    """Serves an app on loopback for the length of the test, and returns its URL."""
    with ExitStack() as stack:
        yield lambda app: stack.enter_context(serve(app))


@pytest.fixture
def tap(tmp_path, host):
    return Tap(tmp_path, host)


@pytest.fixture
def lakehouse(tmp_path):
    return Lakehouse(tmp_path)
