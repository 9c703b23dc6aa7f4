"""The actions that a commit policy can ask for."""

from msgspec import Struct

from lakehouse_kit import ConnectorError, Record
from lakehouse_kit.errors import ReportedError
from lakehouse_kit.protocol.receipts import Proof, Receipt, Stamp


class Action(Struct, frozen=True):
    """One step for `StreamLoader` to carry out."""


class OpenExtract(Action, frozen=True):
    receipt: Receipt


class UseEmptySchema(Action, frozen=True):
    """Stand in for the SCHEMA that an empty extract need not send."""


class ReplaceChildren(Action, frozen=True):
    parents: list[Record]  # the rows that follow replace all children of these


class UpdateAuditRow(Action, frozen=True):
    source_rows: int | None
    note: str | None
    note_key: str


class CheckLogPositions(Action, frozen=True):
    receipt: Receipt  # the log must continue where the table stops


class Checkpoint(Action, frozen=True):
    """Make every row so far eligible for the next commit."""


class Commit(Action, frozen=True, kw_only=True):
    """Commit the checkpointed rows."""

    receipt: Receipt | None = None
    builds_on: Stamp | None = None  # first check that the table has the rows that the tap's state builds on
    version: int | None = None  # the Singer table version that becomes active
    activates: bool = False  # only the rows of `version` stay
    superseded: int = 0  # the checkpointed rows that are left out for that reason
    final: bool = False  # with this commit the stream has succeeded
    proof: Proof = Proof.NONE


class EarlyCommitError(ConnectorError):
    """A commit at a checkpoint would leave fewer rows than `min_rows`, but the load may still bring them."""


class DryRun(Action, frozen=True):
    commit: Commit  # raise now if it would be refused


class Discard(Action, frozen=True):
    """Drop every row that is not durable."""


class Fail(Action, frozen=True):
    error: Exception  # goes to the log and to the audit row


class End(Action, frozen=True):
    error: ReportedError | None = None
    proof: Proof = Proof.NONE
