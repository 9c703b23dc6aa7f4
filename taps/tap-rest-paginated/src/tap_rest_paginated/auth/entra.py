"""Microsoft Entra ID, as Fabric's "Service principal" and "Organizational account" use it."""

import logging
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta

from lakehouse_kit import SENSITIVE, ConnectorError, Secret, excerpt, redact
from tap_rest_paginated.auth.authenticators import Authenticator, Credentials, SignIn, bearer
from tap_rest_paginated.auth.oauth import ClientId, ClientSecret
from tap_rest_paginated.extras import needs_extra
from tap_rest_paginated.http import response_secrets
from tap_rest_paginated.http.http_errors import DeadlineError, TransientError

if TYPE_CHECKING:
    from azure.core.credentials import TokenCredential

PUBLIC_CLOUD = "https://login.microsoftonline.com"
_TENANT = Meta(description="The Entra tenant")


class _Entra(Authenticator, frozen=True, kw_only=True):
    resource: Annotated[str, Meta(min_length=1, description="What the Entra token is for; Fabric's aadResourceId")]

    def credentials(self, sign_in: SignIn) -> Credentials:
        with needs_extra("azure", "Entra ID"):
            import azure.identity  # noqa: F401
            from azure.core.exceptions import AzureError, ServiceRequestError, ServiceResponseError
        for name in ("azure", "msal"):  # they log each request, and each failure that is reported below
            logging.getLogger(name).setLevel(logging.CRITICAL)
        scope = self.resource.strip().removesuffix("/.default").rstrip("/") + "/.default"
        started = time.monotonic()
        try:
            token = self._credential(sign_in).get_token(scope)  # a new credential has no refused token in its cache
        except (AzureError, ValueError, TypeError) as error:
            said = redact(str(error), also=self._proxy_secrets(sign_in))
            problem = f"Entra ID gave no token: {excerpt(said, 400).rstrip('.')}"
            if isinstance(error.__cause__, ServiceRequestError | ServiceResponseError):
                if time.monotonic() - started >= sign_in.deadline:
                    raise DeadlineError(f"{problem}. Run again, or raise max_response_seconds.") from None
                raise TransientError(problem) from None
            raise ConnectorError(f"{problem}.", "Check auth.") from None
        return bearer(token.token, token.expires_on - time.time())

    def _credential(self, sign_in: SignIn) -> "TokenCredential":
        raise NotImplementedError

    def _proxy_secrets(self, sign_in: SignIn) -> list[str]:
        authority = getattr(self, "authority_host", PUBLIC_CLOUD)
        return response_secrets.in_proxy(authority, sign_in.route(authority)["proxies"])


class ServicePrincipal(_Entra, frozen=True, kw_only=True, tag="entra_service_principal"):
    tenant_id: Annotated[str, _TENANT]
    client_id: ClientId
    client_secret: ClientSecret = None
    certificate_path: Annotated[str | None, Meta(description="A PEM or PFX file, in place of the secret")] = None
    certificate_password: Annotated[Secret | None, SENSITIVE, Meta(description="That file's password")] = None
    authority_host: Annotated[str, Meta(description="The Entra cloud")] = PUBLIC_CLOUD

    def __post_init__(self) -> None:
        if bool(self.client_secret) == bool(self.certificate_path):
            raise ConnectorError("Setting 'auth' needs either client_secret or certificate_path.", "Set one of them.")

    def _credential(self, sign_in: SignIn) -> "TokenCredential":
        from azure.identity import CertificateCredential, ClientSecretCredential

        route = sign_in.route(self.authority_host)
        options: dict[str, Any] = {
            "tenant_id": self.tenant_id.strip(),
            "client_id": self.client_id.strip(),
            "authority": self.authority_host,
            "disable_instance_discovery": True,  # it would call Microsoft's public cloud, whichever host is set
            "connection_verify": route["verify"],
            "proxies": dict(route["proxies"]),
            "connection_timeout": sign_in.timeout,
            "read_timeout": sign_in.timeout,
            "retry_total": 0,
            "session": sign_in.new_session(),
        }
        if not self.certificate_path:
            return ClientSecretCredential(client_secret=str(self.client_secret).strip(), **options)
        try:
            certificate = Path(self.certificate_path).expanduser().read_bytes()
        except OSError as error:
            raise ConnectorError(f"cannot read auth.certificate_path: {error.strerror}.", "Check the path.") from None
        try:
            return CertificateCredential(certificate_data=certificate, password=self.certificate_password, **options)
        except (ValueError, TypeError) as error:
            raise ConnectorError(
                f"cannot sign in with auth.certificate_path: {excerpt(str(error), 400).rstrip('.')}.",
                "Check auth.certificate_password, and that the file is PEM or PFX and has its private key.",
            ) from None


class AzureCli(_Entra, frozen=True, tag="azure_cli"):
    tenant_id: Annotated[str | None, _TENANT] = None

    def _credential(self, sign_in: SignIn) -> "TokenCredential":
        from azure.identity import AzureCliCredential

        return AzureCliCredential(tenant_id=self.tenant_id or "", process_timeout=int(sign_in.timeout) + 1)
