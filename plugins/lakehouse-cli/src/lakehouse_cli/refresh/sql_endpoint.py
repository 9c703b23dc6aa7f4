"""Has a SQL analytics endpoint read the latest versions of some tables, with Fabric's Refresh SQL Endpoint Metadata."""

import math
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote

import msgspec
import requests

from lakehouse_cli.output import count
from lakehouse_cli.refresh.api import Api, decode, error_text, id_in_location
from lakehouse_kit import ConnectorError

MAX_TABLES = 25  # of one request
_DEFAULT_SCHEMA = "dbo"
_SHOWN_FAILURES = 3
_LOOK = "Open the endpoint in Fabric to see why, and then run `lakehouse refresh`."


class _TableStatus(msgspec.Struct, rename="camel"):
    table_name: str
    status: str  # `NotRun` is no failure
    error: Any = None


class _TableStatuses(msgspec.Struct):
    value: list[_TableStatus]


class _Operation(msgspec.Struct):
    status: str
    error: Any = None


def refresh_sql_endpoint(api: Api, workspace_id: str, endpoint_id: str, tables: Iterable[str]) -> None:
    """A failure of a table that was not asked for is someone else's, and is ignored."""
    path = f"/v1/workspaces/{workspace_id}/sqlEndpoints/{endpoint_id}/refreshMetadata"
    asked = set(map(_schema_and_name, tables))
    own = {_folded(*table) for table in asked}
    failures = {
        table.table_name: error_text(table.error) or "no reason given"
        for batch in batches(asked)
        for table in _sync(api, path, batch)
        if table.status == "Failure" and _folded(*_schema_and_name(table.table_name)) in own
    }
    if failures:
        shown = [f"{name} ({reason})" for name, reason in failures.items()][:_SHOWN_FAILURES]
        more = f", and {len(failures) - len(shown)} more" if len(failures) > len(shown) else ""
        raise ConnectorError(f"{count(len(failures), 'table')} failed: {', '.join(shown)}{more}.", _LOOK)


def batches(tables: Iterable[tuple[str, str]]) -> Iterator[list[dict[str, Any]]]:
    """Yield the `tables` of each request."""
    ordered = sorted(tables)
    for start in range(0, len(ordered), MAX_TABLES):
        by_schema: dict[str, list[str]] = {}
        for schema, name in ordered[start : start + MAX_TABLES]:
            by_schema.setdefault(schema, []).append(name)
        yield [{"schema": schema, "tableNames": names} for schema, names in by_schema.items()]


def _sync(api: Api, path: str, tables: list[dict[str, Any]]) -> list[_TableStatus]:
    while True:
        timeout = {"timeUnit": "Seconds", "value": max(1, math.ceil(api.seconds_left))}
        response = api.send(path, {"tables": tables, "timeout": timeout}, expected=[409])
        if response.status_code != 409:
            return _result(api, response) if response.status_code == 202 else decode(response, _TableStatuses).value
        api.pause("an earlier refresh", response)


def _result(api: Api, response: requests.Response) -> list[_TableStatus]:
    """Follow a long-running operation to its end."""
    if not (operation_id := response.headers.get("x-ms-operation-id") or id_in_location(response)):
        raise ConnectorError("Fabric accepted the request, but named no operation to wait for.", _LOOK)
    path = f"/v1/operations/{quote(operation_id, safe='')}"
    while True:
        api.pause("the refresh", response)
        operation = decode(response := api.send(path), _Operation)
        if operation.status == "Succeeded":
            break
        if operation.status in ("Failed", "Cancelled"):
            raise ConnectorError(f"the refresh failed ({error_text(operation.error) or operation.status}).", _LOOK)
    return decode(api.send(f"{path}/result"), _TableStatuses).value


def _schema_and_name(table: str) -> tuple[str, str]:
    schema, _, name = table.rpartition(".")
    return schema or _DEFAULT_SCHEMA, name


def _folded(schema: str, name: str) -> tuple[str, str]:
    return schema.casefold(), name.casefold()
