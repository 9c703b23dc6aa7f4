"""Finds what would make a read wrong with no error: row-level security, masks and encryption.

The catalog names only tables. For a view or a query, every object whose name stands in its text counts as read.
"""

from collections.abc import Sequence

from lakehouse_kit import ConnectorError, ErrorKind, classified_as
from tap_sql.dialects.mssql.queries import literal, quote, words
from tap_sql.relation import Column, Relation
from tap_sql.session import Session

_TABLE = "OBJECT_SCHEMA_NAME({0}), OBJECT_NAME({0})"
_POLICIES = f"""
SELECT {_TABLE.format("f.target_object_id")}, p.name
FROM sys.security_policies p JOIN sys.security_predicates f ON f.object_id = p.object_id
WHERE p.is_enabled = 1 AND f.predicate_type = 0
"""
# Before SQL Server 2022, UNMASK is granted only on a whole database, and the test of a column gives NULL.
_COLUMNS = f"""
SELECT {_TABLE.format("c.object_id")}, c.name, c.encryption_type FROM sys.columns c
WHERE c.encryption_type IS NOT NULL OR (c.is_masked = 1 AND COALESCE(
    HAS_PERMS_BY_NAME(
        QUOTENAME(OBJECT_SCHEMA_NAME(c.object_id)) + N'.' + QUOTENAME(OBJECT_NAME(c.object_id)),
        'OBJECT', 'UNMASK', c.name, 'COLUMN'),
    HAS_PERMS_BY_NAME(QUOTENAME(DB_NAME()), 'DATABASE', 'UNMASK'), 0) = 0)
"""
_COMPUTED = f"SELECT {_TABLE.format('object_id')}, name, definition FROM sys.computed_columns"
# The database's own collation may mind case, or be Turkish, in which the lower case of I is not i. In Azure SQL it may
# differ from the catalog's, and a UNION takes only one.
_DEFINITIONS = """
SELECT m.definition COLLATE DATABASE_DEFAULT FROM sys.objects o JOIN sys.sql_modules m ON m.object_id = o.object_id
WHERE o.type IN ('V', 'IF', 'TF', 'FN') AND o.name COLLATE Latin1_General_CI_AS IN ({names})
UNION ALL SELECT base_object_name FROM sys.synonyms WHERE name COLLATE Latin1_General_CI_AS IN ({names})
"""
_MAX_NAME_LENGTH = 128


class Protection:
    """What the role can see of a database's policies and protected columns."""

    def __init__(self, session: Session, user: str, *, checks_policies: bool) -> None:
        self._user = quote(user)
        self._policies = session.rows(_POLICIES) if checks_policies else []
        self._columns = session.rows(_COLUMNS)
        # A column that is computed from a masked one comes masked too, though the catalog does not say so.
        masked = {(schema, table, name.lower()) for schema, table, name, encryption in self._columns if not encryption}
        for schema, table, name, definition in session.rows(_COMPUTED) if masked else ():
            if any((schema, table, word) in masked for word in words(definition or "")):
                self._columns.append((schema, table, name, None))

    @classified_as(ErrorKind.ACCESS_DENIED)
    def check(self, session: Session, relation: Relation, columns: Sequence[Column], where: Sequence[str]) -> None:
        """Raise unless these columns of the relation would come whole and true."""
        is_table = relation.is_table
        own = set().union(*map(words, [*where, *([] if is_table else [relation.prefix + relation.sql])]))
        named = _with_definitions(session, own) if self._policies or self._columns else own

        def is_itself(schema: str, table: str) -> bool:
            return is_table and (schema, table) == (relation.schema, relation.table)

        for schema, table, policy in self._policies:
            if is_itself(schema, table) or table.lower() in named:
                raise ConnectorError(
                    f"the security policy {policy!r} may hide rows of {quote(schema, table)}.",
                    "If it lets this user see all rows, or all that you want, set allow_row_security.",
                )
        selected = {column.name for column in columns}
        for schema, table, name, encryption in self._columns:
            is_read = is_itself(schema, table) and name in selected
            # A filter works on the true values, so only a view or a query can pass a mask on.
            if not is_read and (is_table or table.lower() not in named or not named & {name.lower(), "*"}):
                continue
            avoid = "Deselect it" if is_table else "Use a query on its table that leaves it out"
            if encryption:
                cause = f"{quote(schema, table, name)} is Always Encrypted, and the tap has no key for it."
                raise ConnectorError(cause, f"{avoid}.")
            cause = f"{quote(schema, table, name)} is masked for this user, so its values would be false."
            raise ConnectorError(cause, f"{avoid}, or ask for:", sql=f"GRANT UNMASK TO {self._user};")


def _with_definitions(session: Session, names: set[str]) -> set[str]:
    """Add the words of each view, function and synonym that is named, and so on."""
    found, new = set(names), names
    while listed := ", ".join(literal(name) for name in sorted(new) if len(name) <= _MAX_NAME_LENGTH):
        texts = (text for (text,) in session.rows(_DEFINITIONS.format(names=listed)) if text)
        new = set().union(*map(words, texts)) - found
        found |= new
    return found
