"""`lakehouse query` runs a SELECT."""

import io
import re
import shutil
import sys
from itertools import islice
from pathlib import Path

import click
import pyarrow as pa
from deltalake import DeltaTable
from deltalake.exceptions import DeltaError

from lakehouse_cli.commands.options import report_options
from lakehouse_cli.output import echo, print_table, to_json, value_cell
from lakehouse_cli.project.context import CliContext
from lakehouse_cli.tables import sql
from lakehouse_cli.tables.as_of import Opener, past_opener
from lakehouse_kit import ConnectorError, excerpt
from target_lakehouse_delta.public import AUDIT_TABLE, render_file

MAX_SQL_LENGTH = 100_000
MAX_OPERATORS = 1_000  # the engine's time grows with the cube of a chain's length
_OPERATORS = re.compile(
    r"""'[^']*'|"[^"]*"|--[^\r\n]*|/\*.*?(?:\*/|\Z)|([<>=!~]{1,3}|\|\||::|[-+*/%|&^[]|\b(?:AND|OR|IS|JOIN|SELECT)\b)""",
    re.IGNORECASE | re.DOTALL,
)
# The engine would also run COPY, which writes any file, and does so under EXPLAIN ANALYZE too.
_READS = re.compile(
    r"(?:[\s(]|--[^\r\n]*\r?\n|/\*(?!!)(?:(?!/\*).)*?\*/|EXPLAIN\b|ANALYZE\b)*+(?:SELECT|WITH|VALUES|DESCRIBE)\b",
    re.IGNORECASE | re.DOTALL,
)


@click.command("query")
@click.argument("statement", metavar="SQL")
@click.option("--csv", "csv_path", metavar="FILE", help="Write every row to FILE, or with - to standard output.")
@click.option("--no-escape-formulas", is_flag=True, help="In CSV, put no ' before text that starts like a formula.")
@click.option("--limit", type=click.IntRange(1, 10**9), default=100, help="Rows on the screen.")
@click.option("--as-of", metavar="RUN_ID|TIME", help="Read the tables as they were after a run, or at a time.")
@click.option("--before", metavar="RUN_ID", help="Read the tables as they were before a run.")
@report_options
def command(
    statement: str,
    csv_path: str | None,
    no_escape_formulas: bool,
    limit: int,
    as_of: str | None,
    before: str | None,
    as_json: bool,
) -> None:
    """Run a SELECT over the lakehouse's tables.

    With - as SQL, it is read from standard input. Names of columns are case-sensitive.

    TIME is a date or a time such as 2026-01-31T18:00, in UTC unless it has an offset, or a length of time ago: 2h.
    """
    if csv_path and as_json:
        raise click.UsageError("Choose one of --csv and --json.")
    if as_of is not None and before is not None:
        raise click.UsageError("Choose one of --as-of and --before.")
    if statement == "-":
        try:
            statement = io.TextIOWrapper(io.BytesIO(sys.stdin.buffer.read(5 * MAX_SQL_LENGTH)), "utf-8-sig").read()
        except UnicodeDecodeError:
            raise ConnectorError("The SQL is not UTF-8 text.", "Save it as UTF-8.") from None
    if len(statement) > MAX_SQL_LENGTH:
        raise ConnectorError(f"The SQL is longer than {MAX_SQL_LENGTH:,} characters.", "Shorten it.")
    if not _READS.match(statement):
        raise ConnectorError(f"The SQL must be a query, and {excerpt(statement, 40)!r} is none.", "Give a SELECT.")
    if sum(map(bool, _OPERATORS.findall(statement))) > MAX_OPERATORS:
        cause = f"The SQL has more than {MAX_OPERATORS:,} operators, joins and subqueries."
        raise ConnectorError(cause, "Split it, or use IN for a list.")
    context = CliContext()
    lakehouse = context.lakehouse()
    names = lakehouse.table_names()

    def run_query() -> None:
        open_table = lakehouse.open if as_of is None and before is None else past_opener(lakehouse, as_of, before)
        tables = _tables_in(statement, names, open_table, context.target_settings().default_target_schema)
        # Where each schema has an audit log of its own, the bare name stands for them all.
        logs = [name for name in tables if name.endswith(f".{AUDIT_TABLE}")]
        result = sql.execute(statement, tables, {AUDIT_TABLE: logs} if logs and AUDIT_TABLE not in tables else None)
        if not result.schema:
            raise ConnectorError("That statement gives no rows, and changed no table.", "Give a SELECT.")
        if csv_path:
            _write_csv(result, csv_path, escape_formulas=not no_escape_formulas)
        elif as_json:
            _print_json(result)
        else:
            _print_rows(result, limit)

    try:
        sql.with_deep_stacks(run_query)
    except (DeltaError, pa.ArrowException) as error:
        reason = excerpt(str(error).replace("datafusion.public.", "").replace("datafusion.", ""), 600).rstrip(".")
        is_unknown = re.search(r"table '.*' not found", reason)
        remedy = f"The tables are: {', '.join(names) or 'none yet'}." if is_unknown else "Correct the SQL."
        raise ConnectorError(f"{reason}.", remedy) from error


def _tables_in(statement: str, names: list[str], open_table: Opener, schema: str | None) -> dict[str, DeltaTable]:
    """Open the tables that the statement may name, under each spelling. Opening all would take long."""
    written = set(re.findall(r"\w+", statement))
    spellings: dict[str, str] = {}
    for name in sorted(names, key=lambda name: ("." in name, not name.startswith(f"{schema}."))):
        prefix, dot, own = name.rpartition(".")
        same = [word for word in written if word.casefold() == own.casefold()]
        for word in [own] if not own.isidentifier() and own in statement else same:
            for spelling in (word, prefix + dot + word):
                if word == own and spelling == name:
                    spellings[spelling] = name
                elif spelling != word or not dot or prefix == (schema or "dbo"):
                    spellings.setdefault(spelling, name)
    opened = {name: table for name in set(spellings.values()) if (table := open_table(name))}
    return {spelling: opened[name] for spelling, name in spellings.items() if name in opened}


def _print_rows(result: pa.RecordBatchReader, limit: int) -> None:
    rows = list(islice((row for batch in result for row in batch[: limit + 1].to_pylist()), limit + 1))
    numbers = [column.name for column in result.schema if sql.is_numeric(column.type)]
    print_table(result.schema.names, (list(map(value_cell, row.values())) for row in rows[:limit]), numbers)
    if len(rows) > limit:
        echo(f"These are the first {limit:,} rows. Use --limit, --csv or --json for more.", err=True)


def _print_json(result: pa.RecordBatchReader) -> None:
    separator = b"\n"
    sys.stdout.buffer.write(b"[")
    for batch in filter(len, result):
        sys.stdout.buffer.write(separator + b",\n".join(map(to_json, batch.to_pylist())))
        separator = b",\n"
    sys.stdout.buffer.write(b"\n]\n")


def _write_csv(result: pa.RecordBatchReader, path: str, *, escape_formulas: bool) -> None:
    """The file is touched only once the whole result is in hand."""
    with render_file("rows.csv", result.schema, result, escape_formulas=escape_formulas) as content:
        if path == "-":
            shutil.copyfileobj(content, sys.stdout.buffer)
            return
        try:
            with Path(path).open("wb") as file:
                shutil.copyfileobj(content, file)
        except OSError as error:
            raise ConnectorError(f"Cannot write {path}: {error.strerror}.", "Give another path.") from None
