"""Converts a lakehouse destination to the loader's config."""

import re
from pathlib import PurePosixPath
from typing import Any

from lakehouse_cli.fabric.copies import Copy
from lakehouse_cli.fabric.exports import Json, part
from lakehouse_cli.fabric.expressions import UnsupportedError
from target_lakehouse_delta.public import table_name

_METHODS = {"Append": "append-only", "Overwrite": "overwrite", "OverwriteSchema": "overwrite", "Upsert": "upsert"}
_SUFFIXES = {"DelimitedTextSink": ".csv", "JsonSink": ".jsonl", "ParquetSink": ".parquet"}
SINKS = ("LakehouseTableSink", *_SUFFIXES)
_CSV_FORMAT = {"columnDelimiter": ",", "quoteChar": '"', "firstRowAsHeader": True, "encodingName": "UTF-8"}
_GUID = re.compile(r"(?!0{8})[0-9a-f-]{36}")


def loader_config(copy: Copy, stream: str) -> Json:
    sink = copy.sink
    ids = [str(sink.service.given.get(name)) for name in ("workspaceId", "artifactId")]
    if all(map(_GUID.fullmatch, ids)):
        copy.warnings.append(
            f"It wrote to abfss://{ids[0]}@onelake.dfs.fabric.microsoft.com/{ids[1]}. Check the loader's uri."
        )
    if sink.kind == "LakehouseTableSink":
        schema = sink.dataset.text("schema")
        return ({"default_target_schema": schema} if schema else {}) | {"streams": {stream: _table(copy)}}
    location = part(sink.dataset.value("location"))
    if location.get("type") != "LakehouseLocation":
        raise UnsupportedError(f"its file is not in a lakehouse ({location.get('type')})")
    return {"streams": {stream: {"file": _file(copy, location)}}}


def _table(copy: Copy) -> Json:
    activity = copy.sink.activity
    name, action = copy.sink.dataset.text("table"), activity.text("tableActionOption") or "Append"
    if not name or "{" in name:
        raise UnsupportedError("its destination table has no fixed name")
    if action not in _METHODS:
        raise UnsupportedError(f"its table action is {action}")
    if table_name(name) != name:
        copy.warnings.append(f"Its table is named {table_name(name)} here.")
    settings: Json = {"table": table_name(name), "load_method": _METHODS[action]}
    keys = _names(activity.value("keyColumns") or part(activity.value("upsertSettings")).get("keys"))
    if action == "Upsert":
        if not keys:
            raise UnsupportedError("it is an upsert with no key columns")
        settings["key_properties"] = keys
    elif action == "Append":
        copy.warnings.append("As in the pipeline, each run appends every row again. Drop load_method to replace them.")
    partitions = _names(activity.value("partitionNameList"))
    if activity.text("partitionOption") != "None" and partitions:
        settings["partition_by"] = partitions
    return settings


def _file(copy: Copy, location: Json) -> str:
    dataset, suffix = copy.sink.dataset, _SUFFIXES[copy.sink.kind]
    name = str(location.get("fileName") or f"{copy.name}{suffix}")
    if not name.lower().endswith(suffix):
        name = PurePosixPath(name).stem + suffix
        layout = ", with one JSON object to a line" if suffix == ".jsonl" else ""
        copy.warnings.append(f"Its file is named {name} here{layout}.")
    if suffix == ".csv" and [key for key, value in _CSV_FORMAT.items() if dataset.raw(key) not in (None, value)]:
        copy.warnings.append("Its CSV is in UTF-8 here, with commas, double quotes and a header.")
    return str(PurePosixPath("Files", str(location.get("folderPath") or "").strip("/"), name))


def _names(given: Any) -> list[str]:
    items = given if isinstance(given, list) else []
    return [str(item.get("name") if isinstance(item, dict) else item) for item in items]
