"""Requests that are made ahead of their turn. Whoever reads the responses still gets them in order."""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from lakehouse_kit import ThreadPool
from tap_rest_paginated.http.calls import Call, Download, Response
from tap_rest_paginated.http.http_errors import TransientError
from tap_rest_paginated.http.transport import Transport


class Prefetcher:
    """The API as one stream's source."""

    def __init__(self, transport: Transport, workers: ThreadPool) -> None:
        self._transport = transport
        self._workers = workers
        self._early: dict[Call, Future[Download]] = {}

    def get(self, call: Call, *, retry: bool = True) -> Response:
        if future := self._early.pop(call, None):
            with suppress(TransientError):  # only a page that turns out to be needed is worth retries
                return self._transport.parse(future.result())  # here, so that a worker only waits on the API
        return self._transport.get(call, retry=retry)

    def expect(self, calls: Sequence[Call]) -> None:
        for call in self._early.keys() - calls:
            self._early.pop(call).cancel()
        for call in calls:
            if call not in self._early:
                self._early[call] = self._workers.submit(partial(self._transport.fetch, call))
