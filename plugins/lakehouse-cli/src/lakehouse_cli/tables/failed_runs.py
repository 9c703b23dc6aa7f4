"""Corrects the audit log's entries with the runs that Meltano recorded as failed.

A tap without receipts that dies between two lines looks to the target like one that has finished, and a run that
fails in discovery never starts the target. Only Meltano knows of those failures.

The target is not told Meltano's run id unless the caller exports it. But Meltano starts the target and waits for it,
on the same clock, so a load lies inside its run's time. Where runs of one extractor overlap and the times cannot tell
their loads apart, a failure counts against all of those loads.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta

import msgspec

from lakehouse_cli.project.meltano_runs import MeltanoRuns, Pipeline
from lakehouse_cli.project.system_database import RunRecord
from lakehouse_cli.tables.audit_entries import FAILED, RUNNING, SUCCEEDED, AuditEntry, has_proof, has_table, time_of
from lakehouse_kit import excerpt
from target_lakehouse_delta.public import AuditRow

#: How long after Meltano's last heartbeat a target that it had just started may take to begin its load.
START_DELAY = timedelta(seconds=30)
#: Once the target has ended, Meltano records the result at once. A heartbeat this old then means that it is dead.
MISSED_HEARTBEAT = timedelta(seconds=2)

Run = tuple[Pipeline, RunRecord]
Period = tuple[datetime, datetime]


class TargetRun(msgspec.Struct, eq=False):
    """The entries that one process wrote: the target, or `lakehouse run` in its place."""

    run_id: str
    started_at: datetime
    extractor: str
    entries: list[AuditEntry]
    finished_at: datetime | None  # None while it is running


def relevant_runs(runs: Sequence[Run]) -> list[Run]:
    """Leave out the successes that explain nothing: all but a failing pipeline's last, and those beside a failure."""
    if not (unsuccessful := [run for run in runs if run[1].result != "succeeded"]):
        return []
    periods = periods_of(unsuccessful)
    ends = [end for _, end in periods]
    failing = {pipeline for pipeline, _ in unsuccessful}
    kept = []
    for pipeline, record in sorted(runs, key=lambda run: run[1].last_seen_at, reverse=True):
        at = bisect_left(ends, record.started_at)
        is_last_success = record.result == "succeeded" and pipeline in failing
        if is_last_success:
            failing.remove(pipeline)
        if is_last_success or (at < len(periods) and periods[at][0] <= record.last_seen_at):
            kept.append((pipeline, record))
    return kept[::-1]


def periods_of(runs: Iterable[Run]) -> list[Period]:
    """Return the times in which these runs' loads can have started, in order and without overlaps."""
    periods: list[Period] = []
    for start, end in sorted((record.started_at, record.last_seen_at + START_DELAY) for _, record in runs):
        if periods and start <= periods[-1][1]:
            start, earlier_end = periods.pop()
            end = max(end, earlier_end)
        periods.append((start, end))
    return periods


def apply_failures(entries: Sequence[AuditEntry], meltano: MeltanoRuns, now: datetime) -> list[AuditEntry]:
    """Return the entries with the failures applied and added. `meltano.runs` are in the order of their ends."""
    matched = _match(meltano.runs, _target_runs(entries), now)
    last_success = {pipeline: own[0] for pipeline, record, own in matched if record.result == "succeeded" and own}
    last_run = {pipeline: (record, own) for pipeline, record, own in matched}
    corrected: dict[int, AuditEntry] = {}  # by the identity of the original
    added: list[AuditEntry] = []
    for pipeline, record, own in matched:
        if record.result == "succeeded":
            continue
        written = [entry for target_run in own for entry in target_run.entries]
        reported = [entry["error"] for entry in written if entry["execution_status"] == FAILED and not has_table(entry)]
        error = _error_of(record) if record.result != "failed" or not reported else reported[0]
        for entry in written:
            shown = entry if entry["extractor"] in meltano.kit_taps else failed_unless_proven(entry, error)
            if record.result != "failed" and shown["execution_status"] == FAILED and not shown["error_kind"]:
                shown = shown | {"error": error, "error_kind": record.error_kind}  # the target blames the tap
            corrected[id(entry)] = shown
        if not own and _has_recovered_elsewhere(record, *last_run[pipeline]):
            continue
        usual = last_success.get(pipeline)
        if not reported and (own or pipeline in meltano.local or (usual and not pipeline.loader)):
            # Only the newest failure names the streams that it did not reach. A later run may select others.
            expected = usual.entries if usual and last_run[pipeline][0] is record else []
            extractor = pipeline.extractor or (usual.extractor if usual else None)
            added += _not_loaded(record, extractor, written, expected, error)
    return [corrected.get(id(entry), entry) for entry in entries] + added


def failed_unless_proven(entry: AuditEntry, error: str) -> AuditEntry:
    """Return the entry of a tap that may lack receipts, given that its run failed."""
    if entry["execution_status"] != SUCCEEDED or has_proof(entry):
        return entry
    note = "The rows that arrived before the failure were loaded. See `lakehouse add-receipts --help`."
    return entry | {"execution_status": FAILED, "proof": None, "error": error, "note": note}


def _has_recovered_elsewhere(record: RunRecord, last: RunRecord, own: list[TargetRun]) -> bool:
    """Whether a later run succeeded and is not in this audit log, as after the lakehouse was moved or emptied."""
    return last is not record and last.result == "succeeded" and not own


def _target_runs(entries: Iterable[AuditEntry]) -> list[TargetRun]:
    groups: dict[tuple[datetime, str, str], list[AuditEntry]] = defaultdict(list)
    for entry in entries:
        if entry["extractor"]:  # a pipe outside Meltano names none
            groups[entry["run_timestamp"], entry["pipeline_run_id"], entry["extractor"]].append(entry)
    found = []
    for (started_at, run_id, extractor), own in sorted(groups.items()):
        is_running = any(entry["execution_status"] == RUNNING for entry in own)
        found.append(TargetRun(run_id, started_at, extractor, own, None if is_running else max(map(time_of, own))))
    return found


def _match(
    runs: Sequence[Run], target_runs: list[TargetRun], now: datetime
) -> list[tuple[Pipeline, RunRecord, list[TargetRun]]]:
    """Give each run that is over the target runs that are, or may be, its own."""
    run_ids, starts = {record.run_id for _, record in runs}, [one.started_at for one in target_runs]
    by_id: dict[str, list[TargetRun]] = defaultdict(list)
    for one in target_runs:
        by_id[one.run_id].append(one)
    taken: set[TargetRun] = set()

    def candidates(pipeline: Pipeline, record: RunRecord, delay: timedelta) -> list[TargetRun]:
        """Return the finished target runs that have this run's id, or else no run's id and a start during it."""
        end = record.last_seen_at + delay
        # All loads of a job have its id, and so may an orchestrator's retry.
        named = [one for one in by_id.get(record.run_id, ()) if one.started_at <= end]
        during = target_runs[bisect_left(starts, record.started_at) : bisect_right(starts, end)]
        return [
            one
            for one in named or (one for one in during if one.run_id not in run_ids)
            if one not in taken and pipeline.extractor in (None, one.extractor)
            if one.finished_at and one.finished_at >= record.started_at
        ]

    # First the runs that waited for their target. The one that ended first has the first choice.
    owned: list[list[TargetRun]] = []
    for pipeline, record in runs:
        own = candidates(pipeline, record, timedelta()) if record.result in ("succeeded", "failed") else []
        own = [one for one in own if one.run_id == record.run_id or _finish(one) <= record.last_seen_at]
        if record.result == "failed" or len(own) == 1:
            taken.update(own)
        owned.append(sorted(own, key=_finish, reverse=True))
    # Then those whose target outlived them, because Meltano was stopped or killed.
    matched = []
    for (pipeline, record), found in zip(runs, owned, strict=True):
        own = found
        if record.result != "succeeded" and not found:
            own = candidates(pipeline, record, timedelta() if record.result == "failed" else START_DELAY)
        if record.result != "running" or (own and now - record.last_seen_at > MISSED_HEARTBEAT):
            matched.append((pipeline, record, own))
    return matched


def _finish(target_run: TargetRun) -> datetime:
    return target_run.finished_at or target_run.started_at


def _not_loaded(
    record: RunRecord, extractor: str | None, written: list[AuditEntry], expected: list[AuditEntry], error: str
) -> Iterator[AuditEntry]:
    """Yield a failure for each expected stream that the run did not reach. A run with no entry gets at least one."""
    reached = {entry["stream"] for entry in written}
    missed = [(entry["stream"], entry["target_table"]) for entry in expected if entry["stream"] not in reached]
    for stream, table in missed or ([] if written else [(None, None)]):
        row = AuditRow(
            pipeline_run_id=written[0]["pipeline_run_id"] if written else record.run_id,
            run_timestamp=written[0]["run_timestamp"] if written else record.started_at,
            finished_at=max([record.last_seen_at, *map(time_of, written)]),
            extractor=extractor,
            stream=stream,
            target_table=table,
            error=error,
            error_kind=record.error_kind,
        )
        yield msgspec.structs.asdict(row)


def _error_of(record: RunRecord) -> str:
    if record.result != "failed":
        return record.error or "Meltano was killed before the run ended. Run it again."
    reason = excerpt(record.error, 500).rstrip(".:")
    remedy = "See Meltano's output, or run `lakehouse doctor`."
    return f"Meltano's run {record.run_id} failed: {reason}. {remedy}"
