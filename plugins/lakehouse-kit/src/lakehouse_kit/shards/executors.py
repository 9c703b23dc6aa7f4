"""The workers that read shards: processes on this machine, or a Dask cluster."""

import multiprocessing
import os
import signal
import time
from collections.abc import Collection
from concurrent.futures import Future, ProcessPoolExecutor, wait
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TypeAlias

from lakehouse_kit.cloud.extras import import_extra
from lakehouse_kit.config.private_files import remove_abandoned_folders
from lakehouse_kit.errors import ConnectorError, describe
from lakehouse_kit.runtime.threads import in_background
from lakehouse_kit.shards.worker import Finished, Task, Unfinished, read_shard

Result: TypeAlias = Future[Finished | Unfinished]

_NO_WORKER_SECONDS = 60


class LocalWorkers:
    """Processes that end with the tap, even if it is killed. They are no threads, as each row takes the GIL."""

    def __init__(self, count: int, *, forks: bool) -> None:
        watched, self._lifeline = multiprocessing.Pipe(duplex=False)
        context = multiprocessing.get_context("fork" if forks else "spawn")
        self._executor = ProcessPoolExecutor(count, context, _start_worker, (watched, self._lifeline))

    def submit(self, task: Task) -> Result:
        return self._executor.submit(read_shard, task)

    def check(self) -> None:
        """Their futures fail when a process dies, so there is nothing to check."""

    def close(self, running: Collection[Result]) -> None:
        self._lifeline.close()
        self._executor.shutdown()
        remove_abandoned_folders()  # a worker that was cut short may have had a TLS key in one


def _start_worker(watched: Connection, lifeline: Connection) -> None:
    lifeline.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the tap too, which reports it
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    in_background(watched.recv).add_done_callback(lambda _: os._exit(0))


class DaskWorkers:
    """The workers of a Dask scheduler. It runs a shard again if its worker dies, and returns one result."""

    def __init__(self, address: str) -> None:
        distributed = import_extra("distributed", "dask_scheduler")
        try:
            self._client = distributed.Client(address, set_as_default=False)
        except Exception as error:
            cause = f"cannot connect to the Dask scheduler ({describe(error)})."
            raise ConnectorError(cause, "Check dask_scheduler, and that the scheduler is running.") from None
        self._executor = self._client.get_executor(pure=False)  # or a task's name would be a hash of the password
        self._last_seen = time.monotonic()

    def submit(self, task: Task) -> Result:
        self._last_seen = time.monotonic()
        result: Result = self._executor.submit(read_shard, task)
        return result

    def check(self) -> None:
        """Raise if a shard would wait for ever, while the tap holds its locks on the source."""
        if self._client.nthreads():
            self._last_seen = time.monotonic()
        elif time.monotonic() - self._last_seen > _NO_WORKER_SECONDS:
            raise ConnectorError(f"the Dask cluster has had no worker for {_NO_WORKER_SECONDS} seconds.")

    def close(self, running: Collection[Result]) -> None:
        """Dask cannot stop a running task. It ends, and removes its files, once it has lost its connection."""
        wait(running, 1)
        with suppress(Exception):
            self._client.close(timeout=2)
