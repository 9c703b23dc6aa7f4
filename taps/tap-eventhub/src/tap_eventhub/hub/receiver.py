"""Receives the events of all partitions, each event once and in order."""

import logging
import math
import queue
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from typing import TypeVar

from lakehouse_kit import ConnectorError
from tap_eventhub.events import Event, EventBatch, HubProperties
from tap_eventhub.hub.client import Client
from tap_eventhub.hub.errors import TransientError
from tap_eventhub.hub.lag import LagReporter
from tap_eventhub.hub.links import TICK_SECONDS, Inbox, Link, StoppedError, call_concurrently
from tap_eventhub.hub.positions import Positions
from tap_eventhub.settings import TapSettings

_BLOCKS_WAITING = 4
_RETRIES = 6  # about half a minute
_FOLLOWER_RETRIES = 30  # over twelve minutes, which outlasts the idle timeout of a crashed reader's connection
_PREVIEW_EVENTS = 25
_PREVIEW_PARTITIONS = 8

T = TypeVar("T")
_TICK = EventBatch("", [])


class Receiver:
    """Polls the hub's properties, opens and reopens the links, and checks each batch against the positions."""

    def __init__(
        self,
        stream: str,
        settings: TapSettings,
        positions: Positions,
        logger: logging.Logger,
        stopping: Callable[[], bool],
    ) -> None:
        self._settings, self._positions, self._logger, self._stopping = settings, positions, logger, stopping
        self._lag = LagReporter(stream, positions, logger)
        self._client = Client(settings)
        self._inbox = Inbox(_BLOCKS_WAITING)
        self._links: dict[str, Link] = {}
        self._failures = Counter[str]()
        self._hub = HubProperties("", [], {})
        self._poll_due = self._reconnect_due = math.inf
        self._poll_failures = 0
        self._guessed_an_end = False
        #: Where each unfinished partition ends for this run. A follower has no ends.
        self._ends: dict[str, int] | None = None

    @property
    def has_end_signal(self) -> bool:
        """Whether the hub's positions prove the read complete. A stalled link or an unreached hub does not."""
        return bool(self._hub.created_at) and not self._guessed_an_end

    def preview(self) -> Iterator[EventBatch]:
        """The newest few events of a few partitions."""
        try:
            hub = self._retrying(self._fetch_properties)
        except StoppedError:
            return
        filled = [item for item in hub.ranges.items() if item[1].first <= item[1].last][:_PREVIEW_PARTITIONS]
        for partition, held in filled:
            self._positions.advance(partition, 0, max(held.first, held.last + 1 - _PREVIEW_EVENTS) - 1)
        self._ends = {partition: held.last for partition, held in filled}
        self._update_links(hub)
        yield from self._receive()

    def batches(self) -> Iterator[EventBatch]:
        """The positions count an event as read from the timestamp that it is yielded."""
        try:
            hub = self._retrying(self._fetch_properties)
            self._ends = None if self._settings.follow else _ends_of(hub)
            self._update_links(hub)
            self._lag.report(hub)
            yield from self._receive()
        except StoppedError:
            pass
        yield _TICK
        self._lag.report(self._hub)

    def _receive(self) -> Iterator[EventBatch]:
        try:
            while self._ends != {} and not self._stopping():
                yield _TICK
                self._check_links()
                due = self._poll_due if self._poll_failures else min(self._poll_due, self._reconnect_due)
                if self._ends != {} and time.monotonic() >= due:
                    self._poll()
                    continue
                try:
                    link, item = self._inbox.get(timeout=TICK_SECONDS)
                except queue.Empty:
                    continue
                if self._links.get(link.partition) is not link:
                    continue  # that link was closed, and a new one reads these events again
                if isinstance(item, list):
                    yield from self._new_events(link.partition, item)
                elif isinstance(item, TransientError):
                    self._reconnect_later(link, item)
                else:
                    raise item
        finally:
            for partition in list(self._links):
                self._disconnect(partition)

    def _poll(self) -> None:
        """The open links go on delivering between the tries of a poll that fails."""
        try:
            hub = self._fetch_properties()
        except TransientError as error:
            self._poll_failures += 1
            self._poll_due = time.monotonic() + self._backoff(self._poll_failures, self._settings.address.host, error)
            return
        self._poll_failures = 0
        self._update_links(hub)
        self._lag.report(hub)

    def _new_events(self, partition: str, events: list[Event]) -> Iterator[EventBatch]:
        positions, held = self._positions, None
        end = float("inf") if self._ends is None else self._ends[partition]
        # Each run of consecutive numbers goes on by itself, so that a gap costs none of the events before it.
        for _, numbered in groupby(enumerate(events), lambda pair: pair[1].sequence - pair[0]):
            last_read = positions.last_read.get(partition)
            if last_read is not None and last_read >= end:
                return
            run = [event for _, event in numbered if last_read is None or event.sequence > last_read]
            if not run:
                continue
            if positions.skips(partition, run[0].sequence):
                held = held or self._retrying(lambda: self._call([partial(self._client.partition_range, partition)])[0])
                positions.check_skip(partition, run[0].sequence, held)
            first, run = run[0].sequence, [event for event in run if event.sequence <= end]
            positions.advance(partition, first, run[-1].sequence if run else first - 1)
            if not run:
                return
            self._failures[partition] = 0
            self._lag.observe(partition, run[-1])
            yield EventBatch(partition, run)

    def _check_links(self) -> None:
        for partition, link in list(self._links.items()):
            held, last_read = self._hub.ranges[partition], self._positions.last_read.get(partition)
            if self._ends and link.is_attached and last_read is not None and last_read >= self._ends[partition]:
                self._finish(partition)
            elif (seconds := link.stalled_seconds(held.last)) > self._settings.timeout_seconds:
                self._reconnect_later(link, TransientError(f"nothing came for {seconds:.0f} seconds"), is_stalled=True)

    def _reconnect_later(self, link: Link, error: TransientError, *, is_stalled: bool = False) -> None:
        partition, held = link.partition, self._hub.ranges[link.partition]
        self._disconnect(partition)
        if link.has_reached(held.last):
            self._failures[partition] = 0
        self._failures[partition] += 1
        if is_stalled and link.is_attached and self._settings.compacted and self._failures[partition] > 1:
            self._logger.info("Partition %s ends before %s: compaction took the rest.", partition, f"{held.last:,}")
            self._failures[partition] = 0
            self._guessed_an_end = True
            self._finish(partition)  # the bookmark stays at the last event that came
            return
        unread = self._positions.unread(partition, held)
        wait = self._backoff(self._failures[partition], f"partition {partition}, with {unread:,} events to go", error)
        self._reconnect_due = min(self._reconnect_due, time.monotonic() + wait)

    def _finish(self, partition: str) -> None:
        self._disconnect(partition)
        if self._ends:
            del self._ends[partition]

    def _disconnect(self, partition: str) -> None:
        if link := self._links.pop(partition, None):
            link.close()

    def _update_links(self, hub: HubProperties) -> None:
        """Links are opened only here, right after the hub has proved to be the one that the positions count in."""
        positions, is_first = self._positions, not self._hub.created_at
        if positions.is_of_another_hub(hub):
            for partition in list(self._links):
                self._disconnect(partition)
            self._ends = None if self._ends is None else _ends_of(hub)
        positions.align(hub, self._links)
        self._hub, self._poll_due = hub, time.monotonic() + self._settings.poll_seconds
        if self._ends:
            unfinished = {name: end for name, end in self._ends.items() if positions.unread(name, hub.ranges[name])}
            # With nothing to read, one link still shows that the consumer group can be used.
            self._ends = unfinished or (dict([next(iter(self._ends.items()))]) if is_first else {})
        wanted = hub.ranges if self._ends is None else self._ends
        for partition in self._links.keys() - wanted:
            self._disconnect(partition)
        if time.monotonic() < self._reconnect_due < math.inf:
            return  # a short poll_seconds must not cut the backoff short
        self._reconnect_due = math.inf
        for partition in wanted:
            if partition not in self._links:
                self._links[partition] = Link(self._client, partition, positions.resume_at(partition), self._inbox)

    def _fetch_properties(self) -> HubProperties:
        created, partition_ids = self._call([self._client.describe])[0]
        assigned = self._settings.partition_ids or partition_ids
        if unknown := [partition for partition in assigned if partition not in partition_ids]:
            raise ConnectorError(
                f"the hub has no partition {unknown[0]!r}, only {', '.join(partition_ids)}.", "Correct partitions."
            )
        ranges = self._call([partial(self._client.partition_range, partition) for partition in assigned])
        return HubProperties(created, partition_ids, dict(zip(assigned, ranges, strict=True)))

    def _call(self, calls: list[Callable[[], T]]) -> list[T]:
        return call_concurrently(calls, self._settings.timeout_seconds, self._stopping)

    def _retrying(self, call: Callable[[], T]) -> T:
        failures = 0
        while True:
            try:
                return call()
            except TransientError as error:
                failures += 1
                until = time.monotonic() + self._backoff(failures, self._settings.address.host, error)
            while time.monotonic() < until and not self._stopping():
                time.sleep(TICK_SECONDS)

    def _backoff(self, failures: int, what: str, error: TransientError) -> float:
        """How long to wait before the next try, if there is one."""
        retries = self._settings.max_retries
        if retries is None:  # until the hub has answered once, a wrong address is as likely as an outage
            retries = _FOLLOWER_RETRIES if self._ends is None and self._hub.created_at else _RETRIES
        if failures > retries:
            raise ConnectorError(f"cannot read {what}, after {failures} tries: {error}.", error.remedy)
        self._logger.warning("Lost %s: %s. Connecting again.", what, error)
        return min(30.0, 0.25 * 2.0 ** min(failures, 10))


def _ends_of(hub: HubProperties) -> dict[str, int]:
    return {partition: held.last for partition, held in hub.ranges.items()}
