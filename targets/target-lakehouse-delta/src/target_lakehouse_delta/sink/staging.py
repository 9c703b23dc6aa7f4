"""Maps, parses, validates and spools one stream's rows until their commit."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from functools import partial
from itertools import chain, groupby

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_kit import DELETED_AT, ConnectorError, ErrorKind, Record
from lakehouse_kit.fields.parent_columns import map_parents
from lakehouse_kit.fields.stream_maps import MappedStream
from lakehouse_kit.protocol.arrow_json import with_marked_text
from lakehouse_kit.protocol.column_types import INFERRED, as_observed
from target_lakehouse_delta.arrow import column_types, loose_json, values
from target_lakehouse_delta.arrow.arrow_columns import ArrowRows
from target_lakehouse_delta.arrow.blocks import BlockParser, Invalid, Parsed, Prepared, Records
from target_lakehouse_delta.arrow.flat import Columns, FlatReader
from target_lakehouse_delta.arrow.parquet_file import ParquetFile, Piece
from target_lakehouse_delta.arrow.schemas import Column, Form, columns_of
from target_lakehouse_delta.commit.policy import RowLabel
from target_lakehouse_delta.sink.context import RunContext
from target_lakehouse_delta.sink.quarantine import rejected_rows
from target_lakehouse_delta.sink.record_metadata import RecordMetadata
from target_lakehouse_delta.storage.spool import Block

_BLOCK_BYTES = 2 << 20
_SMALL_BLOCK_BYTES = 64 << 10
_ALL_STREAMS_BYTES = 32 << 20
_RECORDS = msgspec.json.Decoder(Record, float_hook=Decimal)


class Staged(msgspec.Struct):
    rows: list[Block] = []
    rejects: list[Block] = []
    parents: list[Block] = []
    # These follow `rows`. Parsing waits for a full block, because some taps send a STATE after every record.
    unparsed: list[tuple[RowLabel, Records]] = []


class Staging:
    """Keeps the rows up to the last checkpoint, which may be committed, apart from the pending ones after it."""

    def __init__(self, context: RunContext) -> None:
        self._context, self._settings = context, context.settings
        self._metadata = RecordMetadata(context.blank_row.run_timestamp) if self._settings.add_record_metadata else None
        self._checkpointed, self._pending = Staged(), Staged()
        self._unparsed_bytes = 0
        self._never_null: Sequence[str] = ()
        self.flat_reader: FlatReader | None = None

    def set_schema(self, mapped: MappedStream, never_null: Sequence[str]) -> None:
        self._parse_all()
        for name in set(never_null) - set(self._never_null):  # as when a snapshot has become `changes`
            if any(name not in block.filled or block.load()[name].null_count for block in self._pending.rows):
                raise ConnectorError(
                    f"column {name!r} is a key, and is null or missing.",
                    "Correct the source.",
                    kind=ErrorKind.DATA_REJECTED,
                )
        self._mapped, self._never_null = mapped, never_null
        self._own = self._settings.of(mapped.name)
        self._given = column_types.GivenTypes(self._own.column_types)
        self._outgrown = set[str]()  # the columns whose values no longer fit the type that the tap had observed
        self._make_parser()

    def _make_parser(self) -> None:
        mapped = self._mapped
        schema = as_observed(mapped.schema, self._outgrown)
        columns = columns_of(schema, validate=self._settings.validate_records)
        fields = schema["properties"].items()
        self._inferred = {name for name, field in fields if isinstance(field, dict) and field.get(INFERRED) is True}
        self._parser = BlockParser(
            [self._as_set(self._adapted(column)) for column in columns],
            undeclared=lambda name: self._as_set(Column(name)),
        )
        self._mapper = None
        if mapped.changes_records and mapped.compiled:
            from target_lakehouse_delta.arrow.mapping import ColumnMapper  # most runs have no map, and start sooner

            self._mapper = ColumnMapper(mapped, mapped.compiled, self._parser)
        first_step = self._mapper if mapped.changes_records else self._parser
        self.flat_reader = first_step.flat if first_step and not self._metadata else None

    def _as_set(self, column: Column) -> Column:
        """Apply `column_types` and `unnest`. A key, and a field that is given a type, are never unnested."""
        is_whole = column.name in (self._own.key_properties or self._mapped.keys) or self._given.of(column.name)
        return self._given.parsed_as(replace(column, is_unnested=bool(self._own.unnest) and not is_whole))

    def _adapted(self, column: Column) -> Column:
        if column.name in self._mapped.computed:
            # The SDK declares an expression as text unless it knows better, so then its values decide.
            column = Column(column.name) if column.arrow_type == pa.string() else column.lenient()
        if column.name in self._never_null:
            may_be_text = column.form is Form.TIMESTAMP and not column.strict_format
            return replace(column, is_key=True, form=Form.TEXT if may_be_text else column.form)
        if self._never_null and DELETED_AT in self._mapped.schema["properties"]:  # a delete may bring only its key
            return replace(column, required=False, types=column.types | {"null"})
        return column

    @property
    def declared(self) -> pa.Schema:
        """The SCHEMA's columns. Those whose values decide their type have the type null."""
        columns = {}
        for name, column in self._parser.columns.items():
            is_open = name in self._inferred and column.form is Form.TEXT
            columns[name] = pa.nulls(0, self._given.of(name) or (pa.null() if is_open else column.arrow_type))
        return self._to_batch(columns, 0).schema

    def add(self, rows: Records | Prepared | ParquetFile, label: RowLabel) -> None:
        if isinstance(rows, ParquetFile):
            self._add_file(rows, label)
            return
        if isinstance(rows, Records):
            self._pending.unparsed.append((label, rows))
            self._count_unparsed(len(rows.data))
            crowded = self._context.unparsed_bytes > _ALL_STREAMS_BYTES
            if self._unparsed_bytes >= (_SMALL_BLOCK_BYTES if crowded else _BLOCK_BYTES):
                self._parse_all()
            return
        self._parse_all()
        if self._mapped.changes_records:
            if isinstance(rows, ArrowRows):
                rows = msgspec.structs.replace(rows, batch=with_marked_text(rows.batch))
            parsed = self._mapper.parse(rows) if self._mapper else None
        else:
            parsed = rows.parse(self._parser)
        if not self._stage_columns(parsed, rows, label, self._pending):
            self._stage(rows.as_records(), label, self._pending)

    def _add_file(self, file: ParquetFile, label: RowLabel) -> None:
        """Leave the rows in their file if nothing here would change or refuse one. Else parse them like any others."""
        self._parse_all()
        is_changed = self._mapped.changes_records or self._metadata or self._own.file
        is_converted = any(self._given.of(one.name) not in (None, one.type) for one in file.schema)
        parsed = None if is_changed or is_converted else file.parse_whole(self._parser)
        if parsed is None or self._checked(parsed, len(pa.record_batch(parsed.columns))).invalid:
            for rows in file.blocks():
                self.add(rows, label)
            return
        schema = pa.record_batch(parsed.columns).schema
        filled = frozenset(name for name, array in parsed.columns.items() if array.null_count < len(array))

        def load(piece: Piece) -> pa.RecordBatch:
            batch = file.read(piece)
            columns = [batch[one.name] if one.name in filled else pa.nulls(piece.rows, one.type) for one in schema]
            return pa.record_batch(columns, schema=schema)

        for piece in chain.from_iterable(file.pieces):
            block = Block(schema, filled, piece.rows, label.tag, partial(load, piece), piece.size, file)
            self._pending.rows.append(self._context.spool.put_unread(block))

    def add_parents(self, parents: list[Record]) -> None:
        """The rows that follow replace all children of these parents."""
        self._parse_all()
        parents = map_parents(self._settings, self._mapped, parents)
        columns = {}
        for name in parents[0]:
            column = self._parser.columns.get(name, Column(name)).lenient()
            # An inferred schema calls a key text until it has seen a row, so there the values decide.
            column = Column(name) if column.form is Form.TEXT else column
            columns[name], _ = values.from_tokens(column, [loose_json.dumps(parent[name]) for parent in parents])
            if kind := self._given.of(name):  # a parent that does not fit has no valid child
                columns[name], _ = column_types.convert(columns[name], kind)
        self._pending.parents.append(self._context.spool.put(pa.record_batch(columns)))

    def _rereader(self, rows: Records | Prepared) -> Callable[[], pa.RecordBatch] | None:
        if not isinstance(rows, ArrowRows) or not rows.reread or self._metadata or self._mapper:
            return None
        read, file, parser, given = rows.reread, rows.file, self._parser, self._given
        return lambda: pa.record_batch(given.apply(ArrowRows(read(), 1, file).parse(parser)).columns)

    def checkpoint(self) -> None:
        self._checkpointed.rows += self._pending.rows
        self._checkpointed.rejects += self._pending.rejects
        self._checkpointed.parents += self._pending.parents
        self._checkpointed.unparsed += self._pending.unparsed
        self._pending = Staged()

    def checkpointed(self) -> Staged:
        self._parse(self._checkpointed)
        return self._checkpointed

    def take_checkpointed(self) -> Staged:
        taken, self._checkpointed = self.checkpointed(), Staged()
        return taken

    def discard(self) -> None:
        self._checkpointed, self._pending = Staged(), Staged()
        self._count_unparsed(-self._unparsed_bytes)

    def _count_unparsed(self, size: int) -> None:
        self._unparsed_bytes += size
        self._context.count_unparsed(size)

    def _parse_all(self) -> None:
        self._parse(self._checkpointed)
        self._parse(self._pending)

    def _parse(self, staged: Staged) -> None:
        unparsed, staged.unparsed = staged.unparsed, []
        self._count_unparsed(-sum(len(records.data) for _, records in unparsed))
        for (label, _), parts in groupby(unparsed, lambda item: (item[0], item[1].file)):
            records = Records.join([records for _, records in parts])
            parsed = self._mapper.parse(records) if self._mapper and not self._metadata else None
            if not self._stage_columns(parsed, records, label, staged):
                self._stage(records, label, staged)

    def _stage(self, records: Records, label: RowLabel, into: Staged) -> None:
        if self._mapped.changes_records:
            records = self._map(records)
        while len(records):
            parsed = self._checked(self._parser.parse(records), len(records))
            if not parsed.invalid:
                batch = self._to_batch(parsed.columns, len(records), label.version, records.times)
                into.rows.append(self._context.spool.put(batch, label.tag))
                return
            if outgrown := {one.column for one in parsed.invalid.values() if one.column} - self._outgrown:
                self._outgrown |= outgrown
                self._make_parser()
                continue
            if self._settings.on_invalid == "fail":
                row, problem = min(parsed.invalid.items())
                subject = "the record" if problem.column is None else f"column {problem.column!r}"
                rule = "column_types" if problem.column and self._given.of(problem.column) else "its schema"
                raise ConnectorError(
                    f"{_line_of(records, row)}: {subject} {problem.reason}.",
                    f"Correct the source or {rule}, or set on_invalid: quarantine.",
                    kind=ErrorKind.DATA_REJECTED,
                )
            texts = records.texts()
            rejected = rejected_rows(self._context.blank_row, self._mapped.name, records, parsed.invalid)
            into.rejects.append(self._context.spool.put(rejected))
            valid = [row for row in range(len(records)) if row not in parsed.invalid]
            records = records.only(valid, [texts[row] for row in valid])

    def _stage_columns(self, parsed: Parsed | None, rows: Records | Prepared, label: RowLabel, into: Staged) -> bool:
        """Return whether the columns could be staged as they are."""
        count = min(map(len, parsed.columns.values()), default=len(rows)) if parsed else 0  # after a map's filter
        if not parsed or self._checked(parsed, count).invalid:
            return False
        if count:
            batch = self._to_batch(parsed.columns, count, label.version)
            into.rows.append(self._context.spool.put(batch, label.tag, self._rereader(rows)))
        return True

    def _map(self, records: Records) -> Records:
        rows, mapped = self._mapped.apply_with_positions(_decoded(records))
        return records.only(rows, [loose_json.dumps_lines(mapped)])

    def _checked(self, parsed: Parsed, rows: int) -> Parsed:
        """Convert the columns that `column_types` names, and add the rows that do not fit or lack their key."""
        self._given.apply(parsed)
        for name in self._never_null if not parsed.invalid else ():
            array = parsed.columns.get(name, pa.nulls(rows))
            for row in values.rows_where(pc.is_null(array)):
                parsed.invalid.setdefault(row, Invalid(name, "is a key, and is null or missing"))
        return parsed

    def _to_batch(
        self, columns: Columns, rows: int, version: int | None = None, times: list[bytes] | None = None
    ) -> pa.RecordBatch:
        if self._metadata:
            columns = self._metadata.add(columns, rows, times, version)
        if rows:
            self._context.fields.setdefault(self._mapped.name, set()).update(columns)
        # A batch with no columns still has to know its length.
        return pa.record_batch(columns) if columns else pa.record_batch({"": pa.nulls(rows)}).select([])


def _decoded(records: Records) -> list[Record]:
    with suppress(ValueError, RecursionError):
        if len(decoded := _RECORDS.decode_lines(records.data)) == len(records):
            return decoded
    decoded = []
    for row, text in enumerate(records.texts()):
        with suppress(ValueError, RecursionError):
            if isinstance(record := loose_json.loads(text), dict):
                decoded.append(record)
                continue
        # It cannot be masked, so it must not reach the quarantine either.
        raise ConnectorError(
            f"{_line_of(records, row)}: the record is not a JSON object.",
            "Check the tap.",
            kind=ErrorKind.DATA_REJECTED,
        )
    return decoded


def _line_of(records: Records, row: int) -> str:
    return f"line {records.lines[row]}" + (f" of {records.file}" if records.file else "")
