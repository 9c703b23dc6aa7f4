"""Checks `storage_options`. The clients ignore a mistyped option, and then ask a cloud metadata address."""

from collections.abc import Mapping
from dataclasses import dataclass

from lakehouse_kit.config.settings import nearest
from lakehouse_kit.errors import ConnectorError

_CLIENT_OPTIONS = {
    "allow_http",
    "timeout",
    "connect_timeout",
    "proxy_url",
    "proxy_ca_certificate",
    "proxy_excludes",
}


@dataclass(frozen=True)
class Options:
    store: dict[str, str]
    client: dict[str, str]


@dataclass(frozen=True)
class Cloud:
    prefixes: tuple[str, ...]  # an option may be written with any of these, or none; the first is ours
    aliases: dict[str, str]
    plain: set[str]
    sign_ins: tuple[set[str], ...]  # the options that make up each way to sign in
    ambient: str  # the sign-in that the client falls back to, so it has no option of its own
    needs: tuple[str, ...] = ()

    def check(self, given: Mapping[str, object], setting: str) -> Options:
        known = self.plain.union(*self.sign_ins)
        options: dict[str, str] = {}
        for written, value in given.items():
            name = written.strip().lower()
            for prefix in self.prefixes:
                name = name.removeprefix(prefix)
            name = self.aliases.get(name, name)
            if name not in known | _CLIENT_OPTIONS:
                guess = nearest(name, known | _CLIENT_OPTIONS)
                spelled = guess if guess in _CLIENT_OPTIONS else self._spelled(guess)
                raise ConnectorError(f"Unknown setting '{setting}.{written}'.", f"Did you mean '{spelled}'?")
            if value is not None and (text := str(value).strip()).lower() not in ("", "false"):
                options[name] = text.lower() if isinstance(value, bool) else text
        if sum(way <= options.keys() for way in self.sign_ins) != 1:
            ways = "; ".join(" + ".join(map(self._spelled, sorted(way))) for way in self.sign_ins)
            raise ConnectorError(f"Setting '{setting}' must choose exactly one way to sign in: {ways}.")
        for name in self.needs:
            if name not in options:
                raise ConnectorError(f"Setting '{setting}' lacks {self._spelled(name)}.", "Add it.")
        options.pop(self.ambient, None)
        return Options(
            {self._spelled(name): value for name, value in options.items() if name not in _CLIENT_OPTIONS},
            {name: value for name, value in options.items() if name in _CLIENT_OPTIONS},
        )

    def _spelled(self, name: str) -> str:
        if name in _AZURE_SHORT and self.prefixes[0].startswith("azure"):
            return f"azure_{name}"
        return self.prefixes[0] + name


_AZURE_SHORT = {"use_azure_cli", "use_managed_identity", "msi_endpoint", "object_id", "msi_resource_id"}
_AZURE_SHORT |= {"federated_token_file", "use_fabric_endpoint"}

AZURE = Cloud(
    prefixes=("azure_storage_", "azure_"),
    aliases={
        "access_key": "account_key",
        "master_key": "account_key",
        "sas_token": "sas_key",
        "bearer_token": "token",
        "authority_id": "tenant_id",
        "identity_endpoint": "msi_endpoint",
    },
    plain={"account_name", "endpoint", "use_emulator", "use_fabric_endpoint", "authority_host"}
    | {"msi_endpoint", "object_id", "msi_resource_id"},
    sign_ins=(
        {"tenant_id", "client_id", "client_secret"},
        {"use_managed_identity"},
        {"use_azure_cli"},
        {"account_key"},
        {"tenant_id", "client_id", "federated_token_file"},
        {"sas_key"},
        {"token"},
    ),
    ambient="use_managed_identity",
)
S3 = Cloud(
    prefixes=("aws_",),
    aliases={"endpoint_url": "endpoint", "default_region": "region"},
    plain={"region", "endpoint", "session_token", "virtual_hosted_style_request", "server_side_encryption"}
    | {"sse_kms_key_id"},
    sign_ins=({"access_key_id", "secret_access_key"}, {"use_instance_role"}),
    ambient="use_instance_role",
    needs=("region",),
)
CLOUDS = {"abfss": AZURE, "abfs": AZURE, "az": AZURE, "s3": S3, "s3a": S3}
