"""The kit's ways to sign in to Entra ID, as authenticators. Each adds the `resource` that its token is for."""

import os
import time
from typing import Annotated

from msgspec import Meta, structs

from lakehouse_kit.cloud import entra
from tap_rest_paginated.auth.authenticators import bearer
from tap_rest_paginated.http import response_secrets
from tap_rest_paginated.http.http_errors import DeadlineError, TransientError
from tap_rest_paginated.http.signing import Authenticator, Credentials, SignIn

PUBLIC_CLOUD = "https://login.microsoftonline.com"
Resource = Annotated[str, Meta(min_length=1, description="What the Entra token is for; Fabric's aadResourceId")]


class _Entra(Authenticator, entra.EntraSignIn, frozen=True):
    """Requests the token through the tap's proxy and deadline. It has no fields, as only one base of a struct may."""

    def credentials(self, sign_in: SignIn) -> Credentials:
        settings = structs.asdict(self)
        authority = settings.get("authority_host") or os.environ.get("AZURE_AUTHORITY_HOST") or PUBLIC_CLOUD
        route, started = sign_in.route(authority), time.monotonic()
        try:
            token = self.request_token(
                settings["resource"].strip().removesuffix("/.default").rstrip("/") + "/.default",
                secrets=response_secrets.in_proxy(authority, route["proxies"]),
                session=sign_in.new_session(),
                proxy=route["proxies"].get("https"),
                connection_verify=route["verify"],
                connection_timeout=sign_in.timeout,
                read_timeout=sign_in.timeout,
                retry_total=0,  # the transport retries
            )
        except entra.TransientSignInError as error:
            if time.monotonic() - started >= sign_in.deadline:
                raise DeadlineError(error.cause, "Run again, or raise max_response_seconds.") from None
            raise TransientError(error.cause.rstrip(".")) from None
        return bearer(token.token, token.expires_on - time.time())


class ServicePrincipal(entra.ServicePrincipal, _Entra, frozen=True, kw_only=True, tag="entra_service_principal"):
    resource: Resource
    authority_host: entra.AuthorityHost = PUBLIC_CLOUD


class ManagedIdentity(entra.ManagedIdentity, _Entra, frozen=True, kw_only=True, tag="entra_managed_identity"):
    resource: Resource


class WorkloadIdentity(entra.WorkloadIdentity, _Entra, frozen=True, kw_only=True, tag="entra_workload_identity"):
    resource: Resource


class DefaultChain(entra.DefaultChain, _Entra, frozen=True, kw_only=True, tag="entra_default"):
    resource: Resource


class AzureCli(entra.AzureCli, _Entra, frozen=True, kw_only=True, tag="azure_cli"):
    resource: Resource


ENTRA_AUTHENTICATORS = (ServicePrincipal, ManagedIdentity, WorkloadIdentity, DefaultChain, AzureCli)
