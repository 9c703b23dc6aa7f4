"""Reads the change log once for all LOG_BASED tables, each from a position of its own.

A problem with one table fails that table alone. A problem with the server or the slot fails them all.
"""

from collections.abc import Container, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from lakehouse_kit import Checkpoint, ConnectorError, Failure, Mode, Report, Restart, Rows
from tap_inventory_postgres.catalog import keys
from tap_inventory_postgres.catalog.identity import Server
from tap_inventory_postgres.catalog.plan import Messages, Plan, Planner, Request, inform, logger
from tap_inventory_postgres.change_log import publication, resume
from tap_inventory_postgres.change_log.buffer import ChangeBuffer
from tap_inventory_postgres.change_log.pgoutput import Begin, Change, Commit, Layout, Truncate
from tap_inventory_postgres.change_log.slot import Slot, format_lsn, parse_lsn
from tap_inventory_postgres.connection.factory import SessionFactory
from tap_inventory_postgres.connection.session import Session
from tap_inventory_postgres.snapshot.reader import read_table
from tap_inventory_postgres.snapshot.shared import SharedSnapshot
from tap_inventory_postgres.snapshot.transaction import Snapshot
from tap_inventory_postgres.state import TableState

CHECKPOINT_CHANGES = 20_000
_BUFFER_BYTES = 4 << 20


@dataclass(frozen=True)
class _Run:
    session: Session
    server: Server
    slot: Slot
    publication: str
    end: int  # the position at which the run stops
    states: Mapping[str, TableState]
    active: Container[object]


def read_change_log(
    sessions: SessionFactory, requests: list[Request], states: Mapping[str, TableState], active: Container[object]
) -> Messages:
    """`states` has every stream with a position, selected or not. The kit removes failed streams from `active`."""
    session = sessions.session()
    server, slot = Server.of(session, sessions.address), Slot(sessions, session)
    problems = slot.pooler_problems() + publication.server_problems(session)
    # Before the tables are looked at, so that whatever happened to them up to here shows there.
    end = 0 if problems else parse_lsn(session.value("SELECT pg_current_wal_flush_lsn()::text"))
    run = _Run(session, server, slot, sessions.settings.publication_name, end, states, active)
    planner, tables, unlogged = Planner(session, requests), [], {}
    for request in requests:
        try:
            relation = planner.relation(request)
            if not publication.is_logged(relation, parts := publication.parts_of(session, relation)):
                inform(request.name, "the change log does not cover it, so it is read as a snapshot.")
                unlogged[request.name] = replace(request, is_upserted=False)
                if request.name in states:
                    yield Restart(request.stream, Mode.SNAPSHOT)
                continue
            table = publication.Table(planner.plan(request, relation), parts)
            yield Report(request.stream, source_identities=server.source_identities(session, relation))
            publication.check_table(table, session.version)
            tables.append(table)
        except Exception as error:
            yield Failure(error, [request.stream])
    if logged := [request for request in requests if request.name not in unlogged]:
        yield from _isolated(run, logged, _replicate(run, tables, problems))
    session.close()
    # They come last: the target holds back the others' checkpoints while a snapshot is open.
    shared = SharedSnapshot(sessions)
    for request in unlogged.values():
        yield from _isolated(run, [request], shared.read(request.name, unlogged.values()))


def _replicate(run: _Run, tables: list[publication.Table], problems: list[ConnectorError]) -> Messages:
    session, slot, is_test = run.session, run.slot, any(table.plan.limit for table in tables)
    if tables and session.version >= 13:
        yield from publication.Publication(session, run.publication).publish(tables, for_real=not (problems or is_test))
    if problems:
        raise ConnectorError(" ".join([*map(str, problems[:-1]), problems[-1].cause]), problems[-1].remedy)
    if not (tables := [table for table in tables if table.plan.stream in run.active]):
        return
    status = slot.status()
    if is_test:
        for table in tables:
            yield from _isolated(run, [table.plan], read_table(session, table.plan))
        return
    shapes = publication.shapes(session, run.publication, tables)
    resumption = resume.decide(run.states, shapes, run.server, slot.name, status and (status.confirmed, run.end))
    buffers = []
    for table in (table for table in tables if table.plan.name in resumption.positions):
        try:
            keys.check_values(session, table.plan)
            buffers.append(ChangeBuffer(session, table, resumption.positions[table.plan.name]))
        except Exception as error:
            yield Failure(error, [table.plan.stream])
    if status:
        if not resumption.newest:
            remedy = f"Give each run the state of the one before, or drop the slot: {slot.drop_sql}"
            logger.warning("The state has no position in the slot %r, which so keeps its log. %s", slot.name, remedy)
        if (position := resumption.position_to_confirm([buffer.plan.name for buffer in buffers])) > status.confirmed:
            slot.confirm(position)
        logger.info("The slot %r retains %s of log.", slot.name, (slot.status() or status).retained)
    if buffers:
        yield from _read_changes(run, buffers)
    current = {buffer.plan.name for buffer in buffers if not buffer.needs_snapshot}
    if due := [table.plan for table in tables if table.plan.stream in run.active and table.plan.name not in current]:
        yield from _isolated(run, due, _take_snapshots(run, due, is_first=status is None))


def _read_changes(run: _Run, buffers: list[ChangeBuffer]) -> Messages:
    yield from _flush(run, buffers)  # which declares their schemas
    by_table = {buffer.plan.relation.oid: buffer for buffer in buffers}
    start = min(buffer.position for buffer in buffers)
    transaction, changes, flushed = Begin(0, 0, 0), 0, 0
    root: ChangeBuffer | None = None
    for message, read in run.slot.read(run.publication, start, run.end) if start < run.end else ():
        if type(message) is Change:
            buffer = by_table.get(message.relation)
            if buffer and transaction.commit_at >= buffer.position and not buffer.needs_snapshot:
                buffer.apply(message, transaction)
                changes += 1
            if read > flushed + _BUFFER_BYTES:  # also inside a transaction: the target waits for the checkpoint
                flushed = read
                yield from _flush(run, buffers)
        elif type(message) is Begin:
            transaction = message
        elif type(message) is Commit and changes >= CHECKPOINT_CHANGES:
            changes = 0
            yield from _flush(run, buffers, message.end)
            yield Checkpoint()
        elif type(message) is Layout:
            # A partition is described right after its root. One that is gone again has taken its rows along.
            if root and message.relation not in root.parts and transaction.commit_at >= root.position:
                root.require_snapshot()
            if buffer := by_table.get(message.relation):
                buffer.set_layout(message)
            root = buffer if buffer and buffer.plan.relation.kind == "p" else None
        elif type(message) is Truncate:
            for buffer in filter(None, map(by_table.get, message.relations)):
                if transaction.commit_at >= buffer.position:
                    buffer.require_snapshot()
    yield from _flush(run, buffers, run.end)


def _flush(run: _Run, buffers: list[ChangeBuffer], position: int | None = None) -> Messages:
    """Yield the buffered rows. At the end of a transaction, also move each table to its `position`."""
    for buffer in buffers:
        plan = buffer.plan
        yield from _isolated(run, [plan], buffer.flush())
        if plan.stream not in run.active:
            buffer.require_snapshot()  # so that it buffers no more
        if position and not buffer.needs_snapshot:
            lsn = format_lsn(max(position, buffer.position))
            yield plan.save(TableState(lsn=lsn, shape=plan.state.shape, server=run.server.digests))


def _take_snapshots(run: _Run, requests: list[Plan], *, is_first: bool) -> Messages:
    for request in requests:
        if request.name in run.states:
            inform(request.name, "the log cannot bring it up to date, so it is copied anew.")
            yield Restart(request.stream, Mode.SNAPSHOT)
    logger.info("Taking a snapshot. It waits for the transactions that are writing now.")
    position, exported = run.slot.export_snapshot(is_first=is_first)
    if is_first:
        logger.info("Created the slot %r. It retains log until it is dropped: %s", run.slot.name, run.slot.drop_sql)
    snapshot = Snapshot(run.session, requests, exported)
    planner, copied = Planner(run.session, requests), []

    def copy_table(request: Request) -> Messages:
        with snapshot.savepoint(request.name) as session:
            plan = planner.plan(request)  # as the snapshot has it
            table = publication.Table(plan, publication.parts_of(session, plan.relation))
            yield from read_table(session, plan)
            copied.append(table)

    for request in requests:
        yield from _isolated(run, [request], copy_table(request))
    shapes = publication.shapes(run.session, run.publication, copied)
    for plan in (table.plan for table in copied):  # no checkpoint comes before the close
        yield plan.save(TableState(lsn=format_lsn(position), shape=shapes[plan.name], server=run.server.digests))


def _isolated(run: _Run, requests: Sequence[Request], messages: Messages) -> Messages:
    """Fail only these streams if `messages` raises, and stop reading rows once the kit has failed them all."""
    try:
        with closing(messages):
            for message in messages:
                yield message
                if type(message) is Rows and not any(request.stream in run.active for request in requests):
                    return
    except Exception as error:
        yield Failure(error, [request.stream for request in requests])
