"""Logs how far each partition's reader is behind, for people and as Singer metrics."""

import logging
from datetime import datetime

from singer_sdk.metrics import get_metrics_logger

from lakehouse_kit import json_encoder
from tap_eventhub.events import Event, HubProperties
from tap_eventhub.hub.positions import Positions


class LagReporter:
    def __init__(self, stream: str, positions: Positions, logger: logging.Logger) -> None:
        self._stream, self._positions, self._logger = stream, positions, logger
        self._enqueued: dict[str, datetime] = {}

    def observe(self, partition: str, event: Event) -> None:
        self._enqueued[partition] = event.enqueued

    def report(self, hub: HubProperties) -> None:
        parts = []
        for partition, held in hub.ranges.items():
            events = self._positions.unread(partition, held)
            self._metric("lag_events", partition, events)
            parts.append(f"{partition}: {events:,}")
            if not events:
                self._metric("lag_seconds", partition, 0)
            elif partition in self._enqueued:  # else its time is not known yet
                seconds = max(0.0, (held.last_enqueued - self._enqueued[partition]).total_seconds())
                self._metric("lag_seconds", partition, seconds)
                parts[-1] += f" ({seconds:,.0f} s)"
        if others := [partition for partition in hub.partition_ids if partition not in hub.ranges]:
            parts.append(f"left to other runs: {', '.join(others)}")
        if parts:
            self._logger.info("Stream %r: events behind, by partition: %s.", self._stream, "; ".join(parts))

    def _metric(self, name: str, partition: str, value: float) -> None:
        tags = {"stream": self._stream, "partition": partition}
        point = {"type": "gauge", "metric": name, "value": value, "tags": tags}
        get_metrics_logger().info("METRIC: %s", json_encoder.encode(point).decode())
