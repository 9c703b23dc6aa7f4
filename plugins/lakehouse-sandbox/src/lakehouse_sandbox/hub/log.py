"""Holds the hub's events and readers, and the faults that a test can cause."""

import itertools
import threading
import time
import zlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from lakehouse_sandbox.hub import errors
from lakehouse_sandbox.hub.amqp import Code, Described, encode
from lakehouse_sandbox.hub.errors import Error, RefusedError

MAX_READERS = 5  # of one partition in one consumer group

#: Signing in, asking for a hub's or a partition's properties, and opening a link.
Request = Literal["$cbs", "$management", "attach"]


class Event(NamedTuple):
    sequence: int
    enqueued: int  # in milliseconds
    message: bytes  # its sections, from the properties on
    annotations: dict[str, Any]  # the sender's own


@dataclass
class Partition:
    events: list[Event] = field(default_factory=list)
    first: int = 0  # the events before it have expired
    last: int = -1
    last_enqueued: int = 0


@dataclass(eq=False)
class Reader:
    """A consumer's link."""

    group: str
    partition: str
    owner_level: int | None
    error: Error | None = None  # what the hub is about to detach it with


class Hub:
    """An event hub in memory. Its methods may be called from any thread while it is served."""

    def __init__(self, name: str = "sales", partitions: int = 4, key: str = "sandbox-key") -> None:
        self.name, self.key = name, key
        self.port = 0
        self.groups = {"$default"}
        #: The Entra ID tokens that it takes, each until the expiry that the client gives with it.
        self.tokens: set[str] = set()
        self.partitions = {str(number): Partition() for number in range(partitions)}
        self.created = _now()
        self.readers: list[Reader] = []
        #: How many events it has sent to consumers.
        self.delivered = 0
        #: How often the open connections were dropped, and silenced. Each compares these with the counts at its start.
        self.drops = self.stalls = 0
        #: While it is set, consumers get this many more events and then none, on any connection.
        self.allowance: int | None = None
        #: A connection that sends nothing for this many seconds is closed. Each is told the value when it opens.
        self.idle_timeout = 120.0
        self.lock = threading.RLock()
        self._faults: dict[str, Iterator[Error | None]] = {}
        self._turns = itertools.count()

    @property
    def connection_string(self) -> str:
        return (
            f"Endpoint=sb://127.0.0.1:{self.port};SharedAccessKeyName=sandbox;SharedAccessKey={self.key};"
            f"UseDevelopmentEmulator=true;EntityPath={self.name}"
        )

    def add(self, partition: int, bodies: Iterable[bytes]) -> None:
        """Add events without a producer, which is much quicker."""
        none: dict[str, Any] = {}  # shared, to save memory
        self.append(str(partition), ((encode(Described(Code.DATA, body)), none) for body in bodies))

    def append(self, partition: str, messages: Iterable[tuple[bytes, dict[str, Any]]]) -> None:
        with self.lock:
            log, now = self.partitions[partition], _now()
            for message, annotations in messages:
                log.events.append(Event(log.last + 1, now, message, annotations))
                log.last, log.last_enqueued = log.last + 1, now

    def partition_for(self, key: str | None) -> str:
        return str((next(self._turns) if key is None else zlib.crc32(key.encode())) % len(self.partitions))

    def drop_connections(self) -> None:
        self.drops += 1

    def go_silent(self) -> None:
        """The open connections stay open, and send nothing more."""
        self.stalls += 1

    def fail(self, request: Request, replies: Iterable[Error | None]) -> None:
        """Respond to the next such requests with these errors. A None lets one through."""
        self._faults[request] = iter(replies)

    def raise_fault(self, request: str) -> None:
        if error := next(self._faults.get(request, iter(())), None):
            raise RefusedError(error)

    def detach_readers(self, error: Error) -> None:
        for reader in self.readers:
            reader.error = error

    def expire(self, partition: int, before: int) -> None:
        with self.lock:
            log = self.partitions[str(partition)]
            log.events, log.first = [event for event in log.events if event.sequence >= before], before

    def compact(self, partition: int, sequences: Iterable[int]) -> None:
        """Remove these events, as if later ones had their keys."""
        with self.lock:
            log, gone = self.partitions[str(partition)], set(sequences)
            log.events = [event for event in log.events if event.sequence not in gone]

    def add_partition(self) -> None:
        with self.lock:
            self.partitions = self.partitions | {str(len(self.partitions)): Partition()}

    def recreate(self) -> None:
        """Delete the hub, and make an empty one with its name."""
        with self.lock:
            self.drop_connections()
            self.partitions = {name: Partition() for name in self.partitions}
            self.created = max(_now(), self.created + 1)

    def admit(self, reader: Reader) -> None:
        """Add a reader. One with an owner level takes the partition from those with none, or with no higher one."""

        def level(one: Reader) -> int:
            return -1 if one.owner_level is None else one.owner_level

        with self.lock:
            rivals = [one for one in self.readers if (one.group, one.partition) == (reader.group, reader.partition)]
            if any(level(rival) > level(reader) for rival in rivals):
                raise RefusedError(errors.LINK_STOLEN)
            if reader.owner_level is not None:
                for rival in rivals:
                    rival.error = errors.LINK_STOLEN
            elif len(rivals) >= MAX_READERS:
                raise RefusedError(errors.TOO_MANY_READERS)
            self.readers.append(reader)

    def release(self, reader: Reader) -> None:
        with self.lock:
            self.readers = [one for one in self.readers if one is not reader]

    def deliver(self, partition: str, after: int, count: int) -> list[Event]:
        with self.lock:
            events = self.partitions[partition].events
            start = bisect_right(events, after, key=attrgetter("sequence"))
            events = events[start : start + count][: self.allowance]
            self.delivered += len(events)
            if self.allowance is not None:
                self.allowance -= len(events)
            return events


def _now() -> int:
    return time.time_ns() // 1_000_000
