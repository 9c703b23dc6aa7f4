"""Stand-ins for the cloud stores, on loopback: Azurite for OneLake and ADLS, moto for S3."""

import base64
import hmac
import http.client
import os
import shutil
import socket
import subprocess
import uuid
from contextlib import contextmanager, suppress
from urllib.parse import urlencode, urlsplit

from lakehouse_sandbox.server import Reply
from tests.support.peers import built_once, peer
from tests.support.programs import missing, wait_for

ACCOUNT = "onelake"
KEY = base64.b64encode(b"a key for the tests, and for nothing else").decode()
AZURITE = "azurite@3.37.0"


@contextmanager
def _listening(command_for, **options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def is_up():
        assert process.poll() is None, "the server has exited"
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen(
        command_for(str(port)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options
    ) as process:
        try:
            wait_for(is_up, "the server")
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def azurite(folder):
    if not shutil.which("npm"):
        missing("Node.js, which Azurite needs,")
    install = ["npm", "install", "--silent", "--no-audit", "--no-fund", "--ignore-scripts", AZURITE, "--prefix"]
    home = built_once("azurite", AZURITE, lambda target: subprocess.run([*install, target], check=True))
    program = [home / "node_modules/.bin/azurite-blob", "--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    return _listening(
        lambda port: [*program, "--inMemoryPersistence", "--blobHost", "127.0.0.1", "--blobPort", port],
        cwd=folder,
        env=os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"},
    )


def moto():
    return _listening(lambda port: [peer("moto") / "moto_server", "--host", "127.0.0.1", "--port", port])


def account_signature():
    """A query string that grants everything on the Azurite account."""
    fields = {
        "sp": "rwdlac",
        "ss": "b",
        "srt": "sco",
        "st": "",
        "se": "2099-01-01",
        "sip": "",
        "spr": "",
        "sv": "2019-02-02",
    }
    signed = "".join(f"{value}\n" for value in (ACCOUNT, *fields.values()))
    signature = base64.b64encode(hmac.digest(base64.b64decode(KEY), signed.encode(), "sha256"))
    return urlencode({name: value for name, value in fields.items() if value} | {"sig": signature})


def call(url, method, target, headers=None, body=None):
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    try:
        connection.request(method, target, body, headers or {})
        response = connection.getresponse()
        hops = ("transfer-encoding", "connection", "keep-alive", "date", "server")
        kept = {name.title(): value for name, value in response.getheaders() if name.lower() not in hops}
        return Reply(response.read(), response.status, kept)
    finally:
        connection.close()


def new_lakehouse(kind, upstream, endpoint):
    """The `uri` and `storage_options` of a new, empty container."""
    name = f"test{uuid.uuid4().hex[:12]}"
    if kind == "s3":
        assert call(upstream, "PUT", f"/{name}").status == 200
        keys = {"aws_access_key_id": "test", "aws_secret_access_key": KEY, "aws_region": "us-east-1"}
        return f"s3://{name}/lake", keys | {"aws_endpoint": endpoint, "allow_http": "true"}
    assert call(upstream, "PUT", f"/{ACCOUNT}/{name}?restype=container&{account_signature()}").status == 201
    uri = {
        "onelake": f"abfss://{name}@onelake.dfs.fabric.microsoft.com/sales.Lakehouse",
        "adls": f"abfss://{name}@{ACCOUNT}.dfs.core.windows.net/lake",
    }[kind]
    keys = {"azure_storage_account_name": ACCOUNT, "azure_storage_account_key": KEY}
    return uri, keys | {"azure_storage_endpoint": f"{endpoint}/{ACCOUNT}", "allow_http": "true"}


class Gateway:
    """Passes requests on to a store. `hook(request, forward)` may do so itself, or answer otherwise."""

    def __init__(self, upstream):
        self.upstream, self.hook, self.tokens = upstream, None, []

    def __call__(self, request):
        return (self.hook and self.hook(request, lambda: self.forward(request))) or self.forward(request)

    @contextmanager
    def counting(self):
        """Yield a list that gets each request."""
        requests = []
        self.hook = lambda request, _: requests.append(request)
        yield requests
        self.hook = None

    def forward(self, request):
        headers, target = dict(request.headers), request.target
        if request.headers.get("Authorization", "").startswith("Bearer "):  # Azurite takes tokens over TLS only
            self.tokens.append(request.headers["Authorization"].removeprefix("Bearer "))
            headers = {name: value for name, value in headers.items() if name.lower() != "authorization"}
            target += ("&" if "?" in target else "?") + account_signature()
        return call(self.upstream, request.method, target, headers, request.body or None)


def is_read(request):
    """OneLake bills a listing as it does a write."""
    return request.method in ("GET", "HEAD") and request.params.get("comp") != "list"


def is_commit(request, table="items"):
    return request.method == "PUT" and f"/{table}/_delta_log/" in request.path and request.path.endswith(".json")
