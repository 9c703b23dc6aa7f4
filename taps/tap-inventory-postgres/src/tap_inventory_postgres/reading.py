"""A run's FULL_TABLE and INCREMENTAL streams, which all read one view of the database."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa

from lakehouse_kit import ConnectorError, nearest
from tap_inventory_postgres import keys, snapshot
from tap_inventory_postgres.catalog import Catalog, Relation
from tap_inventory_postgres.connection import Session
from tap_inventory_postgres.gateway import Gateway
from tap_inventory_postgres.identity import Server
from tap_inventory_postgres.plan import Plan
from tap_inventory_postgres.settings import TapSettings
from tap_inventory_postgres.streams import TableStream
from tap_inventory_postgres.watermark import Transactions, Watermark, wait_for_transactions


class Planner:
    """Plans streams from the columns that their relations have now."""

    def __init__(self, session: Session, settings: TapSettings, streams: Sequence[TableStream]) -> None:
        self._catalog = Catalog(session, settings.source_timezone)
        self._relations = self._catalog.relations([stream.name for stream in streams])

    def plan(self, stream: TableStream) -> Plan:
        return stream.plan(self.relation(stream))

    def relation(self, stream: TableStream) -> Relation:
        if query := stream.choices.own.query:
            return self._catalog.query(stream.name, query)
        found = [relation for relation in self._relations if relation.stream == stream.name]
        if len(found) > 1:
            raise ConnectorError(f"it names both {found[0].sql} and {found[1].sql}.", "Read each with a named query.")
        if not found:
            known = [relation.stream for relation in self._catalog.relations([], [])]
            hint = f"Did you mean {nearest(stream.name, known)!r}?" if known else "Check database."
            raise ConnectorError(f"the database has no such table or view. {hint}")
        return found[0]


class Reading:
    def __init__(self, gateway: Gateway, settings: TapSettings, streams: Sequence[TableStream]) -> None:
        self._gateway, self._settings, self._streams = gateway, settings, streams
        self._view: snapshot.View | None = None
        self._failures: dict[TableStream, Exception] = {}
        self._skipped = set[TableStream]()
        self._watermarks: dict[TableStream, Watermark] = {}
        self._open: tuple[list[str], Transactions] = ([], Transactions({}))
        self._left = len(streams)

    def blocks(self, stream: TableStream) -> Generator[pa.RecordBatch, None, None]:
        self._left -= 1
        try:
            yield from self._blocks(stream)
        finally:
            # The locks must not wait for the target, nor for a slot, which may itself wait for them.
            if self._view and not self._left:
                self._view.session.close()

    def _blocks(self, stream: TableStream) -> Iterator[pa.RecordBatch]:
        if self._view is None and stream not in self._failures:
            try:
                self._begin()
            except Exception as error:
                self._failures |= dict.fromkeys(self._streams, error)
        if stream in self._failures:
            raise self._failures[stream]
        if stream in self._skipped:
            return
        assert self._view
        session, watermark = self._view.session, self._watermarks.get(stream)
        with self._view.apart(stream.name):
            plan = self._planner.plan(stream)
            since, marks = watermark.resume(session, *self._open) if watermark else (None, {})
            stream.reads_all = since is None
            yield from snapshot.read(session, stream, plan, since, stream.choices.max_record_count)
            stream.mark(**marks)

    def _begin(self) -> None:
        session, plans = self._gateway.session(), []
        server, planner = Server.of(session, self._gateway.address), Planner(session, self._settings, self._streams)
        for stream in self._streams:
            with self._failing(stream):
                relation = planner.relation(stream)
                if not relation.is_populated:
                    stream.skip(relation.unpopulated_warning)
                    self._skipped.add(stream)
                    continue
                plan = stream.plan(relation)
                stream.source_identities = server.source_identities(session, relation)
                if stream.choices.method == "INCREMENTAL":
                    self._watermarks[stream] = self._measure(session, server, stream, plan)
                plans.append(plan)
        if self._watermarks:
            self._open = wait_for_transactions(session)
        view = snapshot.View(session, plans)
        self._planner = Planner(session, self._settings, self._streams)  # a column may have changed before the lock
        self._view = view

    def _measure(self, session: Session, server: Server, stream: TableStream, plan: Plan) -> Watermark:
        watermark = Watermark(stream, plan, stream.choices.own.lookback, server)
        zones = {self._settings.source_timezone, self._gateway.server_timezone}
        with session.transaction():
            keys.refuse_respellable(session, plan)
            watermark.measure(session, zones, self._gateway.role)
        return watermark

    @contextmanager
    def _failing(self, stream: TableStream) -> Iterator[None]:
        try:
            yield
        except ConnectorError as error:
            self._failures[stream] = error
