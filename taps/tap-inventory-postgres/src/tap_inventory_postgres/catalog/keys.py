"""Checks that a stream's key identifies a row in the lakehouse, as it does in the database."""

from collections import Counter
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_kit import ConnectorError, ErrorKind
from lakehouse_kit.sql.keys import OTHER_KEY, bad_key_error, needs_check, refuse_respelled_maps
from tap_inventory_postgres.catalog.plan import Plan
from tap_inventory_postgres.connection.session import Session, identifier
from tap_inventory_postgres.types.columns import CITEXT, MAX_DIGITS, UNCONSTRAINED_NUMERIC, Column

# The target compares these by value, and citext without regard to case. All else it compares as printed.
_MATCHED_BY_TARGET = ("float", "numeric", "citext")
_NONDETERMINISTIC = """
SELECT collname FROM pg_collation WHERE NOT collisdeterministic AND (
    CASE WHEN pg_collation_is_visible(oid) THEN '' ELSE collnamespace::regnamespace::text || '.' END
    || quote_ident(collname)) COLLATE "C" = (
    SELECT pg_collation_for(key::text) FROM (SELECT) AS one LEFT JOIN ({keys} LIMIT 0) AS keys(key) ON true)
"""


def check_values(session: Session, plan: Plan, among: str | None = None) -> None:
    """Raise if the keys of the rows `among` are null or not unique. What the database enforces costs no query."""
    if not needs_check(plan.stream, plan.relation, plan):
        return
    _refuse_nulls_and_duplicates(session, plan, among)
    if plan.is_upserted and any(one.type is CITEXT for one in plan.key_columns):
        _refuse_case_clashes(session, plan)


def numeric_keys(plan: Plan) -> list[str]:
    """The key columns whose values `check_block` has to see."""
    return [column.name for column in plan.key_columns if plan.is_upserted and column.type is UNCONSTRAINED_NUMERIC]


def check_block(numeric_keys: Sequence[str], block: pa.RecordBatch) -> None:
    """Raise if an unconstrained numeric key has fractions but fits no decimal: as text, 1.0 and 1.00 would differ."""
    for name in numeric_keys:
        values = block[name]
        if pc.any(pc.match_substring(values, ".")).as_py():
            whole, fraction = (pc.replace_substring_regex(values, rest, "") for rest in (r"^-?0?|\..*", r"^[^.]*\.?"))
            digits = sum(pc.max(pc.binary_length(part)).as_py() for part in (whole, fraction))
            if digits > MAX_DIGITS or pc.any(pc.match_substring_regex(values, "NaN|Infinity")).as_py():
                raise ConnectorError(
                    f"its numeric key {name!r} has fractions, and also NaN, an infinity or over "
                    f"{MAX_DIGITS} digits, so an upsert cannot match equal keys.",
                    OTHER_KEY,
                    kind=ErrorKind.DATA_REJECTED,
                )


def check_canonical(session: Session, plan: Plan) -> None:
    """For INCREMENTAL: raise if an update can leave a key equal but printed differently, which would add a row.

    The change log reports such an update as a delete and an insert, and a snapshot replaces all rows.
    """
    for column in plan.key_columns:
        if column.type is CITEXT:
            refuse_respelled_maps(plan.stream, plan.key, column.name, "citext", "lower")
        collation_sql = _NONDETERMINISTIC.format(keys=plan.select(identifier(column.name)))
        if not (column.type.is_canonical or column.type.family in _MATCHED_BY_TARGET):
            cause = f"is {column.sql_type}"
        elif column.type.family == "text" and (collation := session.value(collation_sql)):
            cause = f"has the nondeterministic collation {collation!r}"
        else:
            continue
        raise ConnectorError(
            f"its key column {column.name!r} {cause}, so equal keys can be spelled differently, and INCREMENTAL would "
            "store one row twice.",
            "Name another key in primary_keys, under streams, or use LOG_BASED or FULL_TABLE.",
            kind=ErrorKind.CONFIGURATION,
        )


def _refuse_nulls_and_duplicates(session: Session, plan: Plan, among: str | None) -> None:
    key = ", ".join(_as_compared(plan, column) for column in plan.key_columns)
    is_null = " OR ".join(f"{identifier(one.name)} IS NULL" for one in plan.key_columns if not one.is_not_null)
    may_repeat = not plan.relation.proves_unique(plan.key) or (
        plan.is_upserted and any(_has_local_time(plan, column) for column in plan.key_columns)
    )
    if may_repeat and not among:  # one scan finds both faults
        has_null = f"bool_or({is_null or 'false'})"
        found = session.value(f"{plan.select(has_null)} GROUP BY {key} HAVING count(*) > 1 OR {has_null} LIMIT 1")
    else:
        found = session.value(f"{plan.select('true', among, is_null)} LIMIT 1") if is_null else None
        if may_repeat and found is None:
            sharing = plan.select("false", f"({key}) IN ({plan.select(key, among)})")
            found = session.value(f"{sharing} GROUP BY {key} HAVING count(*) > 1 LIMIT 1")
    if found is not None:
        raise bad_key_error(plan, has_null=found)


def _has_local_time(plan: Plan, column: Column) -> bool:
    """In an hour that the zone skips, two naive timestamps mean one instant."""
    return plan.zone != "UTC" and column.type.family == "timestamp"


def _as_compared(plan: Plan, column: Column) -> str:
    if column.type is CITEXT:  # its own `=` may be in a schema off the search path
        return f"lower({identifier(column.name)}::text)"
    return identifier(column.name) + ("::timestamptz" if _has_local_time(plan, column) else "")


def _refuse_case_clashes(session: Session, plan: Plan) -> None:
    """citext follows the database's locale. In the C locale, É and é are two keys, which the target would merge."""
    if session.server_encoding == "UTF8" and session.value("SELECT lower('É') = 'é'"):
        return
    folded = [column.type is CITEXT for column in plan.key_columns]
    texts = [f"{identifier(column)}::text" for column in plan.key]
    tests = (rf"{text} ~ E'[^\\x01-\\x7f]'" for text, is_folded in zip(texts, folded, strict=True) if is_folded)
    counts = Counter(
        tuple(value.lower() if is_folded else value for value, is_folded in zip(row, folded, strict=True))
        for row in session.rows(plan.select(", ".join(texts), " OR ".join(tests)))
    )
    if any(count > 1 for count in counts.values()):
        raise ConnectorError(
            f"two values of its citext key {list(plan.key)} differ only in the case of a letter outside ASCII. The "
            "database's locale keeps them apart, but an upsert would keep only one.",
            OTHER_KEY,
            kind=ErrorKind.DATA_REJECTED,
        )
