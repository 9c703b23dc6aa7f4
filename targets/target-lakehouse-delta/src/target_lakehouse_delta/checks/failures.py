"""Words the errors of checks. They reach the log and the audit row, so they show keys and no other values."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from lakehouse_kit import ConnectorError, ErrorKind, excerpt
from lakehouse_kit.protocol.receipts import Mode
from lakehouse_kit.secrets import is_credential
from target_lakehouse_delta.arrow.widening import to_text
from target_lakehouse_delta.checks.conditions import UnknownColumnError
from target_lakehouse_delta.checks.load_view import LoadView
from target_lakehouse_delta.commit.actions import EarlyCommitError
from target_lakehouse_delta.delta.guards.restores import stand_in_receipt
from target_lakehouse_delta.delta.metadata import Origin
from target_lakehouse_delta.delta.request import Load

_SHOWN_KEYS = 3
_CAUSE_LENGTH = 1000  # leaves room for the remedy in the audit row


class RowCheck(Struct, frozen=True):
    """A check that single rows can fail."""

    label: str
    column: str | None = None  # if it is about just one


def rows_failed(
    load: Load, view: LoadView, failing: Sequence[tuple[RowCheck, pa.Array]], *, quarantines: bool
) -> ConnectorError:
    """`failing` has each check that failed, and which rows of the view fail it."""
    shown = [field for field in view.values.column_names if not (is_masked(load, field) or is_credential(field))]
    causes = (
        f"the check {check.label} failed for {describe_rows(is_failing.true_count)}{_examples(view, is_failing, shown)}"
        for check, is_failing in failing
    )
    cause = excerpt("; ".join(causes), _CAUSE_LENGTH)
    if any(pc.and_(is_failing, view.rows.is_stored).true_count for _, is_failing in failing):
        cause += ". The table has duplicates from earlier loads"
        remedy = "Remove them, as a snapshot of a corrected source does, or change the check."
    elif quarantines:
        remedy = "Too many rows depend on each other to quarantine some of them. Correct the source, or the check."
    else:
        is_log = load.receipt is not None and load.receipt.mode is Mode.LOG  # an event cannot be corrected
        first = "Change the check" if is_log else "Correct the source or the check"
        remedy = f"{first}, or set on_invalid: quarantine to load the other rows."
    return ConnectorError(f"{cause}.", remedy, kind=ErrorKind.DATA_REJECTED)


def too_few_rows(rows: int, minimum: int, rejected: int, *, is_early: bool) -> ConnectorError:
    cause = f"the check min_rows ({minimum:,}) failed: the load would leave {describe_rows(rows)}"
    if is_early:  # users see it only if the load breaks off before it has enough rows
        return EarlyCommitError(
            f"{cause} at its last checkpoint, so it keeps none of them.", "Run it again.", kind=ErrorKind.INCOMPLETE
        )
    return _count_error(cause, "Check the source. If it really has so few rows, lower min_rows.", rejected)


def shrinks_too_much(before: int, after: int, limit: float, rejected: int) -> ConnectorError:
    removed = f"{before - after:,} of {describe_rows(before)} ({(before - after) / before:.1%})"
    cause = f"the check max_shrink ({limit:g}) failed: the load would remove {removed}"
    return _count_error(cause, "Check the source. If they are really gone, raise max_shrink for one run.", rejected)


def _count_error(cause: str, remedy: str, rejected: int) -> ConnectorError:
    if rejected:
        remedy = "Run with on_invalid: fail to see why, and correct the source."
    return ConnectorError(
        f"{cause}, after rejecting {describe_rows(rejected)}." if rejected else f"{cause}.",
        remedy,
        kind=ErrorKind.DATA_REJECTED,
    )


def unknown_column(error: UnknownColumnError, columns: Iterable[str], *, is_inferred: bool) -> ConnectorError:
    names = {name.lower(): name for name in columns}
    similar = difflib.get_close_matches(error.name.lower(), names, n=1)
    remedies = [f"Did you mean {names[similar[0]]!r}?" if similar else "Correct the check, or remove it."]
    if error.check.startswith("rows"):
        remedies.append("Text goes in single quotes.")
    if is_inferred:
        remedies.append("If no record has had the field yet, give it a type under column_types.")
    cause = f"the check {error.check} names {error.name!r}, but the stream has no such column."
    return ConnectorError(cause, " ".join(remedies), kind=ErrorKind.CONFIGURATION)


def is_masked(load: Load, field: str) -> bool:
    """A column under `unnest` is masked with the object that held it, or with the parent's key that it copies."""
    masks = load.all_masks(load.receipt or stand_in_receipt(load))
    origin = Origin.of(load.declared.field(field)) if field in load.declared.names else None
    if origin and origin.kind == "parent_key":
        masks = replace(masks, unnested={field: [str(origin.path[0])]})
    return masks.hides(field)


def _examples(view: LoadView, is_failing: pa.Array, keys: Sequence[str]) -> str:
    """Name a few rows by their keys, or else by their places among the commit's rows."""
    positions = pc.indices_nonzero(is_failing)[:_SHOWN_KEYS].to_pylist()
    if keys:
        examples = [", ".join(f"{key}={_literal(view.values[key].slice(at, 1))}" for key in keys) for at in positions]
        examples = [f"({one})" if len(keys) > 1 else one for one in dict.fromkeys(examples)]
    else:
        first = view.rows.is_stored.true_count
        examples = [f"row {at - first + 1:,}" for at in positions if at >= first]
    lead = ", such as " if is_failing.true_count > len(positions) else ": "
    return lead + ", ".join(examples) if examples else ""


def _literal(value: pa.ChunkedArray) -> str:
    text = to_text(value.combine_chunks())[0].as_py()
    if text is None:
        return "null"
    return f"'{excerpt(text, 40)}'" if value.type == pa.string() else str(text)


def describe_rows(count: int) -> str:
    return f"{count:,} row" if count == 1 else f"{count:,} rows"
