"""Reads the change log once for all LOG_BASED tables, each from a position of its own.

A problem with one table fails that table alone. A problem with the server or the slot fails them all.
"""

from collections.abc import Mapping, Sequence
from contextlib import closing

from lakehouse_kit import (
    Checkpoint,
    ConnectorError,
    EncodedRows,
    ErrorKind,
    Failure,
    Mode,
    Report,
    Restart,
    Rows,
    State,
)
from tap_inventory_postgres.catalog import keys
from tap_inventory_postgres.catalog.identity import Server
from tap_inventory_postgres.catalog.plan import Messages, make_plan
from tap_inventory_postgres.catalog.relations import SystemCatalog
from tap_inventory_postgres.catalog.stream import RelationStream
from tap_inventory_postgres.change_log import publication, resume
from tap_inventory_postgres.change_log.buffer import ChangeBuffer
from tap_inventory_postgres.change_log.lag import report_lag
from tap_inventory_postgres.change_log.pgoutput import Begin, Change, Commit, Layout, Truncate
from tap_inventory_postgres.change_log.publication import LoggedTable
from tap_inventory_postgres.change_log.slot import RESNAPSHOT, Slot, format_lsn, parse_lsn
from tap_inventory_postgres.connection.factory import SessionFactory
from tap_inventory_postgres.snapshot.reader import Snapshot, read_table
from tap_inventory_postgres.snapshot.shards import FullRead
from tap_inventory_postgres.snapshot.shared import SharedSnapshot
from tap_inventory_postgres.state import TableState

CHECKPOINT_CHANGES = 20_000
_BUFFER_BYTES = 4 << 20


class ChangeLogReader:
    """Brings each table up to date from the log, or with a new snapshot where the log cannot."""

    def __init__(self, sessions: SessionFactory, states: Mapping[str, TableState]) -> None:
        """`states` has every stream with a position in the log, selected or not."""
        self._sessions, self._states, self._publication = sessions, states, sessions.settings.publication_name
        self._session = session = sessions.session()
        self._server = Server.of(session, sessions.address)
        self._problems = publication.server_problems(sessions, session)
        # The run stops here. It is read before the tables are planned, so that all changes up to it show in the plans.
        self._end = 0 if self._problems else parse_lsn(session.value("SELECT pg_current_wal_flush_lsn()::text"))

    def read(self, streams: Sequence[RelationStream]) -> Messages:
        session, tables, unlogged = self._session, [], []
        catalog = SystemCatalog(session, [stream.name for stream in streams])
        for stream in streams:
            try:
                relation = catalog.relation(stream.name, stream.options.query)
                if not (parts := publication.logged_parts(session, relation)):
                    stream.inform("the change log does not cover it, so it is read as a snapshot.")
                    unlogged.append(stream)
                    if stream.mode is Mode.CHANGES:
                        yield Restart(stream, Mode.SNAPSHOT)
                    continue
                table = LoggedTable(**vars(make_plan(session, stream, relation, is_upserted=True)), parts=parts)
                yield Report(stream, source_identities=self._server.source_identities(session, relation))
                publication.check_table(table, session.version)
                tables.append(table)
            except Exception as error:
                yield Failure(error, [stream])
        if logged := [stream for stream in streams if stream not in unlogged]:
            yield from _isolated(logged, self._replicate(tables))
        if all(stream.limit is None for stream in streams):  # `--test` has reported it already
            report_lag(session, self._sessions.settings.replication_slot_name)
        session.close()
        # They come last: the target holds back the others' checkpoints while a snapshot is open.
        shared = SharedSnapshot(self._sessions)
        for stream in unlogged:
            yield from _isolated([stream], shared.read(stream, unlogged))

    def _replicate(self, tables: list[LoggedTable]) -> Messages:
        session, problems, is_test = self._session, self._problems, any(table.limit for table in tables)
        if tables and session.version >= 13:
            yield from publication.publish(session, self._publication, tables, for_real=not (problems or is_test))
        if problems:
            cause = " ".join([*map(str, problems[:-1]), problems[-1].cause])
            raise ConnectorError(cause, problems[-1].remedy, kind=problems[0].kind)
        if not (tables := [table for table in tables if table.stream.is_active]):
            return
        slot = Slot(self._sessions, session)
        if slot.is_invalidated and (is_test or self._states):
            cause = f"the server has removed log that the slot {slot.name!r} needed."
            raise ConnectorError(cause, RESNAPSHOT, kind=ErrorKind.RELOAD_REQUIRED)
        if is_test:
            for table in tables:
                yield from _isolated([table.stream], read_table(session, table))
            return
        members, buffers = publication.members_of(session, self._publication), []
        shapes = {table.stream.name: table.log_shape(members) for table in tables}
        held = None if slot.confirmed is None else (slot.confirmed, self._end)
        resumption = resume.decide(self._states, shapes, self._server, slot.name, held)
        for table in (table for table in tables if table.stream.name in resumption.positions):
            try:
                keys.check_values(session, table)
                buffers.append(ChangeBuffer(session, table, resumption.positions[table.stream.name]))
                yield buffers[-1].schema_message()
            except Exception as error:
                yield Failure(error, [table.stream])
        slot.release(resumption.position_to_confirm([buffer.plan.stream.name for buffer in buffers]))
        if buffers:
            yield from self._read_changes(slot, buffers)
        # A resync comes after the changes, since a history table needs each of them, with its commit time.
        current = {one.plan.stream for one in buffers if not (one.needs_snapshot or one.plan.stream.is_resync_due)}
        if due := [table for table in tables if table.stream.is_active and table.stream not in current]:
            yield from _isolated([table.stream for table in due], self._take_snapshots(slot, due))

    def _read_changes(self, slot: Slot, buffers: list[ChangeBuffer]) -> Messages:
        by_table = {buffer.plan.relation.oid: buffer for buffer in buffers}
        start = min(buffer.position for buffer in buffers)
        transaction, changes, flushed_bytes = Begin(0, 0, 0), 0, 0
        root: ChangeBuffer | None = None
        for message, bytes_read in slot.read(self._publication, start, self._end) if start < self._end else ():
            if type(message) is Change:
                buffer = by_table.get(message.relation)
                if buffer and transaction.commit_at >= buffer.position and not buffer.needs_snapshot:
                    buffer.apply(message, transaction)
                    changes += 1
                if bytes_read > flushed_bytes + _BUFFER_BYTES:  # also inside a transaction: only a checkpoint commits
                    flushed_bytes = bytes_read
                    yield from self._flush(buffers)
            elif type(message) is Begin:
                transaction = message
            elif type(message) is Commit and changes >= CHECKPOINT_CHANGES:
                changes = 0
                yield from self._flush(buffers, message.end)
                yield Checkpoint()
            elif type(message) is Layout:
                # A partition is described right after its root. One that is gone again has taken its rows along.
                if root and message.relation not in root.part_oids and transaction.commit_at >= root.position:
                    root.require_snapshot()
                if buffer := by_table.get(message.relation):
                    buffer.set_layout(message)
                root = buffer if buffer and buffer.plan.relation.kind == "p" else None
            elif type(message) is Truncate:
                for buffer in filter(None, map(by_table.get, message.relations)):
                    if transaction.commit_at >= buffer.position:
                        buffer.require_snapshot()
        yield from self._flush(buffers, self._end)

    def _flush(self, buffers: list[ChangeBuffer], position: int | None = None) -> Messages:
        """Yield the buffered rows. At the end of a transaction, also move each table to its `position`."""
        for buffer in buffers:
            stream = buffer.plan.stream
            yield from _isolated([stream], buffer.flush())
            if not stream.is_active:
                buffer.require_snapshot()  # so that it buffers no more
            if position and not buffer.needs_snapshot:
                yield self._state_at(buffer.plan, max(position, buffer.position), stream.saved_state.shape)

    def _take_snapshots(self, slot: Slot, tables: list[LoggedTable]) -> Messages:
        for stream in (table.stream for table in tables if table.stream.mode is Mode.CHANGES):
            reason = "its resync is due" if stream.is_resync_due else "the log cannot bring it up to date"
            stream.inform(f"{reason}, so it is copied anew.")
            yield Restart(stream, Mode.SNAPSHOT)
        position, exported = slot.export_snapshot()
        snapshot = Snapshot(self._sessions, self._session, tables, exported)
        members = publication.members_of(self._session, self._publication)

        def copy_table(table: LoggedTable) -> Messages:
            with snapshot.savepoint(table) as session:
                plan = snapshot.replan(table)
                table = LoggedTable(**vars(plan), parts=publication.logged_parts(session, plan.relation))
                yield from read_table(session, table, shards=snapshot.shards)
                yield Report(table.stream, log_position=position)
                yield self._state_at(table, position, table.log_shape(members))

        with closing(snapshot.shards):
            snapshot.read_ahead(map(FullRead, tables))
            for table in tables:
                yield from _isolated([table.stream], copy_table(table))

    def _state_at(self, table: LoggedTable, position: int, shape: str | None) -> State:
        return table.state_message(TableState(lsn=format_lsn(position), shape=shape, server=self._server.digests))


def _isolated(streams: Sequence[RelationStream], messages: Messages) -> Messages:
    """Fail only these streams if `messages` raises, and stop reading rows once the kit has failed them all."""
    try:
        with closing(messages):
            for message in messages:
                yield message
                if type(message) in (Rows, EncodedRows) and not any(stream.is_active for stream in streams):
                    return
    except Exception as error:
        yield Failure(error, streams)
