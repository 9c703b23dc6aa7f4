"""Signs in to Azure Key Vault, fetches one secret, and explains each way in which that can fail."""

import functools
import logging
from collections.abc import Mapping
from typing import Any

import msgspec

from lakehouse_kit.cloud.entra import EntraAuth, EntraSignIn
from lakehouse_kit.cloud.extras import import_extra
from lakehouse_kit.cloud.token_cache import TokenCache
from lakehouse_kit.config.settings import check_settings, settings_schema
from lakehouse_kit.errors import ConnectorError, ErrorKind, excerpt
from lakehouse_kit.runtime.threads import in_background

_PREFIX = "KEY_VAULT_AUTH_"
_API_VERSION = "7.4"  # the SDK's default is its newest, which a cloud may not have yet
_HTTP = {"connection_timeout": 10, "read_timeout": 10, "retry_total": 3, "retry_backoff_factor": 0.5}
_DEADLINE_SECONDS = 60  # the SDK obeys a Retry-After of any length

_token_cache = functools.cache(TokenCache)


class _SignInSettings(msgspec.Struct):
    auth: EntraAuth


def fetch_secret(host: str, scope: str, name: str, version: str | None, variables: Mapping[str, str]) -> str:
    sdk = import_extra("azure.keyvault.secrets", "A Key Vault reference")
    tokens = _token_cache(_sign_in(variables), scope, setting=f"the variables {_PREFIX}*", **_HTTP)
    logging.getLogger("azure").setLevel(logging.CRITICAL)  # it logs each request

    def get() -> str | None:
        # The cache has tokens for `scope` only, whatever resource a challenge names.
        options = {"api_version": _API_VERSION, "verify_challenge_resource": False, "permit_redirects": False}
        with sdk.SecretClient(f"https://{host}", tokens, **options, **_HTTP) as client:
            value: str | None = client.get_secret(name, version).value
            return value

    subject = f"Cannot read the secret {name!r} from the key vault {host}"
    try:
        value = in_background(get).result(_DEADLINE_SECONDS)
    except Exception as error:
        cause, remedy, kind = _explain(error)
        raise ConnectorError(f"{subject}: {cause.rstrip('.')}.", remedy, kind=kind) from None
    if not (value and value.strip()):
        raise ConnectorError(f"{subject}: it is empty.", "Give it a value.", kind=ErrorKind.CONFIGURATION)
    return value


def _sign_in(variables: Mapping[str, str]) -> EntraSignIn:
    """The variables are the settings under a connector's `auth`, in upper case. There is no default way."""
    auth = {
        name.removeprefix(_PREFIX).lower(): value.strip()
        for name, value in variables.items()
        if name.startswith(_PREFIX) and value.strip()
    }
    if "type" not in auth:
        raise ConnectorError(
            "A Key Vault reference needs a way to sign in to the vault.",
            f"Set the variable {_PREFIX}TYPE to managed_identity, azure_cli, service_principal, workload_identity or "
            "default.",
            kind=ErrorKind.CONFIGURATION,
        )
    try:
        return msgspec.convert(check_settings({"auth": auth}, settings_schema(_SignInSettings)), _SignInSettings).auth
    except (ConnectorError, msgspec.ValidationError) as error:
        raise ConnectorError(
            f"The sign-in to Key Vault is wrong: {str(error).partition(' - at ')[0].rstrip('.')}.".replace("?.", "?"),
            f"Each setting under auth is a variable, such as {_PREFIX}CLIENT_ID.",
            kind=ErrorKind.CONFIGURATION,
        ) from None


def _explain(error: Any) -> tuple[str, str, ErrorKind]:
    """Return the cause, the remedy and the kind of a failed request."""
    unavailable, denied = ErrorKind.SOURCE_UNAVAILABLE, ErrorKind.ACCESS_DENIED
    if isinstance(error, ConnectorError):
        return error.cause, error.remedy, error.kind or denied
    reach = "Check the vault's name, and that this machine can reach it."
    if isinstance(error, TimeoutError):
        return f"there was no answer in {_DEADLINE_SECONDS} seconds", reach, unavailable
    status = getattr(error, "status_code", None)
    if status is None and type(error).__module__.startswith("azure."):
        return excerpt(str(error), 300), reach, unavailable
    if status is None or status < 400:  # such a body may hold the secret, so it is not quoted
        return "the answer is not one that Key Vault gives", reach, unavailable
    details = error.error
    answer = f"it answered {status}" + (f" ({excerpt(details.message, 300)})" if details and details.message else "")
    code = ((details and details.innererror) or {}).get("code")
    if status == 404:
        return "there is no such secret or version", "Check the reference.", ErrorKind.CONFIGURATION
    if code == "SecretDisabled":
        return "it is disabled", "Enable it, or add a new version.", ErrorKind.CONFIGURATION
    if code in ("ForbiddenByFirewall", "ForbiddenByConnection"):
        return answer, "Allow this machine in the vault's network settings.", denied
    if status == 403:
        return answer, "Give the identity the role Key Vault Secrets User, or Get in an access policy.", denied
    if status == 401:
        return answer, f"Check that the variables {_PREFIX}* sign in to the vault's tenant.", denied
    if status in (408, 429) or status >= 500:
        return answer, "Run again later.", unavailable
    return answer, "Check the reference.", ErrorKind.CONFIGURATION
