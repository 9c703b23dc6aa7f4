"""Makes the loads after `lakehouse restore` heal the table: they may neither leave a gap nor append a row twice."""

import shlex
from enum import IntEnum

from msgspec.structs import replace

from lakehouse_kit import ConnectorError, ErrorKind
from lakehouse_kit.config.meltano import is_under_meltano
from lakehouse_kit.protocol.receipts import Mode, Receipt, Stamp, Status
from target_lakehouse_delta.delta.metadata import Txn
from target_lakehouse_delta.delta.request import Load
from target_lakehouse_delta.delta.table import Table


class Stage(IntEnum):
    """How far a restored table is from whole. It is stored as `Txn.RESTORED`."""

    WHOLE = 0
    AWAITS_STATE = 1  # the tap's state may still be ahead of the table
    REREADING = 2  # the tap starts over, so it sends rows that the table has


def awaits_state(table: Table) -> bool:
    return table.metadata.get(Txn.RESTORED) == Stage.AWAITS_STATE


def describe_gap(table: Table) -> str:
    run = next((commit.before_run for commit in table.history() if commit.before_run), "RUN_ID")
    command = shlex.join(["lakehouse", "restore", ".".join(table.path.split("/")[1:]), "--before", run])
    command += "" if is_under_meltano() else " --state FILE"
    return f"{table.path} was restored, and the tap's state may be ahead of it (`{command}` sets it back)"


def check(load: Load, given: Stamp | None) -> Load:
    """Refuse a load that may skip what a restore has undone. `given` is the stamp of the tap's incoming state."""
    table, receipt = load.table, load.receipt
    if not table.metadata.get(Txn.RESTORED):
        return load
    has_all_rows = load.is_snapshot or load.method == "overwrite"
    has_no_state = receipt is not None and not (receipt.resumes or given)
    if awaits_state(table) and not (has_all_rows or has_no_state or load.settings.allow_gap):
        once = "" if receipt else ", with allow_gap: true for the stream, under streams, for that one run"
        remedy = f"Or run the tap without its state (meltano run --full-refresh){once}."
        raise ConnectorError(
            f"{describe_gap(table)}.", remedy, kind=ErrorKind.RELOAD_REQUIRED if receipt else ErrorKind.CONFIGURATION
        )
    is_done = receipt.status is Status.COMPLETE if receipt else load.final
    load = load.with_updates({Txn.RESTORED: Stage.WHOLE if is_done else Stage.REREADING})
    if has_all_rows or (receipt and receipt.mode is Mode.LOG):
        return load
    # As in a first run, an append compares with all stored rows, and an upsert clears the columns that are hidden.
    return replace(
        load, receipt=receipt and replace(receipt, resumes=False), drops_repeats=load.method == "append-only"
    )


def stand_in_receipt(load: Load) -> Receipt:
    """Describe a load with no receipt, so that its repeats can be dropped."""
    return Receipt(id="", mode=Mode.CHANGES, status=Status.RUNNING, replication_key=load.bookmark_field)


def with_own_columns(load: Load) -> Load:
    """Have the first rows of a table that a restore has emptied replace the columns that the undone run gave it."""
    table = load.table
    if load.rows and load.method in ("upsert", "append-only") and table.metadata.get(Txn.RESTORED) and not table.rows:
        return replace(load, method="overwrite", hard_delete=load.hard_delete and load.method == "upsert")
    return load
