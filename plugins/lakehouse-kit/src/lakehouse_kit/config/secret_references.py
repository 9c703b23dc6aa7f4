"""Replaces the `keyvault://` references in a config, and refuses any that would be sent on as text."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from lakehouse_kit.config.credentials import dotted, texts
from lakehouse_kit.errors import ConnectorError, ErrorKind
from lakehouse_kit.secrets import REFERENCE_PREFIX, is_credential, is_reference, may_be_secret

Resolver = Callable[[str], str]

_AUTH_SCHEME = r"\s*[A-Za-z][\w-]* +"  # such as `Bearer `


def has_references(value: Any) -> bool:
    return any(REFERENCE_PREFIX in text.lower() for _, text in texts(value))


def resolve_references(config: dict[str, Any], schema: dict[str, Any], resolve: Resolver) -> dict[str, Any]:
    """Return `config` with the secrets in place of their references. `schema` says which settings are secret."""
    return dict(_resolved(config, [schema], "", resolve, is_secret=False)) if has_references(config) else config


def _resolved(value: Any, schemas: list[Any], setting: str, resolve: Resolver, *, is_secret: bool) -> Any:
    schemas = [variant for schema in schemas for variant in _variants(schema)]
    is_secret = is_secret or any(schema.get("secret") or schema.get("writeOnly") for schema in schemas)
    if isinstance(value, list):
        items = [schema.get("items") for schema in schemas]
        return [_resolved(one, items, f"{setting}[{at}]", resolve, is_secret=is_secret) for at, one in enumerate(value)]
    if isinstance(value, dict):
        resolved = {}
        for name, item in value.items():
            declared = [schema["properties"][name] for schema in schemas if name in schema.get("properties", ())]
            inner = declared or [schema.get("additionalProperties") for schema in schemas]
            # Only its name tells whether a query parameter is secret, and many taps leave their `api_key` unmarked.
            has_secret_name = is_credential(str(name)) if declared else may_be_secret(str(name))
            # Some APIs take their key as the user name, with no password or an X.
            has_secret_name |= name == "username" and len(str(value.get("password") or "")) < 2
            is_inner_secret = is_secret or name == "headers" or (has_secret_name and not isinstance(item, dict))
            resolved[name] = _resolved(item, inner, dotted(setting, name), resolve, is_secret=is_inner_secret)
        return resolved
    if isinstance(value, str) and REFERENCE_PREFIX in value.lower():
        return _resolved_text(value, setting, resolve, is_secret=is_secret)
    return value


def _resolved_text(text: str, setting: str, resolve: Resolver, *, is_secret: bool) -> str:
    if not is_secret:
        raise ConnectorError(
            f"Setting '{setting}' has a Key Vault reference, but is not secret, so logs and state may show its value.",
            "Write the value itself, or move the reference to a secret setting.",
            kind=ErrorKind.CONFIGURATION,
        )
    scheme = found[0] if (found := re.match(_AUTH_SCHEME, text)) else ""
    if not is_reference(reference := text.removeprefix(scheme)):
        raise ConnectorError(
            f"Setting '{setting}' has a Key Vault reference inside other text.",
            "Keep the whole value in the vault, and write only the reference.",
            kind=ErrorKind.CONFIGURATION,
        )
    try:
        return scheme + resolve(reference)
    except ConnectorError as error:
        raise ConnectorError(f"Setting '{setting}': {error.cause}", error.remedy, kind=error.kind) from None


def _variants(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, dict):
        yield schema
        for option in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())):
            yield from _variants(option)
