"""The masks that a table's rows were loaded under, so that a new one reaches the rows that never come again."""

from dataclasses import dataclass, field, replace

from lakehouse_kit import ConnectorError
from lakehouse_kit.fields.masks import LEFT_OUT, mask_names
from lakehouse_kit.protocol.receipts import Status, digest
from target_lakehouse_delta.delta.layout import field_name
from target_lakehouse_delta.delta.request import CommitRequest
from target_lakehouse_delta.delta.table import Table, digest_mark

_ALL = "masks.all"  # one mark for the whole set, since each costs a look into the log
_TOP_LEVEL = "masks"  # a table of format 1 has this one instead, for the tap's masks of top-level fields alone
_NONE = 0  # some rows may have the source's own value
_TARGET = "target."


@dataclass(frozen=True)
class Masking:
    marks: dict[str, int] = field(default_factory=dict)
    #: The stored columns whose values were loaded under another mask than today's.
    outdated: list[str] = field(default_factory=list)


def compare(table: Table, request: CommitRequest) -> Masking:
    receipt = request.receipt
    if not receipt or receipt.masks is None:
        return Masking()
    wanted = {name: _number(mask) for name, mask in _masks(request).items()}
    # Only an extract that brings all rows again can make a mask hold for the whole table.
    settles = request.method == "overwrite" or (
        request.method == "upsert" and not receipt.resumes and receipt.status is not Status.PARTIAL
    )
    settled = 2 * _number(sorted(wanted.items()))
    whole, stored = settled + (not settles), table.mark(_ALL)
    if stored in (settled, whole):
        return Masking()
    # A table that is older than a kind of mark may well have been loaded under the same masks, so it adopts them.
    recorded = wanted if stored is not None else receipt.masks if table.mark(_TOP_LEVEL) is not None else None
    adopted = {name: wanted[name] for name in wanted if name not in (recorded or ())}
    marks = {_name(name): mask for name, mask in adopted.items()}
    if recorded is None:
        return Masking(marks | {_ALL: settled})
    columns = {column.name: _names(field_name(column), request) for column in table.schema}
    of_columns = {name for names in columns.values() for name in names}
    candidates = (wanted.keys() | {digest(field_name(column)) for column in table.schema}) - adopted.keys()
    candidates |= of_columns if stored is not None else set()
    changed = {name for name in candidates if (table.mark(_name(name)) or _NONE) != wanted.get(name, _NONE)}
    keys = [key for key in request.keys if not changed.isdisjoint(_names(key, request))]
    if request.method == "upsert" and keys and table.rows:
        if not request.rows:  # a change log closes its extract before it takes a new snapshot
            return Masking()
        raise ConnectorError(
            f"stream_maps now gives the key {keys[0]!r} other values, so the upsert would insert duplicates instead "
            "of updating rows.",
            "Replace the table with a snapshot (FULL_TABLE), or load into a new one without the tap's state.",
        )
    marks |= {_name(name): wanted.get(name, _NONE) if settles or name not in of_columns else _NONE for name in changed}
    new = changed & wanted.keys() if settles else set()
    outdated = {name for name in columns if not new.isdisjoint(columns[name])}
    if stored is None and request.method == "upsert":  # format 1 left the flattened columns of a hidden object
        flattened = (one for one in table.schema if digest(field_name(one)) not in wanted)
        gone = (one for one in flattened if field_name(one) not in request.declared.names)
        outdated |= {one.name for one in gone if is_left_out(field_name(one), replace(request, masks={}))}
    return Masking(marks | {_ALL: whole}, [name for name in columns if name in outdated])


def is_left_out(field: str, request: CommitRequest) -> bool:
    """Whether the selection or a stream map removes the field, or the object that it was flattened from."""
    masks = _masks(request)
    return any(masks.get(name) == digest(LEFT_OUT) for name in _names(field, request))


def _masks(request: CommitRequest) -> dict[str, str]:
    receipt, own = request.receipt, {_TARGET + name: mask for name, mask in request.masks.items()}
    return (receipt.masks or {}) | receipt.nested_masks | own if receipt else own


def _names(field: str, request: CommitRequest) -> list[str]:
    """The masks that would cover a field's column. One that is still sent was flattened only if flattening is on."""
    separators = [request.separator, request.receipt.separator if request.receipt else None]
    separators += [] if field in request.declared.names else ["__"]
    names = mask_names(field, filter(None, separators))
    return [*names, *(_TARGET + name for name in names)]


def _name(masked: str) -> str:
    return f"mask.{masked}"


def _number(value: object) -> int:
    return 1 + digest_mark(value)  # never _NONE
