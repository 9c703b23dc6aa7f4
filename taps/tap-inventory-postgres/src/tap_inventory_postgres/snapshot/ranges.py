"""Finds out which tables can be read in parallel, and writes the SQL for their `ctid` ranges."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from lakehouse_kit import Partition, split
from tap_inventory_postgres.catalog.plan import Plan
from tap_inventory_postgres.catalog.relations import Relation
from tap_inventory_postgres.connection.session import Session, identifier

#: Older servers would scan the whole table for each range.
MIN_VERSION = 14

# A worker has a transaction of its own, in which the clock, and so any function, may give another result.
_UNREPEATABLE = re.compile(
    r'\b(now|today|tomorrow|yesterday|current_\w+|localtime\w*)\b|(\b(?!(and|or|not|in|any|all)\b)\w+|")\s*\(', re.I
)
# pg_table_size includes TOAST. Grants on columns do not cover `ctid`. COPY refuses a generated column, and before
# PostgreSQL 16 a partition can have one that its parent lacks.
_LEAVES = """
SELECT root::int8, c.oid::int8, n.nspname, c.relname, greatest(c.reltuples, 0)::int8,
    pg_relation_size(c.oid) / current_setting('block_size')::int, pg_table_size(c.oid),
    a.amname IS NOT DISTINCT FROM 'heap' AND has_table_privilege(root, 'SELECT') AND NOT row_security_active(root),
    has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT') AND NOT row_security_active(c.oid)
        AND NOT EXISTS (SELECT FROM pg_attribute own JOIN pg_attribute parent USING (attname)
            WHERE own.attrelid = c.oid AND parent.attrelid = root AND own.attgenerated <> parent.attgenerated)
FROM unnest(ARRAY[{oids}]::oid[]) AS root
CROSS JOIN LATERAL (SELECT root UNION SELECT relid::oid FROM pg_partition_tree(root)) AS tree(oid)
JOIN pg_class c ON c.oid = tree.oid JOIN pg_namespace n ON n.oid = c.relnamespace LEFT JOIN pg_am a ON a.oid = c.relam
WHERE c.relkind <> 'p' ORDER BY c.oid
"""


class Scan(NamedTuple):
    """One COPY of a shard."""

    source: str  # what follows COPY
    table: str
    oid: int


class Layout(NamedTuple):
    """How a table is stored."""

    leaves: list[tuple[Relation, Partition]]
    estimated_rows: int
    partitions: Sequence[int] = ()  # their oids, if they are read through their parent

    @property
    def size(self) -> int:
        return sum(partition.size for _, partition in self.leaves)

    def shards(self, plan: Plan, condition: str | None, count: int) -> list[list[Scan]]:
        def scan(leaf: int, start: int, end: int | None) -> Scan:
            relation = self.leaves[leaf][0]
            tests = [condition and f"({condition})", start and f"ctid >= '({start},0)'", end and f"ctid < '({end},0)'"]
            # No lock keeps a partition or a child table from being attached, and only the later shards would see it.
            if self.partitions:
                tests.append(f"tableoid = ANY('{{{','.join(map(str, self.partitions))}}}')")
            where = " AND ".join(test for test in tests if test)
            scanned = replace(relation, sql=f"ONLY {relation.sql}") if where and not self.partitions else relation
            source = replace(plan, relation=scanned).to_copy(where)
            return Scan(source, relation.sql, relation.oid)

        return [[scan(*one) for one in shard] for shard in split([partition for _, partition in self.leaves], count)]


def may_split(plan: Plan, condition: str | None) -> bool:
    """Whether the stream reads a whole table, or applies a filter that gives every worker the same rows."""
    relation, filters = plan.relation, plan.stream.where
    # With a filter, the server may skip partitions. Reading each one would cost it more.
    kinds = ("r", "m") if filters or condition else ("r", "m", "p")
    is_table = relation.kind in kinds and not relation.has_child_tables
    return is_table and not plan.limit and not any(map(_UNREPEATABLE.search, filters))


def layouts(session: Session, plans: Mapping[str, Plan]) -> dict[str, Layout]:
    """Return the layout of each table that can be read by ranges. The session must hold their locks."""
    rows = defaultdict(list)
    for root, *leaf in session.rows(_LEAVES.format(oids=", ".join(str(one.relation.oid) for one in plans.values()))):
        rows[root].append(leaf)
    found = {}
    for name, plan in plans.items():
        root, leaves = plan.relation, rows[plan.relation.oid]
        if not leaves:
            continue
        oids, schemas, tables, estimates, pages, sizes, has_ranges, is_readable = zip(*leaves, strict=True)
        if not all(has_ranges):
            continue
        if root.kind == "p" and all(is_readable):
            sqls = map(identifier, schemas, tables)
            relations = (replace(root, sql=sql, oid=oid, kind="r") for sql, oid in zip(sqls, oids, strict=True))
            found[name] = Layout(list(zip(relations, map(Partition, pages, sizes), strict=True)), sum(estimates))
        else:  # a role that may read only the parent gets the same range of each partition through it
            whole = Partition(max(pages), sum(sizes))
            found[name] = Layout([(root, whole)], sum(estimates), oids if root.kind == "p" else ())
    return found


def scans_whole_table(session: Session, plan: Plan, condition: str | None) -> bool:
    """Whether the server would read every page for the stream's filter anyway, and would use no index or subquery."""
    explain = f"SET LOCAL max_parallel_workers_per_gather = 0; EXPLAIN (FORMAT json) {plan.select('ctid', condition)}"
    node = session.value(explain)[0]["Plan"]
    return node["Node Type"] == "Seq Scan" and "Plans" not in node
