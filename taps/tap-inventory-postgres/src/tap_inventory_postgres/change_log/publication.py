"""Checks that the server can log a table's changes, and adds the table to the publication."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lakehouse_kit import ConnectorError, ErrorKind, Failure, classified_as
from tap_inventory_postgres.catalog.plan import Plan
from tap_inventory_postgres.catalog.relations import Relation
from tap_inventory_postgres.connection.factory import SessionFactory
from tap_inventory_postgres.connection.session import Session, identifier, literal

_SETTINGS = "(publish = 'insert, update, delete, truncate', publish_via_partition_root = true)"
_POOLED = (
    "LOG_BASED needs a direct connection: this one goes through a pooler, such as PgBouncer, and opened no "
    "replication connection."
)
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
_MEMBERS = """
SELECT c.oid::int8, coalesce(r.oid, p.oid)::int8, to_jsonb(t) -> 'attnames', to_jsonb(t) ->> 'rowfilter'
FROM pg_publication p JOIN pg_publication_tables t USING (pubname)
JOIN pg_namespace n ON n.nspname = t.schemaname JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = t.tablename
LEFT JOIN pg_publication_rel r ON r.prpubid = p.oid AND r.prrelid = c.oid
WHERE p.pubname = {publication}
"""
#: By each published table's oid: the number of its membership, its column list and its row filter.
Members = dict[int, tuple[Any, ...]]
_NO_MEMBER = (None, None, None)


class Part(NamedTuple):
    """A table, or one of its partitions."""

    sql: str
    file: int  # changes when it is truncated or rewritten
    is_partitioned: bool
    is_logged: bool
    logs_whole_rows: bool
    identity: list[str]  # the columns of its replica identity
    defers_uniqueness: bool
    generated: list[str]
    oid: int
    attached_by: str | None  # the transaction
    hides_rows: bool  # by row-level security
    is_owned: bool  # by the role


@dataclass(frozen=True)
class LoggedTable(Plan):
    """The plan of a LOG_BASED stream, with the parts that its table had when the plan was made."""

    parts: list[Part]

    @property
    def root(self) -> Part:
        return next(part for part in self.parts if part.oid == self.relation.oid)

    def log_shape(self, members: Members) -> str:
        """The log says nothing of a new column's default, a rewrite, or a partition that comes or goes."""
        # The number changes if a table is taken out of the publication and put back, which leaves a gap.
        number, _, _ = members.get(self.relation.oid, _NO_MEMBER)
        return self.shape(number, [(part.file, part.attached_by) for part in self.parts])


def members_of(session: Session, publication: str) -> Members:
    return {row[0]: row[1:] for row in session.rows(_MEMBERS.format(publication=literal(publication)))}


def logged_parts(session: Session, relation: Relation) -> list[Part]:
    """There are none for a view, a query, an inheritance parent, or a table with an unlogged or foreign part."""
    parts = [Part(*row) for row in session.rows(_PARTS.format(table=relation.oid))]
    return parts if all(part.is_logged for part in parts) and not relation.has_child_tables else []


def server_problems(sessions: SessionFactory, session: Session) -> list[ConnectorError]:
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
    ]
    try:
        if session.is_pooled:  # some proxies pass replication connections on, so only an attempt can tell
            sessions.replication_session().close()
    except ConnectorError:
        problems.insert(0, (True, _POOLED, "Set host and port to the server's own, or use FULL_TABLE or INCREMENTAL."))
    errors = [ConnectorError(cause, fix, kind=ErrorKind.CONFIGURATION) for applies, cause, fix in problems if applies]
    if not may_replicate:
        remedy = f"{ask} ROLE {identifier(session.role)} REPLICATION;"
        errors.append(ConnectorError("The role may not read the log.", remedy, kind=ErrorKind.ACCESS_DENIED))
    return errors


@classified_as(ErrorKind.CONFIGURATION)
def check_table(table: LoggedTable, version: int) -> None:
    """Once it is published, a table with no replica identity refuses the application's updates and deletes."""
    if table.relation.is_partition:
        raise ConnectorError("LOG_BASED takes a partitioned table only as a whole.", "Select its parent instead.")
    if table.root.hides_rows:
        raise ConnectorError(
            "the log ignores its row-level security.",
            "Give the role BYPASSRLS, or use FULL_TABLE.",
            kind=ErrorKind.ACCESS_DENIED,
        )
    if table.stream.where:
        raise ConnectorError("LOG_BASED replicates whole tables.", "Remove its where, or use FULL_TABLE.")
    if any(part.is_partitioned and not part.identity for part in table.parts):
        cause = "it is partitioned, so it needs a primary key for its future partitions."
        raise ConnectorError(cause, "Add one, or use FULL_TABLE.")
    full = " ".join(
        f"ALTER TABLE {part.sql} REPLICA IDENTITY FULL;"
        for part in table.parts
        if not part.logs_whole_rows and not (table.key and set(table.key) <= set(part.identity))
    )
    if not table.key:
        remedy = "Under streams, set its replication_method to FULL_TABLE, or name a key in primary_keys"
        remedy += " and ask the administrator for:" if full else "."
        raise ConnectorError("it has no primary key.", remedy, sql=full)
    if full:
        raise ConnectorError("the log would not say which row a change is to.", "Ask the administrator for:", sql=full)
    if any(column.is_generated for column in table.key_columns):
        remedy = "Name another in primary_keys, under streams."
        raise ConnectorError("its key has a generated column, which the log leaves out.", remedy)
    generated = (part.logs_whole_rows or column in part.identity for part in table.parts for column in part.generated)
    if version >= 18 and any(generated):
        cause = "its replica identity has a generated column, so publishing it would block updates."
        raise ConnectorError(cause, "Use FULL_TABLE.")


def publish(session: Session, publication: str, tables: Sequence[LoggedTable], *, for_real: bool) -> Iterator[Failure]:
    """Add the tables that are new to the publication. Fail those that it cannot take, or would not give whole."""
    flags = session.rows(
        "SELECT pubinsert AND pubupdate AND pubdelete AND pubtruncate, pubviaroot "
        f"FROM pg_publication WHERE pubname = {literal(publication)}"
    )
    has_all_changes, is_via_root = flags[0] if flags else (True, True)
    exists, members, new = bool(flags), members_of(session, publication), []
    for table in tables:
        _, listed, row_filter = members.get(table.relation.oid, _NO_MEMBER)
        # The updates of a table that logs whole rows fail unless all of its columns are published.
        needed = table.relation.columns if any(part.logs_whole_rows for part in table.parts) else table.columns
        if not has_all_changes or (table.root.is_partitioned and not is_via_root):
            cause = f"the publication {publication!r} leaves changes out."
            remedy = "Set another publication_name, or ask the administrator for:"
            sql = f"ALTER PUBLICATION {identifier(publication)} SET {_SETTINGS};"
            yield Failure(ConnectorError(cause, remedy, sql=sql, kind=ErrorKind.CONFIGURATION), [table.stream])
        elif row_filter or (listed and any(one.name not in listed and not one.is_generated for one in needed)):
            cause = f"the publication {publication!r} filters {table.relation.sql}."
            yield Failure(
                ConnectorError(cause, "Publish it with no filter or list.", kind=ErrorKind.CONFIGURATION),
                [table.stream],
            )
        elif table.relation.oid not in members:
            new.append(table)
    refused, why = [table for table in new if not table.root.is_owned], "only its owner may publish a table"
    kind: ErrorKind | None = ErrorKind.ACCESS_DENIED
    if owned := [table for table in new if table.root.is_owned]:
        try:
            with session.transaction("READ WRITE"):
                session.execute(_adding(publication, owned, exists) + (" COMMIT" if for_real else ""))
            exists |= for_real
        except ConnectorError as error:
            refused, why, kind = new, error.cause.rstrip("."), error.kind
    if refused:
        # The role cannot extend a publication that the administrator has made, so that one needs all the tables.
        sql = _adding(publication, refused if exists else new, exists)
        what = "it" if len(refused) == 1 else f"{len(refused):,} tables"
        failure = ConnectorError(
            f"the role cannot publish {what} ({why}).", "Ask the administrator for:", sql=sql, kind=kind
        )
        yield Failure(failure, [table.stream for table in refused])


def _adding(publication: str, tables: Sequence[LoggedTable], exists: bool) -> str:
    names = ", ".join(table.relation.sql for table in tables)
    if exists:
        return f"ALTER PUBLICATION {identifier(publication)} ADD TABLE {names};"
    return f"CREATE PUBLICATION {identifier(publication)} FOR TABLE {names} WITH {_SETTINGS};"
