"""Reads what a stream's tables hold, and finds whatever would leave one of them half filled."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import filterfalse

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from lakehouse_kit import ConnectorError, ErrorKind
from lakehouse_kit.protocol.receipts import Status
from target_lakehouse_delta.arrow import loose_json
from target_lakehouse_delta.checks.load_view import replaces_table
from target_lakehouse_delta.delta.guards import lost_rows
from target_lakehouse_delta.delta.metadata import ColumnMark, JsonPath, Origin, Txn, field_name
from target_lakehouse_delta.delta.request import CommitRequest
from target_lakehouse_delta.delta.table import Table
from target_lakehouse_delta.unnest.joint_commit import has_replaced_rows, number_of
from target_lakehouse_delta.unnest.layout import steps_to
from target_lakehouse_delta.unnest.names import dotted

_RELOAD = "Replace the table with a snapshot (FULL_TABLE), or load into a new one without the tap's state."


class StoredTables(Struct, frozen=True):
    """A stream's table and its child tables, as they are before a commit."""

    parent: Table
    children: Mapping[JsonPath, Table]  # by the path of their elements

    def fields(self) -> dict[JsonPath, dict[Origin, str]]:
        """Return each table's fields by their origin. Those of the records' own that keep their name record none."""
        plain = [field_name(one) for one in self.parent.schema if not (Origin.of(one) or ColumnMark.HISTORY.of(one))]
        fields = {path: _origins(table) for path, table in {(): self.parent, **self.children}.items()}
        return fields | {(): fields[()] | {Origin("value", (name,)): name for name in plain}}

    def is_ahead(self, child: Table) -> bool:
        """Whether the child table has a commit that the parent lacks, since a run died or the parent was restored."""
        return number_of(child) > number_of(self.parent) or (bool(child.rows) and _was_restored(self.parent))

    def find_gap(self) -> str | None:
        """Describe a child table that lacks the children of stored rows."""
        parent = self.parent
        if len(self.children) < (parent.metadata.get(Txn.UNNEST_CHILDREN) or 0):
            return f"a child table of {parent.path} is missing"
        for child in () if parent.metadata.get(Txn.RESTORED) else self.children.values():
            if number_of(child) < number_of(parent) or (_was_restored(child) and not _was_restored(parent)):
                return f"{child.path} lacks rows that {parent.path} has: it is an older copy, or was restored alone"
            if number_of(child) > number_of(parent) and has_replaced_rows(child):
                return f"{child.path} was replaced by a run that ended before it could replace {parent.path}"
        return None

    def find_other_shape(self, is_unnested: Callable[[JsonPath], bool]) -> str | None:
        """Describe a field that is stored as JSON and would now be unnested, or the other way round."""
        for table in (self.parent, *self.children.values()):
            origins = {one: Origin.of(one) or Origin("value", (field_name(one),)) for one in table.schema}
            for origin in origins.values() if table.rows else ():
                for inner in filterfalse(is_unnested, steps_to(origin.path)[1:]):
                    return f"{table.path} has the unnested field {dotted(inner[:-1])!r}, which is now to stay JSON"
            texts = (
                column for column, origin in origins.items() if origin.kind == "value" and column.type == pa.string()
            )
            names = [column.name for column in texts if is_unnested((*origins[column].path, None))]
            for batch in table.scan(names) if names else ():
                if found := [name for name in names if _holds_json(batch[name])]:
                    return f"{table.path} has JSON in {found[0]!r}, which is now to be unnested"
        return None

    def refuse_other_key(self, parent_key: list[Origin]) -> None:
        """Raise if the stored children are linked to their parents by other columns."""
        for child in self.children.values() if parent_key else ():
            copied = {origin for origin in _origins(child) if origin.kind in ("parent_key", "parent_row_id")}
            if child.rows and set(parent_key) != ({one for one in copied if one.kind == "parent_row_id"} or copied):
                cause = (
                    f"the stream's key or load method has changed, so its rows would not match those of {child.path}."
                )
                raise ConnectorError(cause, _RELOAD, kind=ErrorKind.CONFIGURATION)


def rereads_all_rows(request: CommitRequest) -> bool:
    """Whether the extract brings the children of every row. An append leaves out the rows that it has stored."""
    receipt = request.receipt
    is_full_read = receipt is not None and not receipt.resumes and receipt.status is not Status.PARTIAL
    return replaces_table(request) or (is_full_read and request.method != "append-only")


def how_to_reread(request: CommitRequest) -> tuple[str, ErrorKind]:
    if request.receipt and request.method != "append-only":
        return "Run the tap without its state (meltano run --full-refresh).", ErrorKind.RELOAD_REQUIRED
    return _RELOAD, ErrorKind.CONFIGURATION


def path_of(child: Table) -> JsonPath:
    """Return the path of the elements that a child table holds."""
    return max((origin.path for origin in _origins(child) if origin.kind == "position"), key=len, default=())


def _origins(table: Table) -> dict[Origin, str]:
    return {origin: field_name(column) for column in table.schema if (origin := Origin.of(column))}


def _was_restored(table: Table) -> bool:
    """Whether a RESTORE has undone the table's last load."""
    return not next((is_in_force for commit, is_in_force in lost_rows.history(table) if commit.id), True)


def _holds_json(texts: pa.Array) -> bool:
    for text in texts.filter(pc.match_substring_regex(texts, r"^\s*[\[{]")).cast(pa.binary()):
        with suppress(ValueError, RecursionError):
            return isinstance(loose_json.loads(text.as_py()), dict | list)
    return False
