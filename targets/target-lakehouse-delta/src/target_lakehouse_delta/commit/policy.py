"""What the two commit policies share: a stream's phase, its row counts, and the form of a decision."""

from enum import Enum, auto
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from lakehouse_kit.errors import ReportedError
from target_lakehouse_delta.commit.actions import Action, Checkpoint, Commit, Discard, End, Fail
from target_lakehouse_delta.settings import StreamSettings


class Phase(Enum):
    OPEN = auto()
    SUCCEEDED = auto()
    ABORTED = auto()  # the tap gave up or died. Its checkpoints hold, and a new extract may follow
    FAILED = auto()  # the tap's bookmark may be ahead of the table, so no later STATE is printed
    FATAL = auto()  # as FAILED, and the whole run ends


class RowCounts(Struct, frozen=True):
    """Each received row is pending, checkpointed, durable or discarded."""

    received: int = 0
    checkpointed: int = 0  # waiting for their commit
    durable: int = 0
    discarded: int = 0

    @property
    def pending(self) -> int:
        """The rows after the last checkpoint."""
        return self.received - self.checkpointed - self.durable - self.discarded

    def plus(self, rows: int) -> Self:
        return replace(self, received=self.received + rows)

    def after(self, action: Action) -> Self:
        """Return the counts once `action` has been carried out, so that a failed commit makes no row durable."""
        match action:
            case Checkpoint():
                return replace(self, checkpointed=self.checkpointed + self.pending)
            case Commit(superseded=superseded):
                durable = self.durable + self.checkpointed - superseded
                return replace(self, checkpointed=0, durable=durable, discarded=self.discarded + superseded)
            case Discard():
                return replace(self, checkpointed=0, discarded=self.received - self.durable)
        return self


class RowLabel(Struct, frozen=True):
    """What is staged with a block of rows."""

    tag: int | None  # tells the commit their table version, or in a log the checkpoint that they follow
    version: int | None  # for `_sdc_table_version`


class CommitPolicy(Struct, frozen=True, kw_only=True):
    """The state of one stream. Each `on_…` method says what happened, and returns the next state and its actions."""

    outputs: tuple[StreamSettings, ...]  # the settings of each stream that the stream maps make of this one
    phase: Phase = Phase.OPEN
    counts: RowCounts = RowCounts()
    has_schema: bool = False

    @property
    def is_open(self) -> bool:
        return self.phase is Phase.OPEN

    @property
    def defers_commit(self) -> bool:
        """Whether the rows can only be committed all at once, and not at each checkpoint."""
        raise NotImplementedError

    def allows_state(self) -> bool:
        """Whether a STATE that comes now may be printed, once the rows so far are durable."""
        raise NotImplementedError

    def label(self, version: int | None) -> RowLabel:
        """Return what to keep with the rows that `on_rows` has just taken."""
        raise NotImplementedError

    def on_schema(self, outputs: tuple[StreamSettings, ...]) -> "Decision":
        return self._then(outputs=outputs, has_schema=True)

    def on_rows(self, rows: int, version: int | None) -> "Decision":
        raise NotImplementedError

    def on_state(self) -> "Decision":
        return self._then(Checkpoint())

    def on_commit_due(self) -> "Decision":
        raise NotImplementedError

    def on_error(self, error: Exception, phase: Phase | None = None) -> "Decision":
        """A message was invalid, or an action failed."""
        return self._then(Fail(error), Discard(), phase=phase or Phase.FATAL)

    def on_run_failed(self, error: ReportedError) -> "Decision":
        """The run has failed, through no fault of this stream."""
        return self._then(Discard(), End(error), phase=Phase.FAILED)

    def _then(self, *actions: Action, **changes: object) -> tuple[Self, tuple[Action, ...]]:
        return replace(self, **changes), actions


Decision = tuple[CommitPolicy, tuple[Action, ...]]
