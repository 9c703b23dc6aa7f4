"""Refuses the loads that would destroy good data or leave the table incomplete."""

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_kit import DELETED_AT, ConnectorError, ErrorKind
from lakehouse_kit.protocol.receipts import Proof, Receipt, Status
from target_lakehouse_delta.arrow.timestamps import parse_or_null
from target_lakehouse_delta.arrow.widening import convert
from target_lakehouse_delta.delta.keys import ONLY_CURRENT
from target_lakehouse_delta.delta.metadata import IS_CURRENT, Txn, field_name
from target_lakehouse_delta.delta.request import CommitRequest, Load
from target_lakehouse_delta.delta.table import Table
from target_lakehouse_delta.remedies import use_receipts


def refuse_history_table(table: Table, request: CommitRequest) -> None:
    """Only `load_method: history` writes to a history table, unless the user lets a snapshot replace it."""
    if not table.is_history_table or request.method == "history":
        return
    is_undone = table.metadata.get(Txn.RESTORED) and not table.rows  # to before its first load
    if not (
        request.method == "overwrite" and (is_undone or (request.settings.allow_drop_history and request.is_snapshot))
    ):
        raise ConnectorError(
            f"{table.path} is a history table, and this load ({request.method}) would damage its versions.",
            "Set load_method: history for the stream, or give it another table, under streams. To delete the history, "
            "load a snapshot with allow_drop_history: true there, for one run.",
            kind=ErrorKind.CONFIGURATION,
        )


def refuse_unproven_overwrite(table: Table, request: CommitRequest, new: int) -> None:
    """`new` is the number of rows that would replace the table's, or its current versions."""
    refuse_history_table(table, request)
    if request.is_child:
        return
    stored = table.rows
    if table.is_history_table:
        stored = sum(map(len, table.scan([IS_CURRENT], ONLY_CURRENT)))
    elif keeps_deleted_rows(table, request) and DELETED_AT in table.schema.names:
        stored = sum(times.null_count for times in table.values(DELETED_AT))
    if request.closed:
        if not table.metadata.get(Txn.CAPPED):
            refuse_unproven_replacement(request, stored, new, "rows")
        return
    # A tap that has crashed, or that sends only what is new, looks like a source that has shrunk. No setting can tell.
    if new < stored:
        cause = f"{new:,} rows would replace {stored:,}, and nothing says that the tap sent all rows."
    elif stored and _starts_after_table(table, request):
        cause = f"the table has rows with an earlier {request.bookmark_field!r} than any that came, so the tap may "
        cause += "have sent only what is new, and load_method: overwrite would keep only that."
    else:
        return
    raise ConnectorError(cause, f"{use_receipts()}, and unset load_method.", kind=ErrorKind.CONFIGURATION)


def replaces_all_rows(table: Table, request: CommitRequest) -> bool:
    return request.method == "overwrite" and not keeps_deleted_rows(table, request)


def keeps_deleted_rows(table: Table, request: CommitRequest) -> bool:
    """Whether an overwrite keeps the rows that are gone, as soft deletes."""
    if table.is_history_table:
        return False
    if request.is_child:
        return bool(request.soft_delete_keys)
    if request.version is not None:  # ACTIVATE_VERSION
        return not request.hard_delete
    has_soft_deletes = bool(request.soft_delete_keys and request.receipt) and DELETED_AT in table.schema.names
    return has_soft_deletes and not table.metadata.get(Txn.CAPPED)


def _starts_after_table(table: Table, request: CommitRequest) -> bool:
    """Whether the table has an earlier value of the stream's replication key than all of the request's rows."""
    field = request.bookmark_field
    for column in (column for column in table.schema if field_name(column) == field):
        sent = [_comparable(block.load()[field], column.type) for block in request.blocks if field in block.filled]
        if sent and all(values is not None for values in sent):
            earliest = pc.min(pa.chunked_array(sent))
            return any(pc.less(values, earliest).true_count for values in table.values(column.name))
    return False


def _comparable(sent: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """Return values that compare with a stored column's. Text that would widen a column of times still has times."""
    return parse_or_null(sent) if sent.type == pa.string() and pa.types.is_temporal(kind) else convert(sent, kind)


def refuse_unproven_replacement(request: CommitRequest, old: int, new: int, unit: str) -> None:
    """`old` and `new` are sizes, in rows or bytes."""
    receipt = request.receipt
    if old and receipt and receipt.status is Status.PARTIAL:
        raise ConnectorError(
            "this is a capped run, and would replace a complete load.",
            "Remove the tap's cap, or send the run to another table or uri.",
            kind=ErrorKind.CONFIGURATION,
        )
    if not old or request.settings.allow_shrink:
        return
    remedy = "Check the source. If it really has no more rows, set allow_shrink: true under streams, for one run."
    has_own_limit = request.settings.checks is not None and request.settings.checks.max_shrink is not None
    if not request.rows and request.rejected:
        remedy = "See the reasons in the table of rejected records, and correct the source or its schema."
        cause = f"every record was invalid, which would leave nothing of {old:,} {unit}."
    elif receipt and not request.rows and receipt.source_rows is None and new < old:
        cause = f"the snapshot is empty and the source gave no count to prove it, but {old:,} {unit} are stored."
    elif not request.closed and new < old / 2:  # only a file comes here
        cause = f"{new:,} {unit} would replace {old:,}, and nothing says that the tap finished."
        remedy = f"{use_receipts()}, or put {{run_id}} in the file's path."
    elif receipt and receipt.proof is Proof.NONE and new < old / 2 and not has_own_limit:
        cause = f"{new:,} {unit} would replace {old:,}, and nothing proves that the snapshot is whole."
    else:
        return
    raise ConnectorError(cause, remedy, kind=ErrorKind.DATA_REJECTED)


def refuse_changes_without_table(load: Load, receipt: Receipt) -> None:
    if receipt.resumes and load.table.delta is None and load.declared.names and not load.settings.allow_gap:
        raise ConnectorError(
            f"the tap sends only what has changed since its last run, but there is no {load.table.path} with the rest.",
            "Run it without its state (meltano run --full-refresh), or set allow_gap: true under streams for one run.",
            kind=ErrorKind.RELOAD_REQUIRED,
        )


def refuse_unknown_key(load: Load) -> None:
    for key in set(load.keys) - set(map(field_name, load.table.schema)):
        if load.rows and load.table.rows:
            raise ConnectorError(
                f"{load.table.path} has no column for the key {key!r}, so its rows cannot be matched.",
                "Set key_properties to unique columns that it has, or give the stream another table under streams.",
                kind=ErrorKind.CONFIGURATION,
            )
