"""Checks `storage_options`. The clients would ignore a mistyped option, and then ask a cloud metadata address."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from lakehouse_kit.cloud import entra
from lakehouse_kit.config.settings import nearest
from lakehouse_kit.errors import ConnectorError

_CLIENT_OPTIONS = {"allow_http", "timeout", "connect_timeout", "proxy_url", "proxy_ca_certificate", "proxy_excludes"}
# The clients know these as `azure_…`, and the rest as `azure_storage_…`.
_AZURE_SHORT = {"use_azure_cli", "use_managed_identity", "use_default_credential", "use_fabric_endpoint", "object_id"}
_AZURE_SHORT |= {"msi_endpoint", "msi_resource_id", "federated_token_file", "certificate_path", "certificate_password"}
_WORKLOAD_IDENTITY = {"tenant_id", "client_id", "federated_token_file"}
# A platform may describe its managed identity in the environment, with these. On AKS it is a workload identity.
_FROM_PLATFORM = {*_WORKLOAD_IDENTITY, "object_id", "msi_resource_id", "msi_endpoint"}


class SignIn(NamedTuple):
    """One way to sign in to a store."""

    options: set[str]  # those that make it up
    credential_type: str | None = None  # obstore's name for it, if the Azure clients can sign in this way themselves
    entra_class: type[entra.EntraSignIn] | None = None  # its fields have the names of the options


class Options(NamedTuple):
    """Checked options, named as the storage clients know them."""

    store: dict[str, str]
    client: dict[str, str]
    credential_type: str | None
    sign_in: entra.EntraSignIn | None  # if they sign in with Entra ID


class Cloud(NamedTuple):
    """The options that one cloud's store takes."""

    prefixes: tuple[str, ...]  # a user may write an option with any of these, or with none
    aliases: dict[str, str]
    optional: set[str]
    sign_ins: tuple[SignIn, ...]
    ours: set[str]  # only this package reads these, and the clients do not get them
    required: tuple[str, ...] = ()

    def check(self, given: Mapping[str, object], setting: str) -> Options:
        """Refuse options that are unknown, or that do not choose exactly one way to sign in."""
        known = self.optional.union(_CLIENT_OPTIONS, *(way.options for way in self.sign_ins))
        options: dict[str, str] = {}
        for written, value in given.items():
            if (name := self._short_name(written)) not in known:
                guess = self._full_name(nearest(name, known))
                raise ConnectorError(f"Unknown setting '{setting}.{written}'.", f"Did you mean '{guess}'?")
            if value is not None and (text := str(value).strip()).lower() not in ("", "false"):
                options[name] = text.lower() if isinstance(value, bool) else text
        chosen = [way for way in self.sign_ins if way.options <= options.keys()]
        if len(chosen) != 1:
            ways = "; ".join(" + ".join(map(self._full_name, sorted(way.options))) for way in self.sign_ins)
            raise ConnectorError(f"Setting '{setting}' must choose exactly one way to sign in: {ways}.")
        for name in self.required:
            if name not in options:
                raise ConnectorError(f"Setting '{setting}' lacks {self._full_name(name)}.", "Add it.")
        _, credential_type, entra_class = chosen[0]
        sign_in = _entra_sign_in(entra_class, options) if entra_class else None
        if entra_class is entra.ManagedIdentity:
            found = {self._short_name(name): value for name, value in os.environ.items() if name.startswith("AZURE_")}
            options = {name: found[name] for name in found.keys() & _FROM_PLATFORM} | options
            credential_type = "workload_identity" if options.keys() >= _WORKLOAD_IDENTITY else credential_type
        not_for_store = self.ours | _CLIENT_OPTIONS
        return Options(
            {self._full_name(name): value for name, value in options.items() if name not in not_for_store},
            {name: value for name, value in options.items() if name in _CLIENT_OPTIONS},
            credential_type,
            sign_in,
        )

    def _short_name(self, written: str) -> str:
        name = written.strip().lower()
        for prefix in self.prefixes:
            name = name.removeprefix(prefix)
        return self.aliases.get(name, name)

    def _full_name(self, name: str) -> str:
        prefix = "" if name in _CLIENT_OPTIONS else "azure_" if name in _AZURE_SHORT else self.prefixes[0]
        return prefix + name


def _entra_sign_in(struct: type[entra.EntraSignIn], options: Mapping[str, str]) -> entra.EntraSignIn:
    # The clients run `az` for its current tenant, whatever the options say.
    fields = () if struct is entra.AzureCli else struct.__struct_fields__
    return struct(**{field: options[field] for field in fields if field in options})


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
    optional={"account_name", "endpoint", "use_emulator", "use_fabric_endpoint", "authority_host"}
    | {"msi_endpoint", "object_id", "msi_resource_id", "certificate_password"},
    sign_ins=(
        SignIn({"tenant_id", "client_id", "client_secret"}, "client_secret", entra.ServicePrincipal),
        SignIn({"tenant_id", "client_id", "certificate_path"}, None, entra.ServicePrincipal),
        SignIn({"use_managed_identity"}, "managed_identity", entra.ManagedIdentity),
        SignIn({"use_azure_cli"}, "azure_cli", entra.AzureCli),
        SignIn({"use_default_credential"}, None, entra.DefaultChain),
        SignIn({"account_key"}, "access_key"),
        SignIn(_WORKLOAD_IDENTITY, "workload_identity", entra.WorkloadIdentity),
        SignIn({"sas_key"}, "sas_token"),
        SignIn({"token"}, "bearer_token", entra.FixedToken),
    ),
    ours={"use_managed_identity", "use_default_credential", "certificate_path", "certificate_password"},
)
S3 = Cloud(
    prefixes=("aws_",),
    aliases={"endpoint_url": "endpoint", "default_region": "region"},
    optional={"region", "endpoint", "session_token", "virtual_hosted_style_request", "server_side_encryption"}
    | {"sse_kms_key_id"},
    sign_ins=(SignIn({"access_key_id", "secret_access_key"}), SignIn({"use_instance_role"})),
    ours={"use_instance_role"},
    required=("region",),
)
CLOUDS = {"abfss": AZURE, "abfs": AZURE, "az": AZURE, "s3": S3, "s3a": S3}
