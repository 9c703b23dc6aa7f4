"""Routes each message to its stream, and decides what concerns all streams: STATE, and when to commit."""

from contextlib import suppress

from lakehouse_kit import ConnectorError, decode_json
from lakehouse_kit.errors import ReportedError
from lakehouse_kit.protocol.messages import write_lines
from lakehouse_kit.protocol.receipts import RECEIPT_KEY, Receipt, receipts_in
from target_lakehouse_delta.commit import actions as do
from target_lakehouse_delta.commit.held_state import HeldState
from target_lakehouse_delta.commit.plain import PlainPolicy
from target_lakehouse_delta.commit.policy import CommitPolicy, Decision, Phase
from target_lakehouse_delta.commit.receipts import ReceiptPolicy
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

    def open_streams(self) -> list[StreamLoader]:
        return [stream for stream in self.streams.values() if stream.policy.is_open]

    def take(self, message: RecordBlock | Message) -> None:
        if isinstance(message, Message) and message.type == "STATE":
            self._take_state(bytes(message.value))
            return
        name = message.stream or ""
        self._attempt(self.streams.get(name) or self._add_stream(name, None), message)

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

    def _add_stream(self, name: str, opening: Receipt | None) -> StreamLoader:
        own = self._settings.of(name)
        policy: CommitPolicy = PlainPolicy(outputs=(own,))
        if opening:
            policy = ReceiptPolicy(outputs=(own,), receipt=opening, allow_filtered=bool(own.allow_filtered))
        stream = self.streams[name] = StreamLoader(self._context, name, policy)
        if self.has_receipts and not opening:
            cause = "it has no receipt, though others in the pipe have, so a mapper has renamed it."
            self._fail(stream, ConnectorError(cause, "Set receipt_from to its first name, under streams."))
        return stream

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
        entries = self._settings.streams
        receipts = [
            (name, receipt)
            for source, receipt in receipts_in(decode_json(text))
            for name in [name for name in entries if entries[name].receipt_from == source] or [source]
        ]
        for name, receipt in receipts:  # first, so that each stream has its audit row, whatever another one does
            if receipt.opens and not self.has_receipts:
                self.has_receipts = True
                cause = "it began before the first receipt in the pipe, so no receipt counts its rows."
                for earlier in self.open_streams():
                    self._fail(earlier, ConnectorError(cause, "Have the tap open its receipts first."))
            if receipt.opens and name not in self.streams:
                self._add_stream(name, receipt)
        advanced = False
        for name, receipt in receipts:
            if (stream := self.streams.get(name)) and isinstance(stream.policy, ReceiptPolicy):
                _, actions = decision = stream.policy.on_receipt(receipt)
                self._attempt(stream, decision)
                advanced |= not stream.error and any(isinstance(action, do.Checkpoint | do.End) for action in actions)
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
