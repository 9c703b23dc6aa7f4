"""Reads one stream's rows, and proves as much as the database allows."""

from collections.abc import Generator
from contextlib import closing

import pyarrow as pa

from lakehouse_kit import ConnectorError, ErrorKind, JsonSchema, Message, ParallelReads, Proof, Report, Rows
from tap_sql.catalog import keys
from tap_sql.catalog.plan import Plan
from tap_sql.session import Session

Messages = Generator[Message, None, None]
Blocks = Generator[tuple[pa.RecordBatch, JsonSchema], None, None]


def read_table(
    session: Session, plan: Plan, since: str | None, proof: Proof, shards: ParallelReads, *, resumes: bool
) -> Messages:
    """Yield the rows that meet the condition `since`. `proof` is the most that the transaction allows."""
    stream, count = plan.stream, None
    yield Report(stream, resumes=resumes, proof=Proof.NONE if proof is Proof.NONE else Proof.END_SIGNAL)
    is_cut = plan.limit and _count_up_to(session, plan, since, plan.limit + 1) > plan.limit
    if not is_cut:  # before any row is sent, so that a failure holds no other stream's state back
        keys.check_values(session, plan, since)
        if proof is Proof.SOURCE_COUNT and not resumes:
            count = int(session.value(plan.select(plan.dialect.count, since)))
    yield Report(stream, source_rows=count, partial=bool(is_cut))
    if stream in shards:
        yield plan.schema_message(plan.converter(plan.columns).schema)
        rows, may_merge = (yield from shards.read(stream)), False
    else:
        # If rows have been added since they were found to be few enough, all of them are read.
        blocks = plan.read(session, plan.columns, since, limit=plan.limit if is_cut else None)
        if stream.limit:  # the kit stops at the first row, which would cost the session
            blocks = (block for block in list(blocks))
        rows, may_merge = yield from _send(plan, blocks)
    if count not in (None, rows):
        remedy = "Its query, view or filter must give the same rows twice."
        raise ConnectorError(
            f"the source counted {count:,} rows, but gave {rows:,}.", remedy, kind=ErrorKind.INCOMPLETE
        )
    if may_merge and not is_cut:
        keys.check_distinct(session, plan)


def _count_up_to(session: Session, plan: Plan, since: str | None, limit: int) -> int:
    first = f"({plan.subquery('1 AS one', since, limit=limit)}) capped"
    return int(session.value(plan.relation.prefix + plan.dialect.select(plan.dialect.count, first)))


def _send(plan: Plan, blocks: Blocks) -> Generator[Message, None, tuple[int, bool]]:
    """Return the number of rows, and whether the target might merge any. The first block decides the first schema."""
    rows, may_merge, declared = 0, False, None
    with closing(blocks):
        for batch, schema in blocks:
            if schema != declared:
                yield plan.schema_message(declared := schema)
            rows, may_merge = rows + len(batch), may_merge or keys.may_merge(plan, batch)
            yield Rows(plan.stream, batch)
    if declared is None:
        yield plan.schema_message(plan.converter(plan.columns).schema)
    return rows, may_merge
