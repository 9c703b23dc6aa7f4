"""A stand-in for Azure Key Vault on loopback, after the published Get Secret operation and its bearer challenge."""

import hashlib
import os

import pytest

from lakehouse_kit.cloud import key_vault
from lakehouse_sandbox.server import Reply, serve


def refusal(status, code, message, inner=None, **headers):
    return Reply(
        {"error": {"code": code, "message": message, "innererror": inner and {"code": inner}}}, status, headers
    )


class KeyVault:
    """Gives its secrets to whoever has a token from the stand-in for Entra ID."""

    def __init__(self, entra):
        self.entra, self.url = entra, None
        self.resource = "https://vault.azure.net"
        #: The name of each secret that was asked for with a valid token, and replies to give before the real ones.
        self.reads, self.failures = [], []
        self._versions = {}

    def add(self, name, value):
        """Add a version of a secret, and return the reference to its latest version."""
        self._versions.setdefault(name, {})[self.version_of(value)] = value
        return self.reference(name)

    def reference(self, name):
        return f"{self.url.replace('https', 'keyvault')}/{name}"

    @staticmethod
    def version_of(value):
        return hashlib.sha256(value.encode()).hexdigest()[:32]

    def __call__(self, request):
        if request.headers.get("Authorization", "").removeprefix("Bearer ") not in self.entra.tokens:
            challenge = f'Bearer authorization="{self.entra.url}/shop", resource="{self.resource}"'
            return refusal(401, "Unauthorized", "AKV10000: no valid token.", **{"WWW-Authenticate": challenge})
        _, collection, name, version = request.path.split("/")
        if (request.method, collection) != ("GET", "secrets") or "api-version" not in request.params:
            return refusal(400, "BadParameter", "Not a Get Secret request.")
        self.reads.append(name)
        if self.failures:
            return self.failures.pop(0)
        versions = self._versions.get(name, {})
        if (version := version or next(reversed(versions), None)) not in versions:
            return refusal(404, "SecretNotFound", f"There is no secret {name}.")
        attributes = {"enabled": True, "created": 1700000000, "updated": 1700000000}
        return Reply(
            {"value": versions[version], "id": f"{self.url}/secrets/{name}/{version}", "attributes": attributes}
        )

    def sign_in(self, way="secret"):
        return {f"KEY_VAULT_AUTH_{name.upper()}": value for name, value in self.entra.auth(way).items()}

    @property
    def env(self):
        return self.entra.env | self.sign_in()


@pytest.fixture
def vault(entra, monkeypatch):
    """A vault that this process, and those that it starts, sign in to as a service principal."""
    stand_in = KeyVault(entra)
    monkeypatch.setattr(key_vault, "_fetched", {})
    monkeypatch.setattr(key_vault, "_variables", os.environ.copy)
    for name, value in stand_in.env.items():
        monkeypatch.setenv(name, value)
    with serve(stand_in, tls=entra.certificate.context) as stand_in.url:
        yield stand_in
