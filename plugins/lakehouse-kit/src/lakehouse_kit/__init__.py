"""Base classes for Singer taps whose extracts are proven whole."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lakehouse_kit.errors import ConnectorError
from lakehouse_kit.receipts import Mode
from lakehouse_kit.settings import Secret, Settings
from lakehouse_kit.writer import Record

if TYPE_CHECKING:
    from lakehouse_kit.stream import LakehouseStream
    from lakehouse_kit.tap import LakehouseTap

__all__ = ["ConnectorError", "LakehouseStream", "LakehouseTap", "Mode", "Record", "Secret", "Settings"]

# These import singer-sdk, which is slow, so they load on first use.
_LAZY = {"LakehouseStream": "stream", "LakehouseTap": "tap"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
