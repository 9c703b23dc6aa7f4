"""Checks that the server can log a table's changes, and adds the table to the publication."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lakehouse_kit import ConnectorError, Failure
from tap_inventory_postgres.catalog.plan import Plan
from tap_inventory_postgres.catalog.relations import Relation
from tap_inventory_postgres.connection.session import Session, identifier, literal

_SETTINGS = "(publish = 'insert, update, delete, truncate', publish_via_partition_root = true)"
_PARTS = """
SELECT c.oid::regclass::text, c.relfilenode::int8, c.relkind = 'p', c.relkind IN ('r', 'p') AND c.relpersistence = 'p',
    c.relreplident = 'f',
    ARRAY(SELECT a.attname::text FROM pg_index i
        JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum = ANY(i.indkey[0 : i.indnkeyatts - 1])
        WHERE i.indrelid = c.oid AND i.indimmediate AND i.indisvalid
            AND (i.indisreplident OR i.indisprimary AND c.relreplident IN ('d', 'f'))),
    EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND NOT indimmediate),
    ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attgenerated <> '' AND NOT attisdropped),
    c.oid::int8, (SELECT min(xmin::text) FROM pg_inherits WHERE inhrelid = c.oid), row_security_active(c.oid),
    pg_has_role(c.relowner, 'USAGE')
FROM pg_class c WHERE c.oid = {table} OR c.oid IN (SELECT relid FROM pg_partition_tree({table})) ORDER BY c.oid
"""
_PUBLISHED = """
SELECT c.oid::int8, coalesce(r.oid, p.oid)::int8, to_jsonb(t) -> 'attnames', to_jsonb(t) ->> 'rowfilter'
FROM pg_publication p JOIN pg_publication_tables t USING (pubname)
JOIN pg_namespace n ON n.nspname = t.schemaname JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = t.tablename
LEFT JOIN pg_publication_rel r ON r.prpubid = p.oid AND r.prrelid = c.oid
WHERE p.pubname = {publication}
"""


class Part(NamedTuple):
    """A table, or one of its partitions."""

    sql: str
    file: int
    is_partitioned: bool
    is_logged: bool
    logs_whole_rows: bool
    identity: list[str]
    defers_uniqueness: bool
    generated: list[str]
    oid: int
    attached_by: str | None  # the transaction
    hides_rows: bool
    is_owned: bool  # by the role


class Table(NamedTuple):
    """A stream's plan, with the parts that its table had when the plan was made."""

    plan: Plan
    parts: list[Part]

    @property
    def root(self) -> Part:
        return next(part for part in self.parts if part.oid == self.plan.relation.oid)


def parts_of(session: Session, relation: Relation) -> list[Part]:
    return [Part(*row) for row in session.rows(_PARTS.format(table=relation.oid))]


def is_logged(relation: Relation, parts: Sequence[Part]) -> bool:
    """False for a view, a query, an inheritance parent, and an unlogged or foreign table or partition."""
    return bool(parts) and not relation.has_child_tables and all(part.is_logged for part in parts)


def server_problems(session: Session) -> list[ConnectorError]:
    ((level, is_standby, may_replicate),) = session.rows(
        "SELECT current_setting('wal_level'), pg_is_in_recovery(), rolsuper OR rolreplication OR EXISTS "
        "(SELECT FROM pg_roles r WHERE r.rolname = 'rds_replication' AND pg_has_role(r.oid, 'MEMBER')) "
        "FROM pg_roles WHERE rolname = current_user"
    )
    ask = "Ask the administrator for: ALTER"
    problems = [
        (session.version < 13, "LOG_BASED needs PostgreSQL 13 or later.", "Use FULL_TABLE."),
        (is_standby, "LOG_BASED cannot read a standby.", "Connect to the primary."),
        (level != "logical", "The server does not log rows.", f"{ask} SYSTEM SET wal_level = logical; and a restart."),
        (not may_replicate, "The role may not read the log.", f"{ask} ROLE {identifier(session.role)} REPLICATION;"),
    ]
    return [ConnectorError(cause, remedy) for applies, cause, remedy in problems if applies]


def check_table(table: Table, version: int) -> None:
    """Once it is published, a table with no replica identity refuses the application's updates and deletes."""
    plan, found = table
    if plan.relation.is_partition:
        raise ConnectorError("LOG_BASED takes a partitioned table only as a whole.", "Select its parent instead.")
    if table.root.hides_rows:
        raise ConnectorError("the log ignores its row-level security.", "Give the role BYPASSRLS, or use FULL_TABLE.")
    if plan.where:
        raise ConnectorError("LOG_BASED replicates whole tables.", "Remove its where, or use FULL_TABLE.")
    if any(part.is_partitioned and not part.identity for part in found):
        cause = "it is partitioned, so it needs a primary key for its future partitions."
        raise ConnectorError(cause, "Add one, or use FULL_TABLE.")
    full = " ".join(
        f"ALTER TABLE {part.sql} REPLICA IDENTITY FULL;"
        for part in found
        if not part.logs_whole_rows and not (plan.key and set(plan.key) <= set(part.identity))
    )
    if not plan.key:
        remedy = "Under streams, set its replication_method to FULL_TABLE, or name a key in primary_keys"
        remedy += " and ask the administrator for:" if full else "."
        raise ConnectorError("it has no primary key.", remedy, sql=full)
    if full:
        raise ConnectorError("the log would not say which row a change is to.", "Ask the administrator for:", sql=full)
    if any(column.is_generated for column in plan.key_columns):
        remedy = "Name another in primary_keys, under streams."
        raise ConnectorError("its key has a generated column, which the log leaves out.", remedy)
    generated = (part.logs_whole_rows or column in part.identity for part in found for column in part.generated)
    if version >= 18 and any(generated):
        cause = "its replica identity has a generated column, so publishing it would block updates."
        raise ConnectorError(cause, "Use FULL_TABLE.")


def shapes(session: Session, publication: str, tables: Sequence[Table]) -> dict[str, str]:
    """The log says nothing of a new column's default, a rewrite, or a partition that comes or goes."""
    # The number changes if a table is taken out of the publication and put back, which leaves a gap.
    numbers = {row[0]: row[1] for row in session.rows(_PUBLISHED.format(publication=literal(publication)))}
    return {
        plan.name: plan.shape(numbers.get(plan.relation.oid), [(part.file, part.attached_by) for part in parts])
        for plan, parts in tables
    }


class Publication:
    """Checks and extends the publication."""

    def __init__(self, session: Session, publication: str) -> None:
        self._session, self._name = session, publication
        flags = session.rows(
            "SELECT pubinsert AND pubupdate AND pubdelete AND pubtruncate, pubviaroot "
            f"FROM pg_publication WHERE pubname = {literal(publication)}"
        )
        self._exists = bool(flags)
        self._has_all_changes, self._is_via_root = flags[0] if flags else (True, True)
        self._published = {row[0]: row[2:] for row in session.rows(_PUBLISHED.format(publication=literal(publication)))}

    def publish(self, tables: Sequence[Table], *, for_real: bool) -> Iterator[Failure]:
        """Add the tables that are new to it, and fail those that it cannot take."""
        new = []
        for table in tables:
            try:
                self._check(table)
                if table.root.oid not in self._published:
                    new.append(table)
            except ConnectorError as error:
                yield Failure(error, [table.plan.stream])
        owned, refused = [one for one in new if one.root.is_owned], [one for one in new if not one.root.is_owned]
        cause = "only its owner may publish a table"
        if owned:
            try:
                with self._session.transaction("READ WRITE"):
                    self._session.execute(self._adding(owned) + (" COMMIT" if for_real else ""))
                self._exists |= for_real
            except ConnectorError as error:
                refused, cause = new, error.cause.rstrip(".")
        if refused:
            # The role cannot extend a publication that the administrator has made, so that one needs all the tables.
            sql = self._adding(refused if self._exists else new)
            what = "it" if len(refused) == 1 else f"{len(refused):,} tables"
            cause = f"the role cannot publish {what} ({cause})."
            yield Failure(
                ConnectorError(cause, "Ask the administrator for:", sql=sql), [one.plan.stream for one in refused]
            )

    def _check(self, table: Table) -> None:
        """Raise if it would leave out some of the table's changes, rows or columns."""
        plan = table.plan
        if not (self._has_all_changes and (self._is_via_root or plan.relation.kind != "p")):
            raise ConnectorError(
                f"the publication {self._name!r} leaves changes out.",
                "Set another publication_name, or ask the administrator for:",
                sql=f"ALTER PUBLICATION {identifier(self._name)} SET {_SETTINGS};",
            )
        listed, row_filter = self._published.get(plan.relation.oid, (None, None))
        logs_whole_rows = any(part.logs_whole_rows for part in table.parts)  # its updates then fail without them all
        columns = plan.relation.columns if logs_whole_rows else plan.columns
        if row_filter or (listed and not {one.name for one in columns if not one.is_generated} <= set(listed)):
            cause = f"the publication {self._name!r} filters {plan.relation.sql}."
            raise ConnectorError(cause, "Publish it with no filter or list.")

    def _adding(self, tables: Sequence[Table]) -> str:
        names = ", ".join(table.plan.relation.sql for table in tables)
        if self._exists:
            return f"ALTER PUBLICATION {identifier(self._name)} ADD TABLE {names};"
        return f"CREATE PUBLICATION {identifier(self._name)} FOR TABLE {names} WITH {_SETTINGS};"
