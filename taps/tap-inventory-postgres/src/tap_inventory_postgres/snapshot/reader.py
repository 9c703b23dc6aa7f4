"""Reads one plan's rows, and proves with a count that none is missing."""

from lakehouse_kit import ConnectorError, Report, Rows
from tap_inventory_postgres.catalog import keys
from tap_inventory_postgres.catalog.plan import Messages, Plan
from tap_inventory_postgres.connection.session import Session
from tap_inventory_postgres.snapshot.copy import copy
from tap_inventory_postgres.types.converter import Converter


def read_table(session: Session, plan: Plan, since: str | None = None) -> Messages:
    """Yield the rows that meet the condition `since`, or else all rows, which are counted first."""
    converter, rows, count, is_partial = Converter(plan.columns), 0, None, False
    yield (declared := plan.declare(converter.schema))
    if plan.limit:
        count = session.value(f"SELECT count(*) FROM ({plan.select('1', since)} LIMIT {plan.limit + 1}) AS capped")
        count, is_partial = (None, True) if count > plan.limit else (count, False)
    elif not since:
        count = session.value(plan.select("count(*)"))
    yield Report(plan.stream, source_rows=count, partial=is_partial, resumes=bool(since))
    if not is_partial:  # before any row is sent, so that the failure holds no other stream's state back
        keys.check_values(session, plan, since)
    for texts in copy(session, plan.to_copy(since), converter.csv_types):
        batch = converter.convert(texts)
        keys.check_block(plan, batch)
        if converter.schema != declared.schema:
            yield (declared := plan.declare(converter.schema))
        rows += len(batch)
        yield Rows(plan.stream, batch)
    if count not in (None, rows):
        remedy = "Its query, filter or foreign table must give the same rows twice."
        raise ConnectorError(f"the source counted {count:,} rows, but gave {rows:,}.", remedy)
