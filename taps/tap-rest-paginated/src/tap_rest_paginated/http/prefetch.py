"""Requests pages in parallel, ahead of the stream, which still receives them in order."""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from lakehouse_kit import ThreadPool
from tap_rest_paginated.http.calls import Call, Download, Response
from tap_rest_paginated.http.http_errors import TransientError
from tap_rest_paginated.http.transport import Transport


class Prefetcher:
    """Gives one stream its responses from the live API."""

    def __init__(self, transport: Transport, workers: ThreadPool) -> None:
        self._transport = transport
        self._workers = workers
        self._pending: dict[Call, Future[Download]] = {}

    def get(self, call: Call, *, retry: bool = True) -> Response:
        if future := self._pending.pop(call, None):
            with suppress(TransientError):  # only a page that turns out to be needed is worth retries
                return self._transport.parse(future.result())  # not on the worker, which only downloads
        return self._transport.get(call, retry=retry)

    def expect(self, calls: Sequence[Call]) -> None:
        for call in self._pending.keys() - calls:
            self._pending.pop(call).cancel()
        for call in calls:
            if call not in self._pending:
                self._pending[call] = self._workers.submit(partial(self._transport.fetch, call))
