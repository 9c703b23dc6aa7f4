"""Base classes for Singer taps whose extracts are proven whole. A tap needs only the names listed here.

To follow a row, read in this order: `stream`, which yields rows and `stream_messages`; `tap`, the command line; `sync`,
which runs the streams; `stream_sync`, which applies the policy in `fields` and keeps the `state`; and `stream_writer`,
which writes the Singer messages.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lakehouse_kit.bookmarks import HighWatermark, Stored, ordered, stored
from lakehouse_kit.config.meltano import meltano_streams
from lakehouse_kit.config.private_files import private_folder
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
from lakehouse_kit.errors import ConnectorError, describe, excerpt, naming_stream
from lakehouse_kit.fields.policy import FieldPolicy
from lakehouse_kit.fields.selection import withhold_renamed
from lakehouse_kit.hosts import canonical_host
from lakehouse_kit.protocol.blocks import Block
from lakehouse_kit.protocol.messages import Record, json_encoder
from lakehouse_kit.protocol.receipts import DELETED_AT, Mode, Proof, digest
from lakehouse_kit.protocol.schema_inference import decode_json
from lakehouse_kit.runtime.launch import launch
from lakehouse_kit.runtime.threads import ThreadPool, current_task, in_background
from lakehouse_kit.secrets import add_if_secret, add_secret, is_secret, redact, spellings
from lakehouse_kit.state import StreamState
from lakehouse_kit.stream_messages import (
    Bookmark,
    Checkpoint,
    Failure,
    LogPositions,
    Message,
    ReplaceChildren,
    Report,
    Restart,
    Rows,
    Schema,
    State,
)

if TYPE_CHECKING:
    from lakehouse_kit.cloud.entra import EntraAuth, TransientSignInError
    from lakehouse_kit.cloud.object_store import ObjectStore, StoredFile
    from lakehouse_kit.cloud.storage_options import CLOUDS
    from lakehouse_kit.cloud.token_cache import TokenCache
    from lakehouse_kit.stream import LakehouseStream, LogStream
    from lakehouse_kit.tap import LakehouseTap

__all__ = [
    "CLOUDS",
    "DELETED_AT",
    "SENSITIVE",
    "Block",
    "Bookmark",
    "Checkpoint",
    "ConnectorError",
    "EntraAuth",
    "Failure",
    "FieldPolicy",
    "HighWatermark",
    "JsonSchema",
    "LakehouseStream",
    "LakehouseTap",
    "LogPositions",
    "LogStream",
    "Message",
    "Mode",
    "ObjectStore",
    "Positive",
    "Proof",
    "Record",
    "ReplaceChildren",
    "Report",
    "Restart",
    "Rows",
    "Schema",
    "Seconds",
    "Secret",
    "Settings",
    "State",
    "Stored",
    "StoredFile",
    "StreamState",
    "ThreadPool",
    "TokenCache",
    "TransientSignInError",
    "add_if_secret",
    "add_secret",
    "canonical_host",
    "current_task",
    "decode_json",
    "describe",
    "digest",
    "excerpt",
    "in_background",
    "is_secret",
    "json_encoder",
    "launch",
    "meltano_streams",
    "naming_stream",
    "nearest",
    "ordered",
    "private_folder",
    "redact",
    "rejoin_dotted",
    "rejoin_streams",
    "spellings",
    "stored",
    "withhold_renamed",
]

# These import singer-sdk, which is slow, so they load on first use.
_LAZY = {"LakehouseStream": "stream", "LogStream": "stream", "LakehouseTap": "tap"}
_LAZY |= {"EntraAuth": "cloud.entra", "TransientSignInError": "cloud.entra", "TokenCache": "cloud.token_cache"}
_LAZY |= {"ObjectStore": "cloud.object_store", "StoredFile": "cloud.object_store", "CLOUDS": "cloud.storage_options"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
