"""Reads all that the page shows at one moment, so that its headline, cards and tables agree."""

import threading
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import cached_property, partial

from msgspec import Struct, field

from lakehouse_cli.jobs.run_store import JobRun, RunStore
from lakehouse_cli.project.context import CliContext
from lakehouse_cli.project.meltano_runs import meltano_runs
from lakehouse_cli.tables.audit_entries import AuditEntry
from lakehouse_cli.tables.health import Health, is_well, table_health
from lakehouse_cli.tables.history import History
from lakehouse_cli.tables.run_list import RunList
from lakehouse_kit import describe
from target_lakehouse_delta.public import Lakehouse

PLOTTED_RUNS = 20
#: How long a request that accepts an older board waits for a new one. Progress and Stop must outlast a slow store.
_PATIENCE_SECONDS = 2


class Board(Struct, frozen=True, kw_only=True):
    #: Each job's latest run, as it was before the lakehouse was read.
    job_runs: dict[str, JobRun | None]
    read_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    tables: list[Health] = []
    plots: dict[str, list[AuditEntry]] = {}  # oldest first
    runs: RunList | None = None
    #: The start of each extractor's run that Meltano has under way.
    running: dict[str, datetime] = {}
    is_well: bool = False
    warning: str | None = None
    #: Why the lakehouse could not be read.
    error: str | None = None


class BoardReader:
    """Reads the lakehouse once for all requests that come at the same time."""

    def __init__(self, context: CliContext, stores: Mapping[str, RunStore]) -> None:
        self._context, self._stores = context, stores
        self._changed = threading.Condition()
        self._is_reading = False
        self._board: Board | None = None
        self._started = float("-inf")  # when the read of `_board` began

    def current(self, max_age: float = 0) -> Board:
        """Return a board of at most this age in seconds. One is also outdated once a job has started or ended."""
        asked = time.monotonic()
        with self._changed:
            is_outdated = self._board is None or _states(self._board.job_runs) != _states(self._job_runs())
            oldest = asked if is_outdated else asked - max_age
            while self._board is None or self._started < oldest:
                if not self._is_reading:
                    self._is_reading = True
                    threading.Thread(target=self._refresh, daemon=True).start()
                if not self._changed.wait(_PATIENCE_SECONDS) and max_age and self._board:
                    break
            return self._board

    @cached_property
    def _lakehouse(self) -> Lakehouse:
        """Opened at the first read, since the service must start and send alerts while the lakehouse is down."""
        return self._context.lakehouse(create=True)

    def _job_runs(self) -> dict[str, JobRun | None]:
        return {name: store.read() for name, store in self._stores.items()}

    def _refresh(self) -> None:
        started, job_runs = time.monotonic(), {}
        try:
            board = self._read(job_runs := self._job_runs())
        except Exception as error:
            board = Board(job_runs=job_runs, error=describe(error))
        with self._changed:
            self._board, self._started, self._is_reading = board, started, False
            self._changed.notify_all()

    def _read(self, job_runs: dict[str, JobRun | None]) -> Board:
        history = History(self._lakehouse, partial(meltano_runs, self._context))
        settings, runs = self._context.settings, RunList(history)
        tables = table_health(self._lakehouse, history, settings, settings.stale_after)
        return Board(
            job_runs=job_runs,
            tables=sorted(tables, key=lambda health: not health.needs_attention),
            plots={health.table: runs.entries(PLOTTED_RUNS, tables=[health.table])[::-1] for health in tables},
            runs=runs,
            running={name: at for name in history.meltano.jobs if (at := history.meltano.running_since(name))},
            is_well=is_well(tables, has_meltano_runs=not history.warning),
            warning=history.warning,
        )


def _states(job_runs: dict[str, JobRun | None]) -> list[tuple[str, str, list[str]]]:
    return [(run.run_id, run.state, run.refresh_errors) for run in job_runs.values() if run]
