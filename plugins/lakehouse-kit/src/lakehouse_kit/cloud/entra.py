"""The ways to sign in to Microsoft Entra ID, as settings. None falls back to another, unless the user chose `default`.

azure-identity is slow to import, so only a run that requests a token does.
"""

import logging
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from lakehouse_kit.cloud.extras import import_extra
from lakehouse_kit.config.settings import SENSITIVE, Secret
from lakehouse_kit.errors import ConnectorError, ErrorKind, excerpt
from lakehouse_kit.secrets import add_secret, redact

TenantId = Annotated[str, Meta(description="The Entra tenant")]
ClientId = Annotated[str, Meta(description="The id of the application, or of a user-assigned identity")]
AuthorityHost = Annotated[str, Meta(description="The sign-in host of a national cloud")]

STORAGE_SCOPE = "https://storage.azure.com/.default"

# azure-identity raises one type for all of these, and `az` gives only text.
_TRANSIENT = re.compile(
    r"\b(408|429|50[0234])\b|temporar|transient|throttl|timed? ?out|service unavailable|server.error"
    r"|connection|ServiceRe(quest|sponse)\w*Error|Unexpected response|Failed to invoke the Azure CLI",
    re.IGNORECASE,
)


class Token(NamedTuple):
    token: str
    expires_on: int  # in Unix time


class TransientSignInError(ConnectorError):
    """Entra ID was unreachable or busy, so a retry may succeed."""

    def __init__(self, cause: str, scope: str = "") -> None:
        kind = ErrorKind.STORAGE_UNAVAILABLE if scope == STORAGE_SCOPE else ErrorKind.SOURCE_UNAVAILABLE
        super().__init__(cause, "Check that this machine can reach Entra ID, and run again.", kind=kind)


class EntraSignIn(msgspec.Struct, frozen=True, kw_only=True, tag_field="type"):
    """One way to sign in. Its tag is `auth.type`, and its fields are the other settings under `auth`."""

    def request_token(
        self, scope: str, *, setting: str = "auth", proxy: str | None = None, secrets: Iterable[str] = (), **http: Any
    ) -> Token:
        """Request a new token. `http` holds azure-core's transport options, and errors quote none of `secrets`."""
        identity = import_extra("azure.identity", "Entra ID")
        for name in ("azure", "msal"):  # they log each request, and each failure that is reported below
            logging.getLogger(name).setLevel(logging.CRITICAL)
        # Entra ID is on HTTPS. A managed identity's endpoint is on plain HTTP, where no proxy can reach it.
        http["proxies"] = {"https": proxy} if proxy else None
        try:
            # A new credential has an empty cache, so it cannot return a token that a server has just refused.
            token = self._credential(identity, setting, **http).get_token(scope)
        except ConnectorError:
            raise
        except Exception as error:
            cause = f"Entra ID gave no token: {excerpt(redact(str(error), also=secrets), 400).rstrip('.')}."
            if _TRANSIENT.search(f"{error} {type(error).__name__} {type(error.__cause__).__name__}"):
                raise TransientSignInError(cause, scope) from None
            raise ConnectorError(cause, f"Check {setting}.", kind=ErrorKind.ACCESS_DENIED) from None
        add_secret(token.token)
        return Token(token.token, token.expires_on)

    def _credential(self, identity: Any, setting: str, **http: Any) -> Any:
        """Build the credential, from the module `azure.identity`."""
        raise NotImplementedError


class _Application(EntraSignIn, frozen=True, kw_only=True):
    tenant_id: TenantId
    client_id: Annotated[ClientId, Meta(min_length=1)]
    authority_host: AuthorityHost | None = None

    def _options(self) -> dict[str, Any]:
        return {
            "tenant_id": self.tenant_id.strip(),
            "client_id": self.client_id.strip(),
            "authority": self.authority_host,
            "disable_instance_discovery": True,  # it would call Microsoft's public cloud, whichever host is set
        }


class ServicePrincipal(_Application, frozen=True, kw_only=True, tag="service_principal"):
    client_secret: Annotated[Secret | None, SENSITIVE, Meta(description="The application's secret")] = None
    certificate_path: Annotated[str | None, Meta(description="A PEM or PFX certificate to sign in with")] = None
    certificate_password: Annotated[Secret | None, SENSITIVE, Meta(description="The certificate's password")] = None

    def __post_init__(self) -> None:
        if bool(self.client_secret) == bool(self.certificate_path):
            raise ConnectorError("Setting 'auth' needs either client_secret or certificate_path.", "Set one of them.")

    def _credential(self, identity: Any, setting: str, **http: Any) -> Any:
        options = self._options() | http
        if not self.certificate_path:
            return identity.ClientSecretCredential(client_secret=str(self.client_secret).strip(), **options)
        try:
            data = Path(self.certificate_path).expanduser().read_bytes()
            return identity.CertificateCredential(certificate_data=data, password=self.certificate_password, **options)
        except OSError as error:
            cause = f"cannot read {setting}.certificate_path: {error.strerror}."
            raise ConnectorError(cause, "Check the path.", kind=ErrorKind.CONFIGURATION) from None
        except (ValueError, TypeError) as error:
            raise ConnectorError(
                f"cannot sign in with {setting}.certificate_path: {excerpt(str(error), 400).rstrip('.')}.",
                f"Check {setting}.certificate_password, and that the file is PEM or PFX and has its private key.",
                kind=ErrorKind.CONFIGURATION,
            ) from None


class WorkloadIdentity(_Application, frozen=True, kw_only=True, tag="workload_identity"):
    federated_token_file: Annotated[str, Meta(description="The file in which the platform keeps the workload's token")]

    def _credential(self, identity: Any, setting: str, **http: Any) -> Any:
        return identity.WorkloadIdentityCredential(token_file_path=self.federated_token_file, **self._options(), **http)


class ManagedIdentity(EntraSignIn, frozen=True, kw_only=True, tag="managed_identity"):
    client_id: ClientId | None = None
    object_id: Annotated[str | None, Meta(description="The object id of a user-assigned identity")] = None
    msi_resource_id: Annotated[str | None, Meta(description="A user-assigned identity's resource id")] = None

    def _credential(self, identity: Any, setting: str, **http: Any) -> Any:
        ids = {"client_id": self.client_id, "object_id": self.object_id, "resource_id": self.msi_resource_id}
        config = {name: value.strip() for name, value in ids.items() if value}
        return identity.ManagedIdentityCredential(
            client_id=config.pop("client_id", None), identity_config=config, **http
        )


class AzureCli(EntraSignIn, frozen=True, kw_only=True, tag="azure_cli"):
    tenant_id: TenantId | None = None

    def _credential(self, identity: Any, setting: str, **http: Any) -> Any:
        timeout = int(http.get("read_timeout", 9)) + 1
        return identity.AzureCliCredential(tenant_id=self.tenant_id or "", process_timeout=timeout)


class DefaultChain(EntraSignIn, frozen=True, kw_only=True, tag="default"):
    def _credential(self, identity: Any, setting: str, **http: Any) -> Any:
        return identity.DefaultAzureCredential(disable_instance_discovery=True, **http)


class FixedToken(EntraSignIn, frozen=True, kw_only=True, tag="bearer"):
    token: Annotated[Secret, Meta(description="An access token, which is never renewed")]

    def request_token(self, scope: str, **_: Any) -> Token:
        return Token(self.token.strip(), int(time.time()) + 3600)  # the server enforces its real expiry


EntraAuth = ServicePrincipal | ManagedIdentity | WorkloadIdentity | AzureCli | DefaultChain | FixedToken
