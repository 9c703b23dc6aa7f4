"""Routes each message to its stream, and decides what concerns all streams: STATE, and when to commit."""

from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from lakehouse_kit import ConnectorError, decode_json
from lakehouse_kit.errors import ErrorKind, ReportedError
from lakehouse_kit.protocol.messages import write_lines
from lakehouse_kit.protocol.receipts import RECEIPT_KEY, Receipt, receipts_in
from target_lakehouse_delta.background_commits import BackgroundCommits
from target_lakehouse_delta.commit import actions as do
from target_lakehouse_delta.commit.held_state import HeldState
from target_lakehouse_delta.commit.plain import PlainPolicy
from target_lakehouse_delta.commit.policy import CommitPolicy, Decision, Phase
from target_lakehouse_delta.commit.receipts import ReceiptPolicy
from target_lakehouse_delta.mappers import Routes, no_receipt_error
from target_lakehouse_delta.singer.messages import Message, RecordBlock
from target_lakehouse_delta.sink.context import PathConflictError, RunContext
from target_lakehouse_delta.stream_loader import StreamLoader

_MAX_QUEUED_STATES = 64


class _QueuedState(NamedTuple):
    """A STATE that waits for the commits which began before it, since one that fails keeps it from being printed."""

    text: bytes
    rows: dict[str, int | None]  # for `HeldState.hold`
    committing: set[StreamLoader]  # each joins `rows` when its commit ends


class Coordinator:
    """Holds the run's streams, and chooses each one's commit policy once, from its first message."""

    def __init__(self, context: RunContext) -> None:
        self._context, self._settings = context, context.settings
        self.streams: dict[str, StreamLoader] = {}
        self.has_receipts = False
        self.has_new_checkpoint = False  # since the last commit
        self._moved: set[StreamLoader] = set()  # the streams that have changed since the last STATE
        self._held = HeldState()
        self._routes = Routes(self._settings)
        # By the tap's name for a stream: its last opening receipt, its last receipt, and the streams that they count.
        self._openings: dict[str, Receipt] = {}
        self._latest: dict[str, Receipt] = {}
        self._counted_by: dict[str, set[str]] = defaultdict(set)
        self._just_opened: tuple[str, str] | None = None  # the tap's stream and ours, until the next message
        self._uncounted: list[StreamLoader] = []  # they have no receipt, and their error is not reported yet
        self._queued = deque[_QueuedState]()
        self._background = BackgroundCommits(self._on_commit_end)
        self._has_min_rows = any(one.checks and one.checks.min_rows for one in self._settings.streams.values())

    def open_streams(self) -> list[StreamLoader]:
        return [stream for stream in self.streams.values() if stream.policy.is_open]

    def take(self, message: RecordBlock | Message) -> None:
        if isinstance(message, Message) and message.type == "STATE":
            self._take_state(bytes(message.value))
            return
        name = message.stream or ""
        if not (isinstance(message, Message) and message.type == "SCHEMA"):  # a renamed stream starts with its SCHEMA
            self._just_opened = None
        is_dropped = name not in self.streams and name in self._openings and not self._routes.outputs(name)
        # The SDK's mapper still sends the SCHEMA of a stream that it drops.
        if not (is_dropped and isinstance(message, Message) and message.type != "BATCH"):
            stream = self.streams.get(name) or self._add_unexpected_stream(name)
            self._background.wait_for(stream)
            self._attempt(stream, message)
        self._just_opened = None

    def collect_commits(self) -> None:
        """Act on the commits that have ended in the background: print their STATE, or fail their stream."""
        self._background.collect()

    def fail_run(self, error: ReportedError) -> None:
        """Let the running commits end, so that their audit rows are right, and fail the streams that are open."""
        while self._background:
            with suppress(Exception):  # the run has failed already, and each stream keeps its own error
                self._background.wait_for_all()
        for stream in self.open_streams():
            stream.apply(stream.policy.on_run_failed(error))

    def commit(self) -> None:
        """Commit the checkpointed rows, and print the STATE that they belong to."""
        self._background.wait_for_all()
        self.has_new_checkpoint = False
        # Rows that are committed without their STATE come again, and an append would then hold them twice.
        if self._held.matches({stream.name: policy.durable_after_commit() for stream, policy in self._plain()}):
            self._commit_streams()

    def commit_after_pause(self) -> None:
        """A tap with no receipts may never send a STATE, so a pause in its output is a checkpoint."""
        if not (self.has_receipts or any(policy.defers_commit for _, policy in self._plain())):
            for stream in self.open_streams():
                stream.take_state()
            self._commit_streams()

    def finish(self, stopped_by: str | None) -> None:
        """The input has ended, or the signal named `stopped_by` has cut it short."""
        self._background.wait_for_all()
        if self.has_receipts:
            crashed = ("the tap crashed or was killed.", "See its log, and run again.")
            reason = (f"the run was stopped by {stopped_by}.", "Run it again.") if stopped_by else crashed
            for stream in self.open_streams():
                if isinstance(stream.policy, ReceiptPolicy):
                    with suppress(ReportedError):  # the run ends anyway, and the next stream still commits its rows
                        self._attempt(stream, stream.policy.on_end_of_input(*reason))
            self._print_state()
            return
        if stopped_by:  # SDK taps exit cleanly on a signal, so the end of the input proves nothing
            cause = f"The run was stopped by {stopped_by} before the tap had finished."
            raise ConnectorError(cause, "Run it again.", kind=ErrorKind.INTERRUPTED)
        for stream, policy in self._plain():
            self._attempt(stream, policy.on_end_of_input())
        self._commit_each(self.open_streams(), PlainPolicy.on_all_checked)
        if self._held.latest:
            write_lines(self._held.latest + b"\n")

    def _add_stream(self, name: str, source: str | None) -> StreamLoader:
        """`source` is the tap's stream whose receipts count the rows, if there is one."""
        own = self._settings.of(name)
        policy: CommitPolicy = PlainPolicy(outputs=(own,))
        if source is not None:
            self._counted_by[source].add(name)
            may_filter = self._routes.may_filter(source, name)
            policy = ReceiptPolicy(outputs=(own,), name=name, receipt=self._openings[source], allow_filtered=may_filter)
        stream = self.streams[name] = StreamLoader(self._context, name, policy)
        return stream

    def _add_unexpected_stream(self, name: str) -> StreamLoader:
        """Add a stream whose first message no receipt has announced."""
        source = next((source for source in self._openings if name in self._routes.outputs(source)), None)
        if source is None and self._just_opened and self.streams[self._just_opened[1]].policy.is_open:
            # One extract has opened, and the next message has another name, so a mapper has renamed the stream.
            source, expected = self._just_opened
            self._counted_by[source].remove(expected)
            self._moved.discard(renamed := self.streams.pop(expected))
            self._context.forget(renamed.all_sinks, expected)
        stream = self._add_stream(name, source)
        if source is not None and isinstance(stream.policy, ReceiptPolicy):
            self._attempt(stream, stream.policy.on_receipt(self._openings[source]))
        elif self.has_receipts:  # it fails now, but its error waits for the counts that show where it comes from
            stream.policy = replace(stream.policy, phase=Phase.FAILED)
            self._uncounted.append(stream)
        return stream

    def report_uncounted(self, *, wait_for_rows: bool = False) -> None:
        """Report the streams that have no receipt, in a pipe that has receipts."""
        for stream in [one for one in self._uncounted if one.policy.counts.received or not wait_for_rows]:
            self._uncounted.remove(stream)
            arrived = [name for name, other in self.streams.items() if other.policy.has_schema]
            self._fail(stream, no_receipt_error(stream.name, stream.policy.counts.received, self._latest, arrived))

    def _fail(self, stream: StreamLoader, error: ConnectorError) -> None:
        self._background.wait_for(stream)
        self._moved.add(stream)
        stream.apply(stream.policy.on_error(error, Phase.FAILED))

    def _take_state(self, text: bytes) -> None:
        advanced = RECEIPT_KEY.encode() in text and self._take_receipts(text)
        if self.has_receipts and not advanced:
            return
        moved, self._moved = self._moved, set()
        committing = {stream for stream in moved if stream in self._background}
        moved -= committing
        self._queued.append(_QueuedState(text, {stream.name: stream.take_state() for stream in moved}, committing))
        self.has_new_checkpoint = True
        limit = self._settings.batch_size_rows
        is_due = limit and any(stream.has_full_batch(limit) for stream in moved)
        self._hold_queued_states()
        if is_due:
            self.commit()
        while len(self._queued) > _MAX_QUEUED_STATES:
            self._background.wait_for_one()

    def _hold_queued_states(self) -> None:
        while self._queued and not self._queued[0].committing:
            text, rows, _ = self._queued.popleft()
            self._held = self._held.hold(text, rows)
            if self.has_receipts:
                self._print_state()

    def _take_receipts(self, text: bytes) -> bool:
        """Return whether one of the STATE's receipts is a checkpoint, or closes its extract as whole."""
        receipts, added = receipts_in(decode_json(text)), []
        for source, receipt in receipts:  # first, so that each stream has its audit row, whatever another one does
            if receipt.opens and not self.has_receipts:
                self.has_receipts = True
                cause = "it began before the first receipt in the pipe, so no receipt counts its rows."
                for earlier in self.open_streams():
                    self._fail(earlier, ConnectorError(cause, "Have the tap open its receipts first."))
            if receipt.opens:
                is_first, self._openings[source] = source not in self._openings, receipt
                for name in self._routes.expected(source) if is_first else ():
                    if name not in self.streams:
                        added.append((source, self._add_stream(name, source).name))
                    elif not self.streams[name].error:
                        cause = f"the rows of {source!r} arrive under this name too, so no receipt counts them all."
                        self._fail(self.streams[name], ConnectorError(cause, "Give each its own name in the mapper."))
            if source in self._openings:
                self._latest[source] = receipt
        if added:
            self._just_opened = added[0] if len(added) == 1 else None
        self.report_uncounted(wait_for_rows=True)
        advanced = False
        for source, receipt in receipts:
            for stream in (self.streams[name] for name in sorted(self._counted_by[source])):
                if isinstance(stream.policy, ReceiptPolicy):
                    if stream in self._background and receipt.id == stream.policy.receipt.id:  # it has closed already
                        continue
                    self._background.wait_for(stream)
                    policy, actions = decision = stream.policy.on_receipt(receipt)
                    # A stream whose extract is whole expects no more messages, so the run reads on during its commit.
                    (self._start if policy.phase is Phase.SUCCEEDED else self._attempt)(stream, decision)
                    advanced |= not stream.error and any(isinstance(one, do.Checkpoint | do.End) for one in actions)
        return advanced

    def _commit_streams(self) -> None:
        waiting = [stream for stream in self.open_streams() if self._has_min_rows and self._waits_for_rows(stream)]
        if self.has_receipts or not waiting:  # a plain tap's appends must not get ahead of the STATE
            ready = [stream for stream in self.open_streams() if stream not in waiting]
            self._commit_each(ready, lambda policy: policy.on_commit_due())
            self._print_state()

    def _waits_for_rows(self, stream: StreamLoader) -> bool:
        try:
            return stream.waits_for_rows()
        except Exception as error:
            self._moved.add(stream)
            self._on_error(stream, error)
        self._stop_if_fatal(stream)
        return False

    def _commit_each(self, streams: list[StreamLoader], decide: Callable[[Any], Decision]) -> None:
        """Commit these streams side by side, and wait for them all."""
        # Without receipts, a failure withholds the STATE of all streams, and their rows come again. An append would
        # then hold them twice, so it starts only once every commit before it has succeeded.
        appends = [stream for stream, _ in self._plain() if stream.appends]
        for stream in streams:
            if stream not in appends:
                self._start(stream, decide(stream.policy))
        self._background.wait_for_all()
        for stream in appends:
            self._attempt(stream, decide(stream.policy))

    def _start(self, stream: StreamLoader, decision: Decision) -> None:
        """As `_attempt`, but leave the decision's commit and what follows it to a thread, unless the rows are many."""
        policy, actions = decision
        first = next((at for at, action in enumerate(actions) if isinstance(action, do.Commit)), None)
        if first is None:
            self._attempt(stream, decision)
            return
        self._background.make_room()  # before the stream's phase changes, since another's failure may end the run
        self._moved.add(stream)
        try:
            stream.apply((policy, actions[:first]))
            if not self._background.try_start(stream, actions[first:]):
                stream.apply((stream.policy, actions[first:]))
        except Exception as error:
            self._on_error(stream, error)
            self._stop_if_fatal(stream)

    def _on_commit_end(self, stream: StreamLoader, error: Exception | None) -> None:
        if error:
            self._on_error(stream, error)
        for state in self._queued:
            if stream in state.committing:
                state.committing.remove(stream)
                state.rows[stream.name] = stream.take_state()
        self._hold_queued_states()
        self._stop_if_fatal(stream)

    def _print_state(self) -> None:
        self._held, text = self._held.release({name: one.policy.counts.durable for name, one in self.streams.items()})
        if text:
            write_lines(text + b"\n")

    def _attempt(self, stream: StreamLoader, step: Decision | RecordBlock | Message) -> None:
        """Pass on a decision or a message. If that raises, fail the stream, and the run if its policy says so."""
        self._moved.add(stream)
        try:
            if isinstance(step, tuple):
                stream.apply(step)
            else:
                stream.take(step)
        except Exception as error:
            self._on_error(stream, error)
        self._stop_if_fatal(stream)

    def _on_error(self, stream: StreamLoader, error: Exception) -> None:
        stream.apply(stream.policy.on_error(error))
        if isinstance(error, PathConflictError):  # both fail, or their order would decide whose rows land
            for other in self.open_streams():
                if any(sink.name == error.other_stream for sink in other.sinks):
                    self._fail(other, error)

    def _stop_if_fatal(self, stream: StreamLoader) -> None:
        if stream.policy.phase is Phase.FATAL:
            raise ReportedError(
                f"The run ended early. {stream.error}", kind=stream.error.kind if stream.error else None
            )

    def _plain(self) -> list[tuple[StreamLoader, PlainPolicy]]:
        return [(stream, stream.policy) for stream in self.open_streams() if isinstance(stream.policy, PlainPolicy)]
