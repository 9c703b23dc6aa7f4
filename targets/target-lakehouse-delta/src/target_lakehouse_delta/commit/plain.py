"""The commit policy for plain Singer: a tap that sends no receipts."""

from msgspec.structs import replace

from lakehouse_kit import ConnectorError
from lakehouse_kit.errors import ErrorKind, ReportedError
from target_lakehouse_delta.commit import actions as do
from target_lakehouse_delta.commit.policy import CommitPolicy, Decision, Phase, RowLabel
from target_lakehouse_delta.remedies import use_receipts
from target_lakehouse_delta.settings import StreamSettings


class PlainPolicy(CommitPolicy, frozen=True, kw_only=True):
    """Treats each STATE as a checkpoint. Only an ACTIVATE_VERSION after the rows says that the tap has finished."""

    # The table is asked for these two only when a message has a version. Most taps send none.
    active: int | None = None  # the table's active version
    has_rows: bool | None = None  # None until the table has been asked
    announced: int | None = None  # the version of rows that name none
    opened: int | None = None  # a version that has begun and is not active yet
    uncommitted: dict[int | None, int] = {}  # rows by version
    after_schema: bool = False  # the last message was a SCHEMA
    closed_empty: bool = False  # the opened version was closed with no rows
    has_replaced: bool = False  # a closed version has replaced the table in this run

    @property
    def defers_commit(self) -> bool:
        """Whether the rows wait for the end of the input, or for their version to close."""
        for output in self.outputs:
            if output.file is not None or (output.load_method == "overwrite" and not self.has_replaced):
                return True
        return self._replaces_older_rows()

    def durable_after_commit(self) -> int:
        return self.counts.durable + (0 if self.defers_commit else self.counts.checkpointed)

    def needs_stored_version(self, version: int | None) -> bool:
        is_versioned = version is not None or self.announced is not None
        return is_versioned and self.has_rows is None and self.has_schema

    def allows_state(self) -> bool:
        return self.is_open and not (self.defers_commit and (self.opened is not None or self._waiting_rows()))

    def label(self, version: int | None) -> RowLabel:
        version = self.announced if version is None else version
        return RowLabel(version, version)

    def on_schema(self, outputs: tuple[StreamSettings, ...]) -> Decision:
        return self._then(outputs=outputs, has_schema=True, after_schema=True)

    def on_rows(self, rows: int, version: int | None) -> Decision:
        counts = self.counts.plus(rows)
        if not self.is_open:
            return self._then(do.Discard(), counts=counts)
        version = self.announced if version is None else version
        opened = version if self._is_new(version) else self.opened
        totals = self.uncommitted | {version: self.uncommitted.get(version, 0) + rows}
        return self._then(counts=counts, opened=opened, uncommitted=totals, after_schema=False, closed_empty=False)

    def on_activate_version(self, version: int) -> Decision:
        # Right after a SCHEMA the message only opens a version. SDK taps send that pair again for each parent.
        closes = not self.after_schema and version in (self.announced, *self.uncommitted)
        policy = replace(self, announced=version, after_schema=False)
        if not (self.is_open and self._is_new(version)):
            return policy._then()
        if closes and version in self.uncommitted:
            return policy._commit(policy._activation(version), do.Checkpoint())
        # With no rows the table is emptied only at the end of the input, since some may still follow.
        return policy._then(opened=version, closed_empty=closes)

    def on_commit_due(self) -> Decision:
        is_due = self.counts.checkpointed and not self.defers_commit
        return self._commit(do.Commit(version=self.opened)) if is_due else self._then()

    def on_end_of_input(self) -> Decision:
        """Find what would fail this stream, before any stream makes its last commit in `on_all_checked`."""
        has_no_method = any(output.load_method is None and output.file is None for output in self.outputs)
        if self._replaces_older_rows() and has_no_method and not self.closed_empty:
            cause = f"version {self.opened} was opened but never closed, so nothing says that the tap sent all rows."
            remedy = (
                f"{use_receipts()}. Or, if the stream has a key, set load_method: upsert for it under streams, which "
                "keeps the rows that a run does not send."
            )
            return self.on_error(ConnectorError(cause, remedy, kind=ErrorKind.CONFIGURATION))
        return self._then(do.Checkpoint(), do.DryRun(self._last_commit()))

    def on_all_checked(self) -> Decision:
        commit = self._last_commit()
        is_needed = commit.activates or self.counts.checkpointed or not self.has_replaced
        actions = [commit] if is_needed else []
        return self._then(*actions, do.End(), phase=Phase.SUCCEEDED)

    def on_error(self, error: Exception, phase: Phase | None = None) -> Decision:
        # A stream that was refused for having no receipt must not end the run of those that have one.
        return super().on_error(error, self.phase if self.phase is Phase.FAILED else phase)

    def on_run_failed(self, error: ReportedError) -> Decision:
        is_whole = self.has_replaced and self.opened is None and not self._waiting_rows()
        return self._then(do.End(), phase=Phase.SUCCEEDED) if is_whole else super().on_run_failed(error)

    def _waiting_rows(self) -> int:
        return self.counts.pending + self.counts.checkpointed

    def _is_new(self, version: int | None) -> bool:
        return version is not None and self.has_rows is not None and version != self.active

    def _only_appends(self) -> bool:
        return all(output.load_method == "append-only" for output in self.outputs)

    def _replaces_older_rows(self) -> bool:
        if self.opened is None or self._only_appends():
            return False
        return self.has_rows or any(version != self.opened for version in self.uncommitted)

    def _activation(self, version: int) -> do.Commit:
        superseded = 0 if self._only_appends() else self._waiting_rows() - self.uncommitted.get(version, 0)
        return do.Commit(version=version, activates=True, superseded=superseded, final=True)

    def _last_commit(self) -> do.Commit:
        if self.opened is not None and self.closed_empty:
            return self._activation(self.opened)
        return do.Commit(version=self.opened, final=True)

    def _commit(self, commit: do.Commit, *first: do.Action) -> Decision:
        policy = replace(self, active=commit.version, has_rows=None if commit.version is None else True)
        has_replaced = self.has_replaced or commit.activates
        return policy._then(*first, commit, opened=None, uncommitted={}, has_replaced=has_replaced)
