"""Opens the transaction whose snapshot a run reads, and reads a table's rows with a count to prove them whole."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from lakehouse_kit import ConnectorError, ErrorKind, Report
from lakehouse_kit.sql.errors import SNAPSHOT_ATTEMPTS, replaced_error
from lakehouse_kit.sql.postgresql import REPLACED_TABLE
from tap_inventory_postgres.catalog import keys
from tap_inventory_postgres.catalog.plan import Messages, Plan, make_plan
from tap_inventory_postgres.catalog.relations import SystemCatalog
from tap_inventory_postgres.connection.factory import SessionFactory
from tap_inventory_postgres.connection.session import Session, literal
from tap_inventory_postgres.snapshot.rows import READ_ONLY_SNAPSHOT, RowReader
from tap_inventory_postgres.snapshot.shards import FullRead, ShardedTables, as_messages
from tap_inventory_postgres.types.columns import Converter


class Snapshot:
    """A read-only transaction that holds a share lock on all that it will read, so that nothing can truncate it."""

    def __init__(
        self, sessions: SessionFactory, session: Session, plans: Sequence[Plan], exported: str | None = None
    ) -> None:
        """`exported` names the snapshot of another session, which this one then shares."""
        self.session, self.shards = session, ShardedTables(sessions, session)
        self._plans: dict[str, Plan] = {}
        for _ in range(1 if exported else SNAPSHOT_ATTEMPTS):
            session.begin(READ_ONLY_SNAPSHOT)
            if exported:
                session.execute(f"SET TRANSACTION SNAPSHOT {literal(exported)}")
            self._lock_errors: dict[str, ConnectorError] = {}
            for plan in plans:
                try:  # LOCK TABLE takes neither a materialized view nor a role with grants on columns only
                    with self.savepoint(plan):
                        session.execute(f"{plan.select('1')} LIMIT 0")
                except ConnectorError as error:
                    self._lock_errors[plan.stream.name] = error
            if not (replaced := session.value(REPLACED_TABLE)):
                self._catalog = SystemCatalog(session, [plan.stream.name for plan in plans])
                return
            session.execute("ROLLBACK")
        raise replaced_error(replaced)

    def read_ahead(self, reads: Iterable[FullRead]) -> None:
        """Have workers start on those of these streams that gain by it. Call it before any stream is read."""
        tables = []
        for plan, condition in reads:
            if plan.relation.oid and plan.stream.name not in self._lock_errors:
                with suppress(ConnectorError):  # the stream fails with it in its turn
                    tables.append(FullRead(self.replan(plan), condition))
        self.shards.start(tables)

    @contextmanager
    def savepoint(self, plan: Plan) -> Iterator[Session]:
        """Read a stream in here, and an error leaves the transaction usable for the others."""
        if error := self._lock_errors.get(plan.stream.name):
            raise error
        self.session.execute("SAVEPOINT stream")
        try:
            yield self.session
        except (Exception, GeneratorExit):
            with suppress(ConnectorError):
                self.session.execute("ROLLBACK TO stream; RELEASE stream")
            raise
        finally:
            self.shards.cancel(plan)
        self.session.execute("RELEASE stream")  # which also proves that the locks were held while workers read

    def replan(self, plan: Plan) -> Plan:
        """Plan the stream again, since a column may have changed before its table was locked."""
        if (name := plan.stream.name) not in self._plans:
            relation = self._catalog.relation(name, plan.stream.options.query)
            self._plans[name] = make_plan(self.session, plan.stream, relation, is_upserted=plan.is_upserted)
        return self._plans[name]


def read_table(
    session: Session,
    plan: Plan,
    since: str | None = None,
    *,
    resumes: bool = False,
    shards: ShardedTables | None = None,
) -> Messages:
    """Yield the rows that meet the condition `since`. Unless it `resumes` an earlier run, the server counts them."""
    reader, read = RowReader(Converter(plan.columns), keys.numeric_keys(plan)), FullRead(plan, since)
    sharded = shards if shards and shards.covers(read) else None
    count, is_partial = None, False
    yield plan.schema_message(reader.converter.schema)
    if plan.limit:
        count = session.value(f"SELECT count(*) FROM ({plan.select('1', since)} LIMIT {plan.limit + 1}) AS capped")
        count, is_partial = (None, True) if count > plan.limit else (count, False)
    # Unfiltered shards cover every page, so the server's counts of them add up to the table's, and save it a scan.
    elif not resumes and (read.is_filtered or not sharded):
        count = session.value(plan.select("count(*)", since))
    yield Report(plan.stream, source_rows=count, partial=is_partial, resumes=resumes)
    if not is_partial:  # before any row is sent, so that the failure holds no other stream's state back
        keys.check_values(session, plan, since)
    if sharded:
        rows = yield from sharded.read(plan)
        yield Report(plan.stream, source_rows=rows if count is None else count)
    else:
        yield from as_messages(plan, reader, reader.copy(session, plan.to_copy(since)))
        rows = reader.server_count
    if count not in (None, rows):
        remedy = "Its query, filter or foreign table must give the same rows twice."
        raise ConnectorError(
            f"the source counted {count:,} rows, but gave {rows:,}.", remedy, kind=ErrorKind.INCOMPLETE
        )
