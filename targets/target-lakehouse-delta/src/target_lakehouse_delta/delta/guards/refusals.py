"""Refuses the loads that would destroy good data or leave the table incomplete."""

from lakehouse_kit import DELETED_AT, ConnectorError
from lakehouse_kit.protocol.receipts import Proof, Status
from target_lakehouse_delta.delta.metadata import Txn, field_name
from target_lakehouse_delta.delta.request import CommitRequest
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


def refuse_changes_without_table(table: Table, request: CommitRequest) -> None:
    resumes = request.receipt and request.receipt.resumes
    if resumes and table.delta is None and request.declared.names and not request.settings.allow_gap:
        raise ConnectorError(
            f"the tap sends only what has changed since its last run, but there is no {table.path} with the rest.",
            "Run it without its state (meltano run --full-refresh), or set allow_gap: true under streams for one run.",
        )


def refuse_unknown_key(table: Table, request: CommitRequest) -> None:
    for key in set(request.keys) - set(map(field_name, table.schema)):
        if request.rows and table.rows:
            raise ConnectorError(
                f"{table.path} has no column for the key {key!r}, so its rows cannot be matched.",
                "Set key_properties to columns that it has, or give the stream another table under streams.",
            )
