"""`overwrite`: replaces the table's rows. Under `hard_delete: false`, those that are gone stay as soft deletes."""

import pyarrow as pa

from lakehouse_kit import DELETED_AT
from target_lakehouse_delta.arrow.timestamps import TIMESTAMP
from target_lakehouse_delta.delta.guards import refusals
from target_lakehouse_delta.delta.keys import KeyedRows
from target_lakehouse_delta.delta.metadata import Txn
from target_lakehouse_delta.delta.writers.load import Load


def write(load: Load) -> None:
    request, keeps_deleted_rows = load.request, _keeps_deleted_rows(load)
    refusals.refuse_unproven_overwrite(load.table, request, keeps_deleted_rows=keeps_deleted_rows)
    if keeps_deleted_rows:
        declared = request.declared
        declared = declared if DELETED_AT in declared.names else declared.append(pa.field(DELETED_AT, TIMESTAMP))
        load = load.with_request(keys=request.keys or request.soft_delete_keys, declared=declared)
        rows = KeyedRows(load.request, load.plan(keep_stored=True), keeps_duplicates=bool(request.receipt))
        load.rewrite(rows, soft_delete=True)
    else:
        # With no rows, an inferred schema says nothing about the columns.
        load.insert(KeyedRows(request, load.plan(keep_stored=request.inferred and not request.rows)), overwrite=True)


def _keeps_deleted_rows(load: Load) -> bool:
    """A closed version keeps them, and so does a snapshot of a table that has soft deletes."""
    request, table = load.request, load.table
    if request.version is not None:
        return not request.hard_delete
    has_soft_deletes = bool(request.soft_delete_keys and request.receipt) and DELETED_AT in table.schema.names
    return has_soft_deletes and not (load.is_new_source or table.metadata.get(Txn.CAPPED))
