"""The two forms in which a stream hands over its rows: a list of records, or an Arrow batch."""

import math
from itertools import chain
from typing import TYPE_CHECKING, TypeAlias

from lakehouse_kit.errors import ConnectorError
from lakehouse_kit.protocol.messages import Record, json_encoder

if TYPE_CHECKING:
    import pyarrow as pa

Block: TypeAlias = "list[Record] | pa.RecordBatch"


def as_records(block: Block) -> list[Record]:
    if isinstance(block, list):
        return block
    from lakehouse_kit.protocol import arrow_json

    return arrow_json.records(block)


def rendered(block: Block, before: str = "", after: str = "") -> bytes | memoryview:
    """Each row of a block that is not empty as one line: its JSON, between `before` and `after`."""
    if isinstance(block, list):
        start, end, data = before.encode(), after.encode() + b"\n", json_encoder.encode_lines(block)
        if b":null" in data:
            _refuse_non_finite(block)
        data = data.replace(b"\n", end + start)  # at most two copies of the block exist at a time
        return start + memoryview(data)[: len(data) - len(start)]
    from lakehouse_kit.protocol import arrow_json

    return arrow_json.lines(block, before, after + "\n")


def _refuse_non_finite(records: list[Record]) -> None:
    """JSON has no NaN or infinity, and the encoder would write null."""
    if float in set(map(type, chain.from_iterable(map(dict.values, records)))):
        for name, value in chain.from_iterable(map(dict.items, records)):
            if type(value) is float and not math.isfinite(value):
                raise ConnectorError(
                    f"field {name!r} holds {value}, which JSON cannot.", "Send it as text, or as None."
                )
