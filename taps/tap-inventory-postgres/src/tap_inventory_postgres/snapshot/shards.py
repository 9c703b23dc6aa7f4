"""Has workers read a snapshot's large tables in shards, and its smaller ones side by side."""

import logging
import uuid
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import lakehouse_kit
from lakehouse_kit import ConnectorError, Message, Report, Rows, shard_count, worker_count
from tap_inventory_postgres.catalog import keys
from tap_inventory_postgres.catalog.plan import Messages, Plan
from tap_inventory_postgres.connection.factory import SessionFactory
from tap_inventory_postgres.connection.session import APPLICATION, Session
from tap_inventory_postgres.snapshot import ranges
from tap_inventory_postgres.snapshot.ranges import Layout, Scan
from tap_inventory_postgres.snapshot.rows import Batches, ExportedSnapshot, RowReader, read_shard
from tap_inventory_postgres.types.columns import Converter

if TYPE_CHECKING:
    from lakehouse_kit import ShardPool

# Workers take at most half of the connections that the application could use. Of the role's own they leave one, over
# which the tap cancels queries.
_SPARE_CONNECTIONS = """
SELECT CASE WHEN has_function_privilege('pg_export_snapshot()', 'EXECUTE') THEN least(
    (current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int
        - (SELECT count(datid) FROM pg_stat_activity)) / 2,
    (nullif(d.datconnlimit, -1) - (SELECT count(*) FROM pg_stat_activity WHERE datid = d.oid)) / 2,
    nullif(r.rolconnlimit, -1) - (SELECT count(*) FROM pg_stat_activity WHERE usesysid = r.oid) - 1) ELSE 0 END
FROM pg_database d, pg_roles r WHERE d.datname = current_database() AND r.rolname = session_user
"""

logger = logging.getLogger(APPLICATION)


class FullRead(NamedTuple):
    """A stream that reads all of its rows, or all that meet a condition which does not depend on the last run."""

    plan: Plan
    condition: str | None = None

    @property
    def is_filtered(self) -> bool:
        return bool(self.condition or self.plan.stream.where)


class _Table(NamedTuple):
    condition: str | None
    reader: RowReader
    shards: list[list[Scan]]
    estimated_rows: int


class ShardedTables:
    """The tables of one snapshot that workers read. It has none if one reader is as fast, or is all that can be had."""

    def __init__(self, sessions: SessionFactory, session: Session) -> None:
        self._sessions, self._session = sessions, session
        self._tables: dict[str, _Table] = {}
        self._pool: ShardPool | None = None
        self._application = f"{APPLICATION} worker {uuid.uuid4().hex[:12]}"
        sessions.on_close(self.close)

    def covers(self, read: FullRead) -> bool:
        table = self._tables.get(read.plan.stream.name)
        return table is not None and table.condition == read.condition

    def start(self, reads: Iterable[FullRead]) -> None:
        """Plan the shards, and start the workers. The session must hold the tables' locks, and be in no savepoint."""
        session, settings = self._session, self._sessions.settings
        if session.is_pooled or session.version < ranges.MIN_VERSION or settings.workers == 1:
            return
        wanted = {one.plan.stream.name: one for one in reads if one.plan.stream.may_shard and ranges.may_split(*one)}
        workers, layouts = self._inspect(wanted) if wanted else (1, {})
        total = sum(layout.size for layout in layouts.values())
        for name, layout in layouts.items():
            if count := shard_count(layout.size, total, workers, as_batches=bool(settings.batch_config)):
                plan, condition = wanted[name]
                reader = RowReader(Converter(plan.columns), keys.numeric_keys(plan))
                shards = layout.shards(plan, condition, count)
                self._tables[name] = _Table(condition, reader, shards, layout.estimated_rows)
        if not self._tables:
            return
        name = session.value("SELECT pg_export_snapshot()")
        self._snapshot = ExportedSnapshot(name, session.server_start, self._application)
        try:
            self._pool = lakehouse_kit.ShardPool(settings, workers, has_threads=bool(settings.tunnel))
        except OSError as error:  # some containers have no /dev/shm, or no temporary folder
            logger.warning("One reader is used, since workers cannot be started: %s", error)
            self._tables.clear()
            return
        self._workers = workers
        for name, table in self._tables.items():
            self._schedule(wanted[name].plan, table.shards)

    def read(self, plan: Plan) -> Generator[Message, None, int]:
        """Yield the table's rows, and return the sum of the server's counts of its shards."""
        assert self._pool
        (_, reader, shards, estimated_rows), counted = self._tables[plan.stream.name], 0
        plan.stream.inform(f"it is read in {len(shards):,} shard(s), by up to {self._workers} workers.")
        yield Report(plan.stream, estimated_rows=estimated_rows)
        for number, scans in enumerate(shards, 1):
            if (count := (yield from self._pool.take(plan.stream))) is not None:
                counted += count
                continue
            schema = reader.converter.schema
            yield from as_messages(plan, reader, reader.scan(self._session, scans))
            if reader.converter.schema != schema:  # the workers have read ahead with the narrower types
                self._schedule(plan, shards[number:])
        return counted + reader.server_count

    def cancel(self, plan: Plan) -> None:
        if self._pool:
            self._pool.cancel(plan.stream)

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            if pool.may_have_queries:
                self._session.terminate_application(self._application)
            pool.close()

    def _inspect(self, reads: Mapping[str, FullRead]) -> tuple[int, dict[str, Layout]]:
        """Return how many workers to use, and the layouts of the tables that they can read."""
        session, settings = self._session, self._sessions.settings

        def wanted_workers() -> int:
            return worker_count(settings, sum(layout.size for layout in layouts.values()))

        session.execute("SAVEPOINT planning")
        try:
            layouts = ranges.layouts(session, {name: read.plan for name, read in reads.items()})
            for name in [name for name in layouts if reads[name].is_filtered] if wanted_workers() > 1 else ():
                if not ranges.scans_whole_table(session, *reads[name]):
                    del layouts[name]
            if wanted_workers() > 1 and (spare := session.value(_SPARE_CONNECTIONS)) > 1:
                return min(wanted_workers(), spare), layouts
        except ConnectorError as error:  # one reader needs no right to these functions and views
            logger.info("One reader is used, since the tables could not be measured: %s", error.cause)
        finally:
            with suppress(ConnectorError):
                session.execute("ROLLBACK TO planning; RELEASE planning")
        return 1, {}

    def _schedule(self, plan: Plan, shards: Sequence[list[Scan]]) -> None:
        assert self._pool
        reader, sessions = self._tables[plan.stream.name].reader, self._sessions
        readers = (partial(read_shard, sessions.worker_settings(), self._snapshot, reader, scans) for scans in shards)
        self._pool.schedule(plan.stream, plan.schema_message(reader.converter.schema), readers)


def as_messages(plan: Plan, reader: RowReader, batches: Batches) -> Messages:
    with closing(batches):
        for batch, has_widened in batches:
            if has_widened:
                yield plan.schema_message(reader.converter.schema)
            yield Rows(plan.stream, batch)
