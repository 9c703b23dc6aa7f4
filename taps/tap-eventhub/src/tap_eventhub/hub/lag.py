"""Logs how far each partition's reader is behind, for people and as Singer metrics."""

from collections.abc import Mapping
from datetime import datetime

from singer_sdk.metrics import get_metrics_logger

from lakehouse_kit import LogStream, json_text
from tap_eventhub.events import HubProperties
from tap_eventhub.hub.positions import Positions


def report_lag(stream: LogStream, hub: HubProperties, positions: Positions, read_until: Mapping[str, datetime]) -> None:
    """`read_until` has the enqueued time of the last event that this run has read, by partition."""
    parts = []
    for partition, held in hub.ranges.items():
        events = positions.unread(partition, held)
        gauges: dict[str, float] = {"lag_events": events}
        parts.append(f"{partition}: {events:,}")
        if not events:
            gauges["lag_seconds"] = 0
        elif partition in read_until:  # else its time is not known yet
            gauges["lag_seconds"] = seconds = max(0.0, (held.last_enqueued - read_until[partition]).total_seconds())
            parts[-1] += f" ({seconds:,.0f} s)"
        tags = {"stream": stream.name, "partition": partition}
        for name, value in gauges.items():
            point = {"type": "gauge", "metric": name, "value": value, "tags": tags}
            get_metrics_logger().info("METRIC: %s", json_text(point), extra={"point": point})
    if others := [partition for partition in hub.partition_ids if partition not in hub.ranges]:
        parts.append(f"left to other runs: {', '.join(others)}")
    if parts:
        stream.logger.info("Stream %r: events behind, by partition: %s.", stream.name, "; ".join(parts))
