"""Opens the transaction whose snapshot a run reads, and reads a table's rows with a count to prove them whole."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from lakehouse_kit import ConnectorError, Report, Rows
from tap_inventory_postgres.catalog import keys
from tap_inventory_postgres.catalog.plan import Messages, Plan, make_plan
from tap_inventory_postgres.catalog.relations import SystemCatalog
from tap_inventory_postgres.connection.session import Session, literal
from tap_inventory_postgres.snapshot.copy import copy
from tap_inventory_postgres.types.columns import Converter

_ATTEMPTS = 5

# TRUNCATE, a rewriting ALTER TABLE and a swap of names ignore snapshots: to an older one, the table looks empty.
# pg_class is read as of the snapshot, but the two functions see the present.
_REPLACED = """
SELECT l.relation::regclass::text FROM pg_locks l
LEFT JOIN pg_class c ON c.oid = l.relation LEFT JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE l.pid = pg_backend_pid() AND l.locktype = 'relation' AND l.relation >= 16384 AND (
    c.oid IS NULL OR c.relkind NOT IN ('i', 'I') AND (
        c.relfilenode <> 0 AND c.relfilenode <> pg_relation_filenode(c.oid)
        OR ARRAY[n.nspname, c.relname]::text[] COLLATE "default"
            <> (pg_identify_object_as_address('pg_class'::regclass, c.oid, 0)).object_names))
"""


class Snapshot:
    """A read-only transaction that holds a share lock on all that it will read, so that nothing can truncate it."""

    def __init__(self, session: Session, plans: Sequence[Plan], exported: str | None = None) -> None:
        """`exported` names the snapshot of another session, which this one then shares."""
        self.session = session
        for _ in range(1 if exported else _ATTEMPTS):
            session.begin("ISOLATION LEVEL REPEATABLE READ READ ONLY")
            if exported:
                session.execute(f"SET TRANSACTION SNAPSHOT {literal(exported)}")
            self._lock_errors: dict[str, ConnectorError] = {}
            for plan in plans:
                try:  # LOCK TABLE takes neither a materialized view nor a role with grants on columns only
                    with self.savepoint(plan):
                        session.execute(f"{plan.select('1')} LIMIT 0")
                except ConnectorError as error:
                    self._lock_errors[plan.stream.name] = error
            if not (replaced := session.value(_REPLACED)):
                self._catalog = SystemCatalog(session, [plan.stream.name for plan in plans])
                return
            session.execute("ROLLBACK")
        raise ConnectorError(f"{replaced} was truncated or replaced while the run started.", "Run again.")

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
        self.session.execute("RELEASE stream")

    def replan(self, plan: Plan) -> Plan:
        """Plan the stream again, since a column may have changed before its table was locked."""
        relation = self._catalog.relation(plan.stream.name, plan.stream.options.query)
        return make_plan(self.session, plan.stream, relation, is_upserted=plan.is_upserted)


def read_table(session: Session, plan: Plan, since: str | None = None, *, resumes: bool = False) -> Messages:
    """Yield the rows that meet the condition `since`. Unless it `resumes` an earlier run, they are counted first."""
    converter, rows, count, is_partial = Converter(plan.columns), 0, None, False
    yield plan.schema_message(converter.schema)
    if plan.limit:
        count = session.value(f"SELECT count(*) FROM ({plan.select('1', since)} LIMIT {plan.limit + 1}) AS capped")
        count, is_partial = (None, True) if count > plan.limit else (count, False)
    elif not resumes:
        count = session.value(plan.select("count(*)", since))
    yield Report(plan.stream, source_rows=count, partial=is_partial, resumes=resumes)
    if not is_partial:  # before any row is sent, so that the failure holds no other stream's state back
        keys.check_values(session, plan, since)
    for texts in copy(session, plan.to_copy(since), converter.csv_types):
        batch, has_widened = converter.convert(texts)
        keys.check_block(plan, batch)
        if has_widened:
            yield plan.schema_message(converter.schema)
        rows += len(batch)
        yield Rows(plan.stream, batch)
    if count not in (None, rows):
        remedy = "Its query, filter or foreign table must give the same rows twice."
        raise ConnectorError(f"the source counted {count:,} rows, but gave {rows:,}.", remedy)
