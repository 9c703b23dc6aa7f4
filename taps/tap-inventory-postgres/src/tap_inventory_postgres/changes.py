"""LOG_BASED: one reader of the change log serves all tables, and each table keeps a position of its own."""

from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING

from lakehouse_kit import Block, ConnectorError, Mode
from lakehouse_kit.previous.stream import LakehouseStream
from tap_inventory_postgres import keys, publication, snapshot
from tap_inventory_postgres.connection import Session
from tap_inventory_postgres.identity import Server
from tap_inventory_postgres.mirror import Mirror
from tap_inventory_postgres.pgoutput import Begin, Change, Commit, Layout, Truncate
from tap_inventory_postgres.plan import Plan
from tap_inventory_postgres.publication import Table
from tap_inventory_postgres.reading import Planner, Reading
from tap_inventory_postgres.slot import Slot, Status, format_lsn, parse_lsn
from tap_inventory_postgres.streams import TableStream

if TYPE_CHECKING:
    from tap_inventory_postgres.tap import TapInventoryPostgres

CHECKPOINT_CHANGES = 20_000
_BUFFER_BYTES = 4 << 20
_RESNAPSHOT = "To take new snapshots, run the tap without its state (meltano run --full-refresh)."


class ChangeLog(LakehouseStream):
    """It leads the LOG_BASED streams, and has no rows of its own. What is wrong with one table fails that alone."""

    tap: "TapInventoryPostgres"
    _server: Server

    def get_blocks(self) -> Iterator[Block]:
        gateway, streams = self.tap.gateway, [stream for stream in self.tap.running if stream.leader]
        session = gateway.session()
        self._server = Server.of(session, gateway.address)
        slot = Slot(gateway, session, self.tap.settings.replication_slot_name)
        problems = slot.pooler_problems() + publication.server_problems(session, gateway.role)
        # Before the tables are looked at, so that whatever happened to them up to here shows there.
        end = 0 if problems else parse_lsn(session.value("SELECT pg_current_wal_flush_lsn()::text"))
        tables = self._plan(session, streams)
        if logged := [stream for stream in streams if stream.choices.method == "LOG_BASED"]:
            with self.tap.isolating(*logged):
                if tables and session.version >= 13:
                    tables = self._publish(session, tables, for_real=not (problems or self.limit))
                if problems:
                    raise ConnectorError(" ".join(problems))
                if tables:
                    self._replicate(session, slot, tables, end)
        session.close()
        # They come last: the target holds back the others' checkpoints while a snapshot is open.
        snapshots = [stream for stream in streams if stream.is_sending and stream not in logged]
        reading = Reading(gateway, self.tap.settings, snapshots)
        for stream in snapshots:
            with self.tap.isolating(stream), closing(reading.blocks(stream)) as batches:
                for batch in batches:
                    stream.send(batch)
        return iter(())

    def _plan(self, session: Session, streams: list[TableStream]) -> dict[TableStream, Table]:
        """The tables whose changes the log can give. Other streams fall back to snapshots, or fail."""
        planner, tables = Planner(session, self.tap.settings, streams), {}
        for stream in streams:
            with self.tap.isolating(stream):
                relation = planner.relation(stream)
                parts = publication.parts_of(session, relation)
                if not publication.is_logged(relation, parts):
                    stream.fall_back_to_snapshot()
                    continue
                table = Table(stream.plan(relation), parts)
                stream.source_identities = self._server.source_identities(session, relation)
                publication.check_table(table, session.version)
                tables[stream] = table
        return tables

    def _publish(
        self, session: Session, tables: dict[TableStream, Table], *, for_real: bool
    ) -> dict[TableStream, Table]:
        """Return the tables that the publication has, or under `--test` would get."""
        current = publication.Publication(session, self.tap.settings.publication_name)
        for stream, table in tables.items():
            with self.tap.isolating(stream):
                current.check(table)
        refused, error = current.add(list(_sending(tables).values()), for_real=for_real)
        if error:
            names = {table.plan.relation.stream for table in refused}
            with self.tap.isolating(*(stream for stream in tables if stream.name in names)):
                raise error
        return _sending(tables)

    def _replicate(self, session: Session, slot: Slot, tables: dict[TableStream, Table], end: int) -> None:
        status = slot.status()
        if self.limit:
            for stream, table in tables.items():
                with self.tap.isolating(stream):
                    self._copy(session, stream, table.plan)
            return
        mirrors = self._resume(session, slot, status, tables, end)
        if mirrors:
            self._follow(slot, mirrors, end)
        current = {mirror.stream for mirror in mirrors if not mirror.is_stale}
        if due := {stream: table.plan for stream, table in _sending(tables).items() if stream not in current}:
            with self.tap.isolating(*due):
                self._snapshot(session, slot, due, is_first=status is None)

    def _resume(
        self, session: Session, slot: Slot, status: Status | None, tables: dict[TableStream, Table], end: int
    ) -> list[Mirror]:
        """Confirm what the target has stored, and return the tables that the log can bring up to date."""
        ours = {name: saved for name, saved in self.tap.incoming.items() if "lsn" in saved and self._server.owns(saved)}
        if not ours and any("lsn" in stream.saved for stream in tables):
            raise ConnectorError(
                "the state's position is in the log of another server.", f"Check host, port and database. {_RESNAPSHOT}"
            )
        positions = {stream: _position(stream.saved) for stream in tables if stream.name in ours}
        newest = max(map(_position, ours.values()), default=0)
        if positions and status is None:
            raise ConnectorError(f"the slot {slot.name!r} is gone, and the changes that it held with it.", _RESNAPSHOT)
        if status is None:
            return []
        if not positions:
            self.logger.warning(
                "The state has no position in the slot %r, which so keeps its log. "
                "Give each run the state of the one before, or drop the slot: %s",
                *(slot.name, slot.drop_sql),
            )
        if positions and not status.confirmed <= newest <= end:
            raise ConnectorError(
                f"the state is at {format_lsn(newest)}, but the slot {slot.name!r} holds only "
                f"{format_lsn(status.confirmed)} to {format_lsn(end)}: another pipeline shares it, or the state is an "
                "old one.",
                _RESNAPSHOT,
            )
        shapes, mirrors = self._shapes(session, tables), []
        for stream, position in positions.items():
            # One that is behind the slot was left out of some runs, or failed in them.
            if position >= status.confirmed and stream.saved.get("shape") == shapes[stream]:
                with self.tap.isolating(stream):
                    keys.check_values(session, tables[stream].plan)
                    mirrors.append(Mirror(session, stream, tables[stream], position))
        # A table that cannot go on from its position must not keep the server's log.
        needed = min((mirror.position for mirror in mirrors), default=max(positions.values(), default=0))
        if needed > status.confirmed:
            slot.confirm(needed)
        self.logger.info("The slot %r retains %s of log.", slot.name, (slot.status() or status).retained)
        return mirrors

    def _follow(self, slot: Slot, mirrors: list[Mirror], end: int) -> None:
        by_table = {mirror.plan.relation.oid: mirror for mirror in mirrors}
        start = min(mirror.position for mirror in mirrors)
        transaction, changes, flushed = Begin(0, 0, 0), 0, 0
        root: Mirror | None = None
        for message, read in slot.read(self.tap.settings.publication_name, start, end) if start < end else ():
            if type(message) is Change:
                mirror = by_table.get(message.relation)
                if mirror and transaction.commit_at >= mirror.position and not mirror.is_stale:
                    mirror.apply(message, transaction)
                    changes += 1
                if read > flushed + _BUFFER_BYTES:  # also inside a transaction: the target waits for the checkpoint
                    flushed = read
                    self._flush(mirrors)
            elif type(message) is Begin:
                transaction = message
            elif type(message) is Commit and changes >= CHECKPOINT_CHANGES:
                changes = 0
                self._reach(mirrors, message.end)
                self.checkpoint()
            elif type(message) is Layout:
                # A partition is described right after its root. One that is gone again has taken its rows along.
                if root and message.relation not in root.parts and transaction.commit_at >= root.position:
                    root.give_up()
                if mirror := by_table.get(message.relation):
                    mirror.describe(message)
                root = mirror if mirror and mirror.plan.relation.kind == "p" else None
            elif type(message) is Truncate:
                for mirror in filter(None, map(by_table.get, message.relations)):
                    if transaction.commit_at >= mirror.position:
                        mirror.give_up()
        self._reach(mirrors, end)

    def _flush(self, mirrors: list[Mirror]) -> None:
        for mirror in mirrors:
            with self.tap.isolating(mirror.stream):
                mirror.flush()
            if not mirror.stream.is_sending:
                mirror.give_up()

    def _reach(self, mirrors: list[Mirror], position: int) -> None:
        self._flush(mirrors)
        for mirror in mirrors:
            if not mirror.is_stale:
                mirror.stream.save(lsn=format_lsn(max(position, mirror.position)), server=self._server.digests)

    def _snapshot(self, session: Session, slot: Slot, plans: dict[TableStream, Plan], *, is_first: bool) -> None:
        for stream in plans:
            if stream.mode is Mode.CHANGES:
                self.logger.info("Stream %r: the log cannot bring it up to date, so it is copied anew.", stream.name)
                stream.restart(Mode.SNAPSHOT)
        self.logger.info("Taking a snapshot. It waits for the transactions that are writing now.")
        position, exported = slot.export_snapshot(is_first=is_first)
        if is_first:
            self.logger.info("Created the slot %r. It retains log until it is dropped: %s", slot.name, slot.drop_sql)
        view = snapshot.View(session, plans.values(), exported)
        planner = Planner(session, self.tap.settings, list(plans))
        tables = {}
        for stream in plans:
            with self.tap.isolating(stream), view.apart(stream.name):
                table = Table.of(session, planner.plan(stream))  # as the snapshot has it
                self._copy(session, stream, table.plan)
                tables[stream] = table
        for stream, shape in self._shapes(session, tables).items():
            # No checkpoint comes before the close.
            stream.mark(lsn=format_lsn(position), shape=shape, server=self._server.digests)

    def _copy(self, session: Session, stream: TableStream, plan: Plan) -> None:
        for batch in snapshot.read(session, stream, plan):
            stream.send(batch)

    def _shapes(self, session: Session, tables: dict[TableStream, Table]) -> dict[TableStream, str]:
        """The log says nothing of a new column's default, a rewrite, or a partition that comes or goes."""
        memberships = publication.memberships(session, self.tap.settings.publication_name)
        return {
            stream: table.plan.shape(
                memberships.get(table.plan.relation.oid), [(part.file, part.attached_by) for part in table.parts]
            )
            for stream, table in tables.items()
        }


def _sending(tables: dict[TableStream, Table]) -> dict[TableStream, Table]:
    """Those that have not failed."""
    return {stream: table for stream, table in tables.items() if stream.is_sending}


def _position(saved: dict[str, object]) -> int:
    try:
        return parse_lsn(str(saved["lsn"]))
    except ValueError:
        raise ConnectorError("the state's lsn is not this tap's.", _RESNAPSHOT) from None
