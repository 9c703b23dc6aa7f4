"""Reads the results of runs from Meltano's system database, and marks a killed run as failed there.

Meltano's own way to open that database creates and migrates it, so this module has a connection of its own.
"""

import json
import sqlite3
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal
from uuid import UUID

import msgspec
import sqlalchemy as sa

from lakehouse_kit import ErrorKind, add_secret

#: Meltano writes a heartbeat every second, and counts a run as dead after this long without one.
HEARTBEAT_TIMEOUT = timedelta(minutes=5)
_CONNECT_SECONDS = 5
#: Meltano may store a run a little after the last line of its log.
_START_SLACK = timedelta(seconds=5)

_TIMES = [sa.column(name, sa.DateTime) for name in ("started_at", "last_heartbeat_at", "ended_at")]
_TABLE = sa.table("runs", *map(sa.column, ("id", "run_id", "job_name", "state", "payload")), *_TIMES)
_RUNS = _TABLE.c
_QUERY = sa.select(
    _RUNS.run_id, _RUNS.job_name, _RUNS.state, *_TIMES, sa.case((_RUNS.state == "FAIL", _RUNS.payload))
).where(_RUNS.state.in_(["SUCCESS", "FAIL", "RUNNING"]), _RUNS.started_at.is_not(None))

Result = Literal["succeeded", "failed", "running", "killed"]


class RunRecord(msgspec.Struct, frozen=True, gc=False):
    """Meltano's record of one run of an extractor and a loader."""

    stored_id: str | UUID
    state_id: str
    result: Result
    started_at: datetime
    #: When it ended. For a run that is running or was killed, its last heartbeat.
    last_seen_at: datetime
    #: The first line of Meltano's error. The others can quote the tap's log, with secrets that we do not know.
    error: str = ""

    @property
    def run_id(self) -> str:
        return str(UUID(str(self.stored_id)))

    @property
    def error_kind(self) -> str | None:
        return ErrorKind.INTERRUPTED if self.result in ("running", "killed") else None


class _Payload(msgspec.Struct):
    error: str = ""
    killed: bool = False


def read_runs(database_uri: str, project_root: Path) -> list[RunRecord]:
    url = sa.make_url(database_uri)
    if url.get_backend_name() == "sqlite":
        rows = _read_sqlite(project_root / (url.database or ":memory:"))
    else:
        rows = _read(url, **_server_options(url))
    now = datetime.now(UTC)
    return [_record(now, *row) for row in rows]


def fail_killed_run(database_uri: str, project_root: Path, run_id: str, last_seen_at: datetime) -> None:
    """Do for one dead run what Meltano does for any after `HEARTBEAT_TIMEOUT`. A later run with its id is left."""
    url, options = sa.make_url(database_uri), {}
    if url.get_backend_name() != "sqlite":
        options = _server_options(url)
    elif (path := project_root / (url.database or ":memory:")).exists():
        url = url.set(database=str(path))
    else:
        return
    started_before = (last_seen_at + _START_SLACK).astimezone(UTC).replace(tzinfo=None)
    is_running = _RUNS.state == "RUNNING"
    query = sa.select(_RUNS.id, _RUNS.run_id, _RUNS.payload).where(is_running, _RUNS.started_at <= started_before)
    with sa.create_engine(url, poolclass=sa.NullPool, **options).begin() as connection:
        for key, stored_id, payload in connection.execute(query).all() if _has_runs(connection) else ():
            if UUID(str(stored_id)) == UUID(run_id):
                marked = json.loads(payload or "{}") | {"error": "The process was killed.", "killed": True}
                values = {"state": "FAIL", "ended_at": _RUNS.last_heartbeat_at, "payload": json.dumps(marked)}
                connection.execute(sa.update(_TABLE).where(_RUNS.id == key, is_running).values(values))


def _server_options(url: sa.URL) -> dict[str, Any]:
    add_secret(url.password or "")
    is_libpq = url.get_driver_name().startswith("psycopg")
    return {"connect_args": {"connect_timeout": _CONNECT_SECONDS} if is_libpq else {}}


def _has_runs(connection: sa.Connection) -> bool:
    return sa.inspect(connection).has_table("runs")


def _read_sqlite(path: Path) -> Sequence[Any]:
    """Read a database that no Meltano has open as a plain file, which takes no lock and creates no WAL files."""

    def read(option: str) -> Sequence[Any]:
        return _read("sqlite://", creator=lambda: sqlite3.connect(f"{path.as_uri()}?{option}", uri=True))

    try:
        before = path.stat()
    except FileNotFoundError:  # Meltano has not run here yet
        return []
    if not Path(f"{path}-wal").exists():
        with suppress(sa.exc.DBAPIError):
            rows = read("immutable=1")
            if path.stat().st_mtime_ns == before.st_mtime_ns:
                return rows
    return read("mode=ro")  # in WAL mode, which Meltano sets, a reader never blocks a writer


def _read(url: sa.URL | str, **options: Any) -> Sequence[Any]:
    with sa.create_engine(url, poolclass=sa.NullPool, **options).connect() as connection:
        return connection.execute(_QUERY).all() if _has_runs(connection) else []


def _record(
    now: datetime,
    run_id: str | UUID,
    state_id: str,
    state: str,
    started: datetime,
    heartbeat: datetime | None,
    ended: datetime | None,
    payload: str | None,
) -> RunRecord:
    """Meltano stores its times in UTC, without a zone."""
    started = started.replace(tzinfo=UTC)
    if state == "SUCCESS" and ended:
        return RunRecord(run_id, state_id, "succeeded", started, ended.replace(tzinfo=UTC))
    heartbeat = heartbeat.replace(tzinfo=UTC) if heartbeat else started
    end = ended.replace(tzinfo=UTC) if ended else now
    if end - heartbeat > HEARTBEAT_TIMEOUT:  # the `ended_at` of such a run is when the next run found it dead
        return RunRecord(run_id, state_id, "killed", started, heartbeat)
    if state == "RUNNING":
        return RunRecord(run_id, state_id, "running", started, heartbeat)
    failure = msgspec.json.decode(payload or "{}", type=_Payload)
    if failure.killed:
        return RunRecord(run_id, state_id, "killed", started, heartbeat)
    return RunRecord(run_id, state_id, "failed", started, end, failure.error.strip().partition("\n")[0])
