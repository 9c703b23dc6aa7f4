"""Refuses the loads that would destroy good data or leave the table incomplete."""

from lakehouse_kit import DELETED_AT, ConnectorError
from lakehouse_kit.protocol.receipts import Proof, Receipt, Status
from target_lakehouse_delta.delta.metadata import Txn, field_name
from target_lakehouse_delta.delta.request import CommitRequest, Load
from target_lakehouse_delta.delta.table import Table


def refuse_unproven_overwrite(table: Table, request: CommitRequest, *, keeps_deleted_rows: bool = False) -> None:
    stored = table.rows
    if keeps_deleted_rows and DELETED_AT in table.schema.names:
        stored = sum(times.null_count for times in table.values(DELETED_AT))
    if not table.metadata.get(Txn.CAPPED):
        refuse_unproven_replacement(request, stored, request.rows, "rows")


def refuse_unproven_replacement(request: CommitRequest, old: int, new: int, unit: str) -> None:
    """`old` and `new` are sizes, in rows or bytes."""
    receipt = request.receipt
    if old and receipt and receipt.status is Status.PARTIAL:
        raise ConnectorError(
            "this is a capped run, and would replace a complete load.",
            "Remove the tap's cap, or send the run to another table or uri.",
        )
    if not old or request.settings.allow_shrink:
        return
    if not request.rows and request.rejected:
        cause = f"every record was invalid, which would leave nothing of {old:,} {unit}."
    elif receipt and not request.rows and receipt.source_rows is None and new < old:
        cause = f"the snapshot is empty and the source gave no count to prove it, but {old:,} {unit} are stored."
    elif not request.closed and new < old / 2:
        cause = f"{new:,} {unit} would replace {old:,}, and nothing says that the tap finished."
    elif receipt and receipt.proof is Proof.NONE and new < old / 2:
        cause = f"{new:,} {unit} would replace {old:,}, and nothing proves that the snapshot is whole."
    else:
        return
    raise ConnectorError(cause, "If that is right, set allow_shrink: true for the stream, under streams.")


def refuse_changes_without_table(load: Load, receipt: Receipt) -> None:
    if receipt.resumes and load.table.delta is None and load.declared.names and not load.settings.allow_gap:
        raise ConnectorError(
            f"the tap sends only what has changed since its last run, but there is no {load.table.path} with the rest.",
            "Run it without its state (meltano run --full-refresh), or set allow_gap: true under streams for one run.",
        )


def refuse_unknown_key(load: Load) -> None:
    for key in set(load.keys) - set(map(field_name, load.table.schema)):
        if load.rows and load.table.rows:
            raise ConnectorError(
                f"{load.table.path} has no column for the key {key!r}, so its rows cannot be matched.",
                "Set key_properties to columns that it has, or give the stream another table under streams.",
            )
