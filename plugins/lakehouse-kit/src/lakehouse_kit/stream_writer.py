"""Writes a stream's SCHEMA messages, and its rows as RECORD lines or BATCH files."""

from collections.abc import Sequence

from lakehouse_kit.config.settings import BatchConfig, JsonSchema
from lakehouse_kit.fields.stream_maps import MappedStream
from lakehouse_kit.protocol.batch_files import BatchWriter
from lakehouse_kit.protocol.blocks import Block, as_records, rendered
from lakehouse_kit.protocol.messages import json_text, write_lines, write_message
from lakehouse_kit.protocol.schema_inference import Inference, with_fields

_TEXT = {"type": ["string", "null"]}


class StreamWriter:
    """Maps and writes one output stream, with a SCHEMA ahead of any row that the last one does not describe."""

    def __init__(self, mapped: MappedStream, batches: BatchConfig | None, fixed_fields: Sequence[str] | None) -> None:
        """With `fixed_fields`, the schemas of all other fields are inferred."""
        self.mapped = mapped
        #: The rows that the stream map's filter has left out.
        self.filtered = 0
        self._records = 0
        self._batches = BatchWriter(batches, mapped.name) if batches else None
        self._fixed_fields = fixed_fields
        self._inference = Inference()
        self._last_schema: object = None

    @property
    def rows(self) -> int:
        """How many rows the target has been sent."""
        return self._batches.sent if self._batches else self._records

    def declare(self, mapped: MappedStream) -> None:
        """Use this schema for the rows from here on."""
        self.mapped, self._fixed_fields = mapped, None

    def write(self, block: Block) -> None:
        if self.mapped.changes_records:
            read, block = len(block), self.mapped.apply(as_records(block))
            self.filtered += read - len(block)
        if not len(block):
            return
        if self._fixed_fields is not None or self.mapped.computed:
            self._inference.add(as_records(block))
        self.write_schema()
        if self._batches:
            self._batches.add(block)
        else:
            name = json_text(self.mapped.name)
            write_lines(rendered(block, f'{{"type":"RECORD","stream":{name},"record":', "}"))
            self._records += len(block)

    def write_schema(self) -> None:
        """Write a SCHEMA message, unless it would repeat the last one."""
        message = {"stream": self.mapped.name, "schema": self._schema(), "key_properties": self.mapped.keys}
        if message != self._last_schema:
            self.flush()
            write_message("SCHEMA", **message)
            self._last_schema = message

    def flush(self) -> None:
        if self._batches:
            self._batches.flush()

    def _schema(self) -> JsonSchema:
        mapped = self.mapped
        declared, inferred = mapped.schema["properties"], self._inference.schema(mapped.keys)
        if self._fixed_fields is not None:
            fixed = [name for name in self._fixed_fields if name in declared and name not in mapped.computed]
            return with_fields(inferred, {name: declared[name] for name in fixed})
        # The SDK declares an expression as text unless it knows better, so there the values decide.
        found = {name: inferred["properties"][name] for name in mapped.computed & self._inference.filled}
        guesses = {
            name: one for name, one in found.items() if not (one == _TEXT and declared.get(name, {}).get("format"))
        }
        return mapped.schema | {"properties": declared | guesses}
