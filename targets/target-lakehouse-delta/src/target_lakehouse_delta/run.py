"""One run: hands each message to its stream, has them commit, and writes the audit rows."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import IO

from lakehouse_kit import ConnectorError
from lakehouse_kit.errors import ReportedError, describe, report
from lakehouse_kit.fields.stream_maps import unused_maps
from lakehouse_kit.protocol.receipts import RECEIPT_KEY, Mode, Receipt, receipts_in
from lakehouse_kit.protocol.schema_inference import decode_json
from target_lakehouse_delta import logger
from target_lakehouse_delta.audit.audit_log import AuditRow
from target_lakehouse_delta.commit.foreign import ForeignIntake
from target_lakehouse_delta.commit.intake import Intake
from target_lakehouse_delta.commit.receipted import ExtractFailedError, ReceiptedIntake
from target_lakehouse_delta.commit.states import States
from target_lakehouse_delta.settings import TargetSettings
from target_lakehouse_delta.singer.chunks import Chunks
from target_lakehouse_delta.singer.messages import Control, CutLineError, MessageReader, RecordBlock
from target_lakehouse_delta.singer.streaks import StreakReader
from target_lakehouse_delta.sink.context import ClashError, Context

RUNNING_ROW_SECONDS = 180
_TAP_DIED = "the tap crashed or was killed. See its log, and run again."


class Run:
    def __init__(self, settings: TargetSettings) -> None:
        self._settings = settings
        self._context = Context(settings, self._audit_rows)
        self._intakes: dict[str, Intake] = {}
        self._touched: set[Intake] = set()  # since the last STATE
        self._noted = 0
        self._has_receipts = False
        self._states = States()
        self._due: float | None = None
        self._running_due = time.monotonic() + RUNNING_ROW_SECONDS
        self._error: str | None = None  # a failure that is not one stream's own

    def load(self, chunks: Chunks, pipe: IO[str]) -> None:
        chunks.start(pipe)
        try:
            self._read(chunks)
            self._finish(chunks.stopped_by)
        except Exception as error:
            self._abandon(error)
        rows = self._audit_rows() or [self._context.blank_row.ended(self._error)]
        try:
            self._context.auditor.finalize(rows)
        except Exception as error:
            raise ConnectorError(f"The audit rows are left for the next run to write: {describe(error)}") from error
        self._log_results(rows)
        if self._error or any(intake.error for intake in self._intakes.values()):
            raise ReportedError("The run failed.")

    def _log_results(self, rows: list[AuditRow]) -> None:
        names = [*self._intakes, *(row.stream or "" for row in rows)]
        for name in (*self._settings.unused_streams(names), *unused_maps(self._settings, names)):
            logger.warning("No stream is named %r, so the settings for it had no effect.", name)
        for row in rows:
            if row.stream and row.error is None:
                logger.info(
                    "Stream %r: %s rows into %s (%s).",
                    row.stream,
                    f"{row.rows_transferred:,}",
                    row.target_table,
                    row.load_method,
                )

    def _read(self, chunks: Chunks) -> None:
        messages = MessageReader(keep_times=self._settings.add_record_metadata)
        reader = StreakReader(messages, lambda stream: self._intakes[stream].flat_reader)
        heard = float("inf")  # when the pipe last brought something
        for chunk in chain(chunks, [b""]):
            for item in reader.read(chunk):
                self._take(item)
            if self._noted < len(self._intakes):
                self._noted = len(self._intakes)
                self._context.note_progress()
            now = time.monotonic()
            if self._due is not None and now >= self._due:
                self._flush()
            if now >= self._running_due and not chunks.stopped_by:
                self._report_running()
            if chunk:
                heard = now
            elif now >= heard + self._settings.max_commit_interval and not (self._has_receipts or chunks.stopped_by):
                heard = float("inf")
                self._flush_idle()
            if chunks.stopped_by and not chunk and self._has_receipts and not self._open_intakes():
                return
        if not messages.lines and not chunks.stopped_by:
            raise ConnectorError(
                "The tap sent nothing, so it failed to start or has no stream selected.", "See its log."
            )

    def _report_running(self) -> None:
        """Show that a follower is alive. Its streams would else have no audit row until it ends."""
        following = [one for one in self._open_intakes() if isinstance(one, ReceiptedIntake) and one.commits_as_it_goes]
        if rows := [row.running() for intake in following for row in intake.audit_rows()]:
            self._context.auditor.write_running_rows(rows)
        self._running_due = time.monotonic() + RUNNING_ROW_SECONDS

    def _take(self, item: RecordBlock | Control) -> None:
        if isinstance(item, RecordBlock):
            with self._blaming(self._intake(item.stream)) as intake:
                intake.add(item.records, item.version)
            return
        message = item.message
        if message.type == "STATE":
            self._take_state(bytes(message.value))
            return
        with self._blaming(self._intake(message.stream or "")) as intake:
            if message.type == "SCHEMA":
                keys = message.key_properties or []
                intake.describe(decode_json(message.schema), [keys] if isinstance(keys, str) else keys)
            elif message.type == "BATCH":
                intake.add_files(message.encoding or {}, message.manifest or [], message.version)
            else:
                intake.activate(message.version or 0)

    def _intake(self, stream: str) -> Intake:
        if stream not in self._intakes:
            self._intakes[stream] = ForeignIntake(self._context, stream)
            if self._has_receipts:
                self._refuse_unreceipted(self._intakes[stream])
        return self._intakes[stream]

    def _refuse_unreceipted(self, intake: Intake) -> None:
        with self._blaming(intake):
            raise ConnectorError(
                "it has no receipt, though others in the pipe have, so a mapper has renamed it.",
                "Set receipt_from to its first name, under streams.",
            )

    def _take_state(self, text: bytes) -> None:
        progressed = False
        found = receipts_in(decode_json(text)) if RECEIPT_KEY.encode() in text else ()
        receipts = [(stream, receipt) for source, receipt in found for stream in self._streams_under(source)]
        for stream, receipt in receipts:  # first, so that each stream has its audit row, whatever another one does
            if receipt.opens:
                self._register(stream, receipt)
        for stream, receipt in receipts:
            if isinstance(intake := self._intakes.get(stream), ReceiptedIntake) and not intake.broken:
                with self._blaming(intake):
                    progressed |= intake.observe(receipt)
        if self._has_receipts and not progressed:
            return
        touched, self._touched = self._touched, set()
        self._states.hold(text, touched)
        if self._due is None:
            self._due = time.monotonic() + self._settings.max_commit_interval
        limit = self._settings.batch_size_rows
        if limit and any(intake.safe - intake.committed >= limit for intake in touched):
            self._flush()
        elif self._has_receipts:
            self._states.print_if_committed()

    def _streams_under(self, source: str) -> list[str]:
        """The streams that the receipt for `source` vouches for."""
        streams = self._settings.streams
        return [name for name in streams if streams[name].receipt_from == source] or [source]

    def _register(self, stream: str, opening: Receipt) -> None:
        if not self._has_receipts:
            self._has_receipts = True
            for earlier in self._intakes.values():
                if earlier.received:
                    self._refuse_unreceipted(earlier)
        intake = self._intakes.get(stream)
        if not isinstance(intake, ReceiptedIntake) and not (intake and intake.error):
            self._intakes[stream] = ReceiptedIntake(self._context, stream, opening)

    def _flush(self) -> None:
        # Rows that are committed without their STATE come again, and an append would then hold them twice.
        if self._has_receipts or all(one.can_reach(self._states.rows_before(one)) for one in self._foreign()):
            for intake in self._open_intakes():
                with self._blaming(intake):
                    intake.flush()
            self._states.print_if_committed()
        self._due = None

    def _flush_idle(self) -> None:
        """A tap with no receipts has gone quiet. It may never send a STATE, so the pause is a checkpoint."""
        if not any(intake.holds_back for intake in self._foreign()):
            for intake in self._foreign():
                with self._blaming(intake):
                    intake.at_state()
                    intake.flush()
            self._states.print_if_committed()

    def _finish(self, stopped_by: str | None) -> None:
        if self._has_receipts:
            self._fail_open_extracts(f"the run was stopped by {stopped_by}. Run it again." if stopped_by else _TAP_DIED)
            return
        if stopped_by:  # SDK taps answer the signal with a clean exit, so the end of the pipe proves nothing
            raise ConnectorError(f"The run was stopped by {stopped_by} before the tap had finished.", "Run it again.")
        for step in (ForeignIntake.check, ForeignIntake.finish):
            for intake in self._foreign():
                with self._blaming(intake):
                    step(intake)
        self._states.print_latest()

    def _fail_open_extracts(self, why: str) -> None:
        for intake in self._open_intakes():
            if isinstance(intake, ReceiptedIntake):
                self._fail(intake, intake.unclosed(why))
            else:
                intake.end(f"Not loaded: {why}")
        self._states.print_if_committed()

    def _abandon(self, error: Exception) -> None:
        cut_off = isinstance(error, CutLineError) and self._has_receipts and self._open_intakes()
        self._error = str(error) if isinstance(error, ReportedError) or cut_off else report(logger, error)
        if cut_off:
            self._fail_open_extracts(_TAP_DIED)
        for intake in self._open_intakes():
            intake.abandon(self._error)

    @contextmanager
    def _blaming(self, intake: Intake) -> Iterator[Intake]:
        """Fail the stream on an error. Only receipts let the other streams go on without it."""
        self._touched.add(intake)
        try:
            yield intake
        except Exception as error:
            self._fail(intake, error)
            is_endless = intake.receipt is not None and intake.receipt.mode is Mode.LOG
            if isinstance(error, ClashError):  # both fail, or their order would decide whose rows the table has
                for other in self._open_intakes():
                    if any(sink.name == error.other_stream for sink in other.sinks):
                        self._fail(other, error)
            if not self._has_receipts or (is_endless and not isinstance(error, ExtractFailedError)):
                raise ReportedError(f"The run ended early. {intake.error}") from error

    def _fail(self, intake: Intake, error: Exception) -> None:
        reason = report(logger, error, intake.name)
        if isinstance(intake, ReceiptedIntake):
            intake.broken |= not isinstance(error, ExtractFailedError)
            if isinstance(error, ExtractFailedError):
                try:
                    intake.flush()
                except Exception as second:
                    intake.broken = True
                    report(logger, second, intake.name)
        intake.end(reason)

    def _foreign(self) -> list[ForeignIntake]:
        return [intake for intake in self._intakes.values() if isinstance(intake, ForeignIntake)]

    def _open_intakes(self) -> list[Intake]:
        return [intake for intake in self._intakes.values() if intake.is_open]

    def _audit_rows(self) -> list[AuditRow]:
        return [row for intake in self._intakes.values() for row in intake.audit_rows()]
