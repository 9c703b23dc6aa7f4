"""One extract of a stream: its messages, its counts and its receipts."""

import uuid
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from lakehouse_kit.config.settings import BatchConfig, JsonSchema
from lakehouse_kit.fields.stream_maps import MappedStream
from lakehouse_kit.protocol import messages
from lakehouse_kit.protocol.batch_files import BatchWriter
from lakehouse_kit.protocol.blocks import Block, as_records, rendered
from lakehouse_kit.protocol.messages import Record
from lakehouse_kit.protocol.receipts import RECEIPT_KEY, Mode, Receipt, Stamp, Status, next_stamp
from lakehouse_kit.protocol.schema_inference import Inference, with_fields

_TEXT = {"type": ["string", "null"]}


class _Outlet:
    """Sends one mapped stream, with a SCHEMA ahead of any record that the last one does not describe."""

    def __init__(self, mapped: MappedStream, batches: BatchConfig | None, fixed: Sequence[str] | None) -> None:
        self.mapped = mapped
        self.filtered = self.stamped = self._records = 0
        self._batches = BatchWriter(batches, mapped.name) if batches else None
        self._fixed = fixed
        self._inference = Inference()
        self._sent: object = None

    @property
    def rows(self) -> int:
        return self._batches.sent if self._batches else self._records

    def remap(self, mapped: MappedStream) -> None:
        self.mapped, self._fixed = mapped, None

    def send(self, block: Block) -> None:
        if self.mapped.changes_records:
            read, block = len(block), self.mapped.apply(as_records(block))
            self.filtered += read - len(block)
        if not len(block):
            return
        if self._fixed is not None or self.mapped.computed:
            self._inference.add(as_records(block))
        self.describe()
        if self._batches:
            self._batches.add(block)
        else:
            messages.write_lines(rendered(block, messages.record_start(self.mapped.name), "}"))
            self._records += len(block)

    def describe(self) -> None:
        message = (self._schema(), self.mapped.keys)
        if message != self._sent:
            self.flush()
            messages.write_schema(self.mapped.name, *message)
            self._sent = message

    def _schema(self) -> JsonSchema:
        mapped = self.mapped
        declared, inferred = mapped.schema["properties"], self._inference.schema(mapped.keys)
        if self._fixed is not None:
            fixed = [name for name in self._fixed if name in declared and name not in mapped.computed]
            return with_fields(inferred, {name: declared[name] for name in fixed})
        # The SDK declares an expression as text unless it knows better, so there the values decide.
        found = {name: inferred["properties"][name] for name in mapped.computed & self._inference.filled}
        guesses = {
            name: one for name, one in found.items() if not (one == _TEXT and declared.get(name, {}).get("format"))
        }
        return mapped.schema | {"properties": declared | guesses}

    def flush(self) -> None:
        if self._batches:
            self._batches.flush()


class Extract:
    """Keeps its receipts in `state`, under the names that the stream maps give. The tap sends the state."""

    def __init__(
        self,
        state: dict[str, Any],
        stamps: dict[str, Stamp | None],
        mapped: list[MappedStream],
        mode: Mode,
        batches: BatchConfig | None,
        fixed: Sequence[str] | None,
    ) -> None:
        """With `fixed`, the schemas of all other fields are inferred."""
        self._bookmarks = state.setdefault("bookmarks", {})
        self._stamps = stamps
        self._outlets = [_Outlet(stream, batches, fixed) for stream in mapped]
        self._receipt = Receipt(id=uuid.uuid4().hex, mode=mode, status=Status.RUNNING)

    @property
    def is_open(self) -> bool:
        return self._receipt.status is Status.RUNNING

    @property
    def mode(self) -> Mode:
        return self._receipt.mode

    def remap(self, mapped: list[MappedStream]) -> None:
        """Take a declared schema for the rows from here on."""
        for outlet, stream in zip(self._outlets, mapped, strict=True):
            outlet.remap(stream)

    def send(self, block: Block) -> None:
        for outlet in self._outlets:
            outlet.send(block)

    def flush(self, *, describe: bool) -> None:
        """Send what waits. With a SCHEMA, an empty source gives an empty table."""
        for outlet in self._outlets:
            if describe:
                outlet.describe()
            outlet.flush()

    def stamp(self, *, closing: bool) -> None:
        """At a checkpoint: later runs build on the rows so far. A snapshot counts only whole, but also if empty."""
        for outlet in self._outlets:
            if closing if self.mode is Mode.SNAPSHOT else outlet.rows > outlet.stamped:
                outlet.stamped = outlet.rows
                self._stamps[outlet.mapped.name] = next_stamp(self._stamps.get(outlet.mapped.name))

    def add_parents(self, parents: Callable[[MappedStream], list[Record]]) -> None:
        """Put parents into the receipts in the state, until the next `note`."""
        for outlet in self._outlets:
            self._bookmarks[outlet.mapped.name][RECEIPT_KEY]["parents"] = parents(outlet.mapped)

    def note(self, status: Status, masks: Callable[[MappedStream], dict[str, str]], **facts: Any) -> None:
        """Bring the receipts in the state up to date."""
        self._receipt = replace(self._receipt, status=status, **facts)
        for outlet in self._outlets:
            name = outlet.mapped.name
            receipt = replace(
                self._receipt,
                rows=outlet.rows,
                filtered=self._receipt.filtered + outlet.filtered,
                stamp=self._stamps.get(name),
            )
            if self.mode is not Mode.LOG:
                receipt = replace(receipt, masks=masks(outlet.mapped))
            self._bookmarks.setdefault(name, {})[RECEIPT_KEY] = receipt.to_state()
