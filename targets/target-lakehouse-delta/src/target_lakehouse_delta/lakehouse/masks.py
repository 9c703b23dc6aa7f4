"""The masks that a table's rows were loaded under, so that a new one reaches the rows that never come again."""

from dataclasses import dataclass, field

from lakehouse_kit import ConnectorError
from lakehouse_kit.receipts import Status, digest
from target_lakehouse_delta.lakehouse.delivery import Delivery
from target_lakehouse_delta.lakehouse.layout import field_name
from target_lakehouse_delta.lakehouse.table import Table, digest_mark

_ALL = "masks"  # one mark for the whole set, since each costs a look into the log
_NONE = 0  # some rows may have the source's own value


@dataclass(frozen=True)
class Masking:
    marks: dict[str, int] = field(default_factory=dict)
    #: The stored columns whose values were loaded under another mask than today's.
    outdated: list[str] = field(default_factory=list)


def compare(table: Table, delivery: Delivery) -> Masking:
    receipt = delivery.receipt
    if not receipt or receipt.masks is None:
        return Masking()
    wanted = {name: _number(mask) for name, mask in receipt.masks.items()}
    # Only an extract that brings all rows again can make a mask hold for the whole table.
    settles = delivery.method == "overwrite" or (
        delivery.method == "upsert" and not receipt.resumes and receipt.status is not Status.PARTIAL
    )
    settled = 2 * _number(sorted(wanted.items()))
    whole, stored = settled + (not settles), table.mark(_ALL)
    if stored in (settled, whole):
        return Masking()
    if stored is None:  # a table that is older than these marks may well have been loaded under the same masks
        return Masking({_ALL: settled} | {_name(name): wanted[name] for name in wanted})
    columns = {digest(field_name(column)): column.name for column in table.schema}
    changed = [name for name in columns | wanted if (table.mark(_name(name)) or _NONE) != wanted.get(name, _NONE)]
    if (
        delivery.method == "upsert"
        and (keys := [key for key in delivery.keys if digest(key) in changed])
        and table.rows
    ):
        if not delivery.rows:  # a change log closes its extract before it takes a new snapshot
            return Masking()
        raise ConnectorError(
            f"the tap's stream_maps now gives the key {keys[0]!r} other values, so each row would land beside its old "
            "self. Replace the table with a snapshot (FULL_TABLE), or load into a new one without the tap's state."
        )
    marks = {_name(name): wanted.get(name, _NONE) if settles or name not in columns else _NONE for name in changed}
    outdated = [columns[name] for name in changed if settles and name in wanted and name in columns]
    return Masking(marks | {_ALL: whole}, outdated)


def _name(masked: str) -> str:
    return f"mask.{masked}"


def _number(value: object) -> int:
    return 1 + digest_mark(value)  # never _NONE


def is_masked(field: str, delivery: Delivery) -> bool:
    return bool(delivery.receipt and digest(field) in (delivery.receipt.masks or ()))
