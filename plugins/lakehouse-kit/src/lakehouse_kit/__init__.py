"""Base classes for Singer taps whose extracts are proven whole. A tap needs only the names listed here."""

import gc
from importlib import import_module
from typing import TYPE_CHECKING, Any

from lakehouse_kit.cloud.object_store import CLOUDS
from lakehouse_kit.config.settings import (
    SENSITIVE,
    JsonSchema,
    Positive,
    Seconds,
    Secret,
    Settings,
    nearest,
    rejoin_dotted,
    rejoin_streams,
)
from lakehouse_kit.errors import ConnectorError, describe, excerpt
from lakehouse_kit.hosts import canonical_host
from lakehouse_kit.previous.bookmarks import Stored, ordered
from lakehouse_kit.previous.selection import meltano_streams
from lakehouse_kit.protocol.blocks import Block
from lakehouse_kit.protocol.messages import Record, json_encoder
from lakehouse_kit.protocol.receipts import DELETED_AT, Mode, Proof
from lakehouse_kit.protocol.schema_inference import decode_json
from lakehouse_kit.runtime.threads import ThreadPool, current_task, in_background
from lakehouse_kit.secrets import add_if_secret, add_secret, is_secret, redact, spellings

if TYPE_CHECKING:
    from lakehouse_kit.previous.stream import LakehouseStream
    from lakehouse_kit.previous.tap import LakehouseTap

__all__ = [
    "CLOUDS",
    "DELETED_AT",
    "SENSITIVE",
    "Block",
    "ConnectorError",
    "JsonSchema",
    "LakehouseStream",
    "LakehouseTap",
    "Mode",
    "Positive",
    "Proof",
    "Record",
    "Seconds",
    "Secret",
    "Settings",
    "Stored",
    "ThreadPool",
    "add_if_secret",
    "add_secret",
    "canonical_host",
    "current_task",
    "decode_json",
    "describe",
    "excerpt",
    "in_background",
    "is_secret",
    "json_encoder",
    "meltano_streams",
    "nearest",
    "ordered",
    "redact",
    "rejoin_dotted",
    "rejoin_streams",
    "spellings",
]

# These import singer-sdk, which is slow, so they load on first use.
_LAZY = {"LakehouseStream": "previous.stream", "LakehouseTap": "previous.tap"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    was_collecting = gc.isenabled()
    gc.disable()  # a fifth of the import's time would go to looking for garbage that is not there
    try:
        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
    finally:
        if was_collecting:
            gc.enable()
