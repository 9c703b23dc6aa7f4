"""Rate limiting: decides when the next request may start."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from lakehouse_kit import ConnectorError, ErrorKind
from tap_rest_paginated.http.calls import Response
from tap_rest_paginated.http.http_errors import is_rate_limit, retry_after

_ROUNDS_TO_GROW = 10  # of successful requests, before one more may be in flight

_logger = logging.getLogger("tap-rest-paginated")


class Throttle:
    """Enforces `max_concurrency`, `requests_per_second` and the API's own limits, across all streams and threads."""

    def __init__(self, concurrency: int, per_second: float | None, max_wait: float) -> None:
        self._concurrency = concurrency
        self._interval = 1 / per_second if per_second else 0
        self._max_wait = max_wait
        self._changed = threading.Condition()
        self._allowed = float(concurrency)
        self._in_flight = 0
        self._next_start = self._paused_until = 0.0

    @contextmanager
    def slot(self) -> Iterator[None]:
        with self._changed:
            while (wait := self._wait()) > 0 or self._in_flight >= int(self._allowed):
                self._changed.wait(wait if wait > 0 else None)
            self._in_flight += 1
            self._next_start = time.monotonic() + self._interval
        try:
            yield
        finally:
            with self._changed:
                self._in_flight -= 1
                self._changed.notify_all()

    def _wait(self) -> float:
        now = time.monotonic()
        if (pause := self._paused_until - now) > self._max_wait:
            remedy = "Run again later, or raise max_wait_seconds."
            raise ConnectorError(
                f"the API's rate limit asks for a wait of {pause:,.0f} s.", remedy, kind=ErrorKind.SOURCE_UNAVAILABLE
            )
        return max(self._paused_until, self._next_start) - now

    def observe(self, response: Response) -> None:
        """Halve the requests in flight at a rate limit, and hold them all for as long as the API asks."""
        wait = retry_after(response)
        with self._changed:
            if is_rate_limit(response):
                self._allowed = max(1, self._allowed / 2)
            else:
                self._allowed = min(self._concurrency, self._allowed + 1 / (_ROUNDS_TO_GROW * self._allowed))
            if wait:
                self._paused_until = max(self._paused_until, time.monotonic() + wait)
        if wait and wait >= 5 and response.status < 400:
            _logger.info("The API's rate limit is used up for the next %s s.", f"{wait:,.0f}")
