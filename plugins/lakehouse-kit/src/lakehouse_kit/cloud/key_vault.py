"""Reads the secret that a `keyvault://vault/name` reference names. Only a reference makes it import Azure's SDK."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple, Self

from lakehouse_kit.config.credentials import credential_spans, texts
from lakehouse_kit.errors import ConnectorError, ErrorKind
from lakehouse_kit.secrets import REFERENCE_PREFIX, add_secret, is_reference

#: Returns the environment variables that choose the sign-in.
Variables = Callable[[], Mapping[str, str]]

#: The domains of Key Vault in Azure's public cloud, in China, and in Azure Government.
_DOMAINS = ("vault.azure.net", "vault.azure.cn", "vault.usgovcloudapi.net")
# A secret's identifier, as the portal shows it, has `secrets/` before the name.
_REFERENCE = (
    r"(?ai)keyvault://(?:(?P<vault>[a-z0-9-]{1,24})(?:\.(?P<domain>[a-z.]+))?|(?P<emulator>(?:127\.0\.0\.1|localhost):\d{1,5}))"
    r"/(?:secrets/)??(?P<name>[a-z0-9-]{1,127})(?:/(?P<version>[0-9a-f]{32}))?/?"
)


class Reference(NamedTuple):
    """The address of one secret. Key Vault ignores case in each part."""

    host: str
    scope: str  # of the token for the vault
    name: str
    version: str | None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Accept no host but Key Vault and this machine, since the host gets a token that opens every vault."""
        found = re.fullmatch(_REFERENCE, text.strip().lower())
        if not found or (domain := found["domain"] or _DOMAINS[0]) not in _DOMAINS:
            raise ConnectorError(
                "A Key Vault reference is malformed.",
                "Write keyvault://VAULT/NAME or keyvault://VAULT/NAME/VERSION. Both names have only letters, digits "
                f"and hyphens. In a national cloud, VAULT ends with .{_DOMAINS[1]} or .{_DOMAINS[2]}.",
                kind=ErrorKind.CONFIGURATION,
            )
        host = found["emulator"] or f"{found['vault']}.{domain}"
        return cls(host, f"https://{domain}/.default", found["name"], found["version"])


_fetched: dict[Reference, str] = {}
_variables: Variables = os.environ.copy


def sign_in_with(variables: Variables) -> None:
    """Take the sign-in from these variables, for a program that Meltano has not given the project's environment."""
    global _variables
    _variables = variables


def resolve_secret(value: str) -> str:
    """Return the secret that `value` refers to, and redact it from now on. Any other text is returned unchanged.

    A process fetches each secret once. A failure raises `ConnectorError`, and the next call tries again.
    """
    return _secret(Reference.parse(value), _variables) if is_reference(value) else value


def redact_referenced(config: object, variables: Variables) -> None:
    """Redact the secrets that another program's config refers to. If one cannot be read, that program says why."""
    with suppress(ConnectorError):
        for _, text in texts(config):
            for written in re.findall(rf"(?i){REFERENCE_PREFIX}\S+", text):
                _secret(Reference.parse(written), variables)


def _secret(reference: Reference, variables: Variables) -> str:
    if reference not in _fetched:
        from lakehouse_kit.cloud.key_vault_client import fetch_secret

        _fetched[reference] = fetch_secret(
            reference.host, reference.scope, reference.name, reference.version, variables()
        )
    secret = _fetched[reference]
    for part in (secret, *(secret[start:end] for start, end in credential_spans("", secret))):
        add_secret(part)
    return secret
