"""Turns the rows of one commit into typed blocks for the stream's table and for each of its child tables."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from lakehouse_kit import ConnectorError, ErrorKind
from target_lakehouse_delta.arrow import column_types, values
from target_lakehouse_delta.arrow.blocks import Invalid
from target_lakehouse_delta.arrow.schemas import Column, columns_of
from target_lakehouse_delta.delta.metadata import JsonPath, Origin
from target_lakehouse_delta.delta.request import ROW_NUMBER
from target_lakehouse_delta.sink import quarantine
from target_lakehouse_delta.sink.context import RunContext
from target_lakehouse_delta.storage.spool import Block
from target_lakehouse_delta.unnest import row_ids, sent_records
from target_lakehouse_delta.unnest.json_columns import Tokens
from target_lakehouse_delta.unnest.layout import Layout, LayoutChangedError, steps_to, table_of
from target_lakehouse_delta.unnest.names import VALUE, FieldNames, TableNames, dotted, usual_name
from target_lakehouse_delta.unnest.source import PARENT_ROW_ID, ROW_ID, Source, is_flat
from target_lakehouse_delta.unnest.splitting import Part, Splitter


class TableRows:
    """What one commit has for one table."""

    def __init__(self, source: Source, path: JsonPath, given: column_types.GivenTypes) -> None:
        self.names, self.given = FieldNames(source.stored_fields.get(path, {})), given
        self.blocks: list[Block] = []  # each row has its `ROW_NUMBER`
        self.parents: list[pa.Array] = []  # for each block of a child table, the numbers of the rows' parents
        self.positions = [Origin("position", path[: at + 1]) for at, step in enumerate(path) if step is None]
        #: The columns that lead to the parent. They come first, so they keep their names if a field has one too.
        self.links = {origin: self.names[origin] for origin in (*source.copied_columns, *self.positions) if path}
        self.columns: dict[Origin, Column] = {}  # those that were parsed from JSON

    @property
    def count(self) -> int:
        return sum(block.rows for block in self.blocks)

    @cached_property
    def parent_numbers(self) -> pa.Array:
        return pa.concat_arrays([pa.arange(0, 0), *self.parents])


class Flattened:
    """The rows of one commit, by table. It raises `LayoutChangedError` if it has to start again."""

    def __init__(self, context: RunContext, source: Source, layout: Layout) -> None:
        self._context, self.source, self.layout = context, source, layout
        self.table_names = TableNames(source.stream, source.table, source.stored_tables)
        self._splitter = Splitter(layout, source.schema, self._is_kept_whole)
        self._tables: dict[JsonPath, TableRows] = {}
        self._given: dict[JsonPath, column_types.GivenTypes] = {}
        self.rejects: list[Block] = []  # the records in which a nested value does not fit its column
        self._records: list[Block] = []  # the others, as they were sent
        self._nested_fields = set[str]()
        self.is_nested = False  # else the rows are left as they are

    def __getitem__(self, path: JsonPath) -> TableRows:
        if path not in self._tables:
            self._tables[path] = TableRows(self.source, path, self._given_types(path))
        return self._tables[path]

    @property
    def child_paths(self) -> list[JsonPath]:
        """The paths of all child tables, each after that of its parent."""
        return [path for path in self.layout.paths if path[-1] is None]

    def read(self) -> None:
        source, request = self.source, self.source.request
        columns = [column for block in request.blocks for column in block.schema]
        fields = dict.fromkeys([*request.declared.names, *(column.name for column in columns)])
        self[()].names.own_fields = fields
        for name in self.layout.admit_fields((), fields):
            self._splitter.declare(name)
        self._nested_fields = {column.name for column in set(columns) if source.is_json(column)}
        self._nested_fields.update(str(path[0]) for path in self.layout.paths if len(path) > 1)
        has_origins = any(origin.kind != "value" for origin in source.stored_fields.get((), ()))
        self.is_nested = has_origins or bool(self._nested_fields)
        ids = row_ids.generate(request.blocks, source.is_json, replaces_table=source.replaces_table)
        for block in request.blocks if self.is_nested else ():
            self._add(block, block.load(), next(ids) if source.needs_row_id else None)

    def declared(self, path: JsonPath) -> pa.Schema:
        """Return a table's columns in order, each with its origin. Those whose values decide have the type null."""
        source, table = self.source, self[path]
        own = {Origin("value", (column.name,)): column.type for column in source.request.declared if not path}
        holders = {inner[:-1] for inner in self.layout.paths} | self.layout.closed
        found = {Origin("value", inner) for inner in self._splitter.seen.keys() - holders if inner in self.layout.paths}
        if path and not (table.given.of(VALUE) or any(map(is_flat, self._splitter.schemas_of(path)))):
            found.discard(Origin("value", path))  # the elements of an array that is empty so far may well be objects
        found |= {Origin("json", inner) for inner in self.layout.closed if inner in self.layout.paths}
        # A row that comes again replaces all its values. The stream's own fields follow the usual rules.
        stored = {} if source.replaces_table else source.stored_fields.get(path, {})
        unnested = (Origin("value", (name,)) for name in self._nested_fields if not path)
        own = {origin: pa.null() for origin in unnested if origin in stored} | own  # their old JSON must not stay
        found |= {origin for origin in stored if origin.is_data and (len(origin.path) > 1 or origin in own)}
        filled = {name for block in table.blocks for name in block.filled}
        found |= {origin for origin, name in table.names.items() if origin.is_data and name in filled}
        order = {inner: place for place, inner in enumerate({**self._splitter.seen, **self.layout.paths})}
        origins = sorted(
            (origin for origin in found if table_of(origin.path) == path),
            key=lambda origin: ([order[step] for step in steps_to(origin.path)], origin.kind == "json"),
        )
        columns = [origin.put(pa.field(name, pa.null())) for origin, name in table.links.items()]
        if source.needs_row_id and not path:
            columns.append(ROW_ID.put(pa.field(table.names[ROW_ID], pa.string())))
        for origin in origins:
            name = table.names[origin]
            if origin != Origin("value", (name,)):
                kind = own.get(origin) or table.given.of(name) or self._column(origin).arrow_type
                columns.append(origin.put(pa.field(name, kind)))
            elif origin in own:
                columns.append(pa.field(name, own[origin]))
        return pa.schema(columns)

    def as_sent(self, path: JsonPath, rows: pa.RecordBatch) -> list[bytes]:
        """Return the JSON of the record or the element that each of a table's rows was made from."""
        numbers, table = rows[ROW_NUMBER], path
        while table:
            numbers, table = self[table].parent_numbers.take(numbers), table_of(table[:-1])
        if not path:
            return sent_records.records_at(self._records, numbers)
        links = [name for name in self[path].links.values() if name in rows.schema.names]
        return sent_records.elements_at(self._records, numbers, path, rows.select(links))

    def is_unnested(self, path: JsonPath) -> bool:
        """Whether the schema and the settings let this path be taken out of the object or array that holds it."""
        is_plain = len(path) == 2 and path[0] in self.source.plain_fields
        return self.layout.reaches(path) and not (is_plain or self._is_kept_whole(path[:-1]))

    def renamings(self) -> list[str]:
        """Describe each new column and child table whose usual name was taken."""
        names = {
            dotted(origin.path) or origin.kind: table.names[origin]
            for table in self._tables.values()
            for origin in table.names.renamed
        }
        new_tables = (path for path in self.child_paths if path not in self.source.stored_tables)
        names |= {
            dotted(path): self.table_names.table(path) for path in new_tables if self.table_names.is_renamed(path)
        }
        return [
            f"{path} is stored as {name}, since its usual name is taken or too long." for path, name in names.items()
        ]

    def _add(self, block: Block, batch: pa.RecordBatch, ids: pa.Array | None) -> None:
        """Add a block's records. If the setting allows it, leave out those in which a nested value is invalid."""
        invalid, counts = dict[int, Invalid](), self._splitter.rows.copy()
        parts = [
            (part.table, part.parents, self._spooled(block, part, batch, ids, invalid)) for part in self._split(batch)
        ]
        if not invalid:
            self._records.append(block if block.rows == len(batch) else self._context.spool.put(batch))
            for path, parents, rows in parts:
                self[path].blocks.append(rows)
                self[path].parents.append(parents)
            return
        if self._context.settings.on_invalid == "fail":
            _, problem = min(invalid.items())
            remedy = "Correct the source or column_types, or set on_invalid: quarantine."
            raise ConnectorError(
                f"the field {problem.column!r} {problem.reason}.", remedy, kind=ErrorKind.DATA_REJECTED
            )
        self._splitter.rows, places = counts, sorted(invalid)
        self.rejects.append(self._rejected(batch.take(places), [invalid[place] for place in places]))
        is_valid = pc.invert(pc.is_in(pa.arange(0, len(batch)), pa.array(places)))
        if is_valid.true_count:
            self._add(block, batch.filter(is_valid), ids and ids.filter(is_valid))

    def _rejected(self, batch: pa.RecordBatch, problems: list[Invalid]) -> Block:
        rows = {
            "column": [problem.column for problem in problems],
            "reason": [f"{problem.column} {problem.reason}" for problem in problems],
            "record": sent_records.record_texts(batch),
        }
        rejects = pa.RecordBatch.from_pydict(rows, pa.schema(dict.fromkeys(rows, pa.string())))
        return self._context.spool.put(quarantine.failed_checks(self._context.blank_row, self.source.stream, rejects))

    def _split(self, batch: pa.RecordBatch) -> Iterator[Part]:
        nested = (column.name for column in batch.schema if self.source.is_json(column))
        return self._splitter.split({name: batch[name] for name in nested}, len(batch))

    def _spooled(
        self, block: Block, part: Part, batch: pa.RecordBatch, ids: pa.Array | None, invalid: dict[int, Invalid]
    ) -> Block:
        """Build a part's columns, and add to `invalid` the records with a value that does not fit."""
        table = self[part.table]
        columns = self._linking_columns(part, batch, ids) if part.table else self._own_columns(batch, ids)
        for origin, found in part.columns.items():
            name = table.names[origin]
            columns[name], problems = self._typed(origin, found)
            if (kind := table.given.of(name)) and not problems:
                columns[name], problems = column_types.convert(columns[name], kind)
            for row, reason in problems.items():
                invalid.setdefault(part.records[row].as_py(), Invalid(dotted(origin.path), reason))
        self._context.fields.setdefault(self.table_names.stream(part.table), set()).update(columns)
        rows = self._context.spool.put(pa.record_batch(columns | {ROW_NUMBER: part.numbers}), block.tag)
        # The rows keep their place among the request's `parents`. The lambda keeps the spool's own block alive.
        return rows if part.table else replace(rows, serial=block.serial, load=lambda: rows.load())

    def _typed(self, origin: Origin, found: Tokens | pa.Array) -> tuple[pa.Array, values.Problems]:
        if not isinstance(found, Tokens):
            return values.from_strings(self._column(origin), found) if found.type == pa.string() else (found, {})
        array, problems = values.from_tokens(self._column(origin), [found])
        self._splitter.types[origin.path] = array.type
        return array, problems

    def _own_columns(self, batch: pa.RecordBatch, ids: pa.Array | None) -> dict[str, pa.Array]:
        """Return the records' fields that need no unnesting. Only nulls give no column to an object or an array."""
        names = self[()].names
        plain = (one.name for one in batch.schema if not self.source.is_json(one))
        kept = (name for name in plain if name not in self._nested_fields or batch[name].null_count < len(batch))
        columns = {names[Origin("value", (name,))]: batch[name] for name in kept}
        return columns if ids is None else columns | {names[ROW_ID]: ids}

    def _linking_columns(self, part: Part, batch: pa.RecordBatch, ids: pa.Array | None) -> dict[str, pa.Array]:
        table, copied = self[part.table], {}
        for origin, name in table.links.items():
            if origin.kind == "parent_key" and origin.path[0] in batch.schema.names:
                copied[name] = batch[origin.path[0]]
            elif origin == PARENT_ROW_ID:
                copied[name] = ids
        positions = {table.links[origin]: one for origin, one in zip(table.positions, part.positions, strict=True)}
        return {name: column.take(part.records) for name, column in copied.items()} | positions

    def _column(self, origin: Origin) -> Column:
        """The records were validated as they came, so here the schema only gives types."""
        table = self[table_of(origin.path)]
        if origin not in table.columns:
            name = table.names[origin]
            options = [{"type": "string"}] if origin.kind == "json" else self._splitter.schemas_of(origin.path)
            (column,) = columns_of({"properties": {name: {"anyOf": options}}}, validate=False)
            table.columns[origin] = table.given.parsed_as(column)
        return table.columns[origin]

    def _given_types(self, path: JsonPath) -> column_types.GivenTypes:
        if path not in self._given:
            settings = self._context.settings.of(self.table_names.stream(path))
            self._given[path] = column_types.GivenTypes(settings.column_types)
        return self._given[path]

    def _is_kept_whole(self, path: JsonPath) -> bool:
        """A key stays as it is, and so does a field that `column_types` makes a string."""
        is_text = self._given_types(table_of(path)).of(usual_name(Origin("value", path))) == pa.string()
        return bool(is_text) or (len(path) == 1 and path[0] in self.source.keys)


def flatten(context: RunContext, source: Source) -> Flattened:
    stored = [origin for fields in source.stored_fields.values() for origin in fields if origin.is_data]
    paths = [*(origin.path for origin in stored), *source.stored_tables]
    closed = {origin.path for origin in stored if origin.kind == "json"}
    while True:  # each attempt but the last closes a path
        layout = Layout(paths, closed, source.depth)
        with suppress(LayoutChangedError):
            flattened = Flattened(context, source, layout)
            flattened.read()
            return flattened
        closed = layout.closed
