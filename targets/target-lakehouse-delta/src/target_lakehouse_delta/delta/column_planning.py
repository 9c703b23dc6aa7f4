"""Chooses one column's type, from the load's values, the stored column and `column_types`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from lakehouse_kit import ConnectorError, ErrorKind
from target_lakehouse_delta.arrow import column_types, iso_text, widening
from target_lakehouse_delta.arrow.iso_text import TextFormat
from target_lakehouse_delta.arrow.timestamps import TIMESTAMP
from target_lakehouse_delta.delta.metadata import ColumnMark, text_format, with_text_format
from target_lakehouse_delta.storage.spool import Block

StoredValues = Callable[[str], Iterable[pa.Array]]
_TEXT = pa.string()


class SentField(msgspec.Struct, frozen=True):
    """One field of a load's rows."""

    name: str
    blocks: Sequence[Block]
    kinds: frozenset[pa.DataType]  # of the blocks in which it has a value
    is_key: bool
    is_declared: bool  # a SCHEMA gives its type
    iso_format: TextFormat | None = None  # if its type is inferred, and all its text is dates or all timestamps

    def values(self) -> Iterator[pa.Array]:
        return (block.load().column(self.name) for block in self.blocks if self.name in block.filled)

    def takes(self, written: TextFormat) -> bool:
        """Whether a column with this format can take the field's text."""
        texts = (array for array in self.values() if array.type == _TEXT)
        is_alike = self.iso_format is not None and written.merge(self.iso_format) is not None
        return is_alike and (not written.is_exact or all(iso_text.renders_back(text, written) for text in texts))


def iso_formats(blocks: Sequence[Block], fields: Iterable[str]) -> dict[str, TextFormat]:
    """Return the format of each field whose text is all dates or all timestamps. Each block is read at most once."""
    found: dict[str, TextFormat] = {}
    candidates = set(fields)
    for block in blocks:
        texts = [name for name in candidates & block.filled if block.schema.field(name).type == _TEXT]
        batch = block.load() if texts else {}
        for name in texts:
            parsed = iso_text.parse(batch[name])
            if parsed and (merged := found.get(name, parsed[1]).merge(parsed[1])):
                found[name] = merged
            else:
                candidates.remove(name)
    return {name: written for name, written in found.items() if name in candidates}


def typed_by_values(column: pa.Field, sent: SentField, replaced: pa.Field | None) -> pa.Field:
    """Return a column that has to hold only the load's values. `replaced` is the one that an overwrite removes."""
    earlier = text_format(replaced) if replaced else None
    if found := sent.iso_format:
        # Two spellings of one instant are two keys at the source, so a key takes only one spelling.
        found = replace(found, is_exact=found.kind == TIMESTAMP and (sent.is_key or bool(earlier and earlier.is_exact)))
        # The earlier format comes first, so that an overwrite seldom changes the table's schema.
        formats = [earlier, found] if earlier and earlier.merge(found) == earlier else [found]
        for written in formats:
            if sent.kinds <= {_TEXT, found.kind} and written.is_exact == found.is_exact and sent.takes(written):
                return with_text_format(column.with_type(found.kind), written if found.kind == TIMESTAMP else None)
    return column.with_type(widening.common_type(set(sent.kinds), sent.values))


def without_values(column: pa.Field, replaced: pa.Field | None) -> pa.Field:
    """Return a column whose type neither a SCHEMA nor a value tells. Other readers cannot open Delta's `void`."""
    if replaced and not ColumnMark.UNTYPED.of(replaced):
        return with_text_format(column.with_type(replaced.type), text_format(replaced))
    return ColumnMark.UNTYPED.put(column.with_type(_TEXT))


def widened(column: pa.Field, sent: SentField, stored_values: StoredValues) -> pa.Field:
    """Return the stored column with a type that also holds the load's values."""
    kinds, found = sent.kinds, sent.iso_format
    if found and found.kind == column.type and sent.takes(text_format(column) or found):
        kinds -= {_TEXT}
    if column.type == _TEXT or kinds <= {column.type}:
        return _with_any_spelling(column) if sent.is_declared and column.type == TIMESTAMP else column
    if _TEXT not in kinds and widening.holds(column.type, sent.values):
        return column
    _refuse_foreign_type(column)
    kind = widening.common_type({*kinds, column.type}, lambda: chain(sent.values(), stored_values(column.name)))
    return column.with_type(kind)


def converted(column: pa.Field, kind: pa.DataType, sent: SentField, stored_values: StoredValues) -> pa.Field:
    """Return the stored column with the type that `column_types` gives it. Raise if that would change a value."""
    if kind != column.type:
        _refuse_foreign_type(column)
    subject = f"column {column.name!r} cannot change from {column_types.type_name(column.type)} to "
    subject += column_types.type_name(kind)
    remedy = "Give it a type that fits, or load all rows into a new table, without the tap's state."
    keys = []
    for array in stored_values(column.name) if kind not in (column.type, _TEXT) else ():
        if column_types.convert(array, kind)[1]:  # the error quotes no value, since the field may be masked by now
            raise ConnectorError(
                f"{subject}: it has stored values that do not fit that type.", remedy, kind=ErrorKind.DATA_REJECTED
            )
        keys += [pc.unique(array)] if sent.is_key else []
    if keys:
        distinct = pc.unique(pa.chunked_array(keys))
        if len(pc.unique(column_types.convert(distinct, kind)[0])) < len(distinct):
            raise ConnectorError(
                f"{subject}: two of its stored keys would become one.", remedy, kind=ErrorKind.DATA_REJECTED
            )
    return column.with_type(kind) if kind == _TEXT else _with_any_spelling(column.with_type(kind))


def refuse_respelled_key(sent: SentField, stored: pa.Field | None, stored_values: StoredValues | None) -> None:
    """Raise if a key that becomes text would no longer match itself, because its values have several spellings."""
    kinds = sent.kinds | {stored.type} if stored else sent.kinds
    has_fraction = any(pa.types.is_floating(kind) or (pa.types.is_decimal(kind) and kind.scale) for kind in kinds)
    if len(kinds) > 1 and (has_fraction or any(map(pa.types.is_timestamp, kinds))):
        other = "a timestamp or fraction"
    elif stored and stored_values and stored.type == pa.date32() and _respells_a_date(sent, stored_values(stored.name)):
        other = "a date"
    else:
        return
    raise ConnectorError(
        f"the key {sent.name!r} comes both as text and as {other}, so equal keys cannot be matched.",
        "Under column_types, give it a type other than string, or give it string and load all rows into a new table.",
        kind=ErrorKind.DATA_REJECTED,
    )


def _respells_a_date(sent: SentField, stored: Iterable[pa.Array]) -> bool:
    """Whether the load has a stored date in another spelling that `column_types` takes, such as 20260131."""
    text = pc.unique(pa.chunked_array(map(widening.to_text, sent.values()), _TEXT))
    dates = column_types.convert(text, pa.date32())[0]
    respelled = dates.filter(pc.not_equal(widening.to_text(dates), text))
    return bool(respelled) and any(pc.is_in(array, respelled).true_count for array in stored)


def _with_any_spelling(column: pa.Field) -> pa.Field:
    """The column takes values whose text is not known, so its format can no longer be exact."""
    written = text_format(column)
    return with_text_format(column, replace(written, is_exact=False)) if written and written.is_exact else column


def _refuse_foreign_type(column: pa.Field) -> None:
    if pa.types.is_nested(column.type) or pa.types.is_binary(column.type):
        raise ConnectorError(
            f"the table's column {column.name!r} is {column.type}, which this target does not write.",
            "Give the stream another table under streams.",
            kind=ErrorKind.CONFIGURATION,
        )
