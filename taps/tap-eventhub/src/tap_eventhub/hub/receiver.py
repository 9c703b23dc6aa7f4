"""Receives the events of all partitions, each event once and in order."""

import math
import queue
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from functools import partial
from itertools import groupby
from typing import TypeVar

from lakehouse_kit import ConnectorError, ErrorKind, LogStream, Proof
from tap_eventhub.events import Event, EventBatch, HubProperties
from tap_eventhub.hub.client import Client
from tap_eventhub.hub.errors import TransientError
from tap_eventhub.hub.lag import report_lag
from tap_eventhub.hub.links import TICK_SECONDS, Inbox, Link, StoppedError, call_concurrently
from tap_eventhub.hub.positions import Positions
from tap_eventhub.retries import FOLLOWER_RETRIES, PREVIEW_RETRIES, RETRIES, backoff_seconds
from tap_eventhub.settings import TapSettings

_BLOCKS_WAITING = 4
_PREVIEW_EVENTS = 25
_PREVIEW_PARTITIONS = 8

T = TypeVar("T")
_TICK = EventBatch("", [])  # lets the stream checkpoint while no events come


class Receiver:
    """Polls the hub's properties, opens and reopens the links, and checks each batch against the positions."""

    def __init__(self, stream: LogStream, positions: Positions) -> None:
        self._stream, self._positions, self._is_preview = stream, positions, stream.limit is not None
        self._settings: TapSettings = stream.tap.settings
        self._client = Client(self._settings)
        self._inbox = Inbox(_BLOCKS_WAITING)
        self._links: dict[str, Link] = {}
        self._failures = Counter[str]()
        self._hub = HubProperties("", [], {})
        self._poll_due = self._reconnect_due = math.inf
        self._poll_failures = 0
        self._read_until: dict[str, datetime] = {}
        #: Where each unfinished partition ends for this run. A follower has no ends.
        self._ends: dict[str, int] | None = None
        #: The hub's positions prove a read complete, but not if the hub was never reached or a link has stalled.
        self.proof = Proof.NONE

    def batches(self) -> Iterator[EventBatch]:
        """The positions count an event as read once it is yielded."""
        with suppress(StoppedError):
            hub, self.proof = self._retrying(self._fetch_properties), Proof.END_SIGNAL
            if self._is_preview:
                self._skip_to_newest(hub)
            elif not self._settings.follow:
                self._ends = hub.ends
            self._update_links(hub)
            yield from self._receive()
        yield _TICK
        self._report_lag()

    def _skip_to_newest(self, hub: HubProperties) -> None:
        """A preview reads only the newest few events of a few partitions."""
        filled = [name for name, held in hub.ranges.items() if held.first <= held.last][:_PREVIEW_PARTITIONS]
        self._ends = {partition: hub.ranges[partition].last for partition in filled}
        for partition, end in self._ends.items():
            self._positions.advance(partition, 0, max(hub.ranges[partition].first - 1, end - _PREVIEW_EVENTS))

    def _receive(self) -> Iterator[EventBatch]:
        try:
            while self._ends != {} and not self._stream.stopping:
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
            self._disconnect(*self._links)

    def _poll(self) -> None:
        """The open links go on delivering between the tries of a poll that fails."""
        try:
            self._update_links(self._fetch_properties())
            self._poll_failures = 0
        except TransientError as error:
            self._poll_failures += 1
            self._poll_due = self._retry_time(self._poll_failures, self._settings.address.host, error)

    def _report_lag(self) -> None:
        if not self._is_preview:
            report_lag(self._stream, self._hub, self._positions, self._read_until)

    def _new_events(self, partition: str, events: list[Event]) -> Iterator[EventBatch]:
        positions, held = self._positions, None
        end = math.inf if self._ends is None else self._ends[partition]
        # Each run of consecutive numbers goes on by itself, so that a gap costs none of the events before it.
        for _, numbered in groupby(enumerate(events), lambda pair: pair[1].sequence - pair[0]):
            last_read = positions.last_read.get(partition)
            if last_read is not None and last_read >= end:
                return
            run = [event for _, event in numbered if last_read is None or event.sequence > last_read]
            if not run:
                continue
            if positions.has_gap_before(partition, run[0].sequence):
                held = held or self._retrying(lambda: self._call([partial(self._client.partition_range, partition)])[0])
                positions.check_gap(partition, run[0].sequence, held)
            first, run = run[0].sequence, [event for event in run if event.sequence <= end]
            positions.advance(partition, first, run[-1].sequence if run else first - 1)
            if not run:
                return
            self._failures[partition] = 0
            self._read_until[partition] = run[-1].enqueued
            yield EventBatch(partition, run)

    def _check_links(self) -> None:
        for partition, link in list(self._links.items()):
            last_read = self._positions.last_read.get(partition)
            if self._ends and link.is_attached and last_read is not None and last_read >= self._ends[partition]:
                self._finish(partition)
            elif (seconds := link.stalled_seconds(self._hub.ranges[partition].last)) > self._settings.timeout_seconds:
                self._reconnect_later(link, TransientError(f"nothing came for {seconds:.0f} seconds"), is_stalled=True)

    def _reconnect_later(self, link: Link, error: TransientError, *, is_stalled: bool = False) -> None:
        partition, held = link.partition, self._hub.ranges[link.partition]
        self._disconnect(partition)
        if link.has_reached(held.last):
            self._failures[partition] = 0
        self._failures[partition] += 1
        if is_stalled and link.is_attached and self._settings.compacted and self._failures[partition] > 1:
            self._stream.logger.info(f"Partition {partition} ends before {held.last:,}: compaction took the rest.")
            self._failures[partition], self.proof = 0, Proof.NONE
            self._finish(partition)  # the bookmark stays at the last event that came
            return
        unread = self._positions.unread(partition, held)
        due = self._retry_time(self._failures[partition], f"partition {partition}, with {unread:,} events to go", error)
        self._reconnect_due = min(self._reconnect_due, due)

    def _finish(self, partition: str) -> None:
        self._disconnect(partition)
        if self._ends:
            del self._ends[partition]

    def _disconnect(self, *partitions: str) -> None:
        for partition in self._links.keys() & partitions:
            self._links.pop(partition).close()

    def _update_links(self, hub: HubProperties) -> None:
        """Links are opened only here, right after the hub has proved to be the one that the positions count in."""
        positions, is_first = self._positions, not self._hub.created_at
        if positions.is_of_another_hub(hub):
            self._disconnect(*self._links)
            self._ends = None if self._ends is None else hub.ends
        positions.align(hub, self._links)
        self._hub, self._poll_due = hub, time.monotonic() + self._settings.poll_seconds
        self._report_lag()
        if self._ends:
            unfinished = {name: end for name, end in self._ends.items() if positions.unread(name, hub.ranges[name])}
            # With nothing to read, one link still shows that the consumer group can be used.
            self._ends = unfinished or (dict([next(iter(self._ends.items()))]) if is_first else {})
        wanted = hub.ranges if self._ends is None else self._ends
        self._disconnect(*self._links.keys() - wanted)
        if time.monotonic() < self._reconnect_due < math.inf:
            return  # a short poll_seconds must not cut the backoff short
        self._reconnect_due = math.inf
        for partition in wanted:
            if partition not in self._links:
                self._links[partition] = Link(self._client, partition, positions.resume_at(partition), self._inbox)

    def _fetch_properties(self) -> HubProperties:
        created, partition_ids = self._call([self._client.describe])[0]
        assigned = list(dict.fromkeys(str(one).strip() for one in self._settings.partitions)) or partition_ids
        if unknown := [partition for partition in assigned if partition not in partition_ids]:
            raise ConnectorError(
                f"the hub has no partition {unknown[0]!r}, only {', '.join(partition_ids)}.",
                "Correct partitions.",
                kind=ErrorKind.CONFIGURATION,
            )
        ranges = self._call([partial(self._client.partition_range, partition) for partition in assigned])
        return HubProperties(created, partition_ids, dict(zip(assigned, ranges, strict=True)))

    def _call(self, calls: list[Callable[[], T]]) -> list[T]:
        return call_concurrently(calls, self._settings.timeout_seconds, lambda: self._stream.stopping)

    def _retrying(self, call: Callable[[], T]) -> T:
        failures = 0
        while True:
            try:
                return call()
            except TransientError as error:
                failures += 1
                until = self._retry_time(failures, self._settings.address.host, error)
            while time.monotonic() < until and not self._stream.stopping:
                time.sleep(TICK_SECONDS)

    def _retry_time(self, failures: int, what: str, error: TransientError) -> float:
        """Return when to try again, after a backoff. Raise if the retries have run out."""
        retries = self._settings.max_retries
        if retries is None:  # until the hub has responded once, a wrong address is as likely as an outage
            retries = FOLLOWER_RETRIES if self._ends is None and self._hub.created_at else RETRIES
        if failures > retries or (self._is_preview and failures > PREVIEW_RETRIES):
            raise ConnectorError(
                f"cannot read {what}, after {failures} tries: {error}.", error.remedy, kind=ErrorKind.SOURCE_UNAVAILABLE
            )
        self._stream.logger.warning("Lost %s: %s. Connecting again.", what, error)
        return time.monotonic() + backoff_seconds(failures)
