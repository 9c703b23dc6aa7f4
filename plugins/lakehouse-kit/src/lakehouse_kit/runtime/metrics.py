"""Logs a stream's progress as Singer metrics, which programs read, and as a line for people."""

import logging
import os
import time
from datetime import timedelta
from enum import StrEnum
from typing import Any, cast

from singer_sdk.metrics import Metric, Point, Status, get_metrics_logger

INTERVAL_SECONDS = 5.0


class StreamMetrics:
    """Counts and times one sync of one stream.

    As in singer-sdk, each `record_count` holds the rows since the previous one, so a reader adds them up.
    """

    def __init__(self, stream: str, logger: logging.Logger) -> None:
        self._stream, self._logger = stream, logger
        self._started_at = self._logged_at = time.monotonic()
        self._rows = self._logged_rows = 0
        self._total: int | None = None

    def add(self, rows: int, total: int | None = None) -> None:
        """Count `rows` more rows. `total` is how many the source says that the whole sync has."""
        self._rows += rows
        self._total = total
        if (now := time.monotonic()) >= self._logged_at + INTERVAL_SECONDS:
            self._logged_at = now
            line = f"Stream {self._stream!r}: {progress_line(self._rows, total, now - self._started_at)}"
            # In a structured log the field `progress` pairs the two records, so that a reader shows only one.
            self._log_count(progress=line)
            self._logger.info("%s", line, extra={"progress": line})

    def close(self, succeeded: bool) -> None:
        """Log the last count and the duration."""
        self._log_count()
        status = Status.SUCCEEDED if succeeded else Status.FAILED
        self._log("timer", Metric.SYNC_DURATION, time.monotonic() - self._started_at, {"status": status})

    def _log_count(self, **extra: str) -> None:
        tags = {} if self._total is None else {"total": self._total}
        self._log("counter", Metric.RECORD_COUNT, self._rows - self._logged_rows, tags, **extra)
        self._logged_rows = self._rows

    def _log(self, kind: str, metric: Metric, value: float, tags: dict[str, Any], **extra: str) -> None:
        point = Point(kind, metric, value, {"stream": self._stream, "pid": os.getpid(), **tags})
        get_metrics_logger().info("METRIC: %s", point, extra=extra)


def log_gauge(metric: StrEnum, value: float, **tags: str) -> None:
    """Log a Singer metric whose latest value is the current one."""
    get_metrics_logger().info("METRIC: %s", Point("gauge", cast("Metric", metric), value, tags))


def progress_line(rows: int, total: int | None, seconds: float) -> str:
    """Describe `rows` read in `seconds`: the rate and, if the total is known, the time left."""
    rate = rows / seconds
    if not total or not 0 < rows <= total:
        return f"{rows:,} rows, {rate:,.0f} a second."
    left = timedelta(seconds=round((total - rows) / rate))
    return f"{rows:,} of {total:,} rows ({rows / total:.0%}), {rate:,.0f} a second, {left} left."
