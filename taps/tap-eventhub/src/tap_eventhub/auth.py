"""The ways to sign in with Entra ID."""

from typing import TYPE_CHECKING, Annotated

import msgspec
from msgspec import Meta

from lakehouse_kit import Secret

if TYPE_CHECKING:
    from azure.core.credentials import TokenCredential

ClientId = Annotated[str, Meta(description="The application's or the user-assigned identity's id")]


class SignIn(msgspec.Struct, frozen=True, kw_only=True, tag_field="type"):
    def credential(self) -> "TokenCredential":
        """azure-identity is slow to import, so only a run that needs it does."""
        raise NotImplementedError


class ServicePrincipal(SignIn, frozen=True, tag="service_principal"):
    tenant_id: Annotated[str, Meta(description="The service principal's tenant")]
    client_id: ClientId
    client_secret: Annotated[Secret, Meta(description="The service principal's secret")]

    def credential(self) -> "TokenCredential":
        from azure.identity import ClientSecretCredential

        return ClientSecretCredential(self.tenant_id.strip(), self.client_id.strip(), self.client_secret.strip())


class ManagedIdentity(SignIn, frozen=True, tag="managed_identity"):
    client_id: ClientId | None = None

    def credential(self) -> "TokenCredential":
        from azure.identity import ManagedIdentityCredential

        return ManagedIdentityCredential(client_id=self.client_id)


class AzureCli(SignIn, frozen=True, tag="azure_cli"):
    def credential(self) -> "TokenCredential":
        from azure.identity import AzureCliCredential

        return AzureCliCredential()


class Default(SignIn, frozen=True, tag="default"):
    def credential(self) -> "TokenCredential":
        from azure.identity import DefaultAzureCredential

        return DefaultAzureCredential()


Auth = ServicePrincipal | ManagedIdentity | AzureCli | Default
