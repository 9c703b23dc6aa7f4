"""Checks what a tap claims: its receipts, and its exit code after SIGTERM."""

from collections import Counter
from collections.abc import Iterator, Sequence

from lakehouse_kit.conformance.messages import Activation, Row, Schema, State, messages, only, row_counts
from lakehouse_kit.conformance.program import Run
from lakehouse_kit.errors import ConnectorError
from lakehouse_kit.protocol.receipts import Mode, Receipt, Status, receipts_in


def receipts_of(state: State) -> dict[str, Receipt]:
    """Return the receipts that can be read. `receipt_problems` reports the others."""
    try:
        return dict(receipts_in(state.value))
    except ConnectorError:
        return {}


def receipt_problems(run: Run) -> Iterator[str]:
    """Yield what a target would refuse or leave unverified, in a run that exited with 0."""
    known: dict[str, Receipt] = {}
    keys: dict[str, Sequence[str]] = {}
    sent, states = Counter[str](), 0
    for number, message in messages(run):
        if isinstance(message, Schema):
            keys[message.stream] = message.key_properties or ()
        elif isinstance(message, Row):
            sent[message.stream] += 1
            if message.stream not in known or known[message.stream].status is not Status.RUNNING:
                yield f"Stream {message.stream!r}: it has rows outside an open receipt."
        elif isinstance(message, State):
            states += 1
            for stream, receipt in receipts_in(message.value):
                last = known.get(stream)
                if last is None or last.id != receipt.id:
                    sent[stream] = 0
                    faults = _opening_faults(last, receipt, is_late=states > 1)
                else:
                    faults = _later_faults(last, receipt, sent[stream], keys.get(stream, ()))
                known[stream] = receipt
                yield from (f"Stream {stream!r}, line {number}: {fault}." for fault in faults)
    for stream, receipt in known.items():
        if receipt.status is Status.RUNNING:
            yield f"Stream {stream!r}: its receipt is never closed."
        elif receipt.status is Status.FAILED:
            yield f"Stream {stream!r}: its receipt says failed, but the tap exited with 0."


def _opening_faults(last: Receipt | None, receipt: Receipt, *, is_late: bool) -> Iterator[str]:
    if not receipt.opens:
        yield "the receipt was never opened in this run. Drop the receipts of the incoming state"
    if last is None and is_late:
        yield "the first STATE must open it, or a crash before this line goes unseen"
    if last and last.status is Status.RUNNING:
        yield "a new extract opens before the last one is closed"


def _later_faults(last: Receipt, receipt: Receipt, sent: int, keys: Sequence[str]) -> Iterator[str]:
    if last.status is not Status.RUNNING:
        if receipt.status is not last.status:
            yield "a closed receipt changes its status"
        return
    if receipt.status is not Status.FAILED and (receipt.rows or 0) != sent:
        yield f"the receipt counts {receipt.rows or 0:,} rows, but {sent:,} were sent"
    if receipt.status is not Status.COMPLETE:
        return
    if receipt.mode is Mode.SNAPSHOT and receipt.source_rows not in (None, read := sent + receipt.filtered):
        yield f"it is complete with {read:,} rows, but the source counts {receipt.source_rows:,}"
    if receipt.mode is Mode.CHANGES and sent and not keys:
        yield "changes need key_properties, or they cannot be upserted"
    if receipt.mode is Mode.LOG and not (receipt.partition_column and receipt.sequence_column):
        yield "a log needs partition_column and sequence_column"


def stop_problems(stopped: Run, whole: Counter[str]) -> Iterator[str]:
    """`whole` counts the rows of a run that nobody stopped."""
    if stopped.killed:
        yield str(stopped.failure)
        return
    receipts = {stream: receipt for state in only(State, stopped) for stream, receipt in receipts_of(state).items()}
    sent, closed = row_counts(stopped), _closed_versions(stopped)
    for stream in whole - sent:
        receipt, part = receipts.get(stream), f"{sent[stream]:,} of {whole[stream]:,} rows"
        if stream in closed:
            yield f"Stream {stream!r}: after SIGTERM its version is activated with {part}, which deletes the others."
        elif receipt and receipt.status is Status.COMPLETE:
            if receipt.mode is Mode.SNAPSHOT:  # the other modes go on from their bookmark
                yield f"Stream {stream!r}: after SIGTERM its snapshot is closed as complete, with {part}."
        elif not stopped.code:
            yield f"Stream {stream!r}: after SIGTERM the tap exited with 0, having sent {part}. Exit non-zero."


def _closed_versions(run: Run) -> set[str]:
    """The streams whose last message is an ACTIVATE_VERSION that follows a row. After a SCHEMA it only opens one."""
    last_two: dict[str, tuple[type, ...]] = {}
    for _, message in messages(run):
        if isinstance(message, Schema | Row | Activation):
            last_two[message.stream] = (*last_two.get(message.stream, ())[-1:], type(message))
    return {stream for stream, kinds in last_two.items() if kinds == (Row, Activation)}
