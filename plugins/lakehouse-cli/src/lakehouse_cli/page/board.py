"""Reads the tables' health and recent runs for the page."""

import threading
import time
from functools import partial

from msgspec import Struct, field

from lakehouse_cli.project.context import CliContext
from lakehouse_cli.project.meltano_runs import meltano_runs
from lakehouse_cli.tables.audit_entries import AuditEntry
from lakehouse_cli.tables.health import Health, is_well, table_health
from lakehouse_cli.tables.history import History
from target_lakehouse_delta.public import Lakehouse

PLOTTED_RUNS = 20
LISTED_RUNS = 30


class Board(Struct, frozen=True):
    tables: list[Health]
    plots: dict[str, list[AuditEntry]]  # oldest first
    history: list[AuditEntry]
    is_well: bool
    warning: str | None
    plotted_runs: int = PLOTTED_RUNS


class BoardReader(Struct):
    """Reads the lakehouse once for all requests that come at the same time."""

    _lakehouse: Lakehouse
    _context: CliContext
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _last: tuple[float, Board] | None = None

    def current(self) -> Board:
        asked = time.monotonic()
        with self._lock:
            if self._last is None or self._last[0] < asked:
                self._last = time.monotonic(), self._read()
            return self._last[1]

    def _read(self) -> Board:
        history = History(self._lakehouse, partial(meltano_runs, self._context))
        settings = self._context.settings
        tables = table_health(self._lakehouse, history, settings, settings.stale_after)
        plots = {health.table: _runs_of(health, history)[::-1] for health in tables}
        tables.sort(key=lambda health: not health.needs_attention)
        is_ok = is_well(tables, has_meltano_runs=not history.warning)
        return Board(tables, plots, history.entries(LISTED_RUNS), is_ok, history.warning)


def _runs_of(health: Health, history: History) -> list[AuditEntry]:
    if health.table.startswith("Files/") and health.last_run and health.last_run["stream"]:
        return history.entries(PLOTTED_RUNS, stream=health.last_run["stream"])  # its path may change with each run
    return history.entries(PLOTTED_RUNS, target_table=health.table)
