"""The packages that only some settings need."""

from collections.abc import Iterator
from contextlib import contextmanager

from lakehouse_kit import ConnectorError

_PACKAGES = {"azure": "azure-identity", "stores": "obstore"}


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise ConnectorError(
            f"{purpose} needs the tap's extra {extra!r}.",
            f"Install {_PACKAGES[extra]} into the tap's environment; under Meltano, add it to the plugin's pip_url.",
        ) from None
