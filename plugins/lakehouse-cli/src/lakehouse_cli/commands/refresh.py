"""`lakehouse refresh` refreshes Fabric's SQL endpoint and the semantic models."""

import sys

import click

from lakehouse_cli.commands.options import report_options
from lakehouse_cli.output import echo, print_json, print_table, state_cell
from lakehouse_cli.project.context import CliContext
from lakehouse_cli.refresh.run import refresh
from lakehouse_kit import ConnectorError, ErrorKind


@click.command("refresh")
@click.argument("tables", nargs=-1)
@click.option("--if-changed", is_flag=True, help="Skip whatever has been refreshed since its tables last changed.")
@report_options
def command(tables: tuple[str, ...], if_changed: bool, as_json: bool) -> None:
    """Refresh Fabric's SQL endpoint, and then the semantic models.

    TABLES are the names or patterns to refresh in the endpoint. Default: the tables that the target wrote.
    """
    context = CliContext()
    if not context.settings.refresh:
        remedy = "Give it a workspace_id, and a sql_endpoint_id or semantic_model_ids."
        raise ConnectorError("The lakehouse utility has no setting 'refresh'.", remedy, kind=ErrorKind.CONFIGURATION)
    results = refresh(context, tables, only_changed=if_changed)
    failures = [result for result in results if result.state == "failed"]
    if as_json:
        print_json({"ok": not failures, "items": results})
    else:
        rows = [[one.type, one.id, state_cell(one.state), None if one in failures else one.detail] for one in results]
        print_table(["Item", "Id", "Result", "Note"], rows)
        for failure in failures:
            echo(f"Error: {failure.detail}", err=True)
    if failures:
        sys.exit(1)
