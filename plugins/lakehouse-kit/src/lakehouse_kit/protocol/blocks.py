"""The two forms in which a stream hands over its rows: a list of records, or an Arrow batch."""

from typing import TYPE_CHECKING, TypeAlias, Union

from lakehouse_kit.errors import ConnectorError
from lakehouse_kit.protocol.messages import Record, json_encoder
from lakehouse_kit.protocol.non_finite import may_hold_non_finite, spell_non_finite

if TYPE_CHECKING:
    import pyarrow as pa

Block: TypeAlias = Union[list[Record], "pa.RecordBatch"]


def as_records(block: Block) -> list[Record]:
    if isinstance(block, list):
        return block
    from lakehouse_kit.protocol import arrow_json

    return arrow_json.records(block)


def samples(block: Block) -> list[Record]:
    """Records from which the same schema is inferred as from the block."""
    if isinstance(block, list):
        return block
    from lakehouse_kit.protocol import arrow_json

    return arrow_json.samples(block)


def rendered(block: Block, before: str = "", after: str = "") -> bytes | memoryview:
    """Each row of a block that is not empty as one line: its JSON, between `before` and `after`."""
    if isinstance(block, list):
        start, end, data = before.encode(), after.encode() + b"\n", json_encoder.encode_lines(block)
        if b"null" in data:
            _refuse_non_finite(block)
        data = data.replace(b"\n", end + start)  # at most two copies of the block exist at a time
        return start + memoryview(data)[: len(data) - len(start)]
    from lakehouse_kit.protocol import arrow_json

    return arrow_json.lines(block, before, after + "\n")


def column_values(block: Block, name: str) -> list[object]:
    """A column's values in the order of the rows. Repeats may be left out."""
    if isinstance(block, list):
        return [record.get(name) for record in block]
    return list(block[name].unique().to_pylist())


def _refuse_non_finite(records: list[Record]) -> None:
    for record in records if may_hold_non_finite(records) else ():
        for name, value in record.items():
            if json_encoder.encode(spell_non_finite(value)) != json_encoder.encode(value):
                raise ConnectorError(
                    f"field {name!r} holds nan or an infinity, which JSON cannot.", "Send it as text, or as None."
                )
