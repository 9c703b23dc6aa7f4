"""Lists the history as a reader wants it: by table, without empty dead-letter rows, and with each whole run's time."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse_cli.tables.audit_entries import (
    DEAD_LETTER_SUFFIX,
    FAILED,
    RUNNING,
    AuditEntry,
    has_table,
    label_of,
    rows_written,
)
from lakehouse_cli.tables.history import History

Source = tuple[str | None, str | None]  # an extractor and a stream


class RunList:
    """A history can be long, so this works on the positions of its rows, and makes entries only of those it returns.

    Each entry has four more fields:

        tables             its table or, if it failed before it knew its streams, those that it would have loaded
        rows_written       see the function of that name
        started_at         when its whole run started, which is before the target did
        duration_seconds   how long its whole run took, or None while it is running
    """

    def __init__(self, history: History) -> None:
        self._history, self._rows = history, history.rows
        self._positions: dict[str, list[int]] = defaultdict(list)  # by table, or by the label that stands for one
        self._sources: dict[str, set[Source]] = defaultdict(set)
        self._affected: dict[int, list[str]] = {}
        keys = ["extractor", "stream", "target_table"]
        numbered = self._rows.select(keys).append_column("at", pa.array(range(len(self._rows)), pa.int64()))
        groups = numbered.group_by(keys, use_threads=False).aggregate([("at", "list")]).to_pylist()
        files: dict[Source, str] = {}
        for group in sorted(filter(has_table, groups), key=lambda group: group["at_list"][0]):
            table, source = group["target_table"], (group["extractor"], group["stream"])
            if table.startswith("Files/"):  # a path with a date or a run id in it is still one destination
                table = files.setdefault(source, table)
            self._positions[table] += group["at_list"]
            self._sources[table].add(source)
        for group in groups:
            if not has_table(group):
                self._attribute(group)
        self._hidden = self._empty_dead_letters()

    @cached_property
    def tables(self) -> list[str]:
        """The tables that have a run to show."""
        return [
            table
            for table, positions in self._positions.items()
            if any(at not in self._hidden and table in self._affected.get(at, (table,)) for at in positions)
        ]

    def tables_of(self, extractor: str) -> set[str]:
        return {table for table, sources in self._sources.items() if any(one == extractor for one, _ in sources)}

    def entries(
        self, limit: int, *, skip: int = 0, tables: Iterable[str] | None = None, status: str | None = None
    ) -> list[AuditEntry]:
        """Return entries, newest first."""
        positions: Sequence[int] = range(len(self._rows))
        if tables is not None:
            positions = sorted({at for table in tables for at in self._positions.get(table, ())})
        if status:
            wanted = self._where(pc.equal(self._rows["execution_status"], status))
            positions = [at for at in positions if at in wanted]
        return self._entries(list(islice((at for at in positions if at not in self._hidden), skip, skip + limit)))

    def run(self, run_id: str) -> list[AuditEntry]:
        """Return the entries of one run."""
        positions = self._where(pc.equal(self._rows["pipeline_run_id"], run_id))
        return self._entries(sorted(positions - self._hidden))

    def _attribute(self, group: AuditEntry) -> None:
        """List each failure without a table under the tables that its extractor loads, and that it did not reach."""
        extractor, pattern, positions = group["extractor"], group["stream"] or "*", group["at_list"]
        candidates = [
            table
            for table, sources in self._sources.items()
            if any(
                one == extractor and stream and fnmatchcase(stream, pattern) and not stream.endswith(DEAD_LETTER_SUFFIX)
                for one, stream in sources
            )
        ]
        own = self._take(positions, "pipeline_run_id", "execution_status")
        reached: set[tuple[str, str]] = set()
        if candidates:
            same_run = self._where(pc.is_in(self._rows["pipeline_run_id"], own["pipeline_run_id"]))
            others = self._take(sorted(same_run), "pipeline_run_id", "target_table")
            reached = set(zip(*others.to_pydict().values(), strict=True))
        for at, run_id, status in zip(positions, *own.to_pydict().values(), strict=True):
            affected = [table for table in candidates if status == FAILED and (run_id, table) not in reached]
            self._affected[at] = affected or [label_of(group)]
            for table in {*affected, label_of(group)}:  # `status` uses the label while no table has been loaded
                self._positions[table].append(at)
        self._sources[label_of(group)].add((extractor, None))

    def _empty_dead_letters(self) -> set[int]:
        """Return the rows for which `is_empty_dead_letter` holds, but for failures that no other stream shares."""
        rows, has_failed = self._rows, pc.equal(self._rows["execution_status"], FAILED)
        is_dead_letter = pc.ends_with(rows["stream"].cast(pa.string()), DEAD_LETTER_SUFFIX).fill_null(False)
        failed_runs = rows["pipeline_run_id"].filter(pc.and_not(has_failed, is_dead_letter))
        is_own_failure = pc.and_not(has_failed, pc.is_in(rows["pipeline_run_id"], failed_runs))
        is_empty = pc.and_(is_dead_letter, pc.equal(rows["rows_transferred"], 0))
        return self._where(pc.and_not(is_empty, is_own_failure))

    def _entries(self, positions: list[int]) -> list[AuditEntry]:
        entries = self._take(positions).to_pylist()
        for at, entry in zip(positions, entries, strict=True):
            start, end = self._history.whole_period(entry)
            entry["tables"] = self._affected.get(at) or [label_of(entry)]
            entry["rows_written"] = rows_written(entry)
            entry["started_at"] = start
            is_over = entry["finished_at"] and entry["execution_status"] != RUNNING
            entry["duration_seconds"] = (end - start).total_seconds() if is_over else None
        return list(entries)

    def _take(self, positions: list[int], *columns: str) -> pa.Table:
        return (self._rows.select(columns) if columns else self._rows).take(pa.array(positions, pa.int64()))

    @staticmethod
    def _where(mask: pa.ChunkedArray) -> set[int]:
        return set(pc.indices_nonzero(mask.combine_chunks()).to_pylist())
