"""Records the masks that a table's rows were loaded under, so that a new one reaches rows that never come again."""

from dataclasses import replace

from lakehouse_kit import ConnectorError
from lakehouse_kit.fields.masks import LoadMasks
from lakehouse_kit.protocol.receipts import Status, digest
from target_lakehouse_delta.delta.metadata import Txn, Updates, field_name, pack_mask_set, pack_masks
from target_lakehouse_delta.delta.request import CommitRequest
from target_lakehouse_delta.delta.table import Table


def check(table: Table, request: CommitRequest) -> tuple[Updates, list[str]]:
    """Return the updates that record the request's masks, and the stored columns that it must clear."""
    receipt, stored, is_upsert = request.receipt, table.metadata, request.method == "upsert"
    if not receipt or receipt.masks is None:
        return {}, []
    masks = LoadMasks.of(receipt, request.masks, request.separator, request.declared.names)
    rereads_all = request.method == "overwrite" or (
        is_upsert and not receipt.resumes and receipt.status is not Status.PARTIAL
    )
    complete, wanted = (pack_mask_set(masks.rules, on_all_rows=on_all) for on_all in (True, rereads_all))
    if stored.has(complete) or stored.has(wanted):
        return {}, []
    # A table that is older than a kind of mask may well have been loaded under today's, so it adopts them.
    is_old = stored.get(Txn.MASKS) is None
    if is_old and stored.get(Txn.FORMAT_1_MASKS) is None:
        return pack_masks(masks.rules) | complete, []
    adopted = {name: rule for name, rule in masks.rules.items() if is_old and name not in receipt.masks}
    columns = {field_name(column): column.name for column in table.schema}
    known_to_format_1 = {*receipt.masks, *map(digest, columns)} - adopted.keys()

    def is_stored(name: str, rule: str | None) -> bool:
        return (is_old and name not in known_to_format_1) or stored.has_mask(name, rule)

    changes = masks.compare(columns, request.keys, is_stored, rereads_all=rereads_all)
    if is_upsert and changes.keys and table.rows:
        if not request.rows:  # a change log closes its extract before it takes a new snapshot
            return {}, []
        raise ConnectorError(
            f"stream_maps now gives the key {changes.keys[0]!r} other values, so the upsert would insert duplicates "
            "instead of updating rows.",
            "Replace the table with a snapshot (FULL_TABLE), or load into a new one without the tap's state.",
        )
    to_clear = set(changes.to_clear)
    if is_old and is_upsert:  # format 1 left the flattened columns of an object that the tap hid
        of_tap = replace(masks, rules=receipt.masks | receipt.nested_masks)
        flattened = (field for field in columns if field not in masks.sent and digest(field) not in masks.rules)
        to_clear.update(filter(of_tap.leaves_out, flattened))
    return pack_masks(adopted | changes.to_record) | wanted, [columns[field] for field in columns if field in to_clear]
