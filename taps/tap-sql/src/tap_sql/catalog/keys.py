"""Checks that a stream's key identifies a row in the lakehouse, as it does in the database."""

from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_kit import ConnectorError, ErrorKind
from lakehouse_kit.sql.keys import OTHER_KEY, bad_key_error, needs_check, refuse_respelled_maps
from tap_sql.catalog.plan import Plan
from tap_sql.session import Session


def check_maps(plan: Plan) -> None:
    for name, (ignores_case, ignores_spaces) in plan.comparisons.items():
        kind = "case-insensitive" if ignores_case else "space-padded"
        calls = ["lower"] * ignores_case + ["rstrip"] * ignores_spaces
        refuse_respelled_maps(plan.stream, plan.key, name, kind, *calls)


def check_values(session: Session, plan: Plan, among: str | None) -> None:
    """Raise if a key is null in the rows `among`, or is not unique. What the database enforces costs no query."""
    if not needs_check(plan.stream, plan.relation, plan):
        return
    dialect = plan.dialect
    is_null = " OR ".join(f"{dialect.quote(one.name)} IS NULL" for one in plan.key_columns if not one.is_not_null)
    if is_null and session.rows(plan.select("1", among, is_null, limit=1)):
        raise bad_key_error(plan, has_null=True)
    if not plan.relation.proves_unique(plan.key):
        groups = f"{plan.subquery(f'{dialect.count} AS n')} GROUP BY {', '.join(map(dialect.quote, plan.key))}"
        if session.rows(plan.relation.prefix + dialect.select("1", f"({groups}) g", "n > 1", 1)):
            raise bad_key_error(plan, has_null=False)


def may_merge(plan: Plan, batch: pa.RecordBatch) -> bool:
    """Whether the target may take one of these rows for another that the database keeps apart from it."""
    return plan.is_upserted and len(_doubtful(plan, batch)) > 0


def check_distinct(session: Session, plan: Plan) -> None:
    """Raise if two keys become one as the target compares them. It reads the keys of all rows."""
    blocks = [_as_compared(plan, _doubtful(plan, batch)) for batch, _ in plan.read(session, plan.key_columns)]
    keys = pa.concat_tables(blocks) if blocks else None
    if keys and len(keys.group_by(keys.column_names, use_threads=False).aggregate([])) < len(keys):
        raise ConnectorError(
            f"two values of its key {list(plan.key)} differ only in their type, in how a time is written, or in the "
            "case of a letter outside ASCII. The database keeps them apart, but an upsert would keep only one.",
            OTHER_KEY,
            kind=ErrorKind.DATA_REJECTED,
        )


def _doubtful(plan: Plan, batch: pa.RecordBatch) -> pa.RecordBatch:
    """A collation counts as ignoring case if it does so for all of ASCII. Each has its own rules for other letters."""
    if not all(column.type.keeps_distinct for column in plan.key_columns):
        return batch
    texts = (batch[name].cast(pa.string()) for name, one in plan.comparisons.items() if one.ignores_case)
    tests = [pc.invert(pc.string_is_ascii(text)) for text in texts]
    return batch.filter(reduce(pc.or_, tests)) if tests else batch[:0]


def _as_compared(plan: Plan, batch: pa.RecordBatch) -> pa.Table:
    columns = {name: batch[name].cast(pa.string()) for name in batch.schema.names}
    return pa.table(columns | {name: one.normalized(columns[name]) for name, one in plan.comparisons.items()})
