"""Keeps a link to each partition that has events to read, and hands them on once and in order."""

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
from tap_eventhub.client import Client
from tap_eventhub.errors import TransientError
from tap_eventhub.events import Event, Survey
from tap_eventhub.lag import Lag
from tap_eventhub.links import TICK_SECONDS, Inbox, Link, StoppedError, side_by_side
from tap_eventhub.positions import Positions
from tap_eventhub.settings import TapSettings

_BLOCKS_WAITING = 4
_RETRIES = 6  # about half a minute
_FOLLOWER_RETRIES = 30  # over twelve minutes, which outlasts the idle timeout of a crashed reader's connection
_PREVIEW_EVENTS = 25
_PREVIEW_PARTITIONS = 8

T = TypeVar("T")
#: A partition and its next events. There are none when only time has passed.
Delivery = tuple[str, list[Event]]
_TICK: Delivery = ("", [])


class Receiver:
    def __init__(
        self,
        settings: TapSettings,
        positions: Positions,
        lag: Lag,
        logger: logging.Logger,
        stopping: Callable[[], bool],
    ) -> None:
        self._settings, self._positions, self._lag, self._logger = settings, positions, lag, logger
        self._stopping = stopping
        self._client = Client(settings)
        self._inbox = Inbox(_BLOCKS_WAITING)
        self._links: dict[str, Link] = {}
        self._failures = Counter[str]()
        self._survey = Survey("", [], {})
        self._survey_due = self._reconnect_due = math.inf
        self._survey_failures = 0
        self._guessed_an_end = False
        #: Where each unfinished partition ends for this run. A follower has no ends.
        self._ends: dict[str, int] | None = None

    @property
    def has_end_signal(self) -> bool:
        """Whether the hub's own positions vouch for the read. A silent link does not, nor a hub that never answered."""
        return bool(self._survey.created) and not self._guessed_an_end

    def preview(self) -> Iterator[Delivery]:
        """The newest few events of a few partitions."""
        try:
            survey = self._retrying(self._look)
        except StoppedError:
            return
        filled = [item for item in survey.extents.items() if item[1].first <= item[1].last][:_PREVIEW_PARTITIONS]
        for partition, extent in filled:
            self._positions.advance(partition, 0, max(extent.first, extent.last + 1 - _PREVIEW_EVENTS) - 1)
        self._ends = {partition: extent.last for partition, extent in filled}
        self._adopt(survey)
        yield from self._receive()

    def deliveries(self) -> Iterator[Delivery]:
        """The positions count an event as read from the moment that it is yielded."""
        try:
            survey = self._retrying(self._look)
            self._ends = None if self._settings.follow else _ends_of(survey)
            self._adopt(survey)
            self._lag.report(survey)
            yield from self._receive()
        except StoppedError:
            pass
        yield _TICK
        self._lag.report(self._survey)

    def _receive(self) -> Iterator[Delivery]:
        try:
            while self._ends != {} and not self._stopping():
                yield _TICK
                self._watch()
                due = self._survey_due if self._survey_failures else min(self._survey_due, self._reconnect_due)
                if self._ends != {} and time.monotonic() >= due:
                    self._poll()
                    continue
                try:
                    link, item = self._inbox.get(timeout=TICK_SECONDS)
                except queue.Empty:
                    continue
                if self._links.get(link.partition) is not link:
                    continue  # it was given up, and a new one reads these events again
                if isinstance(item, list):
                    yield from self._take(link.partition, item)
                elif isinstance(item, TransientError):
                    self._lose(link, item)
                else:
                    raise item
        finally:
            for partition in list(self._links):
                self._disconnect(partition)

    def _poll(self) -> None:
        """The open links go on delivering between the tries of a poll that fails."""
        try:
            survey = self._look()
        except TransientError as error:
            self._survey_failures += 1
            self._survey_due = time.monotonic() + self._pause(self._survey_failures, self._settings.address.host, error)
            return
        self._survey_failures = 0
        self._adopt(survey)
        self._lag.report(survey)

    def _take(self, partition: str, events: list[Event]) -> Iterator[Delivery]:
        positions, extent = self._positions, None
        end = float("inf") if self._ends is None else self._ends[partition]
        # Each run of consecutive numbers goes on by itself, so that a gap costs none of the events before it.
        for _, numbered in groupby(enumerate(events), lambda pair: pair[1].sequence - pair[0]):
            last_read = positions.last_read(partition)
            if last_read is not None and last_read >= end:
                return
            run = [event for _, event in numbered if last_read is None or event.sequence > last_read]
            if not run:
                continue
            if positions.skips(partition, run[0].sequence):
                extent = extent or self._retrying(lambda: self._ask([partial(self._client.extent, partition)])[0])
                positions.check_skip(partition, run[0].sequence, extent)
            first, run = run[0].sequence, [event for event in run if event.sequence <= end]
            positions.advance(partition, first, run[-1].sequence if run else first - 1)
            if not run:
                return
            self._failures[partition] = 0
            self._lag.note(partition, run[-1])
            yield partition, run

    def _watch(self) -> None:
        for partition, link in list(self._links.items()):
            extent, last_read = self._survey.extents[partition], self._positions.last_read(partition)
            if self._ends and link.is_attached and last_read is not None and last_read >= self._ends[partition]:
                self._finish(partition)
            elif (seconds := link.silence(extent.last)) > self._settings.timeout_seconds:
                self._lose(link, TransientError(f"nothing came for {seconds:.0f} seconds"), is_silent=True)

    def _lose(self, link: Link, error: TransientError, *, is_silent: bool = False) -> None:
        partition, extent = link.partition, self._survey.extents[link.partition]
        self._disconnect(partition)
        if link.has_reached(extent.last):
            self._failures[partition] = 0
        self._failures[partition] += 1
        if is_silent and link.is_attached and self._settings.compacted and self._failures[partition] > 1:
            self._logger.info("Partition %s ends before %s: compaction took the rest.", partition, f"{extent.last:,}")
            self._failures[partition] = 0
            self._guessed_an_end = True
            self._finish(partition)  # the bookmark stays at the last event that came
            return
        unread = self._positions.unread(partition, extent)
        wait = self._pause(self._failures[partition], f"partition {partition}, with {unread:,} events to go", error)
        self._reconnect_due = min(self._reconnect_due, time.monotonic() + wait)

    def _finish(self, partition: str) -> None:
        self._disconnect(partition)
        if self._ends:
            del self._ends[partition]

    def _disconnect(self, partition: str) -> None:
        if link := self._links.pop(partition, None):
            link.close()

    def _adopt(self, survey: Survey) -> None:
        """Links are opened only here, right after the hub has proved to be the one that the positions count in."""
        positions, is_first = self._positions, not self._survey.created
        if positions.is_of_another_hub(survey):
            for partition in list(self._links):
                self._disconnect(partition)
            self._ends = None if self._ends is None else _ends_of(survey)
        positions.align(survey, self._links)
        self._survey, self._survey_due = survey, time.monotonic() + self._settings.poll_seconds
        if self._ends:
            unfinished = {name: end for name, end in self._ends.items() if positions.unread(name, survey.extents[name])}
            # With nothing to read, one link still shows that the consumer group can be used.
            self._ends = unfinished or (dict([next(iter(self._ends.items()))]) if is_first else {})
        wanted = survey.extents if self._ends is None else self._ends
        for partition in self._links.keys() - wanted:
            self._disconnect(partition)
        if time.monotonic() < self._reconnect_due < math.inf:
            return  # a short poll_seconds must not cut the backoff short
        self._reconnect_due = math.inf
        for partition in wanted:
            if partition not in self._links:
                self._links[partition] = Link(self._client, partition, positions.resume_at(partition), self._inbox)

    def _look(self) -> Survey:
        created, partition_ids = self._ask([self._client.describe])[0]
        share = self._settings.share or partition_ids
        if unknown := [partition for partition in share if partition not in partition_ids]:
            raise ConnectorError(
                f"the hub has no partition {unknown[0]!r}, only {', '.join(partition_ids)}.", "Correct partitions."
            )
        extents = self._ask([partial(self._client.extent, partition) for partition in share])
        return Survey(created, partition_ids, dict(zip(share, extents, strict=True)))

    def _ask(self, calls: list[Callable[[], T]]) -> list[T]:
        return side_by_side(calls, self._settings.timeout_seconds, self._stopping)

    def _retrying(self, call: Callable[[], T]) -> T:
        failures = 0
        while True:
            try:
                return call()
            except TransientError as error:
                failures += 1
                until = time.monotonic() + self._pause(failures, self._settings.address.host, error)
            while time.monotonic() < until and not self._stopping():
                time.sleep(TICK_SECONDS)

    def _pause(self, failures: int, what: str, error: TransientError) -> float:
        """How long to wait before the next try, if there is one."""
        retries = self._settings.max_retries
        if retries is None:  # until the hub has answered once, a wrong address is as likely as an outage
            retries = _FOLLOWER_RETRIES if self._ends is None and self._survey.created else _RETRIES
        if failures > retries:
            raise ConnectorError(f"cannot read {what}, after {failures} tries: {error}.", error.remedy)
        self._logger.warning("Lost %s: %s. Connecting again.", what, error)
        return min(30.0, 0.25 * 2.0 ** min(failures, 10))


def _ends_of(survey: Survey) -> dict[str, int]:
    return {partition: extent.last for partition, extent in survey.extents.items()}
