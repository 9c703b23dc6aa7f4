"""`lakehouse maintain` compacts and vacuums tables."""

import math
import re
import sys
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import takewhile
from pathlib import Path

import click
import msgspec

from lakehouse_cli.commands.options import duration_option, report_options
from lakehouse_cli.output import print_json, print_table
from lakehouse_cli.project.context import CliContext
from lakehouse_cli.project.settings import select_tables
from lakehouse_cli.tables.history import History
from lakehouse_kit import ConnectorError, describe
from target_lakehouse_delta.public import KILLED, AuditRow, Lakehouse, Table, compact, expire_log, find_damage

SAFE_RETENTION = timedelta(days=7)
# Only these are removed. A table's folder may also hold a schema's tables, a link, or Spark's deletion vectors.
_DATA_FILE = re.compile(r"(?:_change_data/)?(?:[^/]+=[^/]*/)*[^/]+\.parquet")
_COLUMN_MAPPED_FILE = re.compile(r"(?:_change_data/)?(?:\w\w/)?[^/]+\.parquet")
_INTERVAL = re.compile(r"(?:interval +)?(\d+) +(second|minute|hour|day|week)s?", re.IGNORECASE)
# What a write to a local disk leaves when it is killed. Listings hide such files, so no vacuum finds them.
_HALF_WRITTEN = re.compile(r"\.(parquet|json|json\.tmp)#\d+$")


class TableResult(msgspec.Struct):
    table: str
    files_joined: int = 0
    files_removed: int = 0
    log_files_removed: int = 0
    bytes_freed: int = 0
    skipped: str | None = None
    error: str | None = None


@click.command("maintain")
@click.argument("tables", nargs=-1)
@duration_option("--retain", help="Keep the files of versions this recent. Default: the table's own, or 7d.")
@click.option("--force", is_flag=True, help="Allow a shorter --retain than the table's own, while no load is running.")
@click.option("--dry-run", is_flag=True, help="Only say what would be removed.")
@report_options
def command(tables: tuple[str, ...], retain: timedelta | None, force: bool, dry_run: bool, as_json: bool) -> None:
    """Join small files, remove old and orphaned ones, and expire the Delta log.

    TABLES are names or patterns. Default: the tables that the target wrote, and no one else's.
    """
    is_unsafe = retain is not None and retain < SAFE_RETENTION
    if is_unsafe and not force:
        raise ConnectorError("A --retain under 7d can break readers of old versions.", "Add --force if there are none.")
    lakehouse = CliContext().lakehouse()
    history = History(lakehouse)
    if is_unsafe and history.loading:
        raise ConnectorError("A load is running, and its files would pass for orphans.", "Wait, or drop --retain.")
    chosen = select_tables(history.tables, tables) if tables else filter(history.has_loaded, history.tables)
    if not dry_run:
        lakehouse.recover_dead_runs()  # while the logs still have their commits
    results = [_maintain(lakehouse, name, retain, force=force, dry_run=dry_run) for name in chosen]
    if as_json:
        print_json({"dry_run": dry_run, "tables": results})
    else:
        headers = ["Table", "Files joined", "Files to remove" if dry_run else "Files removed", "Log files", "Bytes"]
        rows = [_row(result, dry_run) for result in results]
        print_table([*headers, "Note"], rows, right=headers[1:])
    if any(result.error for result in results):
        sys.exit(1)


def _maintain(lakehouse: Lakehouse, name: str, retain: timedelta | None, *, force: bool, dry_run: bool) -> TableResult:
    result = TableResult(name)
    try:
        # An overwrite fails if any other commit comes first, a compaction too.
        if {row.load_method for row in _loads_into(lakehouse, name)} & {"overwrite", None}:
            result.skipped = "a load is replacing it"
        elif (table := lakehouse.table(name)).delta:
            if damage := find_damage(table):  # a commit on top would hide it
                raise damage
            result.files_joined = 0 if dry_run else compact(table)
            sizes = _vacuum(lakehouse, name, table, retain, force=force, dry_run=dry_run)
            result.files_removed, result.bytes_freed = len(sizes), sum(sizes)
            expired = expire_log(lakehouse.table(name), _log_retention(table, retain), dry_run=dry_run)
            result.log_files_removed = len(expired)
            result.bytes_freed += sum(expired.values())
    except Exception as error:
        result.error = describe(error)
    return result


def _loads_into(lakehouse: Lakehouse, table: str) -> list[AuditRow]:
    """List the running loads again for each table, since a pass can take long."""
    rows = (row for rows, is_alive in lakehouse.open_runs() if is_alive for row in rows)
    return [row for row in rows if row.target_table == table and row.error == KILLED]


def _row(result: TableResult, dry_run: bool) -> list[object]:
    removed = result.files_removed, result.log_files_removed, result.bytes_freed
    remark = f"Skipped: {result.skipped}." if result.skipped else result.error
    return [result.table, None if dry_run else result.files_joined, *removed, remark]


def _log_retention(table: Table, retain: timedelta | None) -> timedelta:
    """Keep the log as long as the data files, unless the table differs: its statistics hold values of their rows."""
    properties = table.properties
    own = properties.get("delta.logRetentionDuration") or properties.get("delta.deletedFileRetentionDuration")
    if retain is not None or own is None:
        return SAFE_RETENTION if retain is None else retain
    if not (interval := _INTERVAL.fullmatch(own.strip())):
        raise ConnectorError(f"The table's retention, {own!r}, is no interval such as '30 days'.", "Pass --retain.")
    return timedelta(**{f"{interval[2].lower()}s": int(interval[1])})


def _vacuum(
    lakehouse: Lakehouse, name: str, table: Table, retain: timedelta | None, *, force: bool, dry_run: bool
) -> list[int]:
    """Remove unused files, and return their sizes. The library would delete in batches, which OneLake refuses."""
    assert table.delta
    folder = table.path
    items = lakehouse.files.list(folder).collect()
    if _loads_into(lakehouse, name):  # whatever the retention, its files must not pass for orphans
        items = [item for item in items if item["last_modified"] < datetime.now(UTC) - SAFE_RETENTION]
    sizes = {item["path"]: item["size"] for item in items}
    table.delta.update_incremental()  # after the listing, so that no file of a newer commit passes for an orphan
    hours = None if retain is None else math.ceil(retain / timedelta(hours=1))
    unused = table.delta.vacuum(hours, dry_run=True, enforce_retention_duration=not force, full=True)
    data_file = _COLUMN_MAPPED_FILE if table.has_column_mapping else _DATA_FILE
    paths = [path for file in filter(data_file.fullmatch, unused) if (path := f"{folder}/{file}") in sizes]
    cutoff = (datetime.now(UTC) - (SAFE_RETENTION if retain is None else retain)).timestamp()
    local = Path(lakehouse.uri, folder).rglob("*#*") if lakehouse.store.is_local else ()
    half_written = [path for path in local if _HALF_WRITTEN.search(path.name) and path.stat().st_mtime < cutoff]
    freed = [sizes[path] for path in paths] + [path.stat().st_size for path in half_written]
    if not dry_run:
        lakehouse.delete(paths)
        for leftover in half_written:
            leftover.unlink()
        for path in paths if lakehouse.store.is_local and not _loads_into(lakehouse, name) else ():
            for partition in takewhile(lambda one: "=" in one.name, Path(lakehouse.uri, path).parents):
                with suppress(OSError):  # only an empty one goes, and its name holds a value of the removed rows
                    partition.rmdir()
    return freed
