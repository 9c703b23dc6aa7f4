"""The commit policy for a tap that sends receipts."""

from msgspec.structs import replace

from lakehouse_kit.errors import ConnectorError, ErrorKind, RelayedError, excerpt
from lakehouse_kit.protocol.receipts import Mode, Proof, Receipt, Stamp, Status, digest, refuse_miscount
from target_lakehouse_delta.commit import actions as do
from target_lakehouse_delta.commit.policy import CommitPolicy, Decision, Phase, RowLabel
from target_lakehouse_delta.remedies import stream_setting

_NO_KEYS_NOTE = (
    "The stream has neither a key nor a replication key, so a row that the tap sends again after a successful run is "
    "appended again. If the rows have a unique column, set key_properties for the stream."
)


class ReceiptPolicy(CommitPolicy, frozen=True, kw_only=True):
    """Commits only rows that a receipt has counted. A stream may send several extracts in turn."""

    name: str  # of the stream, as it arrives
    receipt: Receipt  # of the current extract, with the positions of its last checkpoint
    allow_filtered: bool
    keyless_fields: tuple[frozenset[str], ...] = ()  # the unmapped fields of each output that is appended with no key
    extract_ids: frozenset[str] = frozenset()
    uncounted: int = 0  # the received rows that this extract's receipts leave out: earlier extracts, and parents
    in_step: bool = False  # the tap's bookmark is not ahead of the rows that were kept
    builds_on: Stamp | None = None  # until the extract's first commit has checked it
    stored_partitions: frozenset[tuple[str | None, str]] = frozenset()  # with their epoch
    proof: Proof = Proof.SOURCE_COUNT  # the weakest of its extracts

    @property
    def defers_commit(self) -> bool:
        # With no key of either kind, only the stamp of a whole extract shows which rows its bookmark covers.
        has_no_key = bool(self.keyless_fields) and self._replication_key is None
        return self.receipt.mode is Mode.SNAPSHOT or has_no_key or any(one.file is not None for one in self.outputs)

    @property
    def _replication_key(self) -> str | None:
        """The tap's replication key, if it reaches each keyless table with its values unchanged."""
        key = self.receipt.replication_key
        is_masked = key is not None and digest(key) in (self.receipt.masks or {})
        return key if not is_masked and all(key in fields for fields in self.keyless_fields) else None

    def allows_state(self) -> bool:
        return self.in_step and not self.counts.pending and self.phase not in (Phase.FAILED, Phase.FATAL)

    def label(self, version: int | None) -> RowLabel:
        last_checkpoint = self.counts.received - self.counts.pending
        return RowLabel(last_checkpoint if self.receipt.mode is Mode.LOG else None, version)

    def on_rows(self, rows: int, version: int | None) -> Decision:
        counts = self.counts.plus(rows)
        if self.phase is Phase.SUCCEEDED:
            late = ConnectorError("records came after its closing receipt, and were not loaded.", "Check the tap.")
            return replace(self, counts=counts).on_error(late)
        return self._then(counts=counts) if self.is_open else self._then(do.Discard(), counts=counts, in_step=False)

    def on_receipt(self, receipt: Receipt) -> Decision:
        if self.phase in (Phase.FAILED, Phase.FATAL):
            return self._then()
        if receipt.id not in self.extract_ids:  # only an extract that opens in this pipe counts
            return self._open(receipt) if receipt.opens else self._then()
        if not self.is_open or receipt.id != self.receipt.id:
            return self._then()
        if (self.receipt.mode, receipt.mode) == (Mode.SNAPSHOT, Mode.CHANGES):
            return self._become_changes(receipt)
        if receipt.batches:  # only the target has counted the rows in their files
            receipt = replace(receipt, rows=max(receipt.rows or 0, self._arrived()))
        latest = replace(self.receipt, status=receipt.status, resumes=receipt.resumes)
        latest = replace(latest, source_rows=receipt.source_rows, source_ids=receipt.source_ids)
        latest = replace(latest, replication_key=receipt.replication_key or latest.replication_key)
        arrived, sent = self._arrived(), receipt.rows or 0
        policy = replace(self, receipt=latest, in_step=arrived == sent or (self.allow_filtered and arrived < sent))
        after, actions = policy._advance(receipt) if receipt.status is Status.RUNNING else policy._close(receipt)
        return after, (do.UpdateAuditRow(receipt.source_rows, receipt.note, receipt.id), *actions)

    def on_commit_due(self) -> "_Decision":
        return self._commit(final=False) if self.counts.checkpointed else self._then()

    def on_end_of_input(self, cause: str, remedy: str) -> Decision:
        return self._abort(self._still_open(cause, remedy, ErrorKind.INTERRUPTED))

    def on_error(self, error: Exception, phase: Phase | None = None) -> Decision:
        # The other streams go on, but a log may never end, and its failure would stay unseen.
        return super().on_error(error, phase if self.receipt.mode is Mode.LOG else Phase.FAILED)

    def _arrived(self) -> int:
        return self.counts.received - self.uncounted

    def _still_open(self, cause: str, remedy: str, kind: ErrorKind | None = None) -> ConnectorError:
        return ConnectorError(f"the extract was still open after {self._arrived():,} rows: {cause}", remedy, kind=kind)

    def _open(self, receipt: Receipt) -> Decision:
        if self.extract_ids and self.is_open:
            return self._abort(self._still_open("the tap opened another.", "Check the tap."), Phase.FAILED)
        return self._then(
            do.OpenExtract(receipt),
            phase=Phase.OPEN,
            receipt=replace(receipt, starts={}, ends={}),  # the first checkpoint has them checked
            extract_ids=self.extract_ids | {receipt.id},
            uncounted=self.counts.received,
            in_step=True,
            # Rows that a mapper filters out cause no commit, so there a table's stamp may rightly be behind.
            builds_on=None if self.allow_filtered else receipt.stamp,
        )

    def _become_changes(self, receipt: Receipt) -> Decision:
        """The sender has found that its open snapshot may lack rows. The next receipt is the first checkpoint."""
        changes = replace(self.receipt, mode=Mode.CHANGES, replication_key=receipt.replication_key)
        policy = replace(self, receipt=changes)
        after, actions = policy._then() if receipt.status is Status.RUNNING else policy.on_receipt(receipt)
        return after, (do.OpenExtract(changes), *actions)

    def _advance(self, receipt: Receipt) -> Decision:
        if receipt.parents and receipt.mode is Mode.CHANGES:
            # They wait for a commit as rows do, and so hold back the STATE.
            counts, uncounted = self.counts.plus(len(receipt.parents)), self.uncounted + len(receipt.parents)
            return self._then(do.ReplaceChildren(receipt.parents), counts=counts, uncounted=uncounted)
        parents_need_schema = self.counts.pending and not self.has_schema
        if self.in_step and not self.defers_commit and not parents_need_schema:
            return self._checkpoint(receipt)
        return self._then()

    def _close(self, receipt: Receipt) -> Decision:
        arrived, sent = self._arrived(), receipt.rows or 0
        if receipt.status is Status.FAILED:
            kind = ErrorKind.parse(receipt.error_kind)
            unexplained = ConnectorError("the tap failed and gave no reason.", "See its log.", kind=kind)
            return self._abort(RelayedError(excerpt(receipt.error, 1500), kind=kind) if receipt.error else unexplained)
        if not self.in_step:
            cause = f"the tap sent {sent:,} rows but {arrived:,} arrived."
            error = ConnectorError(cause, self._miscount_remedy(sent), kind=ErrorKind.INCOMPLETE)
            return self._abort(error, Phase.FAILED)
        lacks_schema = not self.has_schema and not sent
        if receipt.status is Status.PARTIAL and lacks_schema:  # the tap has skipped the stream, and its note says why
            return self._then(do.Discard(), do.End(), phase=Phase.SUCCEEDED, in_step=not self.counts.pending)
        if receipt.status is Status.PARTIAL and receipt.mode is Mode.LOG and not self.defers_commit:
            return self._close_capped_log(receipt)
        if receipt.status is Status.COMPLETE and receipt.mode is Mode.SNAPSHOT:
            try:
                refuse_miscount(receipt.source_rows, sent + receipt.filtered)
            except ConnectorError as error:
                return self.on_error(error)
        proof = max(self.proof, _proof_of(receipt, arrived), key=list(Proof).index)
        policy, actions = self._checkpoint(receipt)
        if lacks_schema:
            policy, actions = policy._then(do.UseEmptySchema(), *actions, has_schema=True)
        closing = replace(policy.receipt, proof=receipt.proof, log_position=receipt.log_position)
        policy = replace(policy, proof=proof, receipt=closing)
        if self.keyless_fields and self._replication_key is None and receipt.resumes and arrived:
            actions += (do.UpdateAuditRow(receipt.source_rows, _NO_KEYS_NOTE, "no keys"),)
        policy, commit = policy._commit(final=True)
        return policy._then(*actions, *commit, do.End(proof=proof), phase=Phase.SUCCEEDED)

    def _miscount_remedy(self, sent: int) -> str:
        if self._arrived() > sent:
            return "Check the tap, and that no mapper adds rows to the stream."
        if not self.has_schema:
            return "If a mapper renames it, see the error for the new name. If it drops it, deselect it at the tap."
        drops = "" if self._arrived() else "If a mapper drops the stream, deselect it at the tap. "
        line = stream_setting(self.name, allow_filtered=True)
        return f"{drops}Only if a mapper filters its rows, add this to the target's config: {line}"

    def _close_capped_log(self, receipt: Receipt) -> Decision:
        """A capped read may start anywhere and stop inside an event, so its positions would hide the real run's."""
        policy, actions = self.on_commit_due()
        if rows := self.counts.pending:
            note = f"A capped read of a log is not stored: left out {rows:,} rows."
            actions += (do.UpdateAuditRow(receipt.source_rows, note, "capped"),)
        return policy._then(*actions, do.Discard(), do.End(), phase=Phase.SUCCEEDED)

    def _abort(self, error: ConnectorError, phase: Phase = Phase.ABORTED) -> Decision:
        """The extract is not whole, but its rows up to the last checkpoint are still good."""
        policy, commit = self.on_commit_due()
        # A snapshot moves no bookmark, so its rows need not hold back the STATE of other streams.
        in_step = self.receipt.mode is Mode.SNAPSHOT or not self.counts.pending
        return policy._then(do.Fail(error), *commit, do.Discard(), phase=phase, in_step=in_step)

    def _checkpoint(self, receipt: Receipt) -> "_Decision":
        known = replace(self.receipt, stamp=receipt.stamp)
        if receipt.mode is not Mode.LOG:
            return self._then(do.Checkpoint(), receipt=replace(known, masks=receipt.masks))
        policy, actions = self._then()
        if receipt.epoch not in (None, known.epoch):
            policy, actions = self.on_commit_due()  # a commit holds one epoch
            known = replace(known, epoch=receipt.epoch, starts={}, ends={})
        stored = policy.stored_partitions
        reached = {name: last for name, last in receipt.reached.items() if (known.epoch, name) not in stored}
        latest = replace(known, starts=receipt.starts, ends=receipt.ends, reached=reached)
        new_starts = dict(latest.starts.items() - known.starts.items())
        new_ends = dict(latest.ends.items() - known.ends.items())
        if new_starts or new_ends:
            actions += (do.CheckLogPositions(replace(latest, starts=new_starts, ends=new_ends)),)
        return policy._then(*actions, do.Checkpoint(), receipt=latest)

    def _commit(self, *, final: bool) -> "_Decision":
        receipt = replace(self.receipt, replication_key=self._replication_key)
        builds_on = self.builds_on if receipt.resumes else None
        commit = do.Commit(receipt=receipt, builds_on=builds_on, final=final, proof=self.proof)
        stored = self.stored_partitions | {(receipt.epoch, name) for name in receipt.reached}
        return self._then(commit, builds_on=None, stored_partitions=stored)


_Decision = tuple[ReceiptPolicy, tuple[do.Action, ...]]


def _proof_of(closing: Receipt, arrived: int) -> Proof:
    """A capped read proves nothing, and neither does a count that a mapper's filter has made useless."""
    if closing.status is not Status.COMPLETE or arrived != (closing.rows or 0):
        return Proof.NONE
    is_counted = closing.source_rows == arrived + closing.filtered
    return closing.proof or (Proof.SOURCE_COUNT if is_counted else Proof.END_SIGNAL)  # an older tap names none
