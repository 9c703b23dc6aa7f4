"""Reads the audit log as a history: one entry per stream per run, newest first."""

from bisect import bisect_right
from collections.abc import Callable
from datetime import UTC, datetime
from functools import reduce
from itertools import chain
from operator import or_

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from lakehouse_cli.project.meltano_runs import MeltanoRuns
from lakehouse_cli.tables.audit_entries import FAILED, RUNNING, AuditEntry, is_restore, time_of
from lakehouse_cli.tables.failed_runs import apply_failures, periods_of, relevant_runs
from lakehouse_cli.tables.sql import schema_of
from lakehouse_kit import ConnectorError, nearest
from target_lakehouse_delta.public import (
    AUDIT_SCHEMA,
    AUDIT_TABLE,
    KILLED,
    AuditRow,
    Lakehouse,
    find_damage,
    time_travel,
)

_IDENTITY = ["pipeline_run_id", "run_timestamp", "extractor", "stream"]


class History:
    """The finished runs of the audit log, together with the open runs and the failures that only Meltano knows of."""

    def __init__(self, lakehouse: Lakehouse, read_meltano: Callable[[], MeltanoRuns] = MeltanoRuns) -> None:
        # Open runs are read first, so that a run which ends meanwhile is in one or the other.
        open_runs = list(lakehouse.open_runs())
        self._lakehouse = lakehouse
        self.tables = lakehouse.table_names()
        self.data_tables = [name for name in self.tables if not _is_audit_log(name)]
        logged = [rows for name in self.tables if _is_audit_log(name) for rows in _read_log(lakehouse, name)]
        pending = [_entry(row, is_alive) for rows, is_alive in open_runs for row in rows]
        rows = pa.concat_tables([*logged, pa.Table.from_pylist(pending, AUDIT_SCHEMA)], promote_options="permissive")
        #: The streams that are being loaded now.
        self.loading = [entry for entry in pending if entry["execution_status"] == RUNNING]
        # A run that follows its source writes a Running row every few minutes. The newest stands for the run.
        rows = _newest_first(_rename_moved_tables(rows, self.tables))
        ended_first = pc.sort_indices(pc.equal(rows["execution_status"], RUNNING))
        self._rows = _newest_first(_first_of_each(rows.take(ended_first), _IDENTITY))
        meltano = read_meltano()  # after the audit log, so that every load that was read has its run
        self._rows = _with_failures(self._rows, meltano)
        self.meltano = meltano
        #: Why Meltano's runs could not be read.
        self.warning = meltano.warning
        self._loaded = set(self.values("target_table"))

    @property
    def rows(self) -> pa.Table:
        return self._rows

    def entries(self, limit: int | None = None, **wanted: str | list[str]) -> list[AuditEntry]:
        """Return the entries with one of the `wanted` values in each named column."""
        rows = self._rows
        for column, values in wanted.items():
            allowed = pa.array([values] if isinstance(values, str) else values, pa.string())
            rows = rows.filter(pc.is_in(rows[column], allowed))
        return list(rows[:limit].to_pylist())

    def values(self, column: str) -> list[str]:
        return list(pc.unique(self._rows[column]).drop_null().to_pylist())

    def whole_id(self, start: str) -> str:
        """Return the one run id that starts like this."""
        start, ids = start.strip(), self.values("pipeline_run_id")
        found = [start] if start in ids else [run_id for run_id in ids if start and run_id.startswith(start)]
        if len(found) != 1:
            problem = f"{len(found)} runs have ids that start" if found else "No run has an id that starts"
            raise ConnectorError(f"{problem} with {start!r}.", "`lakehouse runs --json` lists the whole ids.")
        return found[0]

    def period(self, run_id: str) -> time_travel.RunPeriod:
        entries = self.entries(pipeline_run_id=run_id)
        start = min(entry["run_timestamp"] for entry in entries)
        return time_travel.RunPeriod(run_id, start, max(map(time_of, entries)))

    def whole_period(self, entry: AuditEntry) -> tuple[datetime, datetime]:
        """Return when the entry's whole run started and ended. The entry's own times are only the target's."""
        began = entry["run_timestamp"]
        start, end = self.meltano.period_of(entry["pipeline_run_id"], entry["extractor"], began) or (began, None)
        return start, max(end or start, time_of(entry))

    def last_writes(self) -> dict[str, AuditEntry]:
        """Return the last load that wrote each table."""
        writes = (one for one in self.latest_by_outcome() if one["table_version"] is not None and not is_restore(one))
        return {entry["target_table"]: entry for entry in reversed(list(writes))}

    def find_table(self, name: str) -> str:
        """Return the table that has this name, in any case, or that a stream or a source table of this name loads."""
        name, tables = name.strip(), self.data_tables
        found = {name} & set(tables)
        found = found or {one for one in tables if name.casefold() in (one.casefold(), one.casefold().split(".")[-1])}
        found = found or {
            table
            for table, entry in self.last_writes().items()
            if name.replace('"', "") in (entry["stream"], str(entry["source_table"]).replace('"', ""))
            and table in tables
        }
        if len(found) > 1:
            raise ConnectorError(f"{name!r} may be any of {', '.join(sorted(found))}.", "Name one.")
        if not found:
            remedy = f"Did you mean {nearest(name, tables)!r}?" if tables else "Run a job first."
            raise ConnectorError(f"The lakehouse has no table {name!r}.", remedy)
        return found.pop()

    def parent_of(self, table: str) -> str | None:
        """Return the stream's own table, if this one is a child table of `unnest`."""
        candidates = (name for name in self.tables if table.startswith(f"{name}__"))
        return next((name for name in candidates if table in self._lakehouse.child_tables(name)), None)

    def has_loaded(self, table: str) -> bool:
        """Whether the target wrote the table."""
        return _is_audit_log(table) or not self._loaded.isdisjoint({table, table.removesuffix("_rejected")})

    def latest_by_outcome(self) -> list[AuditEntry]:
        """Return the newest entry of each status, for each stream and target table."""
        keys = ["extractor", "stream", "target_table", "execution_status"]
        return list(_first_of_each(self._rows, keys).to_pylist())

    def partial_loads(self) -> dict[str, AuditEntry]:
        """Return each table's newest failed load that had changed it."""
        failed = self._rows.filter(pc.equal(self._rows["execution_status"], FAILED))
        changes = (pc.field(name) > 0 for name in ("rows_inserted", "rows_updated", "rows_deleted"))
        newest = _first_of_each(failed.filter(reduce(or_, changes)), ["target_table"])
        return {entry["target_table"]: entry for entry in newest.to_pylist()}


def _is_audit_log(table: str) -> bool:
    return table.rpartition(".")[2] == AUDIT_TABLE


def _with_failures(rows: pa.Table, meltano: MeltanoRuns) -> pa.Table:
    """Apply Meltano's failed runs. A log can be long, so only the rows that may belong to them become entries."""
    runs = relevant_runs(meltano.runs)
    if not runs:
        return rows
    edges = pa.array(chain.from_iterable(periods_of(runs)), rows["run_timestamp"].type).cast(pa.int64()).to_pylist()
    times = rows["run_timestamp"].cast(pa.int64()).to_pylist()
    # A time lies in a period if an odd number of edges come before it.
    in_period = pa.array([bisect_right(edges, time) % 2 == 1 for time in times], pa.bool_())
    has_id = pc.is_in(rows["pipeline_run_id"], pa.array({record.run_id for _, record in runs}, pa.string()))
    is_near = pc.or_(in_period, has_id)
    entries = apply_failures(rows.filter(is_near).to_pylist(), replace(meltano, runs=runs), datetime.now(UTC))
    others = rows.filter(pc.invert(is_near))
    return _newest_first(pa.concat_tables([others, pa.Table.from_pylist(entries, rows.schema)]))


def _read_log(lakehouse: Lakehouse, name: str) -> list[pa.Table]:
    table = lakehouse.read(name)
    if (log := table.with_data().delta) is None:
        return []
    try:
        return [pa.table(log.scan()).cast(schema_of(log))]
    except pa.ArrowException:
        if damage := find_damage(table):
            raise damage from None
        raise


def _entry(row: AuditRow, is_alive: bool) -> AuditEntry:
    """An open run holds the rows to write if it died now. While it is alive, a KILLED row means a running stream."""
    entry = msgspec.structs.asdict(row)
    if is_alive and row.error == KILLED:
        entry |= {"execution_status": RUNNING, "error": None, "finished_at": None}
    return entry


def _rename_moved_tables(rows: pa.Table, tables: list[str]) -> pa.Table:
    """A table that was moved into the schema `dbo` keeps its runs."""
    moved = {name.removeprefix("dbo.") for name in tables} - set(tables)
    names = rows["target_table"].cast(pa.string())
    in_dbo = pc.binary_join_element_wise("dbo", names, ".")
    names = pc.if_else(pc.is_in(names, pa.array(moved, pa.string())), in_dbo, names)
    return rows.set_column(rows.schema.get_field_index("target_table"), "target_table", names)


def _newest_first(rows: pa.Table) -> pa.Table:
    order = pa.table({"at": pc.coalesce(rows["finished_at"], rows["run_timestamp"]), "rows": rows["rows_transferred"]})
    return rows.take(pc.sort_indices(order, [("at", "descending"), ("rows", "descending")]))


def _first_of_each(rows: pa.Table, keys: list[str]) -> pa.Table:
    numbered = rows.select(keys).append_column("at", pa.array(range(len(rows)), pa.int64()))
    return rows.take(numbered.group_by(keys).aggregate([("at", "min")])["at_min"].sort())
