"""Imports the libraries that only some settings need."""

from importlib import import_module
from typing import Any

from lakehouse_kit.errors import ConnectorError, ErrorKind

_EXTRAS = {
    "azure.identity": ("azure", "azure-identity"),
    "azure.keyvault.secrets": ("azure", "azure-identity and azure-keyvault-secrets"),
    "distributed": ("dask", "distributed"),
    "obstore.store": ("stores", "obstore"),
}


def import_extra(module: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        extra, package = _EXTRAS[module]
        raise ConnectorError(
            f"{purpose} needs the extra {extra!r}.",
            f"Install {package} into the connector's environment; under Meltano, add it to the plugin's pip_url.",
            kind=ErrorKind.CONFIGURATION,
        ) from None
