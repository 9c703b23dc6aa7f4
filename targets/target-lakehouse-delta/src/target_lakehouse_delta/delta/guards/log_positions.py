"""Lands the events of a `log` stream exactly once: the table itself records each partition's stored positions."""

from itertools import groupby
from operator import attrgetter

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from lakehouse_kit import ConnectorError, ErrorKind, excerpt
from lakehouse_kit.protocol.receipts import Receipt
from target_lakehouse_delta.arrow.widening import to_text
from target_lakehouse_delta.delta.guards import lost_rows
from target_lakehouse_delta.delta.metadata import Metadata, Span, Txn, field_name, pack_epoch, pack_positions
from target_lakehouse_delta.delta.request import Load
from target_lakehouse_delta.delta.table import Table, quoted
from target_lakehouse_delta.storage.spool import Block

_REMEDY = "Give the stream a new table under streams, and run the tap without its state."


def find_gap(stored: Metadata, receipt: Receipt) -> str | None:
    """Describe the events that lie between the table and a tap that has no bookmark. Only the table can tell."""
    epoch = receipt.epoch or ""
    for partition, end in receipt.ends.items():
        if (span := stored.span(epoch, partition)) and span.last > end:
            raise ConnectorError(
                f"partition {partition} now ends at {end:,}, but the table has it up to {span.last:,}, so new "
                "events would be taken for repeats.",
                _REMEDY,
                kind=ErrorKind.CONFIGURATION,
            )
    if receipt.starts and stored.get(Txn.EPOCH) is not None and not stored.has(pack_epoch(epoch)):
        return (
            f"the tap had no bookmark, and its source ({epoch}) was recreated or is another than the "
            "table's, which may lack the last events of the old one"
        )
    missing = "; ".join(
        f"no rows of partition {partition}, {first:,} to {start - 1:,}"
        for partition, start in sorted(receipt.starts.items())
        if (first := stored.next_position(epoch, partition)) is not None and first < start
    )
    gap = f"the tap had no bookmark, and started past the table's last events ({excerpt(missing, 900)})"
    return gap if missing else None


def drop_stored_events(load: Load, receipt: Receipt) -> Load:
    """Keep only the rows that the table lacks, and record their positions."""
    table, stored, epoch = load.table, load.table.metadata, receipt.epoch or ""
    blocks, spans = list[Block](), dict[str, Span]()
    # The rows of one event share a position. They never straddle a checkpoint, so repeats are sought only across one.
    for _, since_checkpoint in groupby(load.blocks, attrgetter("tag")):
        at_checkpoint = spans.copy()
        for block in since_checkpoint:
            batch = block.load()
            partitions, sequences = _positions(batch, block.filled, receipt)
            is_new = pa.repeat(False, len(batch))
            for partition in pc.unique(partitions).to_pylist():
                here = pc.equal(partitions, partition)
                low, high = pc.min_max(sequences.filter(here)).as_py().values()
                known = at_checkpoint.get(partition) or stored.span(epoch, partition)
                if known and low < known.first:
                    raise ConnectorError(
                        f"partition {partition} starts at {low:,}, before the table's first stored position, "
                        f"{known.first:,}, so these rows cannot be told from repeats.",
                        _REMEDY,
                        kind=ErrorKind.CONFIGURATION,
                    )
                is_new = pc.or_(is_new, pc.and_(here, pc.greater(sequences, known.last)) if known else here)
                first, last = spans.get(partition) or known or (low, high)
                spans[partition] = Span(min(first, low), max(last, high))
            if is_new.true_count:
                blocks.append(block if is_new.true_count == len(batch) else load.spool.put(batch.filter(is_new)))

    last_events = {(name, span.last) for name in {*spans, *receipt.reached} if (span := stored.span(epoch, name))}
    if _has_lost_events(table, receipt, last_events):
        raise ConnectorError(
            f"{table.path} was restored or replaced since its positions were stored, so it is unknown which "
            "events it has.",
            "Restore it to its last load, or load into a new table without the tap's state.",
            kind=ErrorKind.CONFIGURATION,
        )
    updates = {Txn.HOLDS_EVENTS: 1, **pack_epoch(epoch)}
    for partition, span in spans.items():
        updates |= pack_positions(epoch, partition, first=span.first, last=span.last)
    for partition, last in receipt.reached.items():
        if partition not in spans and stored.next_position(epoch, partition) is None:
            updates |= pack_positions(epoch, partition, next=last + 1)
    return replace(load, blocks=blocks).with_updates(updates)


def _positions(batch: pa.RecordBatch, filled: frozenset[str], receipt: Receipt) -> tuple[pa.Array, pa.Array]:
    partition, sequence = receipt.partition_column, receipt.sequence_column
    if not filled >= {partition, sequence} or batch[sequence].type != pa.int64():
        raise ConnectorError(
            f"its rows lack {partition!r}, or whole numbers in {sequence!r}.",
            "Keep both columns in stream maps.",
            kind=ErrorKind.CONFIGURATION,
        )
    return to_text(batch[partition]), batch[sequence]


def _has_lost_events(table: Table, receipt: Receipt, last_events: set[tuple[str, int]]) -> bool:
    """A RESTORE or an overwrite takes rows away, but leaves their positions."""
    stored, columns = table.metadata, {field_name(column): column for column in table.schema}
    partition, sequence = columns.get(receipt.partition_column or ""), columns.get(receipt.sequence_column or "")
    if not stored.get(Txn.HOLDS_EVENTS):
        return sequence is not None and bool(table.rows)
    if not (last_events or stored.has(pack_epoch(receipt.epoch or ""))):  # it is another log
        return False
    if (since := lost_rows.since_last_events(table)) in ("unchanged", "restored"):
        return since == "restored"
    missing = set(last_events)
    if missing and partition and sequence and pa.types.is_integer(sequence.type):
        predicate = f"{quoted(sequence.name)} IN ({', '.join(str(last) for _, last in missing)})"
        for batch in table.scan([partition.name, sequence.name], predicate):
            missing -= set(zip(to_text(batch[0]).to_pylist(), batch[1].to_pylist(), strict=True))
    if last_events and not missing:
        return False
    if since == "overwritten" or lost_rows.has_only_older_files(table, stored.get(Txn.WRITTEN_AT)):
        return True
    # Retention deletes the earlier events first, so a partition that has those but not its last one was restored.
    names = {name for name, _ in missing}
    present = table.values(partition.name) if partition and names else ()
    return any(not names.isdisjoint(pc.unique(to_text(values)).to_pylist()) for values in present)
