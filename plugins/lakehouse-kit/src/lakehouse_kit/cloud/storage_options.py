"""Checks `storage_options`. The clients would ignore a mistyped option, and then ask a cloud metadata address."""

from collections.abc import Mapping
from dataclasses import dataclass

from lakehouse_kit.cloud import entra
from lakehouse_kit.config.settings import nearest
from lakehouse_kit.errors import ConnectorError

_CLIENT_OPTIONS = {"allow_http", "timeout", "connect_timeout", "proxy_url", "proxy_ca_certificate", "proxy_excludes"}
# The clients know these as `azure_…`, and the rest as `azure_storage_…`.
_AZURE_SHORT = {"use_azure_cli", "use_managed_identity", "use_default_credential", "use_fabric_endpoint", "object_id"}
_AZURE_SHORT |= {"msi_endpoint", "msi_resource_id", "federated_token_file", "certificate_path", "certificate_password"}

#: By the option that chooses each. Their fields have the names of the options.
_ENTRA_SIGN_INS: dict[str, type[entra.EntraSignIn]] = {
    "use_azure_cli": entra.AzureCli,
    "use_managed_identity": entra.ManagedIdentity,
    "use_default_credential": entra.DefaultChain,
    "token": entra.FixedToken,
    "client_secret": entra.ServicePrincipal,
    "certificate_path": entra.ServicePrincipal,
    "federated_token_file": entra.WorkloadIdentity,
}


@dataclass(frozen=True)
class Options:
    """Checked options, named as the storage clients know them."""

    store: dict[str, str]
    client: dict[str, str]
    #: Set if they sign in with Entra ID.
    sign_in: entra.EntraSignIn | None


@dataclass(frozen=True)
class Cloud:
    """The options that one cloud's store takes."""

    prefixes: tuple[str, ...]  # a user may write an option with any of these, or with none
    aliases: dict[str, str]
    optional: set[str]
    sign_ins: tuple[set[str], ...]  # the options that make up each way to sign in
    ours: set[str]  # the clients do not know these. One chooses what they fall back to when they get no sign-in
    required: tuple[str, ...] = ()

    def check(self, given: Mapping[str, object], setting: str) -> Options:
        """Refuse options that are unknown, or that do not choose exactly one way to sign in."""
        known = self.optional.union(_CLIENT_OPTIONS, *self.sign_ins)
        options: dict[str, str] = {}
        for written, value in given.items():
            name = written.strip().lower()
            for prefix in self.prefixes:
                name = name.removeprefix(prefix)
            name = self.aliases.get(name, name)
            if name not in known:
                guess = self._full_name(nearest(name, known))
                raise ConnectorError(f"Unknown setting '{setting}.{written}'.", f"Did you mean '{guess}'?")
            if value is not None and (text := str(value).strip()).lower() not in ("", "false"):
                options[name] = text.lower() if isinstance(value, bool) else text
        chosen = [way for way in self.sign_ins if way <= options.keys()]
        if len(chosen) != 1:
            ways = "; ".join(" + ".join(map(self._full_name, sorted(way))) for way in self.sign_ins)
            raise ConnectorError(f"Setting '{setting}' must choose exactly one way to sign in: {ways}.")
        for name in self.required:
            if name not in options:
                raise ConnectorError(f"Setting '{setting}' lacks {self._full_name(name)}.", "Add it.")
        not_for_store = self.ours | _CLIENT_OPTIONS
        return Options(
            {self._full_name(name): value for name, value in options.items() if name not in not_for_store},
            {name: value for name, value in options.items() if name in _CLIENT_OPTIONS},
            _entra_sign_in(chosen[0], options),
        )

    def _full_name(self, name: str) -> str:
        prefix = "" if name in _CLIENT_OPTIONS else "azure_" if name in _AZURE_SHORT else self.prefixes[0]
        return prefix + name


def _entra_sign_in(way: set[str], options: Mapping[str, str]) -> entra.EntraSignIn | None:
    for name in way & _ENTRA_SIGN_INS.keys():
        struct = _ENTRA_SIGN_INS[name]
        # The clients run `az` for its current tenant, whatever the options say.
        fields = () if struct is entra.AzureCli else struct.__struct_fields__
        return struct(**{field: options[field] for field in fields if field in options})
    return None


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
        {"tenant_id", "client_id", "client_secret"},
        {"tenant_id", "client_id", "certificate_path"},
        {"use_managed_identity"},
        {"use_azure_cli"},
        {"use_default_credential"},
        {"account_key"},
        {"tenant_id", "client_id", "federated_token_file"},
        {"sas_key"},
        {"token"},
    ),
    ours={"use_managed_identity", "use_default_credential", "certificate_path", "certificate_password"},
)
S3 = Cloud(
    prefixes=("aws_",),
    aliases={"endpoint_url": "endpoint", "default_region": "region"},
    optional={"region", "endpoint", "session_token", "virtual_hosted_style_request", "server_side_encryption"}
    | {"sse_kms_key_id"},
    sign_ins=({"access_key_id", "secret_access_key"}, {"use_instance_role"}),
    ours={"use_instance_role"},
    required=("region",),
)
CLOUDS = {"abfss": AZURE, "abfs": AZURE, "az": AZURE, "s3": S3, "s3a": S3}
