"""The loads that would destroy good data. Each refusal names the setting that lifts it."""

from lakehouse_kit import DELETED_AT, ConnectorError
from lakehouse_kit.protocol.receipts import Proof, Status
from target_lakehouse_delta.delta.request import CommitRequest
from target_lakehouse_delta.delta.table import Table


def refuse_unproven_replacement(request: CommitRequest, old: int, new: int, unit: str, *, old_is_trial: bool) -> None:
    """`old` and `new` are sizes, in rows or bytes."""
    receipt = request.receipt
    if not old or old_is_trial:
        return
    if receipt and receipt.status is Status.PARTIAL:
        raise ConnectorError(
            "this is a capped trial run, and would replace a complete load.",
            "Remove the tap's cap, or send the trial to another table or uri.",
        )
    if request.settings.allow_shrink:
        return
    remedy = "If that is right, set allow_shrink: true for the stream, under streams."
    if not request.rows and request.rejected:
        raise ConnectorError(f"every record was invalid, which would leave nothing of {old:,} {unit}.", remedy)
    if receipt and not request.rows and receipt.source_rows is None and new < old:
        raise ConnectorError(
            f"the snapshot is empty and the source gave no count to prove it, but {old:,} {unit} are stored.", remedy
        )
    if not request.closed and new < old / 2:
        raise ConnectorError(f"{new:,} {unit} would replace {old:,}, and nothing says that the tap finished.", remedy)
    if receipt and receipt.proof is Proof.NONE and new < old / 2:
        raise ConnectorError(
            f"{new:,} {unit} would replace {old:,}, and nothing proves that the snapshot is whole.", remedy
        )


def refuse_unproven_overwrite(request: CommitRequest, table: Table, *, keeps_deleted_rows: bool = False) -> None:
    stored = table.rows
    if keeps_deleted_rows and DELETED_AT in table.schema.names:
        stored = sum(batch[0].null_count for batch in table.scan([DELETED_AT]))
    refuse_unproven_replacement(request, stored, request.rows, "rows", old_is_trial=bool(table.mark("trial")))


def refuse_changes_to_nothing(request: CommitRequest, table: Table) -> None:
    resumes = request.receipt is not None and request.receipt.resumes
    if resumes and table.delta is None and request.declared.names and not request.settings.allow_gap:
        raise ConnectorError(
            f"the tap sends only what has changed since its last run, but there is no {table.path} with the rest.",
            "Run it without its state (meltano run --full-refresh), or set allow_gap: true under streams for one run.",
        )
