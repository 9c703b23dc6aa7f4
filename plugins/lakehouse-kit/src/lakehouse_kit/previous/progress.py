"""What a long extract says while it runs."""

import time
from datetime import timedelta

INTERVAL_SECONDS = 5.0


class Progress:
    def __init__(self) -> None:
        self._started = self._told = time.monotonic()

    def line(self, rows: int, total: int | None) -> str | None:
        """Rows, rate and time left, once in each interval."""
        now = time.monotonic()
        if now < self._told + INTERVAL_SECONDS:
            return None
        self._told, rate = now, rows / (now - self._started)
        if not total or not 0 < rows <= total:
            return f"{rows:,} rows, {rate:,.0f} a second."
        left = timedelta(seconds=round((total - rows) / rate))
        return f"{rows:,} of {total:,} rows ({rows / total:.0%}), {rate:,.0f} a second, {left} left."
