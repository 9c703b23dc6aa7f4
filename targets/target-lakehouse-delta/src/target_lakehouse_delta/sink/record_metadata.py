"""Adds the `_sdc_*` columns of `add_record_metadata`."""

import time
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_kit import DELETED_AT
from target_lakehouse_delta.arrow import values
from target_lakehouse_delta.arrow.schemas import Column, Form
from target_lakehouse_delta.arrow.timestamps import TIMESTAMP

_EXTRACTED_AT = Column("_sdc_extracted_at", Form.TIMESTAMP)


class RecordMetadata:
    def __init__(self, started: datetime) -> None:
        self._started = int(started.timestamp() * 1000)
        self._next_sequence = time.time_ns()

    def add(
        self, columns: dict[str, pa.Array], rows: int, times: list[bytes] | None, version: int | None
    ) -> dict[str, pa.Array]:
        now = pa.repeat(pa.scalar(datetime.now(UTC), TIMESTAMP), rows)
        sequence = pc.add(pa.arange(0, rows), self._next_sequence)
        self._next_sequence += rows
        return columns | {
            _EXTRACTED_AT.name: values.from_tokens(_EXTRACTED_AT, times)[0] if times else pa.nulls(rows, TIMESTAMP),
            "_sdc_received_at": now,
            "_sdc_batched_at": now,
            DELETED_AT: columns.get(DELETED_AT, pa.nulls(rows, TIMESTAMP)),
            "_sdc_sequence": sequence,
            "_sdc_table_version": pa.repeat(pa.scalar(version, pa.int64()), rows),
            "_sdc_sync_started_at": pa.repeat(self._started, rows),
        }
