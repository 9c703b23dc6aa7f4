"""Base classes for Singer taps whose extracts are proven whole. A tap needs only the names listed here.

To follow a row, read in this order: `stream`, which yields rows and `stream_messages`; `tap`, the command line; `sync`,
which runs the streams; `stream_sync`, which applies the policy in `fields` and keeps the `state`; and `stream_writer`,
which writes the Singer messages.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lakehouse_kit.bookmarks import HighWatermark as HighWatermark
from lakehouse_kit.bookmarks import Stored as Stored
from lakehouse_kit.bookmarks import ordered as ordered
from lakehouse_kit.bookmarks import stored as stored
from lakehouse_kit.config.durations import parse_duration as parse_duration
from lakehouse_kit.config.meltano import meltano_streams as meltano_streams
from lakehouse_kit.config.private_files import private_folder as private_folder
from lakehouse_kit.config.settings import SENSITIVE as SENSITIVE
from lakehouse_kit.config.settings import JsonSchema as JsonSchema
from lakehouse_kit.config.settings import Positive as Positive
from lakehouse_kit.config.settings import Seconds as Seconds
from lakehouse_kit.config.settings import Secret as Secret
from lakehouse_kit.config.settings import Settings as Settings
from lakehouse_kit.config.settings import ShardSettings as ShardSettings
from lakehouse_kit.config.settings import nearest as nearest
from lakehouse_kit.config.settings import rejoin_dotted as rejoin_dotted
from lakehouse_kit.config.settings import rejoin_streams as rejoin_streams
from lakehouse_kit.config.settings import start_time as start_time
from lakehouse_kit.errors import ConnectorError as ConnectorError
from lakehouse_kit.errors import ErrorKind as ErrorKind
from lakehouse_kit.errors import SchemaChangedError as SchemaChangedError
from lakehouse_kit.errors import SnapshotGoneError as SnapshotGoneError
from lakehouse_kit.errors import classified_as as classified_as
from lakehouse_kit.errors import describe as describe
from lakehouse_kit.errors import excerpt as excerpt
from lakehouse_kit.errors import naming_stream as naming_stream
from lakehouse_kit.fields.policy import FieldPolicy as FieldPolicy
from lakehouse_kit.fields.selection import withhold_renamed as withhold_renamed
from lakehouse_kit.hosts import canonical_host as canonical_host
from lakehouse_kit.protocol.blocks import Block as Block
from lakehouse_kit.protocol.key_comparison import KeyComparison as KeyComparison
from lakehouse_kit.protocol.messages import Record as Record
from lakehouse_kit.protocol.messages import json_encoder as json_encoder
from lakehouse_kit.protocol.messages import json_text as json_text
from lakehouse_kit.protocol.receipts import COMMIT_COLUMNS as COMMIT_COLUMNS
from lakehouse_kit.protocol.receipts import DELETED_AT as DELETED_AT
from lakehouse_kit.protocol.receipts import Mode as Mode
from lakehouse_kit.protocol.receipts import Proof as Proof
from lakehouse_kit.protocol.receipts import digest as digest
from lakehouse_kit.protocol.schema_inference import decode_json as decode_json
from lakehouse_kit.runtime.launch import launch as launch
from lakehouse_kit.runtime.threads import ThreadPool as ThreadPool
from lakehouse_kit.runtime.threads import current_task as current_task
from lakehouse_kit.runtime.threads import in_background as in_background
from lakehouse_kit.secrets import add_if_secret as add_if_secret
from lakehouse_kit.secrets import add_secret as add_secret
from lakehouse_kit.secrets import is_secret as is_secret
from lakehouse_kit.secrets import redact as redact
from lakehouse_kit.secrets import spellings as spellings
from lakehouse_kit.shards.planning import Partition as Partition
from lakehouse_kit.shards.planning import shard_count as shard_count
from lakehouse_kit.shards.planning import split as split
from lakehouse_kit.shards.planning import worker_count as worker_count
from lakehouse_kit.shards.tables import ParallelReads as ParallelReads
from lakehouse_kit.shards.tables import ShardedTable as ShardedTable
from lakehouse_kit.state import StreamState as StreamState
from lakehouse_kit.stream_messages import Bookmark as Bookmark
from lakehouse_kit.stream_messages import Checkpoint as Checkpoint
from lakehouse_kit.stream_messages import EncodedRows as EncodedRows
from lakehouse_kit.stream_messages import Failure as Failure
from lakehouse_kit.stream_messages import LogPositions as LogPositions
from lakehouse_kit.stream_messages import Message as Message
from lakehouse_kit.stream_messages import ReplaceChildren as ReplaceChildren
from lakehouse_kit.stream_messages import Report as Report
from lakehouse_kit.stream_messages import Restart as Restart
from lakehouse_kit.stream_messages import Rows as Rows
from lakehouse_kit.stream_messages import Schema as Schema
from lakehouse_kit.stream_messages import State as State
from lakehouse_kit.timestamps import EPOCH as EPOCH
from lakehouse_kit.timestamps import assume_utc as assume_utc

if TYPE_CHECKING:
    from lakehouse_kit.cloud.entra import EntraAuth as EntraAuth
    from lakehouse_kit.cloud.entra import FixedToken as FixedToken
    from lakehouse_kit.cloud.entra import TransientSignInError as TransientSignInError
    from lakehouse_kit.cloud.object_store import ObjectStore as ObjectStore
    from lakehouse_kit.cloud.object_store import StoredFile as StoredFile
    from lakehouse_kit.cloud.storage_options import CLOUDS as CLOUDS
    from lakehouse_kit.cloud.token_cache import TokenCache as TokenCache
    from lakehouse_kit.runtime.metrics import log_gauge as log_gauge
    from lakehouse_kit.shards.pool import ShardPool as ShardPool
    from lakehouse_kit.stream import LakehouseStream as LakehouseStream
    from lakehouse_kit.stream import LogStream as LogStream
    from lakehouse_kit.tap import LakehouseTap as LakehouseTap

# These import singer-sdk, which is slow, so they load on first use.
_LAZY = {"LakehouseStream": "stream", "LogStream": "stream", "LakehouseTap": "tap", "ShardPool": "shards.pool"}
_LAZY |= {"log_gauge": "runtime.metrics"}
_LAZY |= {"FixedToken": "cloud.entra"}
_LAZY |= {"EntraAuth": "cloud.entra", "TransientSignInError": "cloud.entra", "TokenCache": "cloud.token_cache"}
_LAZY |= {"ObjectStore": "cloud.object_store", "StoredFile": "cloud.object_store", "CLOUDS": "cloud.storage_options"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
