"""One run of the target: reads the input, keeps the time, and writes the audit rows."""

import time
from collections.abc import Iterator
from itertools import chain
from math import inf

from lakehouse_kit.errors import ConnectorError, ReportedError, describe, kind_of, report
from lakehouse_kit.fields.stream_maps import unused_maps
from target_lakehouse_delta import logger
from target_lakehouse_delta.audit.audit_log import AuditRow
from target_lakehouse_delta.coordinator import Coordinator
from target_lakehouse_delta.singer.chunks import ChunkReader
from target_lakehouse_delta.singer.config_test import unless_config_test
from target_lakehouse_delta.singer.messages import TruncatedInputError
from target_lakehouse_delta.singer.parallel import ParallelRecordReader
from target_lakehouse_delta.sink.context import RunContext
from target_lakehouse_delta.sink.unmatched_types import unmatched_column_types

RUNNING_ROW_SECONDS = 180
_CHUNK_ROWS = 10_000  # about as many as one chunk of the input has


def run(context: RunContext, chunks: ChunkReader) -> None:
    """Load the input. Whatever happens, write the audit rows, and raise if anything failed."""
    coordinator, failure, is_test = Coordinator(context), None, False
    try:
        if (lines := unless_config_test(iter(chunks))) is None:
            is_test = True
            context.check_access()
            logger.info("The settings are valid, and the lakehouse can be written. Meltano's test row is not stored.")
            return
        try:
            _read(context, chunks, lines, coordinator)
        except TruncatedInputError:
            if not (coordinator.has_receipts and coordinator.open_streams()):  # else those streams report the crash
                raise
        coordinator.finish(chunks.stopped_by)
    except Exception as error:
        if is_test:  # it is no run, so it gets no audit row
            raise
        failure = (
            error if isinstance(error, ReportedError) else ReportedError(report(logger, error), kind=kind_of(error))
        )
        coordinator.fail_run(failure)
    coordinator.report_uncounted()
    failure = failure or next((stream.error for stream in coordinator.streams.values() if stream.error), None)
    rows = context.audit_rows() or [_row_of_run(context, failure)]
    try:
        context.auditor.finalize(rows)
    except Exception as error:
        cause = f"The audit rows are left for the next run to write: {describe(error)}"
        raise ConnectorError(cause, kind=kind_of(error)) from error
    names = [*coordinator.streams, *(row.stream or "" for row in rows)]
    for name in (*context.settings.unused_streams(names), *unused_maps(context.settings, names)):
        logger.warning("No stream is named %r, so the settings for it had no effect.", name)
    for warning in unmatched_column_types(context.settings, context.fields):
        logger.warning("%s", warning)
    for row in rows:
        if row.stream and row.error is None:
            count = f"{row.rows_transferred:,}"
            logger.info("Stream %r: %s rows into %s (%s).", row.stream, count, row.target_table, row.load_method)
    if failure:
        raise ReportedError("The run failed.")


def _row_of_run(context: RunContext, failure: ReportedError | None) -> AuditRow:
    """Return the audit row of a run that has no stream."""
    return context.blank_row.ended(str(failure), kind=failure.kind) if failure else context.blank_row.ended(None)


def _read(context: RunContext, chunks: ChunkReader, lines: Iterator[bytes], coordinator: Coordinator) -> None:
    """Pass the messages on, and between chunks do what is due: a commit, or the `Running` audit rows."""
    skips_states = (context.settings.batch_size_rows or inf) >= _CHUNK_ROWS  # smaller batches need every checkpoint
    reader = ParallelRecordReader(keep_times=context.settings.add_record_metadata, skips_states=skips_states)
    interval, saved_streams = context.settings.max_commit_interval, 0
    commit_at, pause_at, running_rows_at = inf, inf, time.monotonic() + RUNNING_ROW_SECONDS
    for chunk in chain(lines, [b""]):  # an empty chunk says that the input is idle
        busy_stream = coordinator.streams.get(reader.stream or "")
        for message in reader.read_ahead(chunk, busy_stream.flat_reader if busy_stream else None):
            coordinator.take(message)
        coordinator.collect_commits()
        if saved_streams < len(coordinator.streams):  # so that a new stream is audited even if the run is killed
            saved_streams = len(coordinator.streams)
            context.save_progress()
        now = time.monotonic()
        commit_at = min(commit_at, now + interval) if coordinator.has_new_checkpoint else inf
        if now >= commit_at:
            commit_at = inf
            coordinator.commit()
        if chunks.stopped_by:
            if not chunk and coordinator.has_receipts and not coordinator.open_streams():
                return
            continue
        if now >= running_rows_at and coordinator.has_receipts:  # a stream that never ends would have no audit row
            endless = (stream for stream in coordinator.open_streams() if not stream.policy.defers_commit)
            if rows := [sink.row.running() for stream in endless for sink in stream.all_sinks]:
                context.auditor.write_running_rows(rows)
            running_rows_at = time.monotonic() + RUNNING_ROW_SECONDS
        if chunk:
            pause_at = now + interval
        elif now >= pause_at:
            pause_at = inf
            coordinator.commit_after_pause()
    if not reader.lines and not chunks.stopped_by:
        raise ConnectorError("The tap sent nothing, so it failed to start or has no stream selected.", "See its log.")
