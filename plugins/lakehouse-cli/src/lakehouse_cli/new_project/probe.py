"""Tests a source with its tap, before anything is written to the project."""

import json
from contextlib import closing
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from lakehouse_cli.project.log_parsing import parse_record
from lakehouse_cli.project.meltano_project import Launch
from lakehouse_cli.sources.ad_hoc import TapProcess, json_file
from lakehouse_kit import ConnectorError, nearest, private_folder


class Stream(NamedTuple):
    name: str
    columns: int
    key: list[str]


def probe(launch: Launch, patterns: tuple[str, ...], seconds: float) -> tuple[list[Stream], list[str]]:
    """Return the streams that match the patterns, or with none all, once a row of each has been read.

    Discovery's warnings come with them, since they name the tables and columns that a load would leave out.
    """
    with private_folder() as scratch:
        config = ["--config", json_file(scratch, launch.config)]
        output, log = _run(launch, [*config, "--discover"], seconds)
        catalog = json.loads(output)
        streams = _select(catalog["streams"], patterns)
        _run(launch, [*config, "--catalog", json_file(scratch, catalog), "--test"], seconds)
    lines = (parse_record("", line, {}) for line in log.split("\n"))
    return streams, list(dict.fromkeys(line.text for line in lines if line.level == "warning"))


def _select(entries: list[dict[str, Any]], patterns: tuple[str, ...]) -> list[Stream]:
    """Mark the entries as Meltano's `select` will."""
    if not (names := [entry["tap_stream_id"] for entry in entries]):
        remedy = "Check the database's name, and that the user has SELECT on its tables."
        raise ConnectorError("The source answers, but shows no table that this user can read.", remedy)
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise ConnectorError(f"No stream matches {pattern!r}.", f"Did you mean {nearest(pattern, names)!r}?")
    streams = []
    for name, entry in zip(names, entries, strict=True):
        metadata = next(item["metadata"] for item in entry["metadata"] if not item["breadcrumb"])
        metadata["selected"] = any(fnmatchcase(name, pattern) for pattern in patterns or ("*",))
        if metadata["selected"]:
            streams.append(Stream(name, len(entry["schema"].get("properties", ())), entry.get("key_properties") or []))
    return streams


def _run(launch: Launch, arguments: list[str], seconds: float) -> tuple[bytes, str]:
    """Return the tap's output and its log."""
    with closing(TapProcess(launch, arguments, seconds)) as tap:
        output = tap.output.read()
        if errors := tap.errors():
            more = f" There are {len(errors) - 3:,} more errors." * (len(errors) > 3)
            raise ConnectorError(f"The source failed its test, so nothing was added. {' '.join(errors[:3])}{more}")
        return output, tap.log()
