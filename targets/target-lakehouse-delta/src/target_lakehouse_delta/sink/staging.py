"""One stream's rows between the pipe and their commit: mapped, parsed, validated and spooled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_kit import DELETED_AT, ConnectorError, Record
from lakehouse_kit.fields.masks import masks
from lakehouse_kit.fields.parent_columns import map_parents
from lakehouse_kit.fields.stream_maps import MappedStream
from target_lakehouse_delta.arrow import loose_json, values
from target_lakehouse_delta.arrow.arrow_columns import ArrowRows
from target_lakehouse_delta.arrow.blocks import BlockParser, Invalid, Parsed, Prepared, Records
from target_lakehouse_delta.arrow.flat import FlatReader
from target_lakehouse_delta.arrow.schemas import Column, Form, columns_of
from target_lakehouse_delta.sink.context import Context
from target_lakehouse_delta.sink.quarantine import rejected_rows
from target_lakehouse_delta.sink.record_metadata import RecordMetadata
from target_lakehouse_delta.storage.spool import Block

_BLOCK_BYTES = 2 << 20
_SMALL_BLOCK_BYTES = 64 << 10
_ALL_STREAMS_BYTES = 32 << 20


@dataclass
class Staged:
    blocks: list[Block] = field(default_factory=list)
    rejects: list[Block] = field(default_factory=list)
    parents: list[Block] = field(default_factory=list)

    def absorb(self, other: "Staged") -> None:
        self.blocks += other.blocks
        self.rejects += other.rejects
        self.parents += other.parents
        other.blocks, other.rejects, other.parents = [], [], []


@dataclass(frozen=True)
class Origin:
    """What the pipe says about some rows."""

    tag: int | None = None
    version: int | None = None


class Staging:
    """Rows up to the last checkpoint are safe to commit. The ones after it are not, yet."""

    def __init__(self, context: Context, mapped: MappedStream, never_null: Sequence[str]) -> None:
        self._context = context
        settings = context.settings
        self._metadata = RecordMetadata(context.blank_row.run_timestamp) if settings.add_record_metadata else None
        self._safe, self._tail = Staged(), Staged()
        # Parsing waits for a full block, because some taps send a STATE after every record.
        self._waiting: list[tuple[Origin, Records]] = []
        self._waiting_bytes = 0
        self._safe_waiting = 0
        self.describe(mapped, never_null)

    def describe(self, mapped: MappedStream, never_null: Sequence[str]) -> None:
        self.parse()
        self.mapped = mapped
        self._never_null = never_null
        validate = self._context.settings.validate_records
        columns = columns_of(mapped.schema, validate=validate)
        self._parser = BlockParser([self._adapted(column) for column in columns])

    def _adapted(self, column: Column) -> Column:
        if column.name in self.mapped.computed:
            # The SDK declares an expression as text unless it knows better, so then its values decide.
            column = Column(column.name) if column.arrow_type == pa.string() else column.lenient()
        if column.name in self._never_null:
            may_be_text = column.form is Form.TIMESTAMP and not column.strict_format
            return replace(column, is_key=True, form=Form.TEXT if may_be_text else column.form)
        if self._never_null and DELETED_AT in self.mapped.schema["properties"]:  # a delete may bring only its key
            return replace(column, required=False, types=column.types | {"null"})
        return column

    @property
    def declared(self) -> pa.Schema:
        columns = {name: pa.nulls(0, column.arrow_type) for name, column in self._parser.columns.items()}
        return pa.record_batch(self._metadata.add(columns, 0, None, None) if self._metadata else columns).schema

    @property
    def masks(self) -> dict[str, str]:
        """The fields that the target's own stream map leaves out or changes."""
        is_open = self.mapped.schema.get("additionalProperties") is True
        return masks(self.mapped, self.mapped.source_fields, (), is_open=is_open)

    @property
    def case_insensitive(self) -> frozenset[str]:
        """The fields that the source compares without regard to case."""
        fields = self.mapped.schema["properties"].items()
        return frozenset(name for name, one in fields if isinstance(one, dict) and one.get("x-case-insensitive"))

    @property
    def flat_reader(self) -> FlatReader | None:
        return None if self.mapped.changes_records or self._metadata else self._parser.flat

    def add(self, rows: Records | Prepared, origin: Origin) -> None:
        if isinstance(rows, Records):
            self._waiting.append((origin, rows))
            self._count_waiting(len(rows.data))
            crowded = self._context.waiting_bytes > _ALL_STREAMS_BYTES
            if self._waiting_bytes >= (_SMALL_BLOCK_BYTES if crowded else _BLOCK_BYTES):
                self.parse()
            return
        self.parse()
        parsed = None if self.mapped.changes_records else rows.parse(self._parser)
        if parsed and not self._checked(parsed, len(rows)).invalid:
            self._keep(parsed, len(rows), None, origin, self._tail, self._again(rows))
        else:
            self._stage(rows.as_records(), origin, self._tail)

    def add_parents(self, parents: list[Record]) -> None:
        """The rows that follow replace all children of these parents."""
        self.parse()
        parents = map_parents(self._context.settings, self.mapped, parents)
        columns = {}
        for name in parents[0]:
            column = self._parser.column(name).lenient()
            # An inferred schema calls a key text until it has seen a row, so there the values decide.
            column = Column(name) if column.form is Form.TEXT else column
            columns[name], _ = values.from_tokens(column, [loose_json.dumps(parent[name]) for parent in parents])
        self._tail.parents.append(self._context.spool.put(pa.record_batch(columns)))

    def _again(self, rows: Prepared) -> Callable[[], pa.RecordBatch] | None:
        if not isinstance(rows, ArrowRows) or not rows.again or self._metadata:
            return None
        read, file, parser = rows.again, rows.file, self._parser
        return lambda: pa.record_batch(ArrowRows(read(), 1, file).parse(parser).columns)

    def checkpoint(self) -> None:
        self._safe.absorb(self._tail)
        self._safe_waiting = len(self._waiting)

    def safe(self) -> Staged:
        self._parse(self._safe_waiting, self._safe)
        return self._safe

    def take_safe(self) -> Staged:
        taken, self._safe = self.safe(), Staged()
        return taken

    def discard(self) -> None:
        self._safe, self._tail, self._waiting = Staged(), Staged(), []
        self._count_waiting(-self._waiting_bytes)
        self._safe_waiting = 0

    def parse(self) -> None:
        self._parse(self._safe_waiting, self._safe)
        self._parse(len(self._waiting), self._tail)

    def _count_waiting(self, size: int) -> None:
        self._waiting_bytes += size
        self._context.waiting_bytes += size

    def _parse(self, count: int, into: Staged) -> None:
        due, self._waiting = self._waiting[:count], self._waiting[count:]
        self._count_waiting(-sum(len(records.data) for _, records in due))
        self._safe_waiting = 0
        for (origin, _), parts in groupby(due, lambda item: (item[0], item[1].file)):
            self._stage(Records.join([records for _, records in parts]), origin, into)

    def _stage(self, records: Records, origin: Origin, into: Staged) -> None:
        if self.mapped.changes_records:
            records = self._map(records)
        while len(records):
            parsed = self._checked(self._parser.parse(records), len(records))
            if not parsed.invalid:
                self._keep(parsed, len(records), records.times, origin, into)
                return
            if self._context.settings.on_invalid == "fail":
                raise _refusal(records, parsed.invalid)
            texts = records.texts()
            rejected = rejected_rows(self._context.blank_row, self.mapped.name, records, texts, parsed.invalid)
            into.rejects.append(self._context.spool.put(rejected))
            valid = [row for row in range(len(records)) if row not in parsed.invalid]
            records = records.only(valid, [texts[row] for row in valid])

    def _map(self, records: Records) -> Records:
        rows, texts = [], []
        for row, text in enumerate(records.texts()):
            try:
                record = loose_json.loads(text)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):  # it cannot be masked, so it must not reach the quarantine either
                raise ConnectorError(f"{_place(records, row)}: the record is not a JSON object.", "Check the tap.")
            for mapped in self.mapped.apply([record]):
                rows.append(row)
                texts.append(loose_json.dumps(mapped))
        return records.only(rows, texts)

    def _checked(self, parsed: Parsed, rows: int) -> Parsed:
        for name in self._never_null if not parsed.invalid else ():
            array = parsed.columns.get(name, pa.nulls(rows))
            for row in values.rows_where(pc.is_null(array)):
                parsed.invalid.setdefault(row, Invalid(name, "is a key, and is null or missing"))
        return parsed

    def _keep(
        self,
        parsed: Parsed,
        rows: int,
        times: list[bytes] | None,
        origin: Origin,
        into: Staged,
        again: Callable[[], pa.RecordBatch] | None = None,
    ) -> None:
        columns = self._metadata.add(parsed.columns, rows, times, origin.version) if self._metadata else parsed.columns
        # A batch with no columns still has to know its length.
        batch = pa.record_batch(columns) if columns else pa.record_batch({"": pa.nulls(rows)}).select([])
        into.blocks.append(self._context.spool.put(batch, origin.tag, again))


def _place(records: Records, row: int) -> str:
    return f"line {records.lines[row]}" + (f" of {records.file}" if records.file else "")


def _refusal(records: Records, invalid: dict[int, Invalid]) -> ConnectorError:
    row = min(invalid)
    subject = "the record" if invalid[row].column is None else f"column {invalid[row].column!r}"
    return ConnectorError(
        f"{_place(records, row)}: {subject} {invalid[row].reason}.",
        "Correct the source or its schema, or set on_invalid: quarantine.",
    )
