"""Reads a run's FULL_TABLE and INCREMENTAL streams, all from one snapshot."""

from collections.abc import Iterable

from lakehouse_kit import Bookmark, ConnectorError, Message, Report
from tap_inventory_postgres.catalog.identity import Server
from tap_inventory_postgres.catalog.plan import Messages, Plan, make_plan
from tap_inventory_postgres.catalog.relations import SystemCatalog
from tap_inventory_postgres.catalog.stream import RelationStream
from tap_inventory_postgres.connection.factory import SessionFactory
from tap_inventory_postgres.incremental import watermark
from tap_inventory_postgres.snapshot.reader import Snapshot, read_table
from tap_inventory_postgres.snapshot.shards import FullRead
from tap_inventory_postgres.state import TableState


class SharedSnapshot:
    """Takes the snapshot when the first of its streams is read, and releases it after the last."""

    def __init__(self, sessions: SessionFactory) -> None:
        self._sessions = sessions
        #: For each stream that is still to be read, its messages or why it cannot be read.
        self._unread: dict[RelationStream, Iterable[Message] | Exception] = {}
        self._snapshot: Snapshot | None = None

    def read(self, stream: RelationStream, together_with: Iterable[RelationStream]) -> Messages:
        """`together_with` are all the streams that share the snapshot, this one included."""
        if not self._unread:
            streams = list(together_with)
            try:
                self._begin(streams)
            except Exception as error:
                self._unread = dict.fromkeys(streams, error)
        try:
            if isinstance(messages := self._unread.pop(stream), Exception):
                raise messages
            yield from messages
        finally:
            # The locks must not wait for the target, nor for a slot, which may itself wait for them.
            if self._snapshot and not self._unread:
                self._snapshot.shards.close()
                self._snapshot.session.close()

    def _begin(self, streams: list[RelationStream]) -> None:
        session, plans, has_watermarks = self._sessions.session(), [], False
        full_reads = []
        server = Server.of(session, self._sessions.address)
        catalog = SystemCatalog(session, [stream.name for stream in streams])
        for stream in streams:
            try:
                relation = catalog.relation(stream.name, stream.options.query)
                if not relation.is_populated:  # partial, with no rows, leaves the table and the state as they are
                    stream.warn(relation.unpopulated_warning)
                    self._unread[stream] = [Report(stream, partial=True, note=relation.unpopulated_warning)]
                    continue
                # A child of the change log comes here only to be read whole.
                is_upserted = stream.options.replication_method != "FULL_TABLE" and not stream.parent
                plan = make_plan(session, stream, relation, is_upserted=is_upserted)
                identities = server.source_identities(session, relation)
                is_incremental = stream.options.replication_method == "INCREMENTAL"
                measured = watermark.measure(session, server, plan) if is_incremental else None
                self._unread[stream] = self._read(plan, identities, measured)  # it runs once the snapshot is taken
                plans.append(plan)
                if not measured or measured.start is None:
                    full_reads.append(FullRead(plan, measured.first_condition if measured else None))
                has_watermarks |= is_incremental
            except ConnectorError as error:
                self._unread[stream] = error
        if has_watermarks:
            self._open_transactions = watermark.wait_for_transactions(session)
        self._snapshot = Snapshot(self._sessions, session, plans)
        self._snapshot.read_ahead(full_reads)

    def _read(self, plan: Plan, identities: list[object], measured: watermark.Watermark | None) -> Messages:
        assert self._snapshot
        yield Report(plan.stream, source_identities=identities)
        with self._snapshot.savepoint(plan) as session:
            plan, since, resumes, state = self._snapshot.replan(plan), None, False, TableState()
            if measured:
                since, resumes, bookmark, state = watermark.resume(session, measured, self._open_transactions)
                yield Bookmark(plan.stream, bookmark)  # the kit saves it only after all rows
            yield from read_table(session, plan, since, resumes=resumes, shards=self._snapshot.shards)
            yield plan.state_message(state)
