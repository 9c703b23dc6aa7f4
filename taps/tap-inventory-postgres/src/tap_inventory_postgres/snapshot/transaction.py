"""Opens the transaction whose snapshot a run reads."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from lakehouse_kit import ConnectorError
from tap_inventory_postgres.catalog.plan import Plan
from tap_inventory_postgres.connection.session import Session, literal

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
                    with self.savepoint(plan.name):
                        session.execute(f"{plan.select('1')} LIMIT 0")
                except ConnectorError as error:
                    self._lock_errors[plan.name] = error
            if not (replaced := session.value(_REPLACED)):
                return
            session.execute("ROLLBACK")
        raise ConnectorError(f"{replaced} was truncated or replaced while the run started.", "Run again.")

    @contextmanager
    def savepoint(self, stream: str) -> Iterator[Session]:
        """Read a stream in here, and an error leaves the transaction usable for the others."""
        if stream in self._lock_errors:
            raise self._lock_errors[stream]
        self.session.execute("SAVEPOINT stream")
        try:
            yield self.session
        except (Exception, GeneratorExit):
            with suppress(ConnectorError):
                self.session.execute("ROLLBACK TO stream; RELEASE stream")
            raise
        self.session.execute("RELEASE stream")
