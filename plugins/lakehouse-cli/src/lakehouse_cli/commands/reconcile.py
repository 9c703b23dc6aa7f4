"""`lakehouse reconcile` compares a table with its source."""

import sys
from collections.abc import Iterator
from pathlib import Path

import click
from deltalake import DeltaTable
from msgspec.structs import asdict
from rich.text import Text

from lakehouse_cli.commands.options import report_options
from lakehouse_cli.output import ago, count, echo, print_json, print_table, value_cell
from lakehouse_cli.project.context import CliContext
from lakehouse_cli.project.meltano_project import known
from lakehouse_cli.sources import scratch
from lakehouse_cli.sources.ad_hoc import AdHocTap
from lakehouse_cli.tables.audit_entries import AuditEntry
from lakehouse_cli.tables.comparison import Comparison, Difference, Start, compare, types_of
from lakehouse_cli.tables.history import History
from lakehouse_cli.tables.sql import schema_of
from lakehouse_kit import ConnectorError, nearest, private_folder
from target_lakehouse_delta.public import TargetSettings, Txn, field_name

_EXIT_SECONDS = 2
_LABELS = {"only_in_source": "only in the source", "only_in_lakehouse": "only in the lakehouse"}


@click.command("reconcile")
@click.argument("table")
@click.option("--extractor", help="The extractor that reads the source. Default: the one that last loaded TABLE.")
@click.option("--stream", help="Its stream. Default: the one that last loaded TABLE.")
@click.option("--key", "keys", multiple=True, help="A column that identifies a row in the report. May be repeated.")
@click.option("--limit", type=click.IntRange(0, 1000), default=20, help="Differences to show.")
@report_options
def command(
    table: str, extractor: str | None, stream: str | None, keys: tuple[str, ...], limit: int, as_json: bool
) -> None:
    """Compare a table with its source, by count and by content. Exit with 1 if they differ.

    TABLE is its name in the lakehouse, or at the source.
    """
    context = CliContext()
    project, lakehouse = context.project, context.lakehouse()
    table, last = _find(table.strip(), History(lakehouse))
    stored = lakehouse.open(table)
    if last:
        extractor, stream = extractor or last["extractor"], stream or last["stream"]
    if not (stored and extractor and stream):
        raise ConnectorError(f"The audit log does not say what loads {table}.", "Pass --extractor and --stream.")
    if lakehouse.table(table).metadata.get(Txn.HOLDS_EVENTS):
        raise ConnectorError(
            f"{table} holds events, which expire at the source, so there is nothing to compare it with."
        )
    for key in keys:
        if key not in types_of(stored):
            raise ConnectorError(f"{table} has no column {key!r}.", f"Did you mean {nearest(key, types_of(stored))!r}?")
    settings = context.target_settings(context.loader_of(known(extractor, project.extractors, "extractor")))
    with private_folder() as folder:
        tap = AdHocTap(project, extractor, folder, None, discover=True)
        stream = tap.known_stream(stream)
        columns = {field_name(column): column.name for column in schema_of(stored)}
        declared = settings.of(stream).key_properties or tap.primary_keys(stream)
        source, entry = _read_source(tap, stream, last, stored, settings, folder)
        column, time = columns.get(tap.replication_key(stream) or ""), tap.start_time
        start = Start(column, time) if column and time else None
        result = compare(source, stored, keys or [columns.get(name, name) for name in declared], limit, start)
    if rejected := entry["rows_rejected"]:  # they are at the source, and no load brings them
        result.source_rows += rejected
        result.only_in_source += rejected
    if as_json:
        head = {"table": table, "version": stored.version(), "source": entry["source_table"], "match": result.is_match}
        print_json(head | {"source_verified": entry["verified"]} | asdict(result))
    else:
        _print(table, entry, last, result)
    if not result.is_match:
        sys.exit(1)


def _find(name: str, history: History) -> tuple[str, AuditEntry | None]:
    """Return the table, and the last run that wrote it."""
    tables = history.data_tables
    writes = [entry for entry in history.latest_by_outcome() if entry["table_version"] is not None]
    found = {name} & set(tables)
    found = found or {one for one in tables if name.casefold() in (one.casefold(), one.casefold().split(".")[-1])}
    found = found or {
        entry["target_table"]
        for entry in writes
        if name.replace('"', "") in (entry["stream"], str(entry["source_table"]).replace('"', ""))
        and entry["target_table"] in tables
    }
    if len(found) > 1:
        raise ConnectorError(f"{name!r} may be any of {', '.join(sorted(found))}.", "Name one.")
    if not found:
        remedy = f"Did you mean {nearest(name, tables)!r}?" if tables else "Run a job first."
        raise ConnectorError(f"The lakehouse has no table {name!r}.", remedy)
    table = found.pop()
    return table, next((entry for entry in writes if entry["target_table"] == table), None)


def _read_source(
    tap: AdHocTap, stream: str, last: AuditEntry | None, stored: DeltaTable, settings: TargetSettings, folder: Path
) -> tuple[DeltaTable, AuditEntry]:
    """Return a fresh snapshot of the stream, in the stored table's types."""
    # BATCH files are quicker. Only kit taps get them: other taps' may lose columns and skip stream maps.
    batches = {"encoding": {"format": "parquet"}, "storage": {"root": str(folder / "batches")}}
    with tap.read(stream, batch_config=batches) as process:
        fresh, target_errors = scratch.load(folder, settings, process.output)
        # If the target failed first, the tap is blocked on its output, and has nothing to report.
        if errors := process.errors(_EXIT_SECONDS if target_errors else None) or target_errors:
            raise ConnectorError(f"The source could not be read: {' '.join(errors)}")
    entries = [entry for entry in History(fresh).entries() if entry["table_version"] is not None]
    entry = next((one for one in entries if len(entries) == 1 or (last and one["stream"] == last["stream"])), None)
    if entry is None:
        raise ConnectorError("it gave no table to compare.", "Check --stream and the stream maps.", stream=stream)
    if fresh.table(entry["target_table"]).metadata.get(Txn.CAPPED):
        raise ConnectorError(f"{tap.name} read only part of the source, which proves nothing.", "Remove its row limit.")
    fresh.retype(entry["target_table"], types_of(stored))
    source = fresh.open(entry["target_table"])
    assert source
    return source, entry


def _print(table: str, source: AuditEntry, last: AuditEntry | None, result: Comparison) -> None:
    if result.is_match:
        echo(f"{table} matches {source['source_table']}: {count(result.source_rows, 'row')}, equal in every column.")
    else:
        echo(f"{table} differs from {source['source_table']}.")
        echo()
        sides = [
            ["source", result.source_rows, result.only_in_source],
            ["lakehouse", result.lakehouse_rows, result.only_in_lakehouse],
        ]
        print_table(["", "Rows", "Not on the other side"], sides, right=["Rows", "Not on the other side"])
    for difference in result.column_differences:
        echo(f"Column {difference}.")
    if result.differences:
        echo()
        names = list(result.differences[0].source or result.differences[0].lakehouse or ())
        print_table(["Row", *names], [line for one in result.differences for line in _lines(one)])
    shown = sum(one.copies * (2 if one.kind == "changed" else 1) for one in result.differences)
    if rejected := source["rows_rejected"]:
        echo(f"The source has {count(rejected, 'invalid row')}, which loads put into {table}_rejected.")
    if shown + (rejected or 0) < result.only_in_source + result.only_in_lakehouse:
        echo("There are more. Raise --limit to see them.")
    if older := result.rows_before_start_date:
        echo(f"Left out {count(older, 'row')} from before start_date.")
    if not source["verified"]:
        echo("This tap cannot prove that it read the whole source.")
    if last and not result.is_match:
        echo()
        echo(f"The table was loaded {ago(last['finished_at'])}. What changed at the source since then shows too.")


def _lines(difference: Difference) -> Iterator[list[object]]:
    for side, row in (("source", difference.source), ("lakehouse", difference.lakehouse)):
        if row:
            label = _LABELS.get(difference.kind, f"changed, {side}")
            cells = {name: value_cell(item) for name, item in row.items()}
            for name in difference.columns:
                cells[name] = Text(f"[{cells[name].plain}]", style="bold yellow")
            yield [label + (f" ({difference.copies} times)" if difference.copies > 1 else ""), *cells.values()]
