"""When the next request may start. All streams and threads of a run share one throttle."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from lakehouse_kit import ConnectorError
from tap_rest_paginated.http import http_errors
from tap_rest_paginated.http.calls import Response

_ROUNDS_TO_GROW = 10  # of requests that pass, before one more may be in flight

_logger = logging.getLogger("tap-rest-paginated")


class Throttle:
    def __init__(self, concurrency: int, per_second: float | None, max_wait: float) -> None:
        self._most = concurrency
        self._interval = 1 / per_second if per_second else 0
        self._max_wait = max_wait
        self._turn = threading.Condition()
        self._allowed = float(concurrency)
        self._in_flight = 0
        self._next_start = self._paused_until = 0.0

    @contextmanager
    def slot(self) -> Iterator[None]:
        with self._turn:
            while (wait := self._wait()) > 0 or self._in_flight >= int(self._allowed):
                self._turn.wait(wait if wait > 0 else None)
            self._in_flight += 1
            self._next_start = time.monotonic() + self._interval
        try:
            yield
        finally:
            with self._turn:
                self._in_flight -= 1
                self._turn.notify_all()

    def _wait(self) -> float:
        now = time.monotonic()
        if self._paused_until - now > self._max_wait:
            raise ConnectorError(
                f"the API's rate limit asks for a wait of {self._paused_until - now:,.0f} s.",
                "Run again later, or raise max_wait_seconds.",
            )
        return max(self._paused_until, self._next_start) - now

    def observe(self, response: Response) -> None:
        """Halve the requests in flight at a rate limit, and hold them all for as long as the API asks."""
        wait = http_errors.wait_asked(response)
        with self._turn:
            if http_errors.is_rate_limit(response):
                self._allowed = max(1, self._allowed / 2)
            else:
                self._allowed = min(self._most, self._allowed + 1 / (_ROUNDS_TO_GROW * self._allowed))
            if wait:
                self._paused_until = max(self._paused_until, time.monotonic() + wait)
        if wait and wait >= 5 and response.status < 400:
            _logger.info("The API's rate limit is used up for the next %s s.", f"{wait:,.0f}")
