"""Reads a run's FULL_TABLE and INCREMENTAL streams, all from one snapshot."""

from collections.abc import Iterable

from lakehouse_kit import Bookmark, ConnectorError, Report
from tap_inventory_postgres.catalog.identity import Server
from tap_inventory_postgres.catalog.plan import Messages, Plan, Planner, Request, warn
from tap_inventory_postgres.connection.factory import SessionFactory
from tap_inventory_postgres.incremental import watermark
from tap_inventory_postgres.snapshot.reader import read_table
from tap_inventory_postgres.snapshot.transaction import Snapshot
from tap_inventory_postgres.state import TableState


class SharedSnapshot:
    """Takes the snapshot when the first of its streams is read, and releases it after the last."""

    def __init__(self, sessions: SessionFactory) -> None:
        self._sessions = sessions
        #: For each stream that is still to be read, its first message or why it cannot be read.
        self._unread: dict[str, Report | Exception] = {}
        self._watermarks: dict[str, watermark.Watermark] = {}
        self._snapshot: Snapshot | None = None

    def read(self, stream: str, together_with: Iterable[Request]) -> Messages:
        """`together_with` are all the streams that share the snapshot, this one included."""
        if not self._unread:
            requests = list(together_with)
            try:
                self._begin(requests)
            except Exception as error:
                self._unread = {one.name: error for one in requests}
        try:
            if isinstance(report := self._unread.pop(stream), Exception):
                raise report
            yield report
            if not report.partial:
                yield from self._read(self._plans[stream])
        finally:
            # The locks must not wait for the target, nor for a slot, which may itself wait for them.
            if self._snapshot and not self._unread:
                self._snapshot.session.close()

    def _begin(self, requests: list[Request]) -> None:
        session, self._plans = self._sessions.session(), dict[str, Plan]()
        server, planner = Server.of(session, self._sessions.address), Planner(session, requests)
        for request in requests:
            try:
                relation = planner.relation(request)
                if not relation.is_populated:  # partial, with no rows, leaves the table and the state as they are
                    warn(request.name, relation.unpopulated_warning)
                    self._unread[request.name] = Report(request.stream, partial=True, note=relation.unpopulated_warning)
                    continue
                plan, identities = planner.plan(request, relation), server.source_identities(session, relation)
                self._unread[request.name] = Report(request.stream, source_identities=identities)
                if plan.options.replication_method == "INCREMENTAL":
                    self._watermarks[plan.name] = watermark.measure(session, server, plan)
                self._plans[plan.name] = plan
            except ConnectorError as error:
                self._unread[request.name] = error
        if self._watermarks:
            self._open_transactions = watermark.wait_for_transactions(session)
        self._snapshot = Snapshot(session, list(self._plans.values()))
        self._planner = Planner(session, requests)  # a column may have changed before the lock

    def _read(self, request: Request) -> Messages:
        assert self._snapshot
        with self._snapshot.savepoint(request.name) as session:
            plan, since, state = self._planner.plan(request), None, TableState()
            if measured := self._watermarks.get(plan.name):
                since, bookmark, state = watermark.resume(session, measured, self._open_transactions)
                yield Bookmark(plan.stream, bookmark)  # the kit saves it only after all rows
            yield from read_table(session, plan, since)
            yield plan.save(state)
