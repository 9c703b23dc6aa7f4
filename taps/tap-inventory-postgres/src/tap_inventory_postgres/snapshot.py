"""One consistent view of the database, and the rows in it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import pyarrow as pa

from lakehouse_kit import ConnectorError
from lakehouse_kit.previous.stream import LakehouseStream
from tap_inventory_postgres import keys
from tap_inventory_postgres.columns import Converter
from tap_inventory_postgres.connection import Session, literal
from tap_inventory_postgres.copy import copy
from tap_inventory_postgres.plan import Plan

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


class View:
    """A read-only transaction that holds a share lock on all that it will read, so that nothing can truncate it."""

    def __init__(self, session: Session, plans: Iterable[Plan], exported: str | None = None) -> None:
        self.session = session
        self._unlocked: dict[str, ConnectorError] = {}
        plans = list(plans)
        for _ in range(1 if exported else _ATTEMPTS):
            session.begin("ISOLATION LEVEL REPEATABLE READ READ ONLY")
            if exported:
                session.execute(f"SET TRANSACTION SNAPSHOT {literal(exported)}")
            self._lock(plans)
            if not (replaced := session.value(_REPLACED)):
                return
            session.execute("ROLLBACK")
        raise ConnectorError(f"{replaced} was truncated or replaced while the run started.", "Run again.")

    def _lock(self, plans: list[Plan]) -> None:
        self._unlocked = {}
        for plan in plans:
            try:  # LOCK TABLE takes neither a materialized view nor a role with grants on columns only
                with self.apart():
                    self.session.execute(f"{plan.select('1')} LIMIT 0")
            except ConnectorError as error:
                self._unlocked[plan.relation.stream] = error

    @contextmanager
    def apart(self, stream: str | None = None) -> Iterator[None]:
        """An error in here leaves the view usable for the other streams."""
        if stream in self._unlocked:
            raise self._unlocked[stream]
        self.session.execute("SAVEPOINT apart")
        try:
            yield
        except (Exception, GeneratorExit):
            with suppress(ConnectorError):
                self.session.execute("ROLLBACK TO apart; RELEASE apart")
            raise
        self.session.execute("RELEASE apart")


def read(
    session: Session, stream: LakehouseStream, plan: Plan, since: str | None = None, max_record_count: int | None = None
) -> Iterator[pa.RecordBatch]:
    """The rows that meet `since`, or else all of them, which are counted first."""
    converter, rows = Converter(plan.columns), 0
    stream.set_schema(converter.schema, plan.key)
    limit = stream.limit or max_record_count
    count = None
    if limit:
        count = session.value(f"SELECT count(*) FROM ({plan.select('1', since)} LIMIT {limit + 1}) AS trial")
        stream.partial = count > limit
    elif not since:
        count = session.value(plan.select("count(*)"))
    stream.source_rows = None if stream.partial else count
    if not stream.partial:  # before any row is sent, so that the failure holds no other stream's state back
        keys.check_values(session, plan, since)
    for texts in copy(session, plan.to_copy(since, limit), converter.read_as):
        batch = converter.convert(texts)
        keys.check_block(plan, batch)
        stream.set_schema(converter.schema)
        rows += len(batch)
        yield batch
    if stream.source_rows not in (None, rows):
        raise ConnectorError(
            f"the source counted {count:,} rows, but gave {rows:,}. "
            "Its query, filter or foreign table must give the same rows twice."
        )
