"""Runs the selected streams, and acts on what they yield. A stream that fails does not stop the others."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing

from singer_sdk import Stream

from lakehouse_kit.bookmarks import UnsortedError
from lakehouse_kit.errors import ConnectorError, ReportedError, in_stream, kind_of, report
from lakehouse_kit.protocol.blocks import Block
from lakehouse_kit.protocol.messages import TargetGoneError
from lakehouse_kit.protocol.output import Output
from lakehouse_kit.protocol.receipts import Mode
from lakehouse_kit.runtime.signals import Interrupted
from lakehouse_kit.state import OutputState
from lakehouse_kit.stream import LakehouseStream, LogStream, RunContext, group_by_root
from lakehouse_kit.stream_messages import Bookmark, Checkpoint, Failure, Message, Restart, Rows, StreamMessage
from lakehouse_kit.stream_sync import StreamSync

DiscoveryErrors = Mapping[str, ConnectorError]  # by stream
GroupMaker = Callable[[LakehouseStream, Sequence[LakehouseStream], OutputState], "GroupSync"]


def sync(
    streams: Sequence[LakehouseStream], context: RunContext, discovery_errors: DiscoveryErrors, make_group: GroupMaker
) -> None:
    """Open every stream's extract before any source I/O, so that the target can audit each of them, and then read."""
    state = OutputState(context.state, Output(context.interrupts.raise_waiting))
    groups = [make_group(root, members, state) for root, members in group_by_root(streams).items()]
    try:
        with context.interrupts.held():
            state.write()
        for group in groups:
            group.run(discovery_errors)
        with context.interrupts.held():
            state.output.throttle.flush()
    except (Interrupted, SystemExit) as stop:
        # An exit with 0 in the middle of a stream would pass for a whole read.
        exited = ConnectorError("The tap exited before the end.", "See its log.")
        error = stop.as_error() if isinstance(stop, Interrupted) else exited
        with context.interrupts.held():
            for group in groups:
                for member in group.members.values():
                    member.fail(str(error), error.kind)
            state.write()
        raise (stop if isinstance(stop, Interrupted) else error) from None
    if any(not stream.is_active for stream in streams):
        raise ReportedError("A stream failed.")


def messages_of(root: LakehouseStream) -> Generator[Message, None, None]:
    """What `get_blocks` yields, with a bare block as `Rows`. Closing it lets the stream clean up."""
    items: Iterable[Block | Message] = root.get_blocks()
    try:
        for item in items:
            yield item if isinstance(item, Message) else Rows(root, item)
    finally:
        if isinstance(items, Generator):
            items.close()


class GroupSync:
    """Reads a root, which is a stream with no parent, and its descendants. They checkpoint together."""

    def __init__(self, root: LakehouseStream, selected: Sequence[LakehouseStream], state: OutputState) -> None:
        self._root, self._context, self._state = root, root.tap.run_context, state
        self.members: dict[Stream, StreamSync] = {}
        for stream in selected:
            for one in reversed([stream, *stream.ancestors]):
                if one not in self.members:
                    self.members[one] = StreamSync(one, [self.members[above] for above in one.ancestors], state)

    def run(self, discovery_errors: DiscoveryErrors) -> None:
        try:
            for member in self.members.values():
                member.start_reading()
                # Such a catalog lists no fields, so running on would send the ones that the user deselects.
                if member.is_open and member.stream.name in discovery_errors:
                    raise discovery_errors[member.stream.name]
            self._read()
        except TargetGoneError:
            raise
        except Exception as error:
            self._fail([self._root], error)

    def _read(self) -> None:
        root, limit, interrupts = self._root, self._context.limit, self._context.interrupts
        root_sync, follows = self.members[root], isinstance(root, LogStream) and root.follows
        with interrupts.polled(when=follows), closing(messages_of(root)) as messages:
            for message in messages:
                if isinstance(message, Checkpoint):
                    self._checkpoint()
                elif isinstance(message, Failure):
                    self._fail(message.streams, message.error)
                elif message.stream in self.members:
                    with interrupts.held():
                        self._handle(message)
                if isinstance(message, Rows) and message.stream is root:
                    if limit is not None and root_sync.rows_read >= limit:
                        break
                    if root.is_sorted and root.replication_key and root_sync.mode is Mode.CHANGES:
                        self._checkpoint()
            self._checkpoint(closing=list(self.members.values()), is_last=True)

    def _handle(self, message: StreamMessage) -> None:
        """Pass a message to its stream. An error fails the whole group, unless the root isolates its children."""
        member = self.members[message.stream]
        try:
            if isinstance(message, Restart) and member.is_open:
                self._checkpoint(closing=[member])
                member.restart(message.mode)
            else:
                member.handle(message)
        except TargetGoneError:
            raise
        except Exception as error:
            if isinstance(error, UnsortedError):
                # The checkpoints so far have moved the bookmark past rows that had not come yet.
                member.handle(Bookmark(member.stream, member.stream.bookmark))
                self._checkpoint()
            if member.stream is self._root or not self._root.isolates_children:
                raise in_stream(error, member.stream.name) from error
            self._fail([member.stream], error)

    def _checkpoint(self, closing: Sequence[StreamSync] = (), *, is_last: bool = False) -> None:
        """Write one STATE for the whole group."""
        with self._context.interrupts.held():
            for member in self.members.values():
                member.prepare(closing=member in closing, is_last=is_last)
            self._state.output.release(may_stop=True)  # a slow target may take minutes, and no bookmark has moved yet
            for member in self.members.values():
                member.checkpoint(closing=member in closing)
            # The target has to see each checkpoint of a log, since the positions in it may belong to another epoch.
            self._state.write(is_checkpoint=not isinstance(self._root, LogStream), is_final=is_last)

    def _fail(self, streams: Sequence[Stream], error: Exception) -> None:
        """Close the extracts of these streams, and of their descendants, as failed."""
        reason = report(self._root.logger, error, (streams[0] if len(streams) == 1 else self._root).name)
        with self._context.interrupts.held():
            for member in self.members.values():
                if any(one in streams for one in (member.stream, *member.stream.ancestors)):
                    member.fail(reason, kind_of(error))
                    self._context.active.discard(member.stream)
            self._state.write(is_final=True)
