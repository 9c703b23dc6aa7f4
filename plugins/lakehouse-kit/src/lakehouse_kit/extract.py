"""One extract of a stream: its messages, its counts and its receipts."""

import uuid
from typing import Any

from msgspec.structs import replace

from lakehouse_kit import writer
from lakehouse_kit.inference import Inference
from lakehouse_kit.maps import MappedStream
from lakehouse_kit.receipts import RECEIPT_KEY, Mode, Receipt, Status
from lakehouse_kit.settings import JsonSchema
from lakehouse_kit.writer import Record


class _Outlet:
    """Sends one mapped stream, with a SCHEMA ahead of any record that the last one does not describe."""

    def __init__(self, mapped: MappedStream, *, infer: bool) -> None:
        self.mapped = mapped
        self.rows = self.filtered = 0
        self._inference = Inference() if infer else None
        self._sent: JsonSchema | None = None

    def send(self, records: list[Record]) -> None:
        read, records = len(records), self.mapped.apply(records)
        self.filtered += read - len(records)
        if not records:
            return
        if self._inference:
            self._inference.add(records)
        self.describe()
        writer.write_records(self.mapped.name, records)
        self.rows += len(records)

    def describe(self) -> None:
        schema = self._inference.schema(self.mapped.keys) if self._inference else self.mapped.schema
        if schema != self._sent:
            writer.write_schema(self.mapped.name, schema, self.mapped.keys)
            self._sent = schema


class Extract:
    """Keeps its receipts in `state`, under the names that the stream maps give. The tap sends the state."""

    def __init__(
        self,
        state: dict[str, Any],
        mapped: list[MappedStream],
        *,
        mode: Mode,
        source: str,
        origin: str | None,
        infer: bool,
    ) -> None:
        self._bookmarks = state.setdefault("bookmarks", {})
        self._outlets = [_Outlet(stream, infer=infer) for stream in mapped]
        self._receipt = Receipt(
            id=uuid.uuid4().hex, mode=mode, source=source, origin=origin, status=Status.RUNNING, rows=0
        )
        self.note(Status.RUNNING)

    @property
    def is_open(self) -> bool:
        return self._receipt.status is Status.RUNNING

    def send(self, records: list[Record]) -> None:
        for outlet in self._outlets:
            outlet.send(records)

    def describe(self) -> None:
        """Send the SCHEMA if no record has caused it, so that an empty source gives an empty table."""
        for outlet in self._outlets:
            outlet.describe()

    def note(self, status: Status, *, source_rows: int | None = None, error: str | None = None) -> None:
        """Bring the receipts in the state up to date."""
        self._receipt = replace(self._receipt, status=status, source_rows=source_rows, error=error)
        for outlet in self._outlets:
            receipt = replace(self._receipt, rows=outlet.rows, filtered=outlet.filtered)
            self._bookmarks.setdefault(outlet.mapped.name, {})[RECEIPT_KEY] = receipt.to_state()
