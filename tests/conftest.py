import os
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from lakehouse_kit import secrets
from lakehouse_sandbox.postgres import postgres
from lakehouse_sandbox.server import serve
from tests.support import stores
from tests.support.dask_cluster import Cluster
from tests.support.database import Database
from tests.support.entra import new_certificate, serving_entra
from tests.support.programs import Lakehouse, Tap

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
    database=None,
    max_examples=150,
)
settings.load_profile("seeded")

# Nothing of the developer's own set-up may steer a test, least of all to a real cloud.
for name in list(os.environ):
    if name.startswith(("AWS_", "AZURE_", "MELTANO_", "TAP_", "TARGET_", "IDENTITY_", "MSI_", "PG")):
        del os.environ[name]
os.environ.update(
    NO_PROXY="127.0.0.1,localhost",
    AWS_EC2_METADATA_DISABLED="true",
    MELTANO_SEND_ANONYMOUS_USAGE_STATS="false",
    MELTANO_CLI_DISABLE_VERSION_CHECK="true",
)


def pytest_addoption(parser):
    parser.addoption("--real-lakehouse", action="store_true", help="For `make test-onelake`: see docs/stores.md")


@pytest.fixture(autouse=True)
def own_secrets(monkeypatch):
    """A secret that one test adds in process must not be redacted from the next one's messages."""
    monkeypatch.setattr(secrets, "_spellings", set())


@pytest.fixture
def host():
    """Serves an app on loopback for the length of the test, and returns its URL."""
    with ExitStack() as stack:
        yield lambda app: stack.enter_context(serve(app))


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    return new_certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def entra(certificate, tmp_path):
    with serving_entra(certificate, tmp_path) as stand_in:
        yield stand_in


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    with stores.azurite(tmp_path_factory.mktemp("azurite")) as url:
        yield url


@pytest.fixture(scope="session")
def moto():
    with stores.moto() as url:
        yield url


@pytest.fixture(scope="session")
def server():
    with postgres(settings={"max_prepared_transactions": "2"}) as running:
        yield running


@pytest.fixture
def database(server, tmp_path, lakehouse):
    """An empty database of its own, with the tap that reads it."""
    with Database(server, tmp_path, lakehouse) as made:
        yield made


@pytest.fixture
def cluster(tmp_path_factory):
    with ExitStack() as stack:
        yield Cluster(tmp_path_factory.mktemp("dask"), stack)


@pytest.fixture
def remote(request, tmp_path, host):
    """Makes an empty lakehouse on `onelake`, `adls` or `s3`, behind a gateway that can watch and break requests."""

    def make(kind):
        gateway = stores.Gateway(request.getfixturevalue("moto" if kind == "s3" else "azurite"))
        uri, options = stores.new_lakehouse(kind, gateway.upstream, host(gateway))
        return Lakehouse(tmp_path, uri, options), gateway

    return make


@pytest.fixture
def tap(tmp_path, host):
    return Tap(tmp_path, host)


@pytest.fixture
def lakehouse(tmp_path):
    return Lakehouse(tmp_path)
