"""The messages that `get_blocks` may yield besides its own rows. Each names the stream, or the child, it is about."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

from msgspec import UNSET, Struct, UnsetType

from lakehouse_kit.bookmarks import Stored
from lakehouse_kit.config.settings import JsonSchema
from lakehouse_kit.protocol.blocks import Block
from lakehouse_kit.protocol.messages import Record
from lakehouse_kit.protocol.receipts import Mode, Proof
from lakehouse_kit.state import StreamState

if TYPE_CHECKING:
    from singer_sdk import Stream


class StreamMessage(Struct, frozen=True):
    stream: "Stream"


class Rows(StreamMessage, frozen=True):
    """Rows of a child stream. Yield them before the parent's rows that they belong to."""

    block: Block


class Schema(StreamMessage, frozen=True):
    """Declares the rows that follow. An argument that is left out keeps its value."""

    schema: JsonSchema
    primary_keys: Sequence[str] | None = None
    #: All fields that the source has now, from a stream that reads only those of `fields.select`.
    source_fields: Sequence[str] | None = None


class State(StreamMessage, frozen=True):
    """The stream's own state, which is saved at the next checkpoint or at the end of the read."""

    state: StreamState


class Bookmark(StreamMessage, frozen=True):
    """Where the next run resumes, saved like a `State`. None has it read all rows.

    From a stream's first such message on, the kit no longer takes its bookmark from its rows.
    """

    value: Stored | None


class Report(StreamMessage, frozen=True, kw_only=True):
    """Facts about the read, for the receipt and the audit row. One that is left out keeps its value."""

    #: The source's own count. A snapshot that differs from it fails.
    source_rows: int | UnsetType | None = UNSET
    #: The rows that the stream has read and left out, which `source_rows` includes.
    skipped_rows: int | UnsetType = UNSET
    #: Why a read with no count is whole. It is `END_SIGNAL` until the stream says otherwise.
    proof: Proof | UnsetType = UNSET
    #: The user's cap has cut the read short. The extract closes as partial, and saves no state.
    partial: bool | UnsetType = UNSET
    #: Text for the audit row of a run that succeeds.
    note: str | UnsetType | None = UNSET
    #: In place of the stream's `source_identities`, once the source has been reached.
    source_identities: Sequence[object] | UnsetType = UNSET
    #: False if the rows do not build on an earlier run's, although the stream has state.
    resumes: bool | UnsetType = UNSET


class ReplaceChildren(StreamMessage, frozen=True):
    """The child's rows that follow are all the children of these parents, so the target deletes their others."""

    #: Each parent as the child's columns that name it, such as `{"order_id": 7}`.
    parents: Sequence[Record]


class Restart(StreamMessage, frozen=True):
    """Closes the stream's extract as complete and opens another, such as a new snapshot after changes."""

    mode: Mode


class LogPositions(StreamMessage, frozen=True):
    """What the target needs to see a gap in a `LogStream`. Each mapping is by partition."""

    #: Names the log that the sequence numbers count in. Yield a `Checkpoint` before it changes.
    epoch: str | None
    #: Where a read with no bookmark starts.
    starts: Mapping[str, int] | None = None
    #: The partition's last position, where the bookmark lay past it.
    ends: Mapping[str, int] | None = None
    #: The last position that was read or passed over, so that the table knows of a partition with no rows.
    reached: Mapping[str, int] | None = None


class Checkpoint(Struct, frozen=True):
    """Lets the target commit all that the stream and its children have yielded. A snapshot commits only at its end."""


class Failure(Struct, frozen=True):
    """Fails only these child streams. The others go on, and the tap exits with 1."""

    error: Exception
    streams: Sequence["Stream"]


Message: TypeAlias = StreamMessage | Checkpoint | Failure
