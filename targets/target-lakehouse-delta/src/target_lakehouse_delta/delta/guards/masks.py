"""Records the masks that a table's rows were loaded under, so that a new one reaches rows that never come again."""

import dataclasses

from msgspec.structs import replace

from lakehouse_kit import ConnectorError, ErrorKind
from lakehouse_kit.protocol.receipts import Receipt, Status, digest
from target_lakehouse_delta.delta.metadata import ColumnMark, Txn, field_name, pack_mask_set, pack_masks
from target_lakehouse_delta.delta.request import Load


def check(load: Load, receipt: Receipt) -> Load:
    """Record the load's masks, and name the stored columns that it must clear."""
    if receipt.masks is None:
        return load
    stored, masks, is_upsert = load.table.metadata, load.all_masks(receipt), load.method in ("upsert", "history")
    is_full_read = not receipt.resumes and receipt.status is not Status.PARTIAL
    rereads_all = load.method == "overwrite" or (is_upsert and is_full_read)
    complete, wanted = (pack_mask_set(masks.rules, on_all_rows=on_all) for on_all in (True, rereads_all))
    if stored.has(complete) or stored.has(wanted):
        return load
    # A table that is older than a kind of mask may well have been loaded under today's, so it adopts them.
    is_older = stored.get(Txn.MASKS) is None
    if is_older and stored.get(Txn.FORMAT_1_MASKS) is None:
        return load.with_updates(pack_masks(masks.rules) | complete)
    adopted = {name: rule for name, rule in masks.rules.items() if is_older and name not in receipt.masks}
    columns = {field_name(column): column.name for column in load.table.schema if not ColumnMark.HISTORY.of(column)}
    known_to_format_1 = {*receipt.masks, *map(digest, columns)} - adopted.keys()

    def is_stored(name: str, rule: str | None) -> bool:
        return (is_older and name not in known_to_format_1) or stored.has_mask(name, rule)

    changes = masks.compare(columns, load.keys, is_stored, rereads_all=rereads_all)
    if is_upsert and changes.keys and load.table.rows:
        if not load.rows:  # a change log closes its extract before it takes a new snapshot
            return load
        if load.method == "history":
            raise ConnectorError(
                f"stream_maps now gives the key {changes.keys[0]!r} other values, so no row would match its versions.",
                "Load into a new table without the tap's state. Delete this one if its keys must not stay.",
                kind=ErrorKind.CONFIGURATION,
            )
        raise ConnectorError(
            f"stream_maps now gives the key {changes.keys[0]!r} other values, so the upsert would insert duplicates "
            "instead of updating rows.",
            "Replace the table with a snapshot (FULL_TABLE), or load into a new one without the tap's state.",
            kind=ErrorKind.CONFIGURATION,
        )
    to_clear = set(changes.to_clear)
    if is_older and is_upsert:  # format 1 left the flattened columns of an object that the tap hid
        of_tap = dataclasses.replace(masks, rules=receipt.masks | receipt.nested_masks)
        flattened = (field for field in columns if field not in masks.sent and digest(field) not in masks.rules)
        to_clear.update(filter(of_tap.leaves_out, flattened))
    load = replace(load, newly_hidden=[columns[field] for field in columns if field in to_clear])
    return load.with_updates(pack_masks(adopted | changes.to_record) | wanted)
