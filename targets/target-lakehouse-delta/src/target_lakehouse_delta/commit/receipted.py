"""A stream whose tap sends receipts: only rows that a receipt has counted are committed."""

from typing import Any

from msgspec.structs import replace

from lakehouse_kit import ConnectorError, Record
from lakehouse_kit.errors import excerpt
from lakehouse_kit.protocol.receipts import Mode, Proof, Receipt, Stamp, Status, refuse_miscount
from lakehouse_kit.protocol.schema_inference import Inference
from target_lakehouse_delta.audit.audit_log import AuditRow
from target_lakehouse_delta.commit.intake import Intake
from target_lakehouse_delta.sink.context import Context
from target_lakehouse_delta.sink.sink import Occasion
from target_lakehouse_delta.sink.staging import Origin


class ExtractFailedError(ConnectorError):
    """The extract is not whole. Its rows up to the last checkpoint are still good."""


class ReceiptedIntake(Intake):
    receipt: Receipt

    def __init__(self, context: Context, name: str, opening: Receipt) -> None:
        super().__init__(context, name)
        self.receipt = opening
        self._filtered = bool(context.settings.of(name).allow_filtered)
        self._ids: set[str] = set()
        self._start = 0  # of this extract, in rows received
        self._checkpoints = 0
        self._notes: dict[str, str] = {}
        self._builds_on: Stamp | None = None  # until the tables are checked against it
        self._placed: set[tuple[str | None, str]] = set()  # by epoch, the partitions that the tables know of
        self._proof = Proof.SOURCE_COUNT  # the weakest of its extracts
        self._parents: list[list[Record]] = []  # that came before the first SCHEMA
        self._in_step = False
        #: A failure in the target: the tap's bookmarks may be ahead of the table from here on.
        self.broken = False

    def observe(self, receipt: Receipt) -> bool:
        """Take the stream's receipt from a STATE. Return whether it marks progress."""
        if receipt.id not in self._ids:
            if receipt.opens:
                self._open(receipt)
            return False
        if not self.is_open or receipt.id != self.receipt.id:
            return False
        updated = ("status", "source_rows", "source_ids", "resumes")
        self.receipt = replace(self.receipt, **{name: getattr(receipt, name) for name in updated})
        for sink in self.sinks:
            sink.row = replace(sink.row, source_rows=receipt.source_rows)
        self._take_note(receipt.id, receipt.note)
        if receipt.status is Status.FAILED:
            if receipt.mode is Mode.SNAPSHOT:  # it moves no bookmark, so its rows need not hold back other streams'
                self.safe = self.committed = self.received
            self._in_step = self.received == self.safe
            raise ExtractFailedError(excerpt(receipt.error or "the tap failed and gave no reason. See its log.", 1500))
        arrived, sent = self.received - self._start, receipt.rows or 0
        self._in_step = arrived == sent or (self._filtered and arrived < sent)
        if receipt.status is Status.RUNNING:
            if receipt.parents and receipt.mode is Mode.CHANGES:
                self._take_parents(receipt.parents)
            elif self._in_step and self.commits_as_it_goes and not self._parents:
                self._take_position(receipt)
                self._checkpoint()
                return True
            return False
        if not self._in_step:
            self.broken = True
            raise ExtractFailedError(
                f"the tap sent {sent:,} rows but {arrived:,} arrived. If a mapper filters the stream, set "
                "allow_filtered: true for it under streams; if it renames it, set receipt_from for the new name."
            )
        if not self.described and not sent:  # an empty extract needs no SCHEMA
            if receipt.status is Status.PARTIAL:  # the tap has skipped the stream, and its note says why
                self.end(None)
                return True
            self.describe(Inference().schema(), [])
        if receipt.mode is Mode.SNAPSHOT and receipt.status is Status.COMPLETE:
            refuse_miscount(receipt.source_rows, sent + receipt.filtered)
        if receipt.mode is Mode.LOG and receipt.status is Status.PARTIAL and self.commits_as_it_goes:
            self._end_trial_of_log()
            return True
        self._take_position(receipt)
        self.receipt = replace(self.receipt, proof=receipt.proof)
        proof = _proof_of(receipt, arrived)
        self._proof = max(self._proof, proof, key=list(Proof).index)
        self._checkpoint()
        self._commit(Occasion(receipt=self.receipt, final=True, proof=self._proof))
        self.end(None, self._proof)
        return True

    def describe(self, schema: Any, keys: list[str]) -> None:
        super().describe(schema, keys)
        self._stage_parents()

    def _take_parents(self, parents: list[Record]) -> None:
        """They wait for a commit as rows do, and so hold back the STATE, but the receipt does not count them."""
        self.received, self._start = self.received + len(parents), self._start + len(parents)
        self._parents.append(parents)
        self._stage_parents()

    def _stage_parents(self) -> None:
        while self._parents and self.described:
            parents = self._parents.pop(0)
            for staging in self._stagings():
                staging.add_parents(parents)

    @property
    def commits_as_it_goes(self) -> bool:
        return self.receipt.mode is not Mode.SNAPSHOT and not any(sink.writes_once for sink in self.sinks)

    def at_state(self) -> int | None:
        return self.safe if self._in_step and self.safe == self.received and not self.broken else None

    def flush(self) -> None:
        if self.is_open and self.safe > self.committed:
            self._commit(Occasion(receipt=self.receipt))

    def unclosed(self, why: str) -> ExtractFailedError:
        return ExtractFailedError(f"the extract was still open after {self.received - self._start:,} rows: {why}")

    def _open(self, receipt: Receipt) -> None:
        if self._ids and self.is_open:
            self.broken = True
            raise self.unclosed("the tap opened another. Check the tap.")
        self._ids.add(receipt.id)
        self.error = None  # an extract that the tap gave up is made good by the next one
        self.safe = self.committed = self.received
        self.receipt = replace(receipt, starts={}, ends={})  # the first checkpoint has them checked
        # Rows that a mapper filters out cause no commit, so there a table's stamp may rightly be behind.
        self._builds_on = None if self._filtered else receipt.stamp
        self._start, self._ending, self._in_step = self.received, None, True
        for sink in self.sinks:
            sink.row = replace(sink.row, source_table=receipt.source or sink.name)
            if self.described or not self._context.settings.stream_maps:
                sink.prepare(None, receipt)

    def _take_note(self, about: str, note: str | None) -> None:
        if note and note != self._notes.get(about):
            self._notes[about] = note
            self._context.note_progress()  # before a STATE can pass what it tells of

    def audit_rows(self) -> list[AuditRow]:
        note = excerpt(" ".join(dict.fromkeys(self._notes.values())), 3000) or None
        return [replace(row, note=note) for row in super().audit_rows()]

    def _take_position(self, receipt: Receipt) -> None:
        """Take what a checkpoint says of the rows since the one before it."""
        known = self.receipt
        if receipt.mode is not Mode.LOG:
            self.receipt = replace(known, stamp=receipt.stamp, masks=receipt.masks)
            return
        if receipt.epoch not in (None, known.epoch):
            self.flush()
            known = replace(known, epoch=receipt.epoch, starts={}, ends={})
        reached = {name: last for name, last in receipt.reached.items() if (known.epoch, name) not in self._placed}
        self.receipt = replace(known, stamp=receipt.stamp, starts=receipt.starts, ends=receipt.ends, reached=reached)
        starts, ends = (
            dict(new.items() - old.items()) for new, old in ((receipt.starts, known.starts), (receipt.ends, known.ends))
        )
        for sink in self.sinks if starts or ends else ():
            if gap := sink.check_resumption(replace(self.receipt, starts=starts, ends=ends)):
                self._take_note(gap, gap)

    def _end_trial_of_log(self) -> None:
        """A trial may start anywhere and stop inside an event, and its positions would then hide the real run's."""
        self.flush()
        if self.received > self.safe:
            self._take_note("trial", f"A trial of a log is not stored: left out {self.received - self.safe:,} rows.")
        self.safe = self.committed = self.received
        self.end(None)

    def _commit(self, occasion: Occasion) -> None:
        stamp, self._builds_on = self._builds_on, None
        for sink in self.sinks:
            if stamp and self.receipt.resumes and (gap := sink.check_stamp(stamp)):
                self._take_note(gap, gap)
        super()._commit(occasion)
        self._placed |= {(self.receipt.epoch, name) for name in self.receipt.reached}

    def _checkpoint(self) -> None:
        self._checkpoints += self.safe < self.received
        super()._checkpoint()

    def _origin(self, rows: int, version: int | None) -> Origin:
        if not self.is_open:
            raise ConnectorError("records came after its closing receipt, and were not loaded.", "Check the tap.")
        return Origin(self._checkpoints if self.receipt.mode is Mode.LOG else None, version)


def _proof_of(closing: Receipt, arrived: int) -> Proof:
    """A trial proves nothing, and neither does a count that a mapper's filter has made useless."""
    if closing.status is not Status.COMPLETE or arrived != (closing.rows or 0):
        return Proof.NONE
    is_counted = closing.source_rows == arrived + closing.filtered
    return closing.proof or (Proof.SOURCE_COUNT if is_counted else Proof.END_SIGNAL)  # an older tap names none
