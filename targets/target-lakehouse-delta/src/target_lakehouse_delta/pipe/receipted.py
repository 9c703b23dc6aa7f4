"""A stream whose tap sends receipts: only rows that a receipt has counted are committed."""

from msgspec.structs import replace

from lakehouse_kit import ConnectorError
from lakehouse_kit.errors import excerpt
from lakehouse_kit.inference import Inference
from lakehouse_kit.receipts import Mode, Receipt, Status
from target_lakehouse_delta.pipe.context import Context
from target_lakehouse_delta.pipe.intake import Intake
from target_lakehouse_delta.pipe.sink import Occasion
from target_lakehouse_delta.pipe.staging import Origin


class ExtractFailedError(ConnectorError):
    """The extract is not whole. Its rows up to the last checkpoint are still good."""


class ReceiptedIntake(Intake):
    receipt: Receipt

    def __init__(self, context: Context, name: str, opening: Receipt) -> None:
        super().__init__(context, name)
        self.receipt = opening
        self._filtered = context.settings.of(name).allow_filtered
        self._ids: set[str] = set()
        self._start = 0  # of this extract, in rows received
        self._checkpoints = 0
        self._verified = True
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
        self.receipt = replace(self.receipt, status=receipt.status, source_rows=receipt.source_rows)
        for sink in self.sinks:
            sink.row = replace(sink.row, source_rows=receipt.source_rows)
        if receipt.status is Status.FAILED:
            if receipt.mode is Mode.SNAPSHOT:  # it moves no bookmark, so its rows need not hold back other streams'
                self.safe = self.committed = self.received
            self._in_step = self.received == self.safe
            raise ExtractFailedError(excerpt(receipt.error or "the tap failed and gave no reason. See its log.", 1500))
        arrived, sent = self.received - self._start, receipt.rows or 0
        self._in_step = arrived == sent or (self._filtered and arrived < sent)
        if receipt.status is Status.RUNNING:
            if self._in_step and self.commits_as_it_goes:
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
            self.describe(Inference().schema(), [])
        as_counted = receipt.mode is not Mode.SNAPSHOT or receipt.source_rows in (None, sent + receipt.filtered)
        self._verified &= receipt.status is Status.COMPLETE and arrived == sent and as_counted
        self._checkpoint()
        self._commit(Occasion(receipt=self.receipt, final=True, verified=self._verified))
        self.end(None, verified=self._verified)
        return True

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
        self.receipt, self._start, self._ending, self._in_step = receipt, self.received, None, True
        for sink in self.sinks:
            sink.row = replace(sink.row, source_table=receipt.source or sink.name)
            if self.described or not self._context.settings.stream_maps:
                sink.prepare(None, receipt)

    def _checkpoint(self) -> None:
        self._checkpoints += self.safe < self.received
        super()._checkpoint()

    def _origin(self, rows: int, version: int | None) -> Origin:
        if not self.is_open:
            raise ConnectorError("records came after its closing receipt, and were not loaded. Check the tap.")
        return Origin(self._checkpoints if self.receipt.mode is Mode.LOG else None, version)
