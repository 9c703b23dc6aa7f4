"""Logs how far each partition's reader is behind, for people and as Singer metrics."""

from collections.abc import Mapping
from datetime import datetime
from enum import StrEnum

from lakehouse_kit import LogStream, log_gauge
from tap_eventhub.events import HubProperties
from tap_eventhub.hub.positions import Positions


class Lag(StrEnum):
    EVENTS = "lag_events"
    SECONDS = "lag_seconds"


def report_lag(stream: LogStream, hub: HubProperties, positions: Positions, read_until: Mapping[str, datetime]) -> None:
    """`read_until` has the enqueued time of the last event that this run has read, by partition."""
    parts = []
    for partition, held in hub.ranges.items():
        events = positions.unread(partition, held)
        gauges: dict[Lag, float] = {Lag.EVENTS: events}
        parts.append(f"{partition}: {events:,}")
        if not events:
            gauges[Lag.SECONDS] = 0
        elif partition in read_until:  # else its time is not known yet
            gauges[Lag.SECONDS] = seconds = max(0.0, (held.last_enqueued - read_until[partition]).total_seconds())
            parts[-1] += f" ({seconds:,.0f} s)"
        for name, value in gauges.items():
            log_gauge(name, value, stream=stream.name, partition=partition)
    if others := [partition for partition in hub.partition_ids if partition not in hub.ranges]:
        parts.append(f"left to other runs: {', '.join(others)}")
    if parts:
        stream.logger.info("Stream %r: events behind, by partition: %s.", stream.name, "; ".join(parts))
