"""Routes each message to its stream, and decides what concerns all streams: STATE, and when to commit."""

from collections import defaultdict
from contextlib import suppress

from msgspec.structs import replace

from lakehouse_kit import ConnectorError, decode_json
from lakehouse_kit.errors import ReportedError
from lakehouse_kit.protocol.messages import write_lines
from lakehouse_kit.protocol.receipts import RECEIPT_KEY, Receipt, receipts_in
from target_lakehouse_delta.commit import actions as do
from target_lakehouse_delta.commit.held_state import HeldState
from target_lakehouse_delta.commit.plain import PlainPolicy
from target_lakehouse_delta.commit.policy import CommitPolicy, Decision, Phase
from target_lakehouse_delta.commit.receipts import ReceiptPolicy
from target_lakehouse_delta.mappers import Routes, no_receipt_error
from target_lakehouse_delta.singer.messages import Message, RecordBlock
from target_lakehouse_delta.sink.context import PathConflictError, RunContext
from target_lakehouse_delta.stream_loader import StreamLoader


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
            self._attempt(self.streams.get(name) or self._add_unexpected_stream(name), message)
        self._just_opened = None

    def commit(self) -> None:
        """Commit the checkpointed rows, and print the STATE that they belong to."""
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
            raise ConnectorError(f"The run was stopped by {stopped_by} before the tap had finished.", "Run it again.")
        for decide in (PlainPolicy.on_end_of_input, PlainPolicy.on_all_checked):
            for stream, policy in self._plain():
                self._attempt(stream, decide(policy))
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
            self._context.forget(renamed.sinks[0], expected)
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
        self._moved.add(stream)
        stream.apply(stream.policy.on_error(error, Phase.FAILED))

    def _take_state(self, text: bytes) -> None:
        advanced = RECEIPT_KEY.encode() in text and self._take_receipts(text)
        if self.has_receipts and not advanced:
            return
        moved, self._moved = self._moved, set()
        self._held = self._held.hold(text, {stream.name: stream.take_state() for stream in moved})
        self.has_new_checkpoint = True
        limit = self._settings.batch_size_rows
        if limit and any(stream.policy.counts.checkpointed >= limit for stream in moved):
            self.commit()
        elif self.has_receipts:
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
                    _, actions = decision = stream.policy.on_receipt(receipt)
                    self._attempt(stream, decision)
                    advanced |= not stream.error and any(isinstance(one, do.Checkpoint | do.End) for one in actions)
        return advanced

    def _commit_streams(self) -> None:
        for stream in self.open_streams():
            self._attempt(stream, stream.policy.on_commit_due())
        self._print_state()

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
            stream.apply(stream.policy.on_error(error))
            if isinstance(error, PathConflictError):  # both fail, or their order would decide whose rows land
                for other in self.open_streams():
                    if any(sink.name == error.other_stream for sink in other.sinks):
                        self._fail(other, error)
        if stream.policy.phase is Phase.FATAL:
            raise ReportedError(f"The run ended early. {stream.error}")

    def _plain(self) -> list[tuple[StreamLoader, PlainPolicy]]:
        return [(stream, stream.policy) for stream in self.open_streams() if isinstance(stream.policy, PlainPolicy)]
