"""Writes an unnested stream: first its child tables, the deepest first, and then its own table.

That last commit holds the stream's stamps and positions, and the STATE follows it. So after a kill the rows come again
and replace their children, and the next commit deletes any child whose parent never arrived.
"""

import time
from collections.abc import Sequence
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from msgspec.structs import replace

from lakehouse_kit import ConnectorError, ErrorKind
from lakehouse_kit.fields.stream_maps import MappedStream
from lakehouse_kit.protocol.receipts import Receipt
from target_lakehouse_delta.audit.audit_log import AuditRow
from target_lakehouse_delta.checks.load_view import replaces_table
from target_lakehouse_delta.checks.schema_changes import refuse_new_child_tables
from target_lakehouse_delta.commit.actions import Commit
from target_lakehouse_delta.delta.child_tables import folder_of, is_child_of, similar_paths
from target_lakehouse_delta.delta.metadata import JsonPath, Txn, pack_unnest_types
from target_lakehouse_delta.delta.request import CommitRequest, Load
from target_lakehouse_delta.delta.table import Table
from target_lakehouse_delta.delta.table_cache import TableCache
from target_lakehouse_delta.sink.context import RunContext
from target_lakehouse_delta.storage.spool import Block
from target_lakehouse_delta.storage.store import side_by_side
from target_lakehouse_delta.type_names import delta_name
from target_lakehouse_delta.unnest import joint_commit, parent_rows, stored_tables
from target_lakehouse_delta.unnest.child_sink import ChildLoad, ChildSink, Holders, ParentLoad
from target_lakehouse_delta.unnest.examining_sink import ExaminingSink
from target_lakehouse_delta.unnest.flattening import Flattened, flatten
from target_lakehouse_delta.unnest.joint_commit import JointCommit, Marks
from target_lakehouse_delta.unnest.layout import table_of
from target_lakehouse_delta.unnest.names import TableNames
from target_lakehouse_delta.unnest.source import Source
from target_lakehouse_delta.unnest.stored_tables import StoredTables


class _Planned(Struct, frozen=True, kw_only=True):
    """The commits of all the stream's tables. None of them would be refused."""

    request: CommitRequest
    rejects: list[Block]
    notes: list[str]
    children: dict[JsonPath, ChildLoad] = {}
    marks: dict[JsonPath, Marks] = {}
    fenced: Load | None = None  # the parent's load, if another run may be between its commits


class ParentSink(ExaminingSink):
    """The sink of a stream with `unnest`. It adds a sink for each child table."""

    def __init__(self, context: RunContext, name: str, row: AuditRow) -> None:
        super().__init__(context, name, row)
        self._children: dict[JsonPath, ChildSink] = {}
        self._listed = set[str]()  # the folders that have been looked at
        self._mapped = MappedStream(name, {"properties": {}}, ())
        self._knows_keys = False
        given = (
            (key, *item) for key, one in context.settings.streams.items() for item in (one.column_types or {}).items()
        )
        types = sorted((key, column) for key, column, written in given if delta_name(column, written) == "string")
        #: The settings that decide what is unnested, as the table records them.
        self._shape = pack_unnest_types(types) | {Txn.UNNEST_DEPTH: self.settings.unnest_depth or 1}
        self._planned: tuple[object, _Planned] | None = None  # with what it depends on

    @property
    def children(self) -> Sequence[ChildSink]:
        return list(self._children.values())

    def prepare(self, mapped: MappedStream | None, receipt: Receipt | None, *, knows_keys: bool) -> None:
        if self.settings.file is not None:
            raise ConnectorError("a file has no child tables, so unnest cannot apply.", "Remove one under streams.")
        if self._context.settings.flattening_enabled:
            raise ConnectorError("unnest cannot go with flattening_enabled.", "Remove flattening_enabled.")
        is_first = self.table is None
        super().prepare(mapped, receipt, knows_keys=knows_keys)
        self._mapped, self._knows_keys = mapped or self._mapped, knows_keys
        if is_first:  # so that each child table has an audit row, whatever becomes of the run
            self._read_tables()
        for child in self.children:
            child.update_row(source_table=self.row.source_table, load_method=self.row.load_method)

    def dry_run(self, commit: Commit) -> None:
        self.check(commit)

    def check(self, commit: Commit) -> None:
        """Raise if any of the tables would refuse the commit."""
        if (request := self._due_request(commit)) is None:
            self._planned = None
            return
        inputs = (commit, request.blocks, request.parents[:], request.rejected)
        if self._planned is None or self._planned[0] != inputs:
            self._planned = inputs, self._plan(request)

    def commit(self, commit: Commit) -> str | None:
        self.check(commit)
        if self._planned is None:
            return None
        (_, planned), self._planned = self._planned, None
        rejects = self.staging.take_checkpointed().rejects + planned.rejects
        if planned.fenced:
            joint_commit.fence(planned.fenced, planned.marks[()])
        pa.default_memory_pool().release_unused()  # the Delta writer has an allocator of its own
        paths = {self._children[path].table_name: path for path in planned.children}

        def write(name: str) -> None:
            self._children[paths[name]].write(planned.children[paths[name]], commit, planned.marks[paths[name]])

        for arrays in sorted({path.count(None) for path in paths.values()}, reverse=True):
            side_by_side(write, [name for name, path in paths.items() if path.count(None) == arrays])
        request = planned.request
        warning = self._write(request, rejects, commit, request.rows + request.rejected)
        return " ".join(filter(None, (warning, *planned.notes))) or None

    def _plan(self, request: CommitRequest) -> _Planned:
        stored, configured = self._read_tables(), self.settings.key_properties
        table, keys = stored.parent, tuple(self._mapped.keys if configured is None else configured)
        source = Source.of(request, self._mapped, keys if self._knows_keys else None, stored)
        flattened = flatten(self._context, source)
        notes = self._refuse_incomplete_tables(flattened, stored) if table.rows and not source.replaces_table else []
        if flattened.is_nested:
            request = replace(request, blocks=flattened[()].blocks, declared=flattened.declared(()))
        request = replace(
            request,
            rejected=request.rejected + sum(block.rows for block in flattened.rejects),
            invalid=request.invalid + flattened.rejects,
            as_sent=partial(flattened.as_sent, ()),
            updates=table.metadata.changed(self._shape),
            read_at=request.read_at or time.time_ns() // 1000,  # so a row's version begins with those of its children
        )
        planned = _Planned(request=request, rejects=flattened.rejects, notes=notes + flattened.renamings())
        if not (flattened.child_paths or table.metadata.get(Txn.UNNEST_CHILDREN)):
            self._examine(request)
            return planned
        self._refuse_new_arrays(request, flattened)
        joint = JointCommit(table, {**stored.children, **self._add_children(flattened, table)})
        ahead = {path for path, child in stored.children.items() if stored.is_ahead(child)}
        load, plan = self._examine(request)
        fields = {origin: flattened[()].names[own] for origin, own in source.copied_columns.items()}
        parent = ParentLoad(load=load, plan=plan, hard_delete=request.hard_delete, key=source.parent_key, fields=fields)
        children = self._plan_children(parent, flattened, ahead)
        replaces = any(replaces_table(child.request) for child in children.values())
        changes = bool(replaces or load.rows or load.parents or ahead)
        fenced = load if ahead and table.delta else None
        marks = joint.marks(changes_rows=changes, replaces_rows=replaces, is_fenced=bool(fenced))
        request = replace(request, updates=request.updates | marks[()].updates, expects=marks[()].expects)
        return replace(planned, request=request, children=children, marks=marks, fenced=fenced)

    def _refuse_incomplete_tables(self, flattened: Flattened, stored: StoredTables) -> list[str]:
        """Raise if adding to the stored rows would leave a table half filled. Return the notes for the audit row."""
        source, other_shape = flattened.source, None
        stored.refuse_other_key(source.parent_key)
        if not stored.parent.metadata.has(self._shape):
            other_shape = stored.find_other_shape(flattened.is_unnested)
        if stored_tables.rereads_all_rows(source.request):
            return [f"{other_shape}. Any row that does not come again stays as it is."] if other_shape else []
        remedy, kind = stored_tables.how_to_reread(source.request)
        if other_shape:
            raise ConnectorError(f"{other_shape}, so its old and new rows would differ.", remedy, kind=kind)
        note = self._accept(stored.find_gap(), f"{remedy} Or", kind)
        return [note] if note else []

    def _refuse_new_arrays(self, request: CommitRequest, flattened: Flattened) -> None:
        """Raise if a table with `on_schema_change: fail` would get a child table."""
        new_paths = [path for path in flattened.child_paths if path not in flattened.source.stored_tables]
        for holder, sink in {(): self, **self._children}.items():
            if names := [flattened.table_names.table(path) for path in new_paths if table_of(path[:-1]) == holder]:
                own = replace(request, settings=sink.settings, inferred=request.inferred or bool(holder))
                refuse_new_child_tables(sink.delta_table.open(), own, sink.name, names)

    def _plan_children(
        self, parent: ParentLoad, flattened: Flattened, ahead: set[JsonPath]
    ) -> dict[JsonPath, ChildLoad]:
        is_soft = not parent.hard_delete and parent.load.method in ("upsert", "overwrite")
        key = [parent.fields[origin] for origin in parent.key]
        all_records = parent_rows.read(parent.load, parent.plan, key, keeps_deleted=is_soft)
        loads: dict[JsonPath, ChildLoad] = {}
        for path in flattened.child_paths:
            records = all_records.that_bring(path[0])
            if holder := table_of(path[:-1]):
                holders = loads[holder].holders
            else:
                numbers = pc.if_else(records.is_delete, None, records.numbers)
                places = pc.inverse_permutation(numbers, max_index=max(0, flattened[()].count - 1))
                holders = Holders(places, records.keys.filter(records.is_kept))
            loads[path] = self._children[path].plan(parent, records, holders, flattened, path, is_ahead=path in ahead)
        return loads

    def _read_tables(self) -> StoredTables:
        """Open the stream's table, and then its child tables, also those that another run has made in the meantime."""
        table, store = self.delta_table.open(), self._context.store
        paths = [path for path in similar_paths(store, table.path) if path not in self._listed]
        for child in side_by_side(lambda path: TableCache(store, path).open(), paths):
            self._listed.update([child.path] if child.delta else [])
            if is_child_of(child, table.path) and (path := stored_tables.path_of(child)) and path not in self._children:
                names = TableNames(self.name, folder_of(table), {path: folder_of(child)})
                self._children[path] = ChildSink(self._context, names.stream(path), self, child.path)
        tables = {path: child.delta_table.open() for path, child in self._children.items()}
        return StoredTables(table, {path: child for path, child in tables.items() if child.delta})

    def _add_children(self, flattened: Flattened, parent: Table) -> dict[JsonPath, Table]:
        """Add a sink for each new child table. Return those tables, which do not exist yet."""
        tables, names = {}, flattened.table_names
        for path in (path for path in flattened.child_paths if path not in flattened.source.stored_tables):
            if path not in self._children:
                location = f"{parent.path.rpartition('/')[0]}/{names.table(path)}"
                self._children[path] = ChildSink(self._context, names.stream(path), self, location)
            tables[path] = table = self._children[path].delta_table.open()
            if table.delta and not is_child_of(table, parent.path):
                raise ConnectorError(
                    f"{table.path} would hold one of its arrays, but exists already and is not its child table.",
                    "Give the stream another table under streams, or rename the array with a stream map.",
                    kind=ErrorKind.CONFIGURATION,
                )
        return tables
