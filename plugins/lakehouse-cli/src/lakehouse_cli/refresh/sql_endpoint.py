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
_UP_TO_DATE = ("Success", "NotRun")  # the latter had nothing new
_LOOK = "Open the endpoint in Fabric to see why, and then run `lakehouse refresh`."


class _TableStatus(msgspec.Struct, rename="camel"):
    table_name: str
    status: str
    error: Any = None


class _TableStatuses(msgspec.Struct):
    value: list[_TableStatus]


class _Operation(msgspec.Struct):
    status: str
    error: Any = None


def refresh_sql_endpoint(api: Api, workspace_id: str, endpoint_id: str, tables: Iterable[str]) -> None:
    """Each table must be in the answer. A failure of one that was not asked for is someone else's, and is ignored."""
    path = f"/v1/workspaces/{workspace_id}/sqlEndpoints/{endpoint_id}/refreshMetadata"
    failures = {}
    for batch in batches(set(map(_schema_and_name, tables))):
        # Fabric may leave out the schema. Of two tables that then have one name, a failure counts.
        answer = sorted(_sync(api, path, batch), key=lambda one: one.status not in _UP_TO_DATE)
        statuses = {one.table_name.casefold(): one for one in answer}
        for schema, name in ((group["schema"], name) for group in batch for name in group["tableNames"]):
            if not (table := statuses.get(f"{schema}.{name}".casefold()) or statuses.get(name.casefold())):
                failures[f"{schema}.{name}"] = "it is not in Fabric's answer"
            elif table.status not in _UP_TO_DATE:
                failures[f"{schema}.{name}"] = error_text(table.error) or table.status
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
