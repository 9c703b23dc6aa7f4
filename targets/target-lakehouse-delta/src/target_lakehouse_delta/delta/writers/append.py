"""`append-only`: adds every row, whatever its key."""

from target_lakehouse_delta.delta.keys import KeyedRows
from target_lakehouse_delta.delta.writers.load import Load


def write(load: Load) -> None:
    if load.has_nothing_to_add:
        return
    load = load.with_request(keys=(), parents=[], hard_delete=False)
    rows = KeyedRows(load.request, load.plan(keep_stored=True))
    if rows.plan.widens:
        load.rewrite(rows)
    else:
        load.insert(rows)
